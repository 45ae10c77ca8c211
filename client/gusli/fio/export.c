#include "export.h"

#include <stdarg.h>

#include "options.h"

/* What a config line has in place of a cookie. */
#define NO_COOKIE "-"

void fail_job(struct thread_data *td, int error, const char *format, ...)
{
	char message[PATH_MAX + 512];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);

	log_err("kantele: %s\n", message);
	td_verror(td, error, "kantele");
}

/* White space ends a word of a config line, and a # at its start begins a comment. */
static bool check_word(struct thread_data *td, const char *what, const char *word)
{
	if (word[0] != '\0' && word[0] != '#' && !strpbrk(word, " \t\n\v\f\r"))
		return true;
	fail_job(td, EINVAL, "%s must not be empty, start with # or have white space", what);
	return false;
}

static const char *cookie_of(const struct gusli_options *options)
{
	const char *cookie = options->cookie ? options->cookie : getenv("KANTELE_GUSLI_COOKIE");
	return cookie && cookie[0] != '\0' ? cookie : NO_COOKIE;
}

/* Returns the export's line of a Gusli config, which the caller frees, or fails the job and returns NULL. */
static char *config_line(struct thread_data *td, const char *id)
{
	const struct gusli_options *options = td->eo;
	if (!options->socket) {
		fail_job(td, EINVAL, "set gusli_socket to the path of the target's socket");
		return NULL;
	}
	/* The library takes only an absolute path. */
	char socket[PATH_MAX];
	if (!realpath(options->socket, socket)) {
		int error = errno;
		fail_job(td, error, "cannot find gusli_socket %s: %s", options->socket, strerror(error));
		return NULL;
	}
	const char *cookie = cookie_of(options);
	if (!check_word(td, "filename", id) || !check_word(td, "the socket's full path", socket) ||
	    !check_word(td, "the cookie", cookie))
		return NULL;

	char *line;
	if (asprintf(&line, "%s N W N %s %s", id, socket, cookie) < 0) {
		fail_job(td, ENOMEM, "out of memory");
		return NULL;
	}
	return line;
}

static bool check_multiple(struct thread_data *td, const char *option, unsigned long long bytes, uint32_t block_bytes)
{
	if (bytes % block_bytes == 0)
		return true;
	fail_job(td, EINVAL, "%s is %llu bytes, which is no multiple of the export's block size, %u", option, bytes,
		 block_bytes);
	return false;
}

/* The target would refuse each such request too, but could not say which option is to blame. */
static bool check_alignment(struct thread_data *td, uint32_t block_bytes)
{
	/* A job that verifies reads what it has written, in the same sizes. */
	const bool is_used[DDIR_RWDIR_CNT] = {
		[DDIR_READ] = td_read(td),
		[DDIR_WRITE] = td_write(td),
		[DDIR_TRIM] = td_trim(td),
	};
	for (int direction = 0; direction < DDIR_RWDIR_CNT; direction++) {
		if (!is_used[direction])
			continue;
		if (!check_multiple(td, "bs", td->o.min_bs[direction], block_bytes))
			return false;
		if (!check_multiple(td, "bs", td->o.max_bs[direction], block_bytes))
			return false;
		if (!check_multiple(td, "blockalign", td->o.ba[direction], block_bytes))
			return false;
	}
	return check_multiple(td, "offset", td->o.start_offset, block_bytes);
}

kantele_device *open_export(struct thread_data *td, const struct fio_file *file)
{
	const struct gusli_options *options = td->eo;
	const char *id = file->file_name;
	char *line = config_line(td, id);
	if (!line)
		return NULL;

	struct kantele_options limits = {.reconnect_timeout_ms = timeout_ms(options->reconnect_timeout_us)};
	kantele_device *device;
	int status = kantele_open(line, id, &limits, &device);
	free(line);
	if (status < 0) {
		fail_job(td, -status, "cannot open the export \"%s\" (filename) at %s: %s", id, options->socket,
			 kantele_last_error());
		return NULL;
	}
	if (!check_alignment(td, kantele_block_bytes(device))) {
		kantele_close(device);
		return NULL;
	}
	return device;
}
