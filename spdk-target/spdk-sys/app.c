/*
 * Running SPDK's application framework, and what has to be changed in SPDK before it starts.
 *
 * The __wrap_ functions replace SPDK 20.07's own at link time; build/link.rs lists them. They must stay in a file that
 * the program refers to, or the linker would not take them from the shim's archive.
 */
#include "versions.h"

#include <spdk/cpuset.h>
#include <spdk/nvme.h>
#include <spdk/nvmf.h>
#include <spdk/util.h>

#if FALLBACK
#include <spdk_internal/event.h>
#else
#include <spdk/accel.h>
#include <spdk/init.h>
#include <spdk/module/bdev/nvme.h>
#endif

const struct kantele_app *g_kantele_app;
/* Until the start, no number of threads counts as more than this. */
static uint32_t g_threads_at_start = UINT32_MAX;

#if FALLBACK
int __real_rte_eal_init(int argc, char **argv);
int __real_sigaction(int number, const struct sigaction *action, struct sigaction *old);
union spdk_nvme_csts_register __real_spdk_nvme_ctrlr_get_regs_csts(struct spdk_nvme_ctrlr *controller);

/* 20.07 has no --no-huge, and always passes DPDK a flag that cannot go with it. */
int __wrap_rte_eal_init(int argc, char **argv)
{
	if (!g_kantele_app->no_huge) {
		return __real_rte_eal_init(argc, argv);
	}
	/* With room for two more flags and the closing NULL. */
	char *kept[argc + 3];
	int count = 0;
	for (int i = 0; i < argc; i++) {
		bool needs_huge_pages = strcmp(argv[i], "--match-allocations") == 0;
		bool is_replaced = strncmp(argv[i], "--iova-mode", strlen("--iova-mode")) == 0;

		if (!needs_huge_pages && !is_replaced) {
			kept[count++] = argv[i];
		}
	}
	kept[count++] = "--no-huge";
	kept[count++] = "--iova-mode=va";
	kept[count] = NULL;
	return __real_rte_eal_init(count, kept);
}

/* 20.07 cannot bind a thread to its core, and ours keep their state in that core's thread-local storage. */
int __wrap_spdk_thread_set_cpumask(struct spdk_cpuset *cores)
{
	(void)cores;
	return -ENOTSUP;
}

/* 20.07 asks a shelf for its status whenever it describes a bdev, and blocks the reactor until it has the answer. */
union spdk_nvme_csts_register __wrap_spdk_nvme_ctrlr_get_regs_csts(struct spdk_nvme_ctrlr *controller)
{
	if (spdk_nvme_ctrlr_get_transport_id(controller)->trtype == SPDK_NVME_TRANSPORT_PCIE) {
		return __real_spdk_nvme_ctrlr_get_regs_csts(controller);
	}
	return (union spdk_nvme_csts_register){.bits.rdy = !spdk_nvme_ctrlr_is_failed(controller)};
}

/* 20.07 installs its SIGBUS handler at the first PCIe attach, which an RPC can cause at any time. */
int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	int result = __real_sigaction(number, action, old);
	if (number == SIGBUS && action != NULL && g_kantele_app != NULL) {
		g_kantele_app->on_sigbus_handler_changed();
	}
	return result;
}
#endif

const char *kantele_spdk_version(void)
{
	return SPDK_VERSION_STRING;
}

static void on_started(void *unused)
{
	(void)unused;
	g_threads_at_start = spdk_thread_get_count();
}

#if !FALLBACK
/*
 * Each reactor has up to two threads, and each thread fills two caches from the iobuf pools. An NVMe-oF transport takes
 * half of each pool for its own. So the caches together get a quarter, however many reactors there are.
 */
static void share_out_buffers(void)
{
	const uint64_t threads_per_reactor = 2;
	const uint64_t caches_per_thread = 2;
	const uint64_t caches = spdk_env_get_core_count() * threads_per_reactor * caches_per_thread;
	const uint64_t shares = 4 * caches;
	struct spdk_iobuf_opts pools = {0};
	struct spdk_bdev_opts bdev = {0};
	struct spdk_accel_opts accel = {0};

	spdk_iobuf_get_opts(&pools, sizeof(pools));
	spdk_bdev_get_opts(&bdev, sizeof(bdev));
	spdk_accel_get_opts(&accel, sizeof(accel));
	bdev.iobuf_small_cache_size = spdk_min(bdev.iobuf_small_cache_size, pools.small_pool_count / shares);
	bdev.iobuf_large_cache_size = spdk_min(bdev.iobuf_large_cache_size, pools.large_pool_count / shares);
	accel.small_cache_size = spdk_min(accel.small_cache_size, pools.small_pool_count / shares);
	accel.large_cache_size = spdk_min(accel.large_cache_size, pools.large_pool_count / shares);

	int result = spdk_bdev_set_opts(&bdev);
	if (result == 0) {
		result = spdk_accel_set_opts(&accel);
	}
	spdk_subsystem_init_next(result == 0 ? 0 : -1);
}

/* Has NVMe bdevs send their flushes, and has the buffers shared out before anyone takes some. */
static void change_defaults(void)
{
	struct spdk_bdev_nvme_opts nvme = {0};

	spdk_bdev_nvme_get_opts(&nvme, sizeof(nvme));
	nvme.enable_flush = true;
	/* If this fails, a store on a drive with a cache warns of it. */
	spdk_bdev_nvme_set_opts(&nvme);
	kantele_subsystem_add("buffer_shares", share_out_buffers, NULL, NULL);
	kantele_subsystem_order("iobuf", "buffer_shares");
}
#endif

enum kantele_app_result kantele_app_run(const struct kantele_app *app)
{
	struct spdk_app_opts options = {0};

	g_kantele_app = app;
#if FALLBACK
	spdk_app_opts_init(&options);
#else
	spdk_app_opts_init(&options, sizeof(options));
	options.no_huge = app->no_huge;
	options.disable_cpumask_locks = !app->lock_cores;
	change_defaults();
#endif
	options.name = "kantele";
	options.log = kantele_log;
	options.shutdown_cb = app->on_shutdown;

	/* We add no flags. 20.07 needs an empty string for that, and current releases take NULL. */
	const char *own_flags = FALLBACK ? "" : NULL;
	int parsed = spdk_app_parse_args(app->argc, app->argv, &options, own_flags, NULL, NULL, NULL);
	if (parsed != SPDK_APP_PARSE_ARGS_SUCCESS) {
		return KANTELE_APP_BAD_FLAGS;
	}
	/* After a failed start there is nothing that spdk_app_fini could safely take down. */
	if (spdk_app_start(&options, on_started, NULL) != 0) {
		return KANTELE_APP_FAILED;
	}
	spdk_app_fini();
	return KANTELE_APP_STOPPED;
}

void kantele_rpc_move(const char *address)
{
	spdk_rpc_finish();
#if FALLBACK
	spdk_rpc_initialize(address);
	spdk_rpc_set_state(SPDK_RPC_RUNTIME);
#else
	spdk_rpc_initialize(address, NULL);
#endif
}

bool kantele_spdk_has_work(void)
{
	struct spdk_nvmf_tgt *target = spdk_nvmf_get_first_tgt();

	if (target != NULL && spdk_nvmf_transport_get_first(target) != NULL) {
		return true;
	}
	return spdk_thread_get_count() > g_threads_at_start;
}
