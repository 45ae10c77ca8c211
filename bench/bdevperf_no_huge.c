/* Lets SPDK 20.07's bdevperf run without huge pages, as the target does. */
#include <stdint.h>
#include <string.h>

int __real_rte_eal_init(int argc, char **argv);
void *__real_spdk_zmalloc(size_t bytes, size_t alignment, uint64_t *physical, int socket, uint32_t flags);

int __wrap_rte_eal_init(int argc, char **argv)
{
	for (int i = 0; i < argc; i++) {
		if (strcmp(argv[i], "--match-allocations") == 0) {
			argv[i] = "--no-huge";
		} else if (strncmp(argv[i], "--iova-mode", 11) == 0) {
			argv[i] = "--iova-mode=va";
		}
	}
	return __real_rte_eal_init(argc, argv);
}

/* Ordinary pages are not there until they are touched, which would count against the reads. */
void *__wrap_spdk_zmalloc(size_t bytes, size_t alignment, uint64_t *physical, int socket, uint32_t flags)
{
	void *memory = __real_spdk_zmalloc(bytes, alignment, physical, socket, flags);

	return memory == NULL ? NULL : memset(memory, 0, bytes);
}
