/*
 * Opening a client's memory to DMA.
 *
 * SPDK reports success when the IOMMU has refused a mapping, and when it has left one behind. A drive would then fault,
 * or use the pages of the client that had the address before. So the IOMMU itself is asked, both ways.
 *
 * Invariants:
 * - Memory is reported as registered only if each device address is its virtual address, and the IOMMU has both ends.
 * - After unregistering, the IOMMU has none of the memory.
 */
#include "versions.h"

#include <linux/vfio.h>

/* From DPDK, whose headers need not be installed. */
int rte_eal_iova_mode(void);
#define IOVA_IS_VIRTUAL 2

#define PAGE_BYTES (4UL << 10)
#define HUGE_PAGE_BYTES (2UL << 20)

/* The descriptor of DPDK's vfio container, or -1 if there is none. */
static int g_container = -1;

/* DPDK opens its vfio container at the start, and has no call that returns it in every version. */
static void find_container(void)
{
	DIR *descriptors = opendir("/proc/self/fd");

	if (descriptors == NULL) {
		return;
	}
	struct dirent *entry;
	while ((entry = readdir(descriptors)) != NULL) {
		char target[32] = {0};
		ssize_t length = readlinkat(dirfd(descriptors), entry->d_name, target, sizeof(target) - 1);

		if (length > 0 && strcmp(target, "/dev/vfio/vfio") == 0) {
			g_container = atoi(entry->d_name);
			break;
		}
	}
	closedir(descriptors);
}

/* A container has no address space until a PCIe drive joins it. Drives behind an RDMA NIC need none. */
static bool iommu_is_in_use(void)
{
	struct vfio_iommu_type1_info info = {.argsz = sizeof(info)};

	return ioctl(g_container, VFIO_IOMMU_GET_INFO, &info) == 0;
}

/* Takes a span out of the IOMMU, and returns whether anything was mapped there. */
static bool iommu_unmap(void *start, size_t bytes)
{
	struct vfio_iommu_type1_dma_unmap unmap = {.argsz = sizeof(unmap), .iova = (uintptr_t)start, .size = bytes};

	return ioctl(g_container, VFIO_IOMMU_UNMAP_DMA, &unmap) == 0 && unmap.size > 0;
}

/* Whether the IOMMU has a page. vfio has no query, but it refuses to map a page twice. */
static bool iommu_has(void *page)
{
	struct vfio_iommu_type1_dma_map map = {
		.argsz = sizeof(map),
		.flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
		.vaddr = (uintptr_t)page,
		.iova = (uintptr_t)page,
		.size = PAGE_BYTES,
	};

	if (ioctl(g_container, VFIO_IOMMU_MAP_DMA, &map) != 0) {
		return errno == EEXIST;
	}
	iommu_unmap(page, PAGE_BYTES);
	return false;
}

/* Whether a drive that is given these addresses would find these pages. */
static bool is_reachable(char *start, size_t bytes, size_t step)
{
	for (size_t offset = 0; offset < bytes; offset += step) {
		if (spdk_vtophys(start + offset, NULL) != (uintptr_t)start + offset) {
			return false;
		}
	}
	if (!iommu_is_in_use()) {
		return true;
	}
	char *last_page = start + bytes - PAGE_BYTES;
	return iommu_has(start) && iommu_has(last_page);
}

/* The one page size in which a region is registered, since SPDK cannot unregister a region that mixes its two. */
static size_t registration_step(size_t bytes)
{
	/* 20.07 has only the larger size. */
	if (FALLBACK || bytes >= HUGE_PAGE_BYTES) {
		return HUGE_PAGE_BYTES;
	}
	return PAGE_BYTES;
}

size_t kantele_memory_register(void *start, size_t bytes)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	const size_t step = registration_step(bytes);

	/* Without an IOMMU, SPDK would take ordinary pages for huge ones, and DMA would land in other memory. */
	if (g_kantele_app->no_huge || !spdk_iommu_is_enabled() || rte_eal_iova_mode() != IOVA_IS_VIRTUAL) {
		return 0;
	}
	pthread_once(&once, find_container);
	bytes -= bytes % step;
	if (g_container < 0 || bytes == 0 || (uintptr_t)start % step != 0) {
		return 0;
	}
	if (spdk_mem_register(start, bytes) == 0 && is_reachable(start, bytes, step)) {
		return bytes;
	}
	SPDK_WARNLOG("the IOMMU refused %zu KiB of a client's memory, so its I/O is bounced; "
		     "is the memlock limit (ulimit -l) high enough?\n", bytes / 1024);
	kantele_memory_unregister(start, bytes);
	return 0;
}

void kantele_memory_unregister(void *start, size_t bytes)
{
	spdk_mem_unregister(start, bytes);
	if (iommu_unmap(start, bytes)) {
		SPDK_ERRLOG("SPDK left a client's memory in the IOMMU; it has been taken out\n");
	}
}
