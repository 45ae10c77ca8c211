/* A client for Gusli's block devices. Link with -lkantele_gusli; the static library also needs -lpthread -ldl -lm. */
#ifndef KANTELE_GUSLI_H
#define KANTELE_GUSLI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Calls return 0, a count, or a negative errno value. This is the text of the calling thread's last failure. */
const char *kantele_last_error(void);

typedef struct kantele_device kantele_device;

enum kantele_event_kind {
	/* The request has ended, and its memory is yours again. */
	KANTELE_DONE = 0,
	/* It was cancelled or timed out while the device had it. Leave its memory alone until KANTELE_RELEASED. */
	KANTELE_ABANDONED = 1,
	KANTELE_RELEASED = 2,
};

struct kantele_event {
	void *context;
	/* 0, or -EINVAL, -EPERM, -EIO, -ENOTCONN, -ENOTSUP, -ETIMEDOUT, -ECANCELED, or what a local file gave. */
	int32_t status;
	uint32_t kind;
};

/* A submission fails with -EAGAIN at a limit, and does not wait. */
#define KANTELE_NO_WAIT 1u
/* Speak stock Gusli, and use no io_uring. */
#define KANTELE_NO_FAST_PATHS 2u

/* Zero chooses a field's default. */
struct kantele_options {
	uint32_t flags;
	uint32_t open_timeout_ms;      /* 10 s */
	uint32_t reconnect_timeout_ms; /* 60 s */
	uint32_t requests_max;         /* 4,096 */
	uint64_t bytes_max;            /* 4 GiB */
	uint64_t ranges_max;           /* 1,048,576 */
	/*
	 * With it, a thread of the library delivers the events, and any thread may use the device.
	 * Without it, kantele_poll delivers them, and one thread at a time may use the device.
	 */
	void (*callback)(const struct kantele_event *event);
};

/* Opens the device `id` of a Gusli config text. `options` may be NULL. */
int kantele_open(const char *config, const char *id, const struct kantele_options *options, kantele_device **device);
/* Free the memory of requests that were outstanding, and do not use it again. */
void kantele_close(kantele_device *device);
uint32_t kantele_block_bytes(const kantele_device *device);
uint64_t kantele_device_bytes(const kantele_device *device);

/* Zeroed memory for I/O, or NULL. With a NULL device it suits every device. Make few allocations, and large ones. */
void *kantele_alloc(const kantele_device *device, size_t bytes);
void kantele_free(void *memory);

enum kantele_operation { KANTELE_READ = 0, KANTELE_WRITE = 1, KANTELE_FLUSH = 2, KANTELE_UNMAP = 3 };

struct kantele_range {
	/* Anywhere inside an allocation. An unmap has one range, with no memory. */
	void *memory;
	uint64_t bytes;
	uint64_t offset;
};

/* It and its list of ranges are copied. */
struct kantele_request {
	uint32_t operation;
	/* 0 for none. */
	uint32_t timeout_ms;
	const struct kantele_range *ranges;
	size_t range_count;
	void *context;
};

/* After a 0, exactly one KANTELE_DONE or KANTELE_ABANDONED event follows. */
int kantele_submit(kantele_device *device, const struct kantele_request *request);
/* Fills in up to `count` events. It waits up to `timeout_ms` for the first, or with -1 while any request is outstanding. */
int kantele_poll(kantele_device *device, struct kantele_event *events, size_t count, int timeout_ms);
/*
 * Submits a request and waits for it. Its context must differ from those outstanding. After -EINPROGRESS it was given
 * up while the device had it, and KANTELE_RELEASED follows.
 */
int kantele_run(kantele_device *device, const struct kantele_request *request);
/* Ends every outstanding request that has this context, without waiting for the device. */
void kantele_cancel(kantele_device *device, void *context);

#ifdef __cplusplus
}
#endif

#endif
