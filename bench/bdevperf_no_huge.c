/* Lets SPDK 20.07's bdevperf run without huge pages, as the target does. */
#include <string.h>

int __real_rte_eal_init(int argc, char **argv);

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
