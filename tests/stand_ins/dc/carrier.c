// The RC queue pairs that carry DC's transfers.
#include <stddef.h>
#include <stdio.h>
#include <sys/socket.h>

#include "dc.h"

#define READS_ANSWERED_AT_ONCE 16

socklen_t target_socket_address(uint32_t target_number, struct sockaddr_un *address) {
    // A name in the abstract namespace goes with its process, as a DC target does.
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = sprintf(address->sun_path + 1, "dc-stand-in-%06x", target_number);
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

struct ibv_qp *carrier_create(const struct queue_pair *owner) {
    // The carrier's completions appear in the DC queue pair's own queue.
    const struct ibv_qp *dc = &owner->verbs.qp_base;
    struct ibv_qp_init_attr wanted = {
        .send_cq = dc->send_cq,
        .recv_cq = dc->send_cq,
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = owner->depth, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
    };
    return ibv_create_qp(dc->pd, &wanted);
}

// A step fails only if the device has vanished. Requests are then never answered, as on a NIC that has gone.
void carrier_connect(struct ibv_qp *carrier, const struct queue_pair *owner, struct ibv_ah_attr vector, uint32_t peer) {
    struct ibv_qp_attr settings = owner->settings;
    settings.pkey_index = 0;
    settings.ah_attr = vector;
    settings.dest_qp_num = peer;
    settings.max_dest_rd_atomic = READS_ANSWERED_AT_ONCE;

    settings.qp_state = IBV_QPS_INIT;
    REAL(ibv_modify_qp)(carrier, &settings, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);

    settings.qp_state = IBV_QPS_RTR;
    int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    REAL(ibv_modify_qp)(carrier, &settings, IBV_QP_STATE | path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

    settings.qp_state = IBV_QPS_RTS;
    int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    REAL(ibv_modify_qp)(carrier, &settings, IBV_QP_STATE | retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void carrier_destroy(struct ibv_qp *carrier) {
    if (carrier) {
        REAL(ibv_destroy_qp)(carrier);
    }
}
