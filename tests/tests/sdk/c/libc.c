/* What the SDK changes in musl: the allocator, and how system calls are made and cancelled. */
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define THREADS 4
#define BLOCKS 64

static atomic_int stop;

static void check_sizes(void)
{
	volatile size_t huge = SIZE_MAX - 20;
	char *volatile block = calloc(3, 1 << 20);

	CHECK(block && !block[12345] && malloc_usable_size(block) >= 3 << 20);
	block[12345] = 7;
	CHECK((block = realloc(block, 9 << 20)) && block[12345] == 7);
	CHECK(!realloc(block, huge) && errno == ENOMEM && block[12345] == 7);
	free(block);
	CHECK(!(block = malloc(huge)) && errno == ENOMEM);
	CHECK(!(block = aligned_alloc(64, huge)) && errno == ENOMEM);
	CHECK(!(block = aligned_alloc(48, 48)) && errno == EINVAL);
	for (size_t alignment = 1; alignment <= 1 << 21; alignment *= 8) {
		CHECK((block = aligned_alloc(alignment, 100)));
		CHECK((uintptr_t)block % alignment == 0 && (uintptr_t)block % 16 == 0);
		memset(block, 1, 100);
		free(block);
		CHECK((block = calloc(1, 100)) && !block[50]);
	}
}

static void *churn(void *seed)
{
	unsigned char *blocks[BLOCKS] = { 0 };
	unsigned state = (uintptr_t)seed;
	size_t sizes[BLOCKS];

	for (int round = 0; round < 2000 || !stop; round++) {
		int index = rand_r(&state) % BLOCKS;
		unsigned char mark = (uintptr_t)seed * BLOCKS + index;

		CHECK(!blocks[index] ||
		      (blocks[index][0] == mark && blocks[index][sizes[index] - 1] == mark));
		free(blocks[index]);
		sizes[index] = rand_r(&state) % 3000 + 1;
		CHECK((blocks[index] = malloc(sizes[index])));
		blocks[index][0] = blocks[index][sizes[index] - 1] = mark;
	}
	return NULL;
}

/* Each child would hang if it inherited the allocator's lock, and fail if the heap were half changed. */
static void fork_among_threads(void)
{
	pthread_t threads[THREADS];
	int status;

	for (uintptr_t i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, churn, (void *)i));
	for (int i = 0; i < 5; i++) {
		if (!fork()) {
			stop = 1;
			churn(NULL);
			_exit(0);
		}
		CHECK(wait(&status) > 0 && status == 0);
	}
	stop = 1;
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

static void *read_for_ever(void *descriptor)
{
	char byte;

	return (void *)read(*(int *)descriptor, &byte, 1);
}

static void cancel_a_read(void)
{
	pthread_t thread;
	void *result;
	int ends[2];

	CHECK(!pipe(ends));
	for (int delay = 0; delay < 200000; delay = delay * 10 + 100) {
		CHECK(!pthread_create(&thread, NULL, read_for_ever, ends));
		usleep(delay);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED);
	}
}

int main(void)
{
	check_sizes();
	fork_among_threads();
	cancel_a_read();
	puts("done");
	return 0;
}
