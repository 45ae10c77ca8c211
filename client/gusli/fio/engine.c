/*
 * An external I/O engine for fio. Each of a job's files is a Gusli export, named by its id.
 *
 * Invariants:
 * - No session is open in fio's main process when it forks a job, since a session cannot cross a fork.
 * - A job has one session for each file, and only the job's thread uses them. They stay open until the job ends, so
 *   that fio's closing and reopening of files costs nothing.
 * - fio's I/O buffers are the shared memory itself.
 */
#include "export.h"
#include "options.h"

/* The events that one poll takes. */
#define EVENTS_MAX 64
/* How long a job that waits for several sessions spins, before it takes naps. */
#define SPIN_US 10000
#define NAP_MS 1
/* A wait for a single session ends at its first event, so this only bounds the time between looks at the clock. */
#define SLEEP_MS 100

struct session {
	kantele_device *device;
	unsigned int in_flight;
	/* A job's sessions form a ring. */
	struct session *next;
};

struct job {
	/* The session whose turn it is to be polled, or NULL while there is none. */
	struct session *turn;
	unsigned int session_count;
	unsigned int in_flight;
	/* What the latest call of `get_events` has found. There is room for `iodepth`. */
	unsigned int completed_count;
	struct io_u *completed[];
};

/* Names an option of the job that cannot work, or returns NULL. */
static const char *unsupported_option(struct thread_data *td)
{
	if (fio_option_is_set(&td->o, mem_type))
		return "iomem is not supported: the buffers are always shared memory";
	/* For these two, fio goes round the engine to a file descriptor. */
	if (td->o.fsync_on_close)
		return "fsync_on_close is not supported: use end_fsync";
	if (td->o.pre_read)
		return "pre_read is not supported";
	return NULL;
}

/* Learns the exports' sizes. fio usually calls this in its main process. */
static int setup(struct thread_data *td)
{
	const char *refusal = unsupported_option(td);
	if (refusal) {
		fail_job(td, EINVAL, "%s", refusal);
		return 1;
	}
	struct fio_file *file;
	unsigned int index;
	for_each_file(td, file, index) {
		kantele_device *device = open_export(td, file);
		if (!device)
			return 1;
		file->real_file_size = kantele_device_bytes(device);
		fio_file_set_size_known(file);
		kantele_close(device);
	}
	return 0;
}

static int open_file(struct thread_data *td, struct fio_file *file)
{
	struct job *job = td->io_ops_data;
	if (FILE_ENG_DATA(file))
		return 0;

	struct session *session = calloc(1, sizeof(*session));
	if (!session) {
		fail_job(td, ENOMEM, "out of memory");
		return 1;
	}
	session->device = open_export(td, file);
	if (!session->device) {
		free(session);
		return 1;
	}
	if (!job->turn)
		job->turn = session;
	session->next = job->turn->next;
	job->turn->next = session;
	job->session_count++;
	FILE_SET_ENG_DATA(file, session);
	return 0;
}

/* Closing keeps the session. `unlink=1` must not remove a local file that has an export's id as its name. */
static int leave_file(struct thread_data *td fio_unused, struct fio_file *file fio_unused)
{
	return 0;
}

/* Connects before the job's clock starts. */
static int init(struct thread_data *td)
{
	td->io_ops_data = calloc(1, sizeof(struct job) + td->o.iodepth * sizeof(struct io_u *));
	if (!td->io_ops_data) {
		fail_job(td, ENOMEM, "out of memory");
		return 1;
	}
	struct fio_file *file;
	unsigned int index;
	for_each_file(td, file, index) {
		if (open_file(td, file))
			return 1;
	}
	return 0;
}

static void cleanup(struct thread_data *td)
{
	struct job *job = td->io_ops_data;
	if (!job)
		return;
	for (unsigned int left = job->session_count; left > 0; left--) {
		struct session *session = job->turn;
		job->turn = session->next;
		kantele_close(session->device);
		free(session);
	}
	free(job);
}

static int allocate_buffers(struct thread_data *td, size_t bytes)
{
	struct job *job = td->io_ops_data;
	/* All of a job's exports are on one socket, so what suits one suits all. */
	td->orig_buffer = kantele_alloc(job->turn ? job->turn->device : NULL, bytes);
	if (!td->orig_buffer) {
		fail_job(td, ENOMEM, "%s", kantele_last_error());
		return 1;
	}
	return 0;
}

/* fio 3.33 would go on with no buffers after a failed allocation. */
static int check_buffers(struct thread_data *td)
{
	return td->error;
}

