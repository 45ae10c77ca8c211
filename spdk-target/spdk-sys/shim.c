#include "versions.h"

#include <spdk/bdev_module.h>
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

#if !FALLBACK && VERSION < 2605
/* These are exported, but their header is not installed. */
struct spdk_subsystem {
	const char *name;
	void (*init)(void);
	void (*fini)(void);
	void (*write_config_json)(struct spdk_json_write_ctx *w);
	TAILQ_ENTRY(spdk_subsystem) tailq;
};
struct spdk_subsystem_depend {
	const char *name;
	const char *depends_on;
	TAILQ_ENTRY(spdk_subsystem_depend) tailq;
};
void spdk_add_subsystem(struct spdk_subsystem *subsystem);
void spdk_add_subsystem_depend(struct spdk_subsystem_depend *depend);
#endif

const struct kantele_app *g_kantele_app;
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
	char *kept[argc + 3];
	int count = 0;
	for (int i = 0; i < argc; i++) {
		if (strcmp(argv[i], "--match-allocations") != 0 && strncmp(argv[i], "--iova-mode", 11) != 0) {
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

static void started(void *unused)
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
	uint64_t shares = 4 * 2 * 2 * spdk_env_get_core_count();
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
	spdk_subsystem_init_next(spdk_bdev_set_opts(&bdev) || spdk_accel_set_opts(&accel) ? -1 : 0);
}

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
	if (spdk_app_parse_args(app->argc, app->argv, &options, FALLBACK ? "" : NULL, NULL, NULL, NULL) != SPDK_APP_PARSE_ARGS_SUCCESS) {
		return KANTELE_APP_BAD_FLAGS;
	}
	/* After a failed start there is nothing that spdk_app_fini could safely take down. */
	if (spdk_app_start(&options, started, NULL) != 0) {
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

void kantele_subsystem_add(const char *name, void (*init)(void), void (*fini)(void),
			   void (*write_config)(struct spdk_json_write_ctx *))
{
	struct spdk_subsystem *subsystem = calloc(1, sizeof(*subsystem));

	if (subsystem == NULL) {
		abort();
	}
	*subsystem = (struct spdk_subsystem){.name = name, .init = init, .fini = fini, .write_config_json = write_config};
	spdk_add_subsystem(subsystem);
}

void kantele_subsystem_order(const char *later, const char *earlier)
{
	struct spdk_subsystem_depend *dependency = calloc(1, sizeof(*dependency));

	if (dependency == NULL) {
		abort();
	}
	*dependency = (struct spdk_subsystem_depend){.name = later, .depends_on = earlier};
	spdk_add_subsystem_depend(dependency);
}

struct spdk_thread *kantele_thread_create(const char *name, uint32_t core)
{
	struct spdk_cpuset cores;

	spdk_cpuset_zero(&cores);
	spdk_cpuset_set_cpu(&cores, core, true);
	return spdk_thread_create(name, &cores);
}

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

int kantele_bdev_claim(struct spdk_bdev_desc *descriptor)
{
	static struct spdk_bdev_module claimant = {.name = "s3 store"};

	return spdk_bdev_module_claim_bdev(spdk_bdev_desc_get_bdev(descriptor), descriptor, &claimant);
}

void kantele_bdev_release(struct spdk_bdev_desc *descriptor)
{
	spdk_bdev_module_release_bdev(spdk_bdev_desc_get_bdev(descriptor));
}

/* SPDK sends NVMe commands only through a descriptor for writing, and split, raid and lvol pass none on. */
int kantele_bdev_open_past_claim(const char *name, spdk_bdev_event_cb_t on_event, void *argument,
				 struct spdk_bdev_desc **descriptor)
{
	struct spdk_bdev *bdev = spdk_bdev_get_by_name(name);

	if (bdev == NULL) {
		return -ENODEV;
	}
#if FALLBACK
	__auto_type claim = &bdev->internal.claim_module;
#else
	__auto_type claim = &bdev->internal.claim_type;
#endif
	__auto_type saved = *claim;
	*claim = 0;
	int result = spdk_bdev_open_ext(name, true, on_event, argument, descriptor);
	*claim = saved;
	return result;
}

int kantele_nvme_command(struct spdk_bdev_desc *descriptor, struct spdk_io_channel *channel, uint8_t opcode,
			 uint32_t dword_10, void *data, size_t bytes, spdk_bdev_io_completion_cb done, void *argument)
{
	struct spdk_nvme_cmd command = {.opc = opcode, .cdw10 = dword_10};

	return spdk_bdev_nvme_io_passthru(descriptor, channel, &command, data, bytes, done, argument);
}

bool kantele_nvme_sends_flushes(void)
{
#if FALLBACK
	return false;
#else
	struct spdk_bdev_nvme_opts options = {0};

	spdk_bdev_nvme_get_opts(&options, sizeof(options));
	return options.enable_flush;
#endif
}

bool kantele_spdk_has_work(void)
{
	struct spdk_nvmf_tgt *target = spdk_nvmf_get_first_tgt();

	return (target != NULL && spdk_nvmf_transport_get_first(target) != NULL) ||
	       spdk_thread_get_count() > g_threads_at_start;
}

uint32_t kantele_bdev_io_pool_size(void)
{
	struct spdk_bdev_opts options = {0};

#if FALLBACK
	spdk_bdev_get_opts(&options);
#else
	spdk_bdev_get_opts(&options, sizeof(options));
#endif
	return options.bdev_io_pool_size;
}
