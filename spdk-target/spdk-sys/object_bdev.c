/* The parts of a read-only bdev module that need the layouts of SPDK's structures. Rust does the rest. */
#include "shim.h"

#include <spdk/bdev_module.h>

static int init_module(void)
{
	return 0;
}

static int io_state_bytes(void)
{
	return sizeof(struct kantele_read);
}

static struct spdk_bdev_module g_module = {
	.name = "object",
	.module_init = init_module,
	.get_ctx_size = io_state_bytes,
};

/* It is also the "I/O device" of SPDK, which the functions here are given as `device`. */
struct object_bdev {
	struct spdk_bdev bdev;
	const struct kantele_bdev_callbacks *callbacks;
	void *context;
};

/* What SPDK keeps for each thread that reads from an object bdev. */
struct object_channel {
	void *state;
};

void kantele_object_module_add(void)
{
	spdk_bdev_module_list_add(&g_module);
}

static int create_channel(void *device, void *context)
{
	struct object_bdev *object = device;
	struct object_channel *channel = context;

	channel->state = object->callbacks->open_channel(object->context);
	return channel->state == NULL ? -ENOMEM : 0;
}

static void destroy_channel(void *device, void *context)
{
	struct object_bdev *object = device;
	struct object_channel *channel = context;

	object->callbacks->close_channel(channel->state);
}

/* SPDK calls this when the last channel has been destroyed. */
static void free_object(void *device)
{
	struct object_bdev *object = device;

	object->callbacks->destroyed(object->context);
	free(object->bdev.name);
	free(object);
}

static int destruct(void *device)
{
	spdk_io_device_unregister(device, free_object);
	return 0;
}

static void start_read(struct spdk_io_channel *channel, struct spdk_bdev_io *io, bool has_buffer)
{
	struct object_bdev *object = io->bdev->ctxt;
	struct object_channel *own_channel = spdk_io_channel_get_ctx(channel);
	struct kantele_read *read = (struct kantele_read *)io->driver_ctx;

	if (!has_buffer) {
		spdk_bdev_io_complete(io, SPDK_BDEV_IO_STATUS_FAILED);
		return;
	}
	*read = (struct kantele_read){
		.channel = own_channel->state,
		.vectors = io->u.bdev.iovs,
		.vector_count = io->u.bdev.iovcnt,
		.offset = io->u.bdev.offset_blocks * io->bdev->blocklen,
		.bytes = io->u.bdev.num_blocks * io->bdev->blocklen,
	};
	object->callbacks->read(read);
}

static bool is_supported(void *device, enum spdk_bdev_io_type type)
{
	(void)device;
	return type == SPDK_BDEV_IO_TYPE_READ || type == SPDK_BDEV_IO_TYPE_RESET;
}

static void submit_read(struct spdk_io_channel *channel, struct spdk_bdev_io *io)
{
	bool has_buffer = io->u.bdev.iovs != NULL && io->u.bdev.iovs[0].iov_base != NULL;

	if (has_buffer) {
		start_read(channel, io, true);
	} else {
		spdk_bdev_io_get_buf(io, start_read, io->u.bdev.num_blocks * io->bdev->blocklen);
	}
}

static void submit(struct spdk_io_channel *channel, struct spdk_bdev_io *io)
{
	switch (io->type) {
	case SPDK_BDEV_IO_TYPE_READ:
		submit_read(channel, io);
		break;
	case SPDK_BDEV_IO_TYPE_RESET:
		spdk_bdev_io_complete(io, SPDK_BDEV_IO_STATUS_SUCCESS);
		break;
	default:
		spdk_bdev_io_complete(io, SPDK_BDEV_IO_STATUS_FAILED);
		break;
	}
}

static int describe(void *device, struct spdk_json_write_ctx *writer)
{
	struct object_bdev *object = device;

	spdk_json_write_name(writer, "object");
	object->callbacks->describe(object->context, writer);
	return 0;
}

static const struct spdk_bdev_fn_table g_functions = {
	.destruct = destruct,
	.submit_request = submit,
	.io_type_supported = is_supported,
	.get_io_channel = spdk_get_io_channel,
	.dump_info_json = describe,
};

int kantele_object_register(const char *name, uint32_t block_bytes, uint64_t blocks,
			    const struct kantele_bdev_callbacks *callbacks, void *context)
{
	struct object_bdev *object = calloc(1, sizeof(*object));
	char *own_name = strdup(name);

	if (object == NULL || own_name == NULL) {
		abort();
	}
	object->callbacks = callbacks;
	object->context = context;
	object->bdev.name = own_name;
	object->bdev.product_name = KANTELE_OBJECT_PRODUCT;
	object->bdev.blocklen = block_bytes;
	object->bdev.blockcnt = blocks;
	object->bdev.ctxt = object;
	object->bdev.fn_table = &g_functions;
	object->bdev.module = &g_module;
	spdk_io_device_register(object, create_channel, destroy_channel, sizeof(struct object_channel), name);

	int result = spdk_bdev_register(&object->bdev);
	if (result != 0) {
		destruct(object);
	}
	return result;
}

void kantele_object_unregister(const char *name)
{
	struct spdk_bdev *bdev = spdk_bdev_get_by_name(name);

	if (bdev != NULL && bdev->module == &g_module) {
		spdk_bdev_unregister(bdev, NULL, NULL);
	}
}

void kantele_read_complete(void *state)
{
	struct kantele_read *read = state;
	struct spdk_bdev_io *io = spdk_bdev_io_from_ctx(read);

	spdk_bdev_io_complete(io, read->failed ? SPDK_BDEV_IO_STATUS_FAILED : SPDK_BDEV_IO_STATUS_SUCCESS);
}
