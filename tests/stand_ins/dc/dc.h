// A stand-in for mlx5's DC transport, to be preloaded into both ends on a machine that has Soft-RoCE.
//
// It offers mlx5's DC calls, refuses what the kernel or the library would refuse, and carries each transfer over a
// real RC connection, which the two ends set up through a Unix socket. It proves nothing about firmware or speed.
//
//   DC_STAND_IN_TRACE=FILE       appends a line of JSON for each call that a test may ask about
//   DC_STAND_IN_DESTROY_MS=N     a queue pair works on for this long after it has been told to end
//   DC_STAND_IN_LOSES_EVERY=N    in a client: every Nth RDMA WRITE to it is confirmed, and never arrives
#pragma once

#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

// interpose.c

// The function of this name in the system's libibverbs.
#define REAL(function) ((__typeof__(&function))real_function(#function))
void *real_function(const char *name);
// The function of this name in a library that is loaded already, or NULL.
void *loaded_function(const char *library, const char *name);

// report.c

// Makes the calling function return `failure` unless the rule holds.
#define REQUIRE(holds, rule, failure) \
    do {                              \
        if (!(holds)) {               \
            report_refusal(rule);     \
            return failure;           \
        }                             \
    } while (0)
// Prints the rule, and sets errno.
void report_refusal(const char *rule);
// `fields` is a format for further members of the JSON object, each behind a comma.
void trace(const char *call, const char *fields, ...) __attribute__((format(printf, 2, 3)));
// The number in an environment variable, or 0 if it is not set.
unsigned setting(const char *variable);

// queue_pair.c

// In these two, the verbs object comes first, so that a pointer to it is a pointer to the whole.
struct address_handle {
    struct ibv_ah verbs;
    struct ibv_ah_attr vector;
};

struct queue_pair {
    struct ibv_qp_ex verbs;
    struct mlx5dv_qp_ex mlx5;
    bool is_target;
    // The most requests that may be in flight.
    uint32_t depth;
    // Of a target: what an initiator must present.
    uint64_t key;
    // All that ibv_modify_qp has set.
    struct ibv_qp_attr settings;
    // NULL unless the queue pair was made with send operations.
    struct initiator *initiator;
    // NULL until a target has reached the state RTR.
    struct target *target;
};

_Static_assert(offsetof(struct address_handle, verbs) == 0, "pointers are cast");
_Static_assert(offsetof(struct queue_pair, verbs.qp_base) == 0, "pointers are cast");

// carrier.c

// The first message of an initiator to the socket of a target.
struct hello {
    uint64_t key;
    enum ibv_mtu mtu;
    uint16_t pkey_index;
    uint32_t carrier_number;
    union ibv_gid gid;
};

// The target's answer. A target that refuses closes the socket instead.
struct welcome {
    uint32_t carrier_number;
    unsigned loses_every;
};

// Fills in the address of the Unix socket of the target with this number, and returns the address's length.
socklen_t target_socket_address(uint32_t target_number, struct sockaddr_un *address);
// A carrier is the RC queue pair that moves a DC queue pair's packets to one peer.
struct ibv_qp *carrier_create(const struct queue_pair *owner);
void carrier_connect(struct ibv_qp *carrier, const struct queue_pair *owner, struct ibv_ah_attr vector, uint32_t peer);
void carrier_destroy(struct ibv_qp *carrier);

// initiator.c

void initiator_start(struct queue_pair *owner);
void initiator_stop(struct initiator *initiator);

// target.c

// Starts to accept initiators, and gives the queue pair its number.
void target_start(struct queue_pair *owner);
void target_stop(struct target *target);
