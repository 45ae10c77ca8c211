// A stand-in for CUDA's driver, libcuda.so.1, with one GPU.
//
// As on a real one, the processor faults on a device pointer, and most calls need a current context. An allocation's
// bytes are in a memfd, through which the DC stand-in lets Soft-RoCE reach them.
//
//   CUDA_STAND_IN_REACH     how a NIC reaches the GPU: dma-buf (the default), peermem, or none
//   CUDA_STAND_IN_MANAGED   if it is set, all memory counts as managed
//
// Invariants:
// - The list of allocations is read and changed only under its lock.
// - An allocation's device pointers lie in a mapping that faults, so only `contents` reaches its bytes.
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

// CUDA's own numbers.
enum result { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };
#define DRIVER_VERSION 13000
#define HANDLE_TYPE_DMA_BUF 1
#define ATTRIBUTE_SYNC_MEMOPS 6
#define ATTRIBUTE_IS_MANAGED 8

#define HOST_PAGE_BYTES 4096
#define GPU_PAGE_BYTES (2ul << 20)

struct allocation {
    // The device pointer. It is inside `reserved`, at the start of a page of the GPU.
    uint64_t address;
    size_t bytes;
    // Addresses that fault, with room to align.
    void *reserved;
    // The memfd that holds the bytes, and its mapping.
    int file;
    char *contents;
    bool has_sync_memops;
    LIST_ENTRY(allocation) others;
};

static LIST_HEAD(, allocation) allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;
static char primary_context;
static __thread void *current_context;

static bool is_reached_by(const char *way) {
    const char *chosen = getenv("CUDA_STAND_IN_REACH");
    if (!chosen) {
        chosen = "dma-buf";
    }
    return strcmp(chosen, way) == 0;
}

// The allocation that holds the whole span, or NULL.
static struct allocation *find(uint64_t address, size_t bytes) {
    struct allocation *found;
    pthread_mutex_lock(&allocations_lock);
    LIST_FOREACH(found, &allocations, others) {
        if (address >= found->address && address + bytes <= found->address + found->bytes) {
            break;
        }
    }
    pthread_mutex_unlock(&allocations_lock);
    return found;
}

// Finds the span's allocation for a call that needs a current context.
static enum result find_in_context(uint64_t address, size_t bytes, struct allocation **found) {
    if (!current_context) {
        return INVALID_CONTEXT;
    }
    *found = find(address, bytes);
    return *found ? SUCCESS : INVALID_VALUE;
}

static char *contents_at(const struct allocation *allocation, uint64_t address) {
    assert(address >= allocation->address && address <= allocation->address + allocation->bytes);
    return allocation->contents + (address - allocation->address);
}

static enum result needs_context(void) {
    return current_context ? SUCCESS : INVALID_CONTEXT;
}

// The driver, and its device.

enum result cuInit(unsigned flags) {
    return SUCCESS;
}

enum result cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return SUCCESS;
}

enum result cuGetErrorName(enum result error, const char **name) {
    *name = "CUDA_ERROR_OF_THE_STAND_IN";
    return SUCCESS;
}

enum result cuGetErrorString(enum result error, const char **text) {
    *text = error == NOT_SUPPORTED ? "operation not supported" : "refused by the stand-in";
    return SUCCESS;
}

enum result cuDeviceGetCount(int *count) {
    *count = 1;
    return SUCCESS;
}

enum result cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal == 0 ? SUCCESS : INVALID_VALUE;
}

enum result cuDeviceGetName(char *name, int room, int device) {
    snprintf(name, room, "stand-in");
    return SUCCESS;
}

// The device has every feature that is asked about.
enum result cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 1;
    return SUCCESS;
}

// Contexts. All work is done by the time its call returns.

enum result cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &primary_context;
    return SUCCESS;
}

enum result cuDevicePrimaryCtxRelease_v2(int device) {
    return SUCCESS;
}

enum result cuCtxGetCurrent(void **context) {
    *context = current_context;
    return SUCCESS;
}

enum result cuCtxSetCurrent(void *context) {
    current_context = context;
    return SUCCESS;
}

enum result cuCtxSynchronize(void) {
    return needs_context();
}

enum result cuStreamSynchronize(void *stream) {
    return needs_context();
}

// Memory.

static void release(struct allocation *allocation) {
    munmap(allocation->contents, allocation->bytes);
    munmap(allocation->reserved, allocation->bytes + GPU_PAGE_BYTES);
    close(allocation->file);
    free(allocation);
}

