// Getting between a program and rdma-core.
//
// Kantele and NVIDIA's libraries look their calls up in the handle of a library, which passes a preload by. So dlsym
// itself is replaced.
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "dc.h"

// verbs.h hides the exported function behind a macro.
#undef ibv_query_port

#define OURS(function) {#function, function}

static const struct {
    const char *name;
    void *function;
} REPLACED[] = {
    OURS(mlx5dv_is_supported),
    OURS(mlx5dv_query_device),
    OURS(mlx5dv_create_qp),
    OURS(mlx5dv_qp_ex_from_ibv_qp_ex),
    OURS(ibv_qp_to_qp_ex),
    OURS(ibv_modify_qp),
    OURS(ibv_destroy_qp),
    OURS(ibv_create_ah),
    OURS(ibv_destroy_ah),
    OURS(ibv_query_port),
    OURS(_ibv_query_gid_table),
    OURS(ibv_reg_mr_iova2),
    OURS(ibv_reg_dmabuf_mr),
};

typedef void *lookup(void *handle, const char *name);

// The C library's own dlsym.
static lookup *real_dlsym(void) {
    static lookup *_Atomic found;
    if (!found) {
        found = (lookup *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    }
    return found;
}

void *loaded_function(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
    if (!handle) {
        return NULL;
    }
    void *function = real_dlsym()(handle, name);
    dlclose(handle);
    return function;
}

void *real_function(const char *name) {
    // This library links libibverbs, which therefore stays loaded.
    static void *_Atomic verbs;
    if (!verbs) {
        verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    }
    return real_dlsym()(verbs, name);
}

// The stand-in's function of this name, or NULL.
static void *replacement_of(const char *name) {
    for (size_t index = 0; index < sizeof REPLACED / sizeof *REPLACED; index++) {
        if (strcmp(name, REPLACED[index].name) == 0) {
            return REPLACED[index].function;
        }
    }
    return NULL;
}

void *dlsym(void *handle, const char *name) {
    // A lookup without a library finds a preload by itself. AddressSanitizer makes one before its strcmp works.
    bool in_a_library = handle != RTLD_DEFAULT && handle != RTLD_NEXT;
    void *ours = in_a_library ? replacement_of(name) : NULL;
    if (ours) {
        return ours;
    }
    // With optimisation this is a jump, so that RTLD_NEXT still means "behind the caller".
    return real_dlsym()(handle, name);
}
