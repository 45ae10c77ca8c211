/* One interface over SPDK 20.07 and current releases. No other file checks the version. */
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

/* SPDK would print the three strings one after the other. */
struct kantele_log_line {
	const char *time;
	const char *origin;
	const char *text;
	/* As syslog has it. */
	int severity;
	bool is_debug;
	bool is_for_stderr;
	bool is_for_syslog;
};

struct kantele_app {
	/* Only flags that every version knows. */
	int argc;
	char **argv;
	bool no_huge;
	bool lock_cores;
	void (*on_shutdown)(void);
	/* Called after SPDK has replaced the handler of SIGBUS. */
	void (*on_sigbus_handler_changed)(void);
	/* Called on any thread. */
	void (*on_log_line)(const struct kantele_log_line *line);
};

enum kantele_app_result { KANTELE_APP_STOPPED, KANTELE_APP_BAD_FLAGS, KANTELE_APP_FAILED };

const char *kantele_spdk_version(void);
/* Returns when the application has stopped. */
enum kantele_app_result kantele_app_run(const struct kantele_app *app);

/* Moves the RPC server to another socket. It only logs a failure. */
void kantele_rpc_move(const char *address);

/* One subsystem starts, and is saved, after another, and stops before it. Names must outlive the application. */
void kantele_subsystem_order(const char *later, const char *earlier);
void kantele_subsystem_add(const char *name, void (*init)(void), void (*fini)(void),
			   void (*write_config)(struct spdk_json_write_ctx *));

/* A thread that stays on one core. */
struct spdk_thread *kantele_thread_create(const char *name, uint32_t core);
/* Keeps a scheduler from moving the current thread. */
void kantele_thread_bind(void);
/* Cannot fail short of SPDK's message pool being empty, and then aborts. */
void kantele_thread_send(struct spdk_thread *thread, spdk_msg_fn function, void *argument);
/* The ticks that the current thread has been busy for. */
uint64_t kantele_thread_busy_ticks(void);

/* Keeps everyone else from opening the bdev for writing. */
int kantele_bdev_claim(struct spdk_bdev_desc *descriptor);
void kantele_bdev_release(struct spdk_bdev_desc *descriptor);

/* Opens a bdev as for writing, even if a module has claimed it. Only for the application thread. */
int kantele_bdev_open_past_claim(const char *name, spdk_bdev_event_cb_t on_event, void *argument,
				 struct spdk_bdev_desc **descriptor);
int kantele_nvme_command(struct spdk_bdev_desc *descriptor, struct spdk_io_channel *channel, uint8_t opcode,
			 uint32_t dword_10, void *data, size_t bytes, spdk_bdev_io_completion_cb done, void *argument);

/* If before_raid returns true, the raid module examines that bdev only in kantele_raid_examine. */
void kantele_examine_hook(bool (*is_shielded)(const char *name), bool (*before_raid)(const char *name));
void kantele_raid_examine(struct spdk_bdev *bdev);

/* Registers as much of the start of ordinary memory as is safe for DMA, and returns how much. Any thread may call it. */
size_t kantele_memory_register(void *start, size_t bytes);
void kantele_memory_unregister(void *start, size_t bytes);

/* Whether the NVMe bdev sends the flushes that it reports as done. */
bool kantele_nvme_sends_flushes(void);

/* How many I/Os all bdevs together can have. */
uint32_t kantele_bdev_io_pool_size(void);

/* Whether SPDK has an NVMe-oF transport, or threads that it did not start with. Only for the application thread. */
bool kantele_spdk_has_work(void);

#define KANTELE_OBJECT_PRODUCT "Object disk"

/* One read from an object bdev. The fields from `unfinished` on start out zero. */
struct kantele_read {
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
	/* Returns NULL if it fails. */
	void *(*open_channel)(void *context);
	void (*close_channel)(void *channel);
	void (*read)(struct kantele_read *read);
	/* Writes one value. */
	void (*describe)(void *context, struct spdk_json_write_ctx *writer);
	/* The last call, on any SPDK thread. It comes even if the registration has failed. */
	void (*destroyed)(void *context);
};

void kantele_object_module_add(void);
int kantele_object_register(const char *name, uint32_t block_bytes, uint64_t blocks,
			    const struct kantele_bdev_callbacks *callbacks, void *context);
void kantele_object_unregister(const char *name);
/* Takes a struct kantele_read, on that read's thread. */
void kantele_read_complete(void *read);
