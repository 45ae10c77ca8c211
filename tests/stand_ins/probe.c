// Tries the stand-ins themselves, on Soft-RoCE.
//
//   probe MISTAKE   sets DC up and moves bytes into GPU memory, with that one mistake or with `none`; prints the outcome
//   probe leaks     does so many times without a mistake, and prints what the process has more of afterwards
#include <dirent.h>
#include <infiniband/mlx5dv.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PORT 1
#define GID_INDEX 1
#define DC_KEY 0x1234
#define BYTES 65536
#define ROUNDS 40
#define HANDLE_TYPE_DMA_BUF 1
#define REMOTE_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(uint64_t *address, size_t bytes);
int cuMemFree_v2(uint64_t address);
int cuMemcpyDtoH_v2(void *target, uint64_t source, size_t bytes);
int cuMemGetHandleForAddressRange(int *file, uint64_t address, size_t bytes, int type, uint64_t flags);

static const char *mistake;
static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_cq *completions;
static struct ibv_srq *receive_queue;
static struct ibv_ah_attr vector = {.is_global = 1, .port_num = PORT, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}};

// Whether this run makes the named mistake.
static bool makes(const char *name) {
    return strcmp(mistake, name) == 0;
}

// Ends the run at a step that has failed. That is an outcome for the test to judge, and so no error of the program.
static void expect(bool has_succeeded, const char *step) {
    if (!has_succeeded) {
        printf("failed: %s\n", step);
        exit(0);
    }
}

static void modify(struct ibv_qp *pair, struct ibv_qp_attr change, int mask, const char *step) {
    expect(ibv_modify_qp(pair, &change, IBV_QP_STATE | mask) == 0, step);
}

static struct ibv_qp *make_target(void) {
    struct ibv_qp_init_attr_ex wanted = {
        .qp_type = IBV_QPT_DRIVER,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = domain,
        .recv_cq = completions,
        .srq = makes("target-without-srq") ? NULL : receive_queue,
    };
    struct mlx5dv_qp_init_attr dc = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = DC_KEY},
    };
    struct ibv_qp *target = mlx5dv_create_qp(context, &wanted, &dc);
    expect(target, "target's creation");

    struct ibv_qp_attr port = {.qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = REMOTE_ACCESS};
    if (makes("target-with-relaxed-ordering")) {
        port.qp_access_flags |= IBV_ACCESS_RELAXED_ORDERING;
    }
    int access = makes("target-without-access-flags") ? 0 : IBV_QP_ACCESS_FLAGS;
    modify(target, port, IBV_QP_PKEY_INDEX | IBV_QP_PORT | access, "target to INIT");

    struct ibv_qp_attr path = {.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_4096, .ah_attr = vector};
    path.ah_attr.is_global = !makes("target-without-global-route");
    modify(target, path, IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU, "target to RTR");
    if (makes("target-to-rts")) {
        modify(target, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, 0, "target to RTS");
    }
    return target;
}

static struct ibv_qp *make_initiator(void) {
    struct ibv_qp_init_attr_ex wanted = {
        .qp_type = IBV_QPT_DRIVER,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
        .pd = domain,
        .send_cq = completions,
        .cap = {.max_send_wr = 1, .max_send_sge = 1, .max_recv_wr = makes("initiator-with-receive-queue")},
    };
    struct mlx5dv_qp_init_attr dc = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCI},
    };
    struct ibv_qp *initiator = mlx5dv_create_qp(context, &wanted, &dc);
    expect(initiator, "initiator's creation");

    struct ibv_qp_attr port = {.qp_state = IBV_QPS_INIT, .port_num = PORT};
    int access = makes("initiator-with-access-flags") ? IBV_QP_ACCESS_FLAGS : 0;
    modify(initiator, port, IBV_QP_PKEY_INDEX | IBV_QP_PORT | access, "initiator to INIT");

    if (!makes("initiator-skips-rtr")) {
        struct ibv_qp_attr path = {.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_4096, .ah_attr = vector};
        if (makes("other-mtu")) {
            path.path_mtu = IBV_MTU_1024;
        }
        int peer = makes("initiator-with-destination") ? IBV_QP_DEST_QPN : 0;
        modify(initiator, path, IBV_QP_PATH_MTU | IBV_QP_AV | peer, "initiator to RTR");
    }
    if (!makes("post-before-rts")) {
        struct ibv_qp_attr retries = {.qp_state = IBV_QPS_RTS, .timeout = 14, .retry_cnt = 6, .max_rd_atomic = 1};
        int sequence = makes("initiator-without-psn") ? 0 : IBV_QP_SQ_PSN;
        int mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC | sequence;
        modify(initiator, retries, mask, "initiator to RTS");
    }
    return initiator;
}

