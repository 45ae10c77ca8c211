/* SPDK's threads, as the workers need them. */
#include "versions.h"

#include <spdk/cpuset.h>

struct spdk_thread *kantele_thread_create(const char *name, uint32_t core)
{
	struct spdk_cpuset cores;

	spdk_cpuset_zero(&cores);
	spdk_cpuset_set_cpu(&cores, core, true);
	return spdk_thread_create(name, &cores);
}

/* On 20.07, app.c refuses every move instead. */
void kantele_thread_bind(void)
{
#if !FALLBACK
	spdk_thread_bind(spdk_get_thread(), true);
#endif
}

void kantele_thread_send(struct spdk_thread *thread, spdk_msg_fn function, void *argument)
{
#if FALLBACK
	if (spdk_thread_send_msg(thread, function, argument) != 0) {
		abort();
	}
#else
	spdk_thread_send_msg(thread, function, argument);
#endif
}

uint64_t kantele_thread_busy_ticks(void)
{
	struct spdk_thread_stats stats = {0};

	spdk_thread_get_stats(&stats);
	return stats.busy_tsc;
}
