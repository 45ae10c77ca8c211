/* Claims on bdevs, NVMe commands past those claims, the options of the bdev layer, and a malloc bdev's memory. */
#include "versions.h"

#include <spdk/bdev_module.h>
#include <spdk/nvme.h>

#if !FALLBACK
#include <spdk/module/bdev/nvme.h>
#endif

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
	/* The claim is hidden for the length of one call, and only this thread opens bdevs. */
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

/* The module has no header for this. In every version, the address of the blocks comes right behind the bdev. */
uint64_t kantele_malloc_bdev_address(struct spdk_bdev *bdev)
{
	struct malloc_disk_start {
		struct spdk_bdev bdev;
		void *blocks;
	} *disk = bdev->ctxt;

	return (void *)disk == bdev ? (uintptr_t)disk->blocks : 0;
}

/* After these lines, the processor fetches the rest of the page by itself. */
void kantele_prefetch(uint64_t address)
{
	const uint64_t line_bytes = 64;
	const uint64_t lines = 8;

	for (uint64_t line = 0; line < lines; line++) {
		__builtin_prefetch((const void *)(address + line * line_bytes));
	}
}
