/*
 * Calls of SPDK's that would hold a reactor for tens of milliseconds, and whose slow part a helper can do instead.
 */
#include "versions.h"

#include <sys/syscall.h>

static bool g_is_serving;

void kantele_note_serving(void)
{
	__atomic_store_n(&g_is_serving, true, __ATOMIC_RELAXED);
}

static void destroy_aio_context(void *context, size_t unused)
{
	(void)unused;
	syscall(SYS_io_destroy, context);
}

/*
 * Takes the place of libaio's function, which the aio bdev calls when a thread's last channel closes. No I/O is in
 * flight then, but the kernel still waits for every processor to pass through its scheduler.
 */
int io_destroy(void *context)
{
	if (!g_kantele_app->run_in_background(destroy_aio_context, context, 0)) {
		destroy_aio_context(context, 0);
	}
	return 0;
}

#if FALLBACK
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#define PAGE_BYTES (4UL << 10)
/* So much memory gets its pages in about 100 us. */
#define STEP_BYTES (128UL << 10)

void *__real_spdk_zmalloc(size_t bytes, size_t alignment, uint64_t *physical, int socket, uint32_t flags);
/* From DPDK, whose headers need not be installed. */
void *rte_zmalloc_socket(const char *type, size_t bytes, unsigned alignment, int socket);

/* Gives memory its pages without changing a byte, so it may be in use meanwhile, or free again. */
static void populate(void *start, size_t bytes)
{
	const uintptr_t end = (uintptr_t)start + bytes;

	for (uintptr_t step = (uintptr_t)start / PAGE_BYTES * PAGE_BYTES; step + STEP_BYTES <= end; step += STEP_BYTES) {
		/* Where this fails, a page comes at its first use. */
		if (madvise((void *)step, STEP_BYTES, MADV_POPULATE_WRITE) != 0) {
			return;
		}
		/* A helper may share its core with a reactor. */
		sched_yield();
	}
}

/* 20.07 writes zeros over memory that DPDK has cleared already, for up to a second for each GiB. Later releases do not. */
void *__wrap_spdk_zmalloc(size_t bytes, size_t alignment, uint64_t *physical, int socket, uint32_t flags)
{
	const bool is_serving = __atomic_load_n(&g_is_serving, __ATOMIC_RELAXED);

	if (!is_serving || bytes <= STEP_BYTES || physical != NULL) {
		return __real_spdk_zmalloc(bytes, alignment, physical, socket, flags);
	}
	void *start = rte_zmalloc_socket(NULL, bytes, alignment, socket);
	/* Huge pages are there from the start. */
	if (start != NULL && g_kantele_app->no_huge) {
		g_kantele_app->run_in_background(populate, start, bytes);
	}
	return start;
}
#endif
