// A DC initiator: building requests, and sending them over a carrier to the target that they name.
//
// A NIC connects by itself, and posting never waits. So a thread makes the carrier, and requests queue up meanwhile.
// Unlike a NIC, an initiator must have nothing in flight when it turns to another target.
//
// Invariants:
// - An initiator has at most one connection, which leads to the target of its latest request.
// - Requests reach the carrier in the order in which they were posted. At most `depth` of them wait for it.
#include <assert.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "dc.h"

// No queue pair has this number, so requests to it run out of retries.
#define NOBODY 0xfffff0

struct work_request {
    struct ibv_send_wr work;
    struct ibv_sge memory;
};

struct destination {
    struct ibv_ah_attr vector;
    uint32_t number;
    uint64_t key;
};

// What has been said between wr_start and wr_complete.
struct draft {
    bool is_started;
    bool has_operation;
    bool has_memory;
    bool has_destination;
    bool is_out_of_order;
    struct work_request request;
    struct destination destination;
};

struct connection {
    const struct queue_pair *owner;
    struct destination destination;
    int socket;
    pthread_t thread;

    // Guards the fields below.
    pthread_mutex_t lock;
    // Whether the handshake has ended, well or badly.
    bool is_made;
    // NULL if no queue pair could be made.
    struct ibv_qp *carrier;
    unsigned loses_every;
    unsigned writes;
    // The requests that were posted before the connection was made.
    uint32_t waiting_count;
    struct work_request waiting[];
};

struct initiator {
    struct draft draft;
    struct connection *connection;
    // The flow label of the latest request. A change is traced.
    uint32_t flow_label;
};

static int send_request(struct connection *connection, struct work_request request) {
    assert(connection->is_made);
    if (!connection->carrier) {
        return EIO;
    }
    bool is_lost = false;
    if (request.work.opcode == IBV_WR_RDMA_WRITE && connection->loses_every != 0) {
        connection->writes++;
        is_lost = connection->writes % connection->loses_every == 0;
    }
    request.work.sg_list = &request.memory;
    // A write of no memory is confirmed like any other, and changes nothing.
    request.work.num_sge = is_lost ? 0 : 1;
    struct ibv_send_wr *refused;
    return ibv_post_send(connection->carrier, &request.work, &refused);
}

static struct welcome shake_hands(const struct connection *connection, const struct ibv_qp *carrier) {
    const struct ibv_qp_attr *own = &connection->owner->settings;
    struct hello hello = {
        .key = connection->destination.key,
        .mtu = own->path_mtu,
        .pkey_index = own->pkey_index,
        .carrier_number = carrier->qp_num,
    };
    ibv_query_gid(carrier->context, own->port_num, connection->destination.vector.grh.sgid_index, &hello.gid);

    const struct welcome refusal = {.carrier_number = NOBODY};
    if (send(connection->socket, &hello, sizeof hello, MSG_NOSIGNAL) != sizeof hello) {
        return refusal;
    }
    struct welcome welcome;
    if (recv(connection->socket, &welcome, sizeof welcome, 0) != sizeof welcome) {
        return refusal;
    }
    return welcome;
}

// The connection's thread: makes the carrier, and sends the requests that have waited for it.
static void *make_connection(void *argument) {
    struct connection *connection = argument;
    struct ibv_qp *carrier = carrier_create(connection->owner);
    struct welcome welcome = {0};
    if (carrier) {
        welcome = shake_hands(connection, carrier);
        carrier_connect(carrier, connection->owner, connection->destination.vector, welcome.carrier_number);
    }

    pthread_mutex_lock(&connection->lock);
    connection->carrier = carrier;
    connection->loses_every = welcome.loses_every;
    connection->is_made = true;
    assert(connection->waiting_count <= connection->owner->depth);
    for (uint32_t index = 0; index < connection->waiting_count; index++) {
        send_request(connection, connection->waiting[index]);
    }
    pthread_mutex_unlock(&connection->lock);
    return NULL;
}

static struct connection *open_connection(const struct queue_pair *owner, struct destination destination) {
    struct connection *connection = calloc(1, sizeof *connection + owner->depth * sizeof(struct work_request));
    connection->owner = owner;
    connection->destination = destination;
    pthread_mutex_init(&connection->lock, NULL);

    // If there is no such target, the handshake fails.
    struct sockaddr_un address;
    socklen_t length = target_socket_address(destination.number, &address);
    connection->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    connect(connection->socket, (struct sockaddr *)&address, length);
    if (pthread_create(&connection->thread, NULL, make_connection, connection) != 0) {
        abort();
    }
    return connection;
}