static struct ibv_mr *register_gpu_memory(uint64_t address) {
    int file;
    size_t exported = makes("export-part-of-a-page") ? BYTES - 1 : BYTES;
    expect(cuMemGetHandleForAddressRange(&file, address, exported, HANDLE_TYPE_DMA_BUF, 0) == 0, "export");
    uint64_t offset = makes("dma-buf-at-other-offset") ? 1 : 0;
    struct ibv_mr *region = ibv_reg_dmabuf_mr(domain, offset, BYTES - offset, address, file, REMOTE_ACCESS);
    expect(region, "registration");
    close(file);
    return region;
}

static void write_by_dc(struct ibv_mr *source, struct ibv_mr *window, uint64_t address) {
    struct ibv_qp *target = make_target();
    struct ibv_qp *initiator = make_initiator();
    struct ibv_ah *handle = ibv_create_ah(domain, &vector);
    struct ibv_qp_ex *request = ibv_qp_to_qp_ex(initiator);
    struct mlx5dv_qp_ex *mlx5 = mlx5dv_qp_ex_from_ibv_qp_ex(request);

    ibv_wr_start(request);
    request->wr_flags = IBV_SEND_SIGNALED;
    if (makes("address-before-operation")) {
        mlx5dv_wr_set_dc_addr(mlx5, handle, target->qp_num, DC_KEY);
    }
    ibv_wr_rdma_write(request, window->rkey, address);
    if (!makes("post-without-address")) {
        uint64_t key = makes("other-key") ? DC_KEY + 1 : DC_KEY;
        mlx5dv_wr_set_dc_addr(mlx5, handle, target->qp_num, key);
    }
    ibv_wr_set_sge(request, source->lkey, (uint64_t)source->addr, BYTES);
    expect(ibv_wr_complete(request) == 0, "post");

    struct ibv_wc completion;
    while (ibv_poll_cq(completions, 1, &completion) == 0) {
        usleep(100);
    }
    expect(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
    ibv_destroy_qp(initiator);
    ibv_destroy_qp(target);
    ibv_destroy_ah(handle);
}

static void move_bytes(void) {
    static char sent[BYTES];
    static char arrived[BYTES];
    // Each round sends other bytes, so that stale ones are noticed.
    memset(sent, sent[0] + 1, BYTES);
    struct ibv_mr *source = ibv_reg_mr(domain, sent, BYTES, 0);
    uint64_t address;
    expect(cuMemAlloc_v2(&address, BYTES) == 0, "allocation");
    if (makes("touch-gpu-memory")) {
        *(volatile char *)address = 1;
    }
    struct ibv_mr *window = register_gpu_memory(address);

    write_by_dc(source, window, address);
    uint64_t copy_start = makes("copy-past-the-end") ? address + 1 : address;
    expect(cuMemcpyDtoH_v2(arrived, copy_start, BYTES) == 0, "copy");
    expect(memcmp(sent, arrived, BYTES) == 0, "comparison");
    ibv_dereg_mr(window);
    ibv_dereg_mr(source);
    cuMemFree_v2(address);
}

static long count_entries(const char *path) {
    long count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) {
        count++;
    }
    closedir(folder);
    return count;
}

static long count_lines(const char *path) {
    long count = 0;
    FILE *file = fopen(path, "r");
    for (int letter; (letter = fgetc(file)) != EOF;) {
        if (letter == '\n') {
            count++;
        }
    }
    fclose(file);
    return count;
}

struct holdings {
    long files;
    long mappings;
    long heap_bytes;
};

// A queue pair that is left behind shows as the mappings of its queues, and a thread as that of its stack.
static struct holdings count_holdings(void) {
    return (struct holdings){
        .files = count_entries("/proc/self/fd"),
        .mappings = count_lines("/proc/self/maps"),
        .heap_bytes = mallinfo2().uordblks,
    };
}

static void print_leaks(void) {
    // The first rounds fill the C library's caches.
    for (int round = 0; round < ROUNDS; round++) {
        move_bytes();
    }
    struct holdings before = count_holdings();
    for (int round = 0; round < ROUNDS; round++) {
        move_bytes();
    }
    struct holdings after = count_holdings();
    printf("files %ld, mappings %ld, heap bytes %ld\n", after.files - before.files, after.mappings - before.mappings,
           after.heap_bytes - before.heap_bytes);
}

int main(int count, char **arguments) {
    mistake = count == 2 ? arguments[1] : "none";
    context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    domain = ibv_alloc_pd(context);
    completions = ibv_create_cq(context, 4, NULL, NULL, 0);
    receive_queue = ibv_create_srq(domain, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
    ibv_query_gid(context, PORT, GID_INDEX, &vector.grh.dgid);

    void *gpu_context;
    cuDevicePrimaryCtxRetain(&gpu_context, 0);
    cuCtxSetCurrent(makes("no-cuda-context") ? NULL : gpu_context);

    if (makes("leaks")) {
        print_leaks();
    } else {
        move_bytes();
        printf("moved\n");
    }
    return 0;
}