static void free_buffers(struct thread_data *td)
{
	kantele_free(td->orig_buffer);
}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io_u)
{
	const struct gusli_options *options = td->eo;
	struct job *job = td->io_ops_data;
	struct session *session = FILE_ENG_DATA(io_u->file);
	struct kantele_range range = {.memory = io_u->xfer_buf, .bytes = io_u->xfer_buflen, .offset = io_u->offset};
	struct kantele_request request = {
		.timeout_ms = timeout_ms(options->request_timeout_us),
		.ranges = &range,
		.range_count = 1,
		.context = io_u,
	};
	if (io_u->ddir == DDIR_READ) {
		request.operation = KANTELE_READ;
	} else if (io_u->ddir == DDIR_WRITE) {
		request.operation = KANTELE_WRITE;
	} else if (io_u->ddir == DDIR_TRIM) {
		request.operation = KANTELE_UNMAP;
		range.memory = NULL;
	} else if (ddir_sync(io_u->ddir)) {
		request.operation = KANTELE_FLUSH;
		request.range_count = 0;
	} else {
		io_u->error = EINVAL;
		return FIO_Q_COMPLETED;
	}

	int status = kantele_submit(session->device, &request);
	if (status < 0) {
		io_u->error = -status;
		fail_job(td, -status, "cannot submit to the export \"%s\": %s", io_u->file->file_name,
			 kantele_last_error());
		return FIO_Q_COMPLETED;
	}
	session->in_flight++;
	job->in_flight++;
	return FIO_Q_QUEUED;
}

static void complete(struct thread_data *td, struct session *session, const struct kantele_event *event)
{
	struct job *job = td->io_ops_data;
	struct io_u *io_u = event->context;
	io_u->error = -event->status;
	session->in_flight--;
	job->in_flight--;
	job->completed[job->completed_count++] = io_u;

	/* fio does not look at the result of a sync that was queued. */
	if (io_u->error && ddir_sync(io_u->ddir))
		fail_job(td, io_u->error, "cannot flush the export \"%s\": %s", io_u->file->file_name,
			 kantele_last_error());
	/* The target may yet use this buffer, so not even `continue_on_error` may fill it again. */
	if (event->kind == KANTELE_ABANDONED)
		fio_mark_td_terminate(td);
}

/* Takes the events of the next session that has requests in flight, until the job has `max`. */
static int poll_next_session(struct thread_data *td, unsigned int max, int wait_ms)
{
	struct job *job = td->io_ops_data;
	struct session *session = job->turn;
	while (session->in_flight == 0)
		session = session->next;
	job->turn = session->next;

	struct kantele_event events[EVENTS_MAX];
	unsigned int room = max - job->completed_count;
	int count = kantele_poll(session->device, events, room < EVENTS_MAX ? room : EVENTS_MAX, wait_ms);
	for (int index = 0; index < count; index++) {
		if (events[index].kind != KANTELE_RELEASED)
			complete(td, session, &events[index]);
	}
	return count;
}

/* The library waits for one session at a time, and a wait for one would add to the latency of the others. */
static int next_wait_ms(const struct job *job, uint64_t waited_us)
{
	if (job->session_count == 1)
		return SLEEP_MS;
	return waited_us < SPIN_US ? 0 : NAP_MS;
}

static int get_events(struct thread_data *td, unsigned int min, unsigned int max, const struct timespec *limit)
{
	struct job *job = td->io_ops_data;
	job->completed_count = 0;

	/* Every session gets a look first, so that a busy one hides no other's completions. */
	for (unsigned int look = 0; look < job->session_count; look++) {
		if (job->in_flight == 0 || job->completed_count == max)
			return job->completed_count;
		int status = poll_next_session(td, max, 0);
		if (status < 0)
			return status;
	}
	if (job->completed_count >= min)
		return job->completed_count;

	uint64_t limit_us = limit ? limit->tv_sec * 1000000ULL + limit->tv_nsec / 1000 : UINT64_MAX;
	struct timespec started;
	fio_gettime(&started, NULL);
	while (job->in_flight > 0 && job->completed_count < min) {
		uint64_t waited_us = utime_since_now(&started);
		if (waited_us >= limit_us)
			break;
		int status = poll_next_session(td, max, next_wait_ms(job, waited_us));
		if (status < 0)
			return status;
	}
	return job->completed_count;
}

static struct io_u *completed_io(struct thread_data *td, int index)
{
	struct job *job = td->io_ops_data;
	return job->completed[index];
}

/* fio prints this after a failed request's errno value, and frees it. */
static char *error_details(struct io_u *io_u fio_unused)
{
	return strdup(kantele_last_error());
}

static struct ioengine_ops operations = {
	.name = "kantele",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND | FIO_NO_OFFLOAD,
	.options = gusli_option_table,
	.option_struct_size = sizeof(struct gusli_options),
	.setup = setup,
	.init = init,
	.post_init = check_buffers,
	.cleanup = cleanup,
	.open_file = open_file,
	.close_file = leave_file,
	.unlink_file = leave_file,
	.iomem_alloc = allocate_buffers,
	.iomem_free = free_buffers,
	.queue = queue,
	.getevents = get_events,
	.event = completed_io,
	.errdetails = error_details,
};

/* fio's entry point. Its structures change between releases that have the same FIO_IOOPS_VERSION. */
__attribute__((visibility("default"))) void get_ioengine(struct ioengine_ops **found)
{
	if (strcmp(fio_version_string, FIO_VERSION) != 0) {
		log_err("kantele: this engine was built for %s, and this is %s. Build it again\n", FIO_VERSION,
			fio_version_string);
		return;
	}
	*found = &operations;
}
