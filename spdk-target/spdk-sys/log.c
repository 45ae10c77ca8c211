/* Formats a line of the log as SPDK does, and leaves its output to the application. */
#include "versions.h"

#define TEXT_BYTES_MAX 8192

/* By SPDK's level: its name in a line, and its number in syslog. */
static const struct {
	const char *name;
	int severity;
} g_levels[] = {
	[SPDK_LOG_ERROR] = {"ERROR", LOG_ERR},
	[SPDK_LOG_WARN] = {"WARNING", LOG_WARNING},
	[SPDK_LOG_NOTICE] = {"NOTICE", LOG_NOTICE},
	[SPDK_LOG_INFO] = {"INFO", LOG_INFO},
	[SPDK_LOG_DEBUG] = {"DEBUG", LOG_INFO},
};

static void format_time(char *text, size_t bytes)
{
	struct timespec now;
	struct tm local;

	clock_gettime(CLOCK_REALTIME, &now);
	localtime_r(&now.tv_sec, &local);
	size_t used = strftime(text, bytes, "[%Y-%m-%d %H:%M:%S", &local);
	snprintf(text + used, bytes - used, ".%06ld] ", now.tv_nsec / 1000);
}

void kantele_log(int level, const char *file, int line, const char *function, const char *format, va_list arguments)
{
	bool is_known_level = level >= SPDK_LOG_ERROR && level <= SPDK_LOG_DEBUG;
	bool is_for_stderr = level <= (int)spdk_log_get_print_level();
	bool is_for_syslog = level <= (int)spdk_log_get_level();

	if (!is_known_level || (!is_for_stderr && !is_for_syslog)) {
		return;
	}

	char time[64];
	char origin[512] = "";
	char text[TEXT_BYTES_MAX];

	format_time(time, sizeof(time));
	if (file != NULL) {
		snprintf(origin, sizeof(origin), "%s:%4d:%s: *%s*: ", file, line, function, g_levels[level].name);
	}
	int full_length = vsnprintf(text, sizeof(text), format, arguments);
	if (full_length >= TEXT_BYTES_MAX) {
		/* A text that has been cut short must still end its line. */
		text[TEXT_BYTES_MAX - 2] = '\n';
	}
	g_kantele_app->on_log_line(&(struct kantele_log_line){
		.time = time,
		.origin = origin,
		.text = text,
		.severity = g_levels[level].severity,
		.is_debug = level >= SPDK_LOG_INFO,
		.is_for_stderr = is_for_stderr,
		.is_for_syslog = is_for_syslog,
	});
}
