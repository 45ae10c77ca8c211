// A DC target: a thread that gives each initiator with the right key a carrier, for as long as its socket is open.
//
// Invariants:
// - Only that thread touches the visitors, until `target_stop` has joined it.
// - A visitor has at most one carrier, which ends when the visitor does.
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "dc.h"

#define NUMBER_MASK 0xffffff
#define BACKLOG 1024

// An initiator that has connected to the target's socket.
struct visitor {
    int socket;
    // NULL until the visitor has said hello.
    struct ibv_qp *carrier;
    LIST_ENTRY(visitor) others;
};

struct target {
    const struct queue_pair *owner;
    int listener;
    // An epoll instance. An event's pointer is its visitor, or NULL for the listener.
    int events;
    pthread_t thread;
    LIST_HEAD(, visitor) visitors;
};

static void watch(struct target *target, int socket, struct visitor *visitor) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = visitor};
    epoll_ctl(target->events, EPOLL_CTL_ADD, socket, &event);
}

// Accepts one visitor. Returns false once the listener has been shut down.
static bool admit(struct target *target) {
    int socket = accept4(target->listener, NULL, NULL, SOCK_CLOEXEC);
    if (socket < 0) {
        return errno != EINVAL;
    }
    struct visitor *visitor = calloc(1, sizeof *visitor);
    visitor->socket = socket;
    LIST_INSERT_HEAD(&target->visitors, visitor, others);
    watch(target, socket, visitor);
    return true;
}

static void dismiss(struct target *target, struct visitor *visitor) {
    carrier_destroy(visitor->carrier);
    epoll_ctl(target->events, EPOLL_CTL_DEL, visitor->socket, NULL);
    close(visitor->socket);
    LIST_REMOVE(visitor, others);
    free(visitor);
}

// Answers a hello. Returns false if the visitor has gone, or if a real target would ignore its packets.
static bool greet(const struct queue_pair *owner, struct visitor *visitor) {
    assert(!visitor->carrier);
    struct hello hello;
    if (recv(visitor->socket, &hello, sizeof hello, 0) != sizeof hello) {
        return false;
    }
    const struct ibv_qp_attr *own = &owner->settings;
    if (hello.key != owner->key || hello.mtu != own->path_mtu || hello.pkey_index != own->pkey_index) {
        return false;
    }
    visitor->carrier = carrier_create(owner);
    if (!visitor->carrier) {
        return false;
    }
    struct ibv_ah_attr vector = own->ah_attr;
    vector.grh.dgid = hello.gid;
    carrier_connect(visitor->carrier, owner, vector, hello.carrier_number);

    struct welcome welcome = {
        .carrier_number = visitor->carrier->qp_num,
        .loses_every = setting("DC_STAND_IN_LOSES_EVERY"),
    };
    return send(visitor->socket, &welcome, sizeof welcome, MSG_NOSIGNAL) == sizeof welcome;
}

static void *serve(void *argument) {
    struct target *target = argument;
    bool is_open = true;
    while (is_open) {
        struct epoll_event event;
        if (epoll_wait(target->events, &event, 1, -1) != 1) {
            continue;
        }
        struct visitor *visitor = event.data.ptr;
        if (!visitor) {
            is_open = admit(target);
        } else if (visitor->carrier || !greet(target->owner, visitor)) {
            // After its hello, all that a visitor does is to leave.
            dismiss(target, visitor);
        }
    }
    return NULL;
}

// Finds a number for a target. The search starts from the process's id, so
// that the number of a target that has died does not soon come back.
static uint32_t bind_to_free_number(int listener) {
    static _Atomic uint32_t count;
    for (;;) {
        uint32_t number = (((uint32_t)getpid() << 8) + count++) & NUMBER_MASK;
        struct sockaddr_un address;
        socklen_t length = target_socket_address(number, &address);
        if (bind(listener, (struct sockaddr *)&address, length) == 0) {
            return number;
        }
        if (errno != EADDRINUSE) {
            abort();
        }
    }
}

void target_start(struct queue_pair *owner) {
    const struct ibv_qp_attr *own = &owner->settings;
    trace("target", ", \"service_level\": %u, \"pkey_index\": %u, \"traffic_class\": %u, \"hop_limit\": %u",
          own->ah_attr.sl, own->pkey_index, own->ah_attr.grh.traffic_class, own->ah_attr.grh.hop_limit);

    struct target *target = calloc(1, sizeof *target);
    target->owner = owner;
    target->listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    target->events = epoll_create1(EPOLL_CLOEXEC);
    owner->verbs.qp_base.qp_num = bind_to_free_number(target->listener);
    owner->target = target;
    listen(target->listener, BACKLOG);
    watch(target, target->listener, NULL);
    if (pthread_create(&target->thread, NULL, serve, target) != 0) {
        abort();
    }
}

void target_stop(struct target *target) {
    shutdown(target->listener, SHUT_RDWR);
    pthread_join(target->thread, NULL);
    while (!LIST_EMPTY(&target->visitors)) {
        dismiss(target, LIST_FIRST(&target->visitors));
    }
    close(target->events);
    close(target->listener);
    free(target);
}
