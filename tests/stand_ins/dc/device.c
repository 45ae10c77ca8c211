// What makes Soft-RoCE's device look like a ConnectX, and its address handles.
#include <stdlib.h>

#include "dc.h"

// verbs.h hides the exported function behind a macro.
#undef ibv_query_port

// Soft-RoCE has one partition key. The others that are claimed here work for DC alone.
#define PKEYS 128

bool mlx5dv_is_supported(struct ibv_device *device) {
    return true;
}

int mlx5dv_query_device(struct ibv_context *context, struct mlx5dv_context *capabilities) {
    capabilities->comp_mask = 0;
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attributes) {
    trace("query_port", "%s", "");
    int result = REAL(ibv_query_port)(context, port, attributes);
    // The older structure is a prefix of the newer.
    ((struct ibv_port_attr *)attributes)->pkey_tbl_len = PKEYS;
    return result;
}

ssize_t _ibv_query_gid_table(
    struct ibv_context *context, struct ibv_gid_entry *entries, size_t count, uint32_t flags, size_t entry_bytes) {
    trace("query_gid_table", "%s", "");
    return REAL(_ibv_query_gid_table)(context, entries, count, flags, entry_bytes);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *vector) {
    trace("create_ah", ", \"flow_label\": %u", vector->grh.flow_label);
    // A real handle is made for the sake of the kernel's checks, and of its look-up of the neighbour.
    struct ibv_ah *real = REAL(ibv_create_ah)(domain, vector);
    if (!real) {
        return NULL;
    }
    REAL(ibv_destroy_ah)(real);

    struct address_handle *handle = calloc(1, sizeof *handle);
    handle->verbs = (struct ibv_ah){.context = domain->context, .pd = domain};
    handle->vector = *vector;
    return &handle->verbs;
}

int ibv_destroy_ah(struct ibv_ah *handle) {
    free(handle);
    return 0;
}
