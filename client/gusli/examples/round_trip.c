/* Writes to a device and reads back in each of the three ways: round_trip 'CONFIG LINE' ID */
#include <kantele_gusli.h>

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK 4096

static sem_t finished;

static void require(int holds, const char *what)
{
	if (!holds) {
		fprintf(stderr, "%s failed: %s\n", what, kantele_last_error());
		exit(1);
	}
}

static void on_event(const struct kantele_event *event)
{
	require(event->status == 0, "a read with a callback");
	sem_post(event->context);
}

int main(int argc, char **argv)
{
	kantele_device *device;
	require(argc == 3 && kantele_open(argv[1], argv[2], NULL, &device) == 0, "opening");
	char *memory = kantele_alloc(device, 4 * BLOCK);
	require(memory != NULL, "allocating");
	memset(memory, 'a', BLOCK);
	memset(memory + BLOCK, 'b', BLOCK);

	/* Blocking: one request writes two blocks that lie apart. */
	struct kantele_range ranges[] = {{memory, BLOCK, 0}, {memory + BLOCK, BLOCK, 8 * BLOCK}};
	struct kantele_request request = {.operation = KANTELE_WRITE, .ranges = ranges, .range_count = 2};
	require(kantele_run(device, &request) == 0, "a write");

	/* Polled. */
	struct kantele_event event;
	ranges[0] = (struct kantele_range){memory + 2 * BLOCK, BLOCK, 0};
	request = (struct kantele_request){.operation = KANTELE_READ, .timeout_ms = 10000, .ranges = ranges, .range_count = 1};
	require(kantele_submit(device, &request) == 0, "a submission");
	require(kantele_poll(device, &event, 1, -1) == 1 && event.status == 0, "a polled read");
	kantele_close(device);

	/* With a callback. */
	require(kantele_open(argv[1], argv[2], &(struct kantele_options){.callback = on_event}, &device) == 0, "opening");
	sem_init(&finished, 0, 0);
	ranges[0] = (struct kantele_range){memory + 3 * BLOCK, BLOCK, 8 * BLOCK};
	request.context = &finished;
	require(kantele_submit(device, &request) == 0, "a submission");
	sem_wait(&finished);
	kantele_close(device);

	require(memcmp(memory, memory + 2 * BLOCK, 2 * BLOCK) == 0, "the comparison");
	kantele_free(memory);
	puts("read back what was written");
	return 0;
}
