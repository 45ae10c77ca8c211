/* Writes to a device and reads back in each of the three ways: round_trip 'CONFIG LINE' ID */
#include <kantele_gusli.h>

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK 4096

static void require(int holds, const char *what)
{
	if (!holds) {
		fprintf(stderr, "%s failed: %s\n", what, kantele_last_error());
		exit(1);
	}
}

/* Blocking: one request writes two blocks that lie apart on the device. */
static void write_blocking(kantele_device *device, char *memory)
{
	struct kantele_range ranges[] = {
		{.memory = memory, .bytes = BLOCK, .offset = 0},
		{.memory = memory + BLOCK, .bytes = BLOCK, .offset = 8 * BLOCK},
	};
	struct kantele_request request = {.operation = KANTELE_WRITE, .ranges = ranges, .range_count = 2};
	require(kantele_run(device, &request) == 0, "a write");
}

/* Polled: submit a read, and ask for its event. */
static void read_polled(kantele_device *device, char *memory, uint64_t offset)
{
	struct kantele_range range = {.memory = memory, .bytes = BLOCK, .offset = offset};
	struct kantele_request request = {
		.operation = KANTELE_READ,
		.timeout_ms = 10000,
		.ranges = &range,
		.range_count = 1,
	};
	require(kantele_submit(device, &request) == 0, "a submission");

	struct kantele_event event;
	require(kantele_poll(device, &event, 1, -1) == 1, "polling");
	require(event.status == 0, "a polled read");
}

/* This runs on a thread of the library. */
static void on_event(const struct kantele_event *event)
{
	require(event->status == 0, "a read with a callback");
	sem_post(event->context);
}

/* With a callback: submit a read to a device that was opened with on_event, and wait until that has run. */
static void read_with_callback(kantele_device *device, char *memory, uint64_t offset)
{
	static sem_t finished;
	sem_init(&finished, 0, 0);
	struct kantele_range range = {.memory = memory, .bytes = BLOCK, .offset = offset};
	struct kantele_request request = {
		.operation = KANTELE_READ,
		.ranges = &range,
		.range_count = 1,
		.context = &finished,
	};
	require(kantele_submit(device, &request) == 0, "a submission");
	sem_wait(&finished);
}

int main(int argc, char **argv)
{
	if (argc != 3) {
		fputs("usage: round_trip 'CONFIG LINE' ID\n", stderr);
		return 1;
	}
	const char *config = argv[1];
	const char *id = argv[2];

	kantele_device *device;
	require(kantele_open(config, id, NULL, &device) == 0, "opening");
	char *written = kantele_alloc(device, 4 * BLOCK);
	require(written != NULL, "allocating");
	char *read_back = written + 2 * BLOCK;
	memset(written, 'a', BLOCK);
	memset(written + BLOCK, 'b', BLOCK);

	write_blocking(device, written);
	read_polled(device, read_back, 0);
	kantele_close(device);

	struct kantele_options with_callback = {.callback = on_event};
	require(kantele_open(config, id, &with_callback, &device) == 0, "opening");
	read_with_callback(device, read_back + BLOCK, 8 * BLOCK);
	kantele_close(device);

	require(memcmp(written, read_back, 2 * BLOCK) == 0, "the comparison");
	kantele_free(written);
	puts("read back what was written");
	return 0;
}
