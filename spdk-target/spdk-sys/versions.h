/* Which SPDK the shim is built for. Only the shim's C files include this. */
#pragma once

#include "shim.h"

#define VERSION (SPDK_VERSION_MAJOR * 100 + SPDK_VERSION_MINOR)
#define FALLBACK (VERSION == 2007)

#if !FALLBACK && VERSION < 2509
#error "Kantele needs SPDK 25.09 or newer, or the 20.07 that scripts/setup.sh builds"
#endif

/* Set before SPDK starts. */
extern const struct kantele_app *g_kantele_app;

/* SPDK's log callback. */
void kantele_log(int level, const char *file, int line, const char *function, const char *format, va_list arguments);
