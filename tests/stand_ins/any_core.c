/* Lets a thread be bound to a core that the machine does not have, by leaving it where it is. */
#include <pthread.h>

int pthread_setaffinity_np(pthread_t thread, size_t bytes, const void *cores)
{
	(void)thread;
	(void)bytes;
	(void)cores;
	return 0;
}