enum result cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    if (!current_context) {
        return INVALID_CONTEXT;
    }
    struct allocation *new = calloc(1, sizeof *new);
    new->bytes = bytes;
    new->file = memfd_create("gpu", MFD_CLOEXEC);
    new->contents = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, new->file, 0);
    new->reserved = mmap(NULL, bytes + GPU_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (new->contents == MAP_FAILED || new->reserved == MAP_FAILED || ftruncate(new->file, bytes) != 0) {
        release(new);
        return OUT_OF_MEMORY;
    }
    new->address = ((uint64_t)new->reserved + GPU_PAGE_BYTES - 1) / GPU_PAGE_BYTES * GPU_PAGE_BYTES;

    pthread_mutex_lock(&allocations_lock);
    LIST_INSERT_HEAD(&allocations, new, others);
    pthread_mutex_unlock(&allocations_lock);
    *address = new->address;
    return SUCCESS;
}

enum result cuMemFree_v2(uint64_t address) {
    struct allocation *allocation;
    enum result result = find_in_context(address, 1, &allocation);
    if (result == SUCCESS) {
        pthread_mutex_lock(&allocations_lock);
        LIST_REMOVE(allocation, others);
        pthread_mutex_unlock(&allocations_lock);
        release(allocation);
    }
    return result;
}

enum result cuMemsetD8_v2(uint64_t target, unsigned char value, size_t bytes) {
    struct allocation *allocation;
    enum result result = find_in_context(target, bytes, &allocation);
    if (result == SUCCESS) {
        memset(contents_at(allocation, target), value, bytes);
    }
    return result;
}

enum result cuMemcpyHtoD_v2(uint64_t target, const void *source, size_t bytes) {
    struct allocation *allocation;
    enum result result = find_in_context(target, bytes, &allocation);
    if (result == SUCCESS) {
        memcpy(contents_at(allocation, target), source, bytes);
    }
    return result;
}

enum result cuMemcpyDtoH_v2(void *target, uint64_t source, size_t bytes) {
    struct allocation *allocation;
    enum result result = find_in_context(source, bytes, &allocation);
    if (result == SUCCESS) {
        memcpy(target, contents_at(allocation, source), bytes);
    }
    return result;
}

enum result cuMemHostRegister_v2(void *start, size_t bytes, unsigned flags) {
    return needs_context();
}

enum result cuMemHostUnregister(void *start) {
    return needs_context();
}

// How a NIC reaches it.

enum result cuPointerGetAttribute(unsigned *value, int attribute, uint64_t address) {
    if (attribute != ATTRIBUTE_IS_MANAGED) {
        return INVALID_VALUE;
    }
    struct allocation *allocation;
    *value = getenv("CUDA_STAND_IN_MANAGED") != NULL;
    return find_in_context(address, 1, &allocation);
}

enum result cuPointerSetAttribute(const unsigned *value, int attribute, uint64_t address) {
    if (attribute != ATTRIBUTE_SYNC_MEMOPS) {
        return INVALID_VALUE;
    }
    struct allocation *allocation;
    enum result result = find_in_context(address, 1, &allocation);
    if (result == SUCCESS) {
        allocation->has_sync_memops = *value;
    }
    return result;
}

// The "dma-buf" is the memfd, opened anew, with its file position at the start of the range.
enum result cuMemGetHandleForAddressRange(int *file, uint64_t address, size_t bytes, int type, uint64_t flags) {
    if (!is_reached_by("dma-buf")) {
        return NOT_SUPPORTED;
    }
    if (type != HANDLE_TYPE_DMA_BUF || address % HOST_PAGE_BYTES || bytes % HOST_PAGE_BYTES) {
        return INVALID_VALUE;
    }
    struct allocation *allocation;
    enum result result = find_in_context(address, bytes, &allocation);
    if (result == SUCCESS) {
        char path[32];
        snprintf(path, sizeof path, "/proc/self/fd/%d", allocation->file);
        *file = open(path, O_RDWR | O_CLOEXEC);
        lseek(*file, address - allocation->address, SEEK_SET);
    }
    return result;
}

// For the DC stand-in: the pages behind a device pointer, or NULL. It insists on SYNC_MEMOPS, without which a real
// GPU would be reached too, and would show stale bytes now and then.
void *cuda_stand_in_peer_memory(void *start, size_t bytes) {
    struct allocation *allocation = find((uint64_t)start, bytes);
    bool is_reached = allocation && allocation->has_sync_memops && is_reached_by("peermem");
    return is_reached ? contents_at(allocation, (uint64_t)start) : NULL;
}