static void close_connection(struct connection *connection) {
    if (!connection) {
        return;
    }
    // This ends a handshake with a process that has been stopped.
    shutdown(connection->socket, SHUT_RD);
    pthread_join(connection->thread, NULL);
    carrier_destroy(connection->carrier);
    close(connection->socket);
    pthread_mutex_destroy(&connection->lock);
    free(connection);
}

static bool leads_to(const struct connection *connection, const struct destination *wanted) {
    const struct destination *own = &connection->destination;
    bool is_same_port = memcmp(&own->vector.grh.dgid, &wanted->vector.grh.dgid, sizeof(union ibv_gid)) == 0;
    return is_same_port && own->number == wanted->number && own->key == wanted->key;
}

static int post(struct connection *connection, struct work_request request) {
    int result = 0;
    pthread_mutex_lock(&connection->lock);
    if (connection->is_made) {
        result = send_request(connection, request);
    } else if (connection->waiting_count < connection->owner->depth) {
        connection->waiting[connection->waiting_count] = request;
        connection->waiting_count++;
    } else {
        result = ENOMEM;
    }
    pthread_mutex_unlock(&connection->lock);
    return result;
}

static struct draft *draft_of(struct ibv_qp_ex *pair) {
    return &((struct queue_pair *)pair)->initiator->draft;
}

static void start(struct ibv_qp_ex *pair) {
    *draft_of(pair) = (struct draft){.is_started = true};
}

static void set_operation(struct ibv_qp_ex *pair, enum ibv_wr_opcode opcode, uint32_t key, uint64_t address) {
    struct draft *draft = draft_of(pair);
    draft->is_out_of_order |= !draft->is_started || draft->has_operation;
    draft->has_operation = true;
    draft->request.work = (struct ibv_send_wr){
        .wr_id = pair->wr_id,
        .opcode = opcode,
        .send_flags = pair->wr_flags,
        .wr.rdma = {.remote_addr = address, .rkey = key},
    };
}

static void set_read(struct ibv_qp_ex *pair, uint32_t key, uint64_t address) {
    set_operation(pair, IBV_WR_RDMA_READ, key, address);
}

static void set_write(struct ibv_qp_ex *pair, uint32_t key, uint64_t address) {
    set_operation(pair, IBV_WR_RDMA_WRITE, key, address);
}

static void set_memory(struct ibv_qp_ex *pair, uint32_t key, uint64_t address, uint32_t bytes) {
    struct draft *draft = draft_of(pair);
    draft->is_out_of_order |= !draft->has_operation;
    draft->has_memory = true;
    draft->request.memory = (struct ibv_sge){.addr = address, .length = bytes, .lkey = key};
}

static void set_destination(struct mlx5dv_qp_ex *mlx5, struct ibv_ah *handle, uint32_t number, uint64_t key) {
    struct queue_pair *pair = (struct queue_pair *)((char *)mlx5 - offsetof(struct queue_pair, mlx5));
    struct draft *draft = &pair->initiator->draft;
    draft->is_out_of_order |= !draft->has_operation;
    draft->has_destination = true;
    draft->destination = (struct destination){
        .vector = ((struct address_handle *)handle)->vector,
        .number = number,
        .key = key,
    };
}

static int complete(struct ibv_qp_ex *pair) {
    const struct queue_pair *owner = (struct queue_pair *)pair;
    struct initiator *initiator = owner->initiator;
    struct draft draft = initiator->draft;
    initiator->draft = (struct draft){0};
    REQUIRE(pair->qp_base.state == IBV_QPS_RTS, "requests are posted in the state RTS", EINVAL);
    REQUIRE(!draft.is_out_of_order, "wr_start and one operation come before the setters", EINVAL);
    REQUIRE(draft.has_memory && draft.has_destination, "a request has memory and a DC address", EINVAL);

    const struct ibv_ah_attr *vector = &draft.destination.vector;
    if (vector->grh.flow_label != initiator->flow_label) {
        initiator->flow_label = vector->grh.flow_label;
        trace("path", ", \"flow_label\": %u, \"service_level\": %u, \"pkey_index\": %u", vector->grh.flow_label,
              vector->sl, owner->settings.pkey_index);
    }
    if (!initiator->connection || !leads_to(initiator->connection, &draft.destination)) {
        close_connection(initiator->connection);
        initiator->connection = open_connection(owner, draft.destination);
    }
    return post(initiator->connection, draft.request);
}

void initiator_start(struct queue_pair *owner) {
    owner->initiator = calloc(1, sizeof *owner->initiator);
    owner->verbs.wr_start = start;
    owner->verbs.wr_rdma_read = set_read;
    owner->verbs.wr_rdma_write = set_write;
    owner->verbs.wr_set_sge = set_memory;
    owner->verbs.wr_complete = complete;
    owner->mlx5.wr_set_dc_addr = set_destination;
}

void initiator_stop(struct initiator *initiator) {
    close_connection(initiator->connection);
    free(initiator);
}
