/* A client for Gusli's block devices. Link with -lkantele_gusli; the static library also needs -lpthread -ldl -lm. */
#ifndef KANTELE_GUSLI_H
#define KANTELE_GUSLI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Calls return 0, a count, or a negative errno value. */

/* The text of the calling thread's last failure. It is valid until that thread's next failure. */
const char *kantele_last_error(void);

/* An open device. It cannot be used across a fork. */
typedef struct kantele_device kantele_device;

enum kantele_event_kind {
	/* The request has ended, and its memory is yours again. */
	KANTELE_DONE = 0,
	/* The request was cancelled or timed out while the device had it. Leave its memory alone until KANTELE_RELEASED. */
	KANTELE_ABANDONED = 1,
	/* The device is done with a request that was abandoned, and its memory is yours again. */
	KANTELE_RELEASED = 2,
};

/* News of a request. */
struct kantele_event {
	/* The request's context. */
	void *context;
	/* 0, or -EINVAL, -EPERM, -EIO, -ENOTCONN, -ENOTSUP, -ETIMEDOUT, -ECANCELED, or what a local file gave. */
	int32_t status;
	/* An enum kantele_event_kind. */
	uint32_t kind;
};

/* A submission fails with -EAGAIN at a limit, and does not wait. */
#define KANTELE_NO_WAIT 1u
/* Speak stock Gusli, and use no io_uring. */
#define KANTELE_NO_FAST_PATHS 2u

/* Zero chooses a field's default. */
struct kantele_options {
	/* KANTELE_NO_WAIT and KANTELE_NO_FAST_PATHS. */
	uint32_t flags;
	/* How long opening may take, and each attempt to reconnect. The default is 10 s. */
	uint32_t open_timeout_ms;
	/* How long requests wait for a server that has gone. The default is 60 s. */
	uint32_t reconnect_timeout_ms;
	/* The limits on what is outstanding. The defaults are 4,096 requests, 4 GiB and 1,048,576 ranges. */
	uint32_t requests_max;
	uint64_t bytes_max;
	uint64_t ranges_max;
	/*
	 * With a callback, a thread of the library delivers the events, and any thread may use the device.
	 * Without one, kantele_poll delivers the events, and one thread at a time may use the device.
	 */
	void (*callback)(const struct kantele_event *event);
};

/* Opens the device `id` of a Gusli config text. `options` may be NULL. */
int kantele_open(const char *config, const char *id, const struct kantele_options *options, kantele_device **device);
/* Closes a device. It may still touch the memory of requests that were outstanding: free that, and do not reuse it. */
void kantele_close(kantele_device *device);
/* Offsets and lengths are multiples of this. */
uint32_t kantele_block_bytes(const kantele_device *device);
/* The device's size when it was opened. */
uint64_t kantele_device_bytes(const kantele_device *device);

/*
 * Returns zeroed memory for I/O, or NULL. With a NULL device the memory suits every device.
 * Make few allocations, and large ones.
 */
void *kantele_alloc(const kantele_device *device, size_t bytes);
/* Frees what kantele_alloc has returned. */
void kantele_free(void *memory);

enum kantele_operation { KANTELE_READ = 0, KANTELE_WRITE = 1, KANTELE_FLUSH = 2, KANTELE_UNMAP = 3 };

/* Some memory, and its place on the device. */
struct kantele_range {
	/* The memory may start anywhere inside an allocation. An unmap has one range, with no memory. */
	void *memory;
	uint64_t bytes;
	/* On the device, in bytes. */
	uint64_t offset;
};

/* The library copies a request and its list of ranges, so neither has to outlive the call. */
struct kantele_request {
	/* An enum kantele_operation. */
	uint32_t operation;
	/* From the submission. 0 means no time-out. */
	uint32_t timeout_ms;
	const struct kantele_range *ranges;
	size_t range_count;
	/* Your own. It comes back in the request's events, and is what kantele_cancel names. */
	void *context;
};

/* Starts a request. If this returns 0, exactly one KANTELE_DONE or KANTELE_ABANDONED event follows. */
int kantele_submit(kantele_device *device, const struct kantele_request *request);
/*
 * Fills in up to `count` events, and returns how many. It waits for the first event while any request is outstanding,
 * but no longer than `timeout_ms` unless that is -1.
 */
int kantele_poll(kantele_device *device, struct kantele_event *events, size_t count, int timeout_ms);
/*
 * Submits a request, waits for it, and returns its status. Its context must differ from those of the outstanding
 * requests. -EINPROGRESS means that it was given up while the device had it, and that KANTELE_RELEASED follows.
 */
int kantele_run(kantele_device *device, const struct kantele_request *request);
/* Ends every outstanding request that has this context, without waiting for the device. */
void kantele_cancel(kantele_device *device, void *context);

#ifdef __cplusplus
}
#endif

#endif
