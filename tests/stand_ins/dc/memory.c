// Registering memory of the CUDA stand-in, whose device pointers Soft-RoCE cannot pin.
#include <sys/mman.h>
#include <unistd.h>

#include "dc.h"

#define PAGE_BYTES 4096

static void trace_region(const char *kind, unsigned access) {
    const char *is_relaxed = access & IBV_ACCESS_RELAXED_ORDERING ? "true" : "false";
    trace("register", ", \"kind\": \"%s\", \"is_relaxed\": %s", kind, is_relaxed);
}

// This plays the part of nvidia_peermem, which gives the kernel the pages behind a device pointer.
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t bytes, uint64_t address, unsigned access) {
    void *(*peer_memory)(void *, size_t) = loaded_function("libcuda.so.1", "cuda_stand_in_peer_memory");
    void *pages = peer_memory ? peer_memory(start, bytes) : NULL;
    struct ibv_mr *region = REAL(ibv_reg_mr_iova2)(domain, pages ? pages : start, bytes, address, access);
    if (region) {
        trace_region(pages ? "peermem" : "host", access);
    }
    return region;
}

// The CUDA stand-in's dma-buf is a memfd, whose file position is where the exported range starts.
struct ibv_mr *ibv_reg_dmabuf_mr(
    struct ibv_pd *domain, uint64_t offset, size_t bytes, uint64_t address, int file, int access) {
    REQUIRE(offset % PAGE_BYTES == address % PAGE_BYTES, "offset and address lie alike in their pages", NULL);
    off_t start_in_file = lseek(file, 0, SEEK_CUR);
    char *pages = mmap(NULL, offset + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, start_in_file);
    if (pages == MAP_FAILED) {
        return NULL;
    }
    struct ibv_mr *region = REAL(ibv_reg_mr_iova2)(domain, pages + offset, bytes, address, access);
    // The region has pinned the pages, and needs no mapping.
    munmap(pages, offset + bytes);
    if (region) {
        trace_region("dma-buf", access);
    }
    return region;
}
