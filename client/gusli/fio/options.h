/* The engine's job options. docs/fio.md describes them. */
#ifndef KANTELE_FIO_OPTIONS_H
#define KANTELE_FIO_OPTIONS_H

#include <fio.h>

struct gusli_options {
	/* fio keeps the job here, and takes an option at offset 0 for one that is not stored. */
	void *reserved;
	char *socket;
	char *cookie;
	unsigned long long reconnect_timeout_us;
	unsigned long long request_timeout_us;
};

extern struct fio_option gusli_option_table[];

/* A time-out as the library takes it. It is never 0, which would mean the default or none. */
uint32_t timeout_ms(unsigned long long microseconds);

#endif
