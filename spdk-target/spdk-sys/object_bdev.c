/* The parts of a read-only bdev module that need the layouts of SPDK's structures. */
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

static struct spdk_bdev_module g_module = {.name = "object", .module_init = init_module, .get_ctx_size = io_state_bytes};

struct object_bdev {
	struct spdk_bdev bdev;
	const struct kantele_bdev_callbacks *callbacks;
	void *context;
};

void kantele_object_module_add(void)
{
	spdk_bdev_module_list_add(&g_module);
}

static int create_channel(void *device, void *channel)
{
	struct object_bdev *object = device;

	*(void **)channel = object->callbacks->open_channel(object->context);
	return *(void **)channel == NULL ? -ENOMEM : 0;
}

static void destroy_channel(void *device, void *channel)
{
	((struct object_bdev *)device)->callbacks->close_channel(*(void **)channel);
}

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
	struct kantele_read *read = (struct kantele_read *)io->driver_ctx;

	if (!has_buffer) {
		spdk_bdev_io_complete(io, SPDK_BDEV_IO_STATUS_FAILED);
		return;
	}
	*read = (struct kantele_read){
		.channel = *(void **)spdk_io_channel_get_ctx(channel),
		.vectors = io->u.bdev.iovs,
		.vector_count = io->u.bdev.iovcnt,
		.offset = io->u.bdev.offset_blocks * io->bdev->blocklen,
		.bytes = io->u.bdev.num_blocks * io->bdev->blocklen,
	};
	((struct object_bdev *)io->bdev->ctxt)->callbacks->read(read);
}

static bool is_supported(void *device, enum spdk_bdev_io_type type)
{
	(void)device;
	return type == SPDK_BDEV_IO_TYPE_READ || type == SPDK_BDEV_IO_TYPE_RESET;
}

static void submit(struct spdk_io_channel *channel, struct spdk_bdev_io *io)
{
	if (io->type != SPDK_BDEV_IO_TYPE_READ) {
		spdk_bdev_io_complete(io, is_supported(NULL, io->type) ? SPDK_BDEV_IO_STATUS_SUCCESS : SPDK_BDEV_IO_STATUS_FAILED);
	} else if (io->u.bdev.iovs != NULL && io->u.bdev.iovs[0].iov_base != NULL) {
		start_read(channel, io, true);
	} else {
		spdk_bdev_io_get_buf(io, start_read, io->u.bdev.num_blocks * io->bdev->blocklen);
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

	if (object == NULL || (object->bdev.name = strdup(name)) == NULL) {
		abort();
	}
	object->callbacks = callbacks;
	object->context = context;
	object->bdev.product_name = KANTELE_OBJECT_PRODUCT;
	object->bdev.blocklen = block_bytes;
	object->bdev.blockcnt = blocks;
	object->bdev.ctxt = object;
	object->bdev.fn_table = &g_functions;
	object->bdev.module = &g_module;
	spdk_io_device_register(object, create_channel, destroy_channel, sizeof(void *), name);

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

	spdk_bdev_io_complete(spdk_bdev_io_from_ctx(read), read->failed ? SPDK_BDEV_IO_STATUS_FAILED : SPDK_BDEV_IO_STATUS_SUCCESS);
}
