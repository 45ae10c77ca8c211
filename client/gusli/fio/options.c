#include "options.h"

#include <optgroup.h>

struct fio_option gusli_option_table[] = {
	{
		.name = "gusli_socket",
		.lname = "Gusli socket",
		.help = "Path of the target's Unix socket",
		.type = FIO_OPT_STR_STORE,
		.off1 = offsetof(struct gusli_options, socket),
		.category = FIO_OPT_C_ENGINE,
		.group = FIO_OPT_G_INVALID,
	},
	{
		.name = "gusli_cookie",
		.lname = "Gusli cookie",
		.help = "The exports' cookie. The default is $KANTELE_GUSLI_COOKIE",
		.type = FIO_OPT_STR_STORE,
		.off1 = offsetof(struct gusli_options, cookie),
		.category = FIO_OPT_C_ENGINE,
		.group = FIO_OPT_G_INVALID,
	},
	{
		.name = "gusli_reconnect_timeout",
		.lname = "Gusli reconnect time-out",
		.help = "How long requests wait for a target that has gone",
		.type = FIO_OPT_STR_VAL_TIME,
		.off1 = offsetof(struct gusli_options, reconnect_timeout_us),
		.def = "10",
		.is_seconds = 1,
		.is_time = 1,
		.category = FIO_OPT_C_ENGINE,
		.group = FIO_OPT_G_INVALID,
	},
	{
		.name = "gusli_request_timeout",
		.lname = "Gusli request time-out",
		.help = "How long a request may take in all",
		.type = FIO_OPT_STR_VAL_TIME,
		.off1 = offsetof(struct gusli_options, request_timeout_us),
		.def = "60",
		.is_seconds = 1,
		.is_time = 1,
		.category = FIO_OPT_C_ENGINE,
		.group = FIO_OPT_G_INVALID,
	},
	{.name = NULL},
};

uint32_t timeout_ms(unsigned long long microseconds)
{
	unsigned long long milliseconds = microseconds / 1000;
	if (milliseconds == 0)
		return 1;
	return milliseconds < UINT32_MAX ? milliseconds : UINT32_MAX;
}
