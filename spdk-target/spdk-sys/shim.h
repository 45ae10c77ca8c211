/* One interface over SPDK 20.07 and current releases. Only the C files beside this one check the version. */
#pragma once

#include <spdk/stdinc.h>
#include <spdk/version.h>

#include <spdk/bdev.h>
#include <spdk/env.h>
#include <spdk/event.h>
#include <spdk/json.h>
#include <spdk/jsonrpc.h>
#include <spdk/log.h>
#include <spdk/rpc.h>
#include <spdk/thread.h>

#if SPDK_VERSION_MAJOR < 21
#define KANTELE_IS_FALLBACK 1
#define KANTELE_FLAG_PCI_ALLOWED "-W"
#else
#define KANTELE_IS_FALLBACK 0
#define KANTELE_FLAG_PCI_ALLOWED "-A"
#endif

/* Unless SPDK 26.01 or older was installed with its internal headers, nothing else declares these. */
void spdk_subsystem_init_next(int rc);
void spdk_subsystem_fini_next(void);

/* ---- app.c, background.c and log.c ---- */

/* One line of the log. SPDK would print the three strings one after the other. */
struct kantele_log_line {
	const char *time;
	const char *origin;
	const char *text;
	/* The level, as syslog numbers it. */
	int severity;
	bool is_debug;
	bool is_for_stderr;
	bool is_for_syslog;
};

/* How to run SPDK. It must outlive the application. */
struct kantele_app {
	/* Only flags that every version knows. */
	int argc;
	char **argv;
	bool no_huge;
	bool lock_cores;
	/* Called on the application thread after SIGINT or SIGTERM. */
	void (*on_shutdown)(void);
	/* Called after SPDK has replaced the handler of SIGBUS. */
	void (*on_sigbus_handler_changed)(void);
	/* Called for each line of the log, on any thread. */
	void (*on_log_line)(const struct kantele_log_line *line);
	/* Has a helper thread call `work` with these arguments. Returns false if no thread could be started. */
	bool (*run_in_background)(void (*work)(void *start, size_t bytes), void *start, size_t bytes);
};

enum kantele_app_result { KANTELE_APP_STOPPED, KANTELE_APP_BAD_FLAGS, KANTELE_APP_FAILED };

const char *kantele_spdk_version(void);
/* Says that the config has been applied, so that there may be clients to hold up. */
void kantele_note_serving(void);
/* Runs SPDK, and returns when the application has stopped. */
enum kantele_app_result kantele_app_run(const struct kantele_app *app);

/* Moves the RPC server to another socket. It only logs a failure. */
void kantele_rpc_move(const char *address);

/* Whether SPDK has an NVMe-oF transport, or threads that it did not start with. Only for the application thread. */
bool kantele_spdk_has_work(void);

/* ---- subsystem.c ---- */

/* One subsystem starts, and is saved, after another, and stops before it. Names must outlive the application. */
void kantele_subsystem_order(const char *later, const char *earlier);
void kantele_subsystem_add(const char *name, void (*init)(void), void (*fini)(void),
			   void (*write_config)(struct spdk_json_write_ctx *));

/* ---- thread.c ---- */

/* Makes an SPDK thread that stays on one core. */
struct spdk_thread *kantele_thread_create(const char *name, uint32_t core);
/* Keeps a scheduler from moving the current thread. */
void kantele_thread_bind(void);
/* Has a thread call a function. It aborts if SPDK's pool of messages is empty, and cannot fail otherwise. */
void kantele_thread_send(struct spdk_thread *thread, spdk_msg_fn function, void *argument);
/* The ticks that the current thread has been busy for. */
uint64_t kantele_thread_busy_ticks(void);

/* ---- bdev.c ---- */

/* Keeps everyone else from opening the bdev for writing. */
int kantele_bdev_claim(struct spdk_bdev_desc *descriptor);
void kantele_bdev_release(struct spdk_bdev_desc *descriptor);

/* Opens a bdev as for writing, even if a module has claimed it. Only for the application thread. */
int kantele_bdev_open_past_claim(const char *name, spdk_bdev_event_cb_t on_event, void *argument,
				 struct spdk_bdev_desc **descriptor);
/* Submits an I/O command of NVMe whose only argument is in dword 10. It returns zero or a negative errno. */
int kantele_nvme_command(struct spdk_bdev_desc *descriptor, struct spdk_io_channel *channel, uint8_t opcode,
			 uint32_t dword_10, void *data, size_t bytes, spdk_bdev_io_completion_cb done, void *argument);

/* Whether the NVMe bdev sends the flushes that it reports as done. */
bool kantele_nvme_sends_flushes(void);

/* How many I/Os all bdevs together can have. */
uint32_t kantele_bdev_io_pool_size(void);
/* Where a malloc bdev has its blocks, or 0. It is only good for kantele_prefetch. */
uint64_t kantele_malloc_bdev_address(struct spdk_bdev *bdev);
/* Has the processor fetch the first bytes at any address into its cache. */
void kantele_prefetch(uint64_t address);

/* ---- examine.c ---- */

/*
 * Has raid, lvol and gpt pass over the bdevs for which is_shielded returns true.
 * If before_raid returns true, the raid module examines that bdev only in kantele_raid_examine.
 */
void kantele_examine_hook(bool (*is_shielded)(const char *name), bool (*before_raid)(const char *name));
void kantele_raid_examine(struct spdk_bdev *bdev);

/* ---- memory.c ---- */

/* Registers as much of the start of ordinary memory as is safe for DMA, and returns how much. Any thread may call it. */
size_t kantele_memory_register(void *start, size_t bytes);
void kantele_memory_unregister(void *start, size_t bytes);

/* ---- object_bdev.c ---- */

#define KANTELE_OBJECT_PRODUCT "Object disk"

/* One read from an object bdev. The fields from `unfinished` on start out zero. */
struct kantele_read {
	/* What open_channel has returned on this thread. */
	void *channel;
	const struct iovec *vectors;
	int vector_count;
	uint64_t offset;
	uint64_t bytes;
	uint32_t unfinished;
	bool failed;
	bool needs_copy;
};

struct kantele_bdev_callbacks {
	/* Makes the state of one thread's channel, or returns NULL. */
	void *(*open_channel)(void *context);
	void (*close_channel)(void *channel);
	/* Starts a read, which kantele_read_complete ends. */
	void (*read)(struct kantele_read *read);
	/* Writes the bdev's description, as one JSON value. */
	void (*describe)(void *context, struct spdk_json_write_ctx *writer);
	/* The last call, on any SPDK thread. It comes even if the registration has failed. */
	void (*destroyed)(void *context);
};

void kantele_object_module_add(void);
/* Registers a bdev, whose callbacks get the context. It returns zero or a negative errno. */
int kantele_object_register(const char *name, uint32_t block_bytes, uint64_t blocks,
			    const struct kantele_bdev_callbacks *callbacks, void *context);
void kantele_object_unregister(const char *name);
/* Completes a struct kantele_read, on that read's thread. It has the type of a message between threads. */
void kantele_read_complete(void *read);
