// Making, changing and destroying DC queue pairs, by the rules of Linux's mlx5 driver. Other kinds are passed on.
//
// Invariants:
// - A queue pair of the type IBV_QPT_DRIVER is the start of a `struct queue_pair`.
// - Its state moves only along STEPS, and a change that is refused changes nothing.
#include <stdlib.h>
#include <unistd.h>

#include "dc.h"

// The steps that lead to a working queue pair. The kernel's others, such as those to ERR and RESET, are refused.
static const struct step {
    bool is_target;
    enum ibv_qp_state from;
    enum ibv_qp_state to;
    // Bits of the mask of ibv_modify_qp.
    int required;
    int optional;
} STEPS[] = {
    {
        .from = IBV_QPS_RESET,
        .to = IBV_QPS_INIT,
        .required = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    },
    {
        .from = IBV_QPS_INIT,
        .to = IBV_QPS_RTR,
        .required = IBV_QP_PATH_MTU,
        .optional = IBV_QP_PKEY_INDEX | IBV_QP_AV,
    },
    {
        .from = IBV_QPS_RTR,
        .to = IBV_QPS_RTS,
        .required = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_SQ_PSN,
        .optional = IBV_QP_MIN_RNR_TIMER,
    },
    {
        .is_target = true,
        .from = IBV_QPS_RESET,
        .to = IBV_QPS_INIT,
        .required = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    },
    {
        .is_target = true,
        .from = IBV_QPS_INIT,
        .to = IBV_QPS_RTR,
        .required = IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU,
    },
};

static bool is_dc(const struct ibv_qp *pair) {
    return pair->qp_type == IBV_QPT_DRIVER;
}

static const char *kind_of(const struct ibv_qp *pair) {
    if (!is_dc(pair)) {
        return "rc";
    }
    const struct queue_pair *own = (const struct queue_pair *)pair;
    return own->is_target ? "target" : "initiator";
}

static void trace_command(const char *call, const struct ibv_qp *pair) {
    trace(call, ", \"kind\": \"%s\"", kind_of(pair));
}

struct ibv_qp *mlx5dv_create_qp(
    struct ibv_context *context, struct ibv_qp_init_attr_ex *wanted, struct mlx5dv_qp_init_attr *dc) {
    REQUIRE(wanted->qp_type == IBV_QPT_DRIVER, "the type is IBV_QPT_DRIVER", NULL);
    REQUIRE(dc->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_DC, "the DC attributes are given", NULL);
    REQUIRE(wanted->comp_mask & IBV_QP_INIT_ATTR_PD, "a protection domain is given", NULL);
    bool is_target = dc->dc_init_attr.dc_type == MLX5DV_DCTYPE_DCT;
    if (is_target) {
        REQUIRE(wanted->srq && wanted->recv_cq, "a target has a shared receive queue and a completion queue", NULL);
        REQUIRE(wanted->comp_mask == IBV_QP_INIT_ATTR_PD, "a target has no further attributes", NULL);
    } else {
        REQUIRE(wanted->send_cq, "an initiator has a completion queue", NULL);
        REQUIRE(!wanted->cap.max_recv_wr && !wanted->cap.max_recv_sge, "an initiator receives nothing", NULL);
    }

    struct queue_pair *pair = calloc(1, sizeof *pair);
    pair->verbs.qp_base = (struct ibv_qp){
        .context = context,
        .pd = wanted->pd,
        .send_cq = is_target ? wanted->recv_cq : wanted->send_cq,
        .recv_cq = wanted->recv_cq,
        .srq = wanted->srq,
        .state = IBV_QPS_RESET,
        .qp_type = IBV_QPT_DRIVER,
    };
    pair->is_target = is_target;
    if (is_target) {
        pair->depth = 1;
        pair->key = dc->dc_init_attr.dct_access_key;
    } else {
        pair->depth = wanted->cap.max_send_wr;
    }
    if (wanted->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        initiator_start(pair);
    }
    trace_command("create_qp", &pair->verbs.qp_base);
    return &pair->verbs.qp_base;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *pair) {
    if (!is_dc(pair)) {
        return REAL(ibv_qp_to_qp_ex)(pair);
    }
    struct queue_pair *own = (struct queue_pair *)pair;
    return own->initiator ? &own->verbs : NULL;
}

struct mlx5dv_qp_ex *mlx5dv_qp_ex_from_ibv_qp_ex(struct ibv_qp_ex *pair) {
    return &((struct queue_pair *)pair)->mlx5;
}

static const struct step *find_step(const struct queue_pair *pair, enum ibv_qp_state to) {
    for (const struct step *step = STEPS; step < STEPS + sizeof STEPS / sizeof *STEPS; step++) {
        if (step->is_target == pair->is_target && step->from == pair->verbs.qp_base.state && step->to == to) {
            return step;
        }
    }
    return NULL;
}

static int check_change(const struct queue_pair *pair, const struct ibv_qp_attr *change, int mask) {
    const struct step *step = mask & IBV_QP_STATE ? find_step(pair, change->qp_state) : NULL;
    REQUIRE(step, "the states come in their order", EINVAL);
    REQUIRE((mask & step->required) == step->required, "the mask has all that the step requires", EINVAL);
    REQUIRE(!(mask & ~(IBV_QP_STATE | step->required | step->optional)), "the mask has nothing else", EINVAL);
    if (mask & IBV_QP_ACCESS_FLAGS) {
        REQUIRE(!(change->qp_access_flags & IBV_ACCESS_OPTIONAL_RANGE), "relaxed ordering is for regions", EINVAL);
    }
    if (mask & IBV_QP_AV) {
        REQUIRE(change->ah_attr.is_global, "an address vector on RoCE is global", EINVAL);
        REQUIRE(change->ah_attr.port_num == pair->settings.port_num, "the address vector is of its port", EINVAL);
    }
    return 0;
}

// Copies the fields that the mask names.
static void apply_change(struct ibv_qp_attr *settings, const struct ibv_qp_attr *change, int mask) {
#define APPLY(flag, field)               \
    if (mask & flag) {                   \
        settings->field = change->field; \
    }
    APPLY(IBV_QP_PORT, port_num);
    APPLY(IBV_QP_PKEY_INDEX, pkey_index);
    APPLY(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    APPLY(IBV_QP_PATH_MTU, path_mtu);
    APPLY(IBV_QP_AV, ah_attr);
    APPLY(IBV_QP_TIMEOUT, timeout);
    APPLY(IBV_QP_RETRY_CNT, retry_cnt);
    APPLY(IBV_QP_RNR_RETRY, rnr_retry);
    APPLY(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
#undef APPLY
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *change, int mask) {
    trace_command("modify_qp", pair);
    if (!is_dc(pair)) {
        return REAL(ibv_modify_qp)(pair, change, mask);
    }
    struct queue_pair *own = (struct queue_pair *)pair;
    int refusal = check_change(own, change, mask);
    if (refusal) {
        return refusal;
    }
    apply_change(&own->settings, change, mask);
    pair->state = change->qp_state;
    if (own->is_target && pair->state == IBV_QPS_RTR) {
        target_start(own);
    }
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *pair) {
    usleep(setting("DC_STAND_IN_DESTROY_MS") * 1000);
    trace_command("destroy_qp", pair);
    if (!is_dc(pair)) {
        return REAL(ibv_destroy_qp)(pair);
    }
    struct queue_pair *own = (struct queue_pair *)pair;
    if (own->initiator) {
        initiator_stop(own->initiator);
    }
    if (own->target) {
        target_stop(own->target);
    }
    free(own);
    return 0;
}
