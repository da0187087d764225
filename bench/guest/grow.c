/*
 * `grow heap MIB` touches so much new memory, and `grow threads COUNT` has so many at once.
 * `grow wait` prints a line, and waits for the end of its input.
 */
#include <pthread.h>
#include <string.h>

#include "check.h"

static pthread_barrier_t all_started;

static void *meet(void *unused)
{
	pthread_barrier_wait(&all_started);
	return unused;
}

static void start_threads(size_t count)
{
	pthread_t threads[count];

	CHECK(pthread_barrier_init(&all_started, NULL, count) == 0);
	for (size_t i = 0; i < count; i++)
		CHECK(pthread_create(&threads[i], NULL, meet, NULL) == 0);
	for (size_t i = 0; i < count; i++)
		CHECK(pthread_join(threads[i], NULL) == 0);
}

static void fill_heap(size_t mib)
{
	for (size_t i = 0; i < mib << 10; i++) {
		volatile char *piece = malloc(1000);

		CHECK(piece);
		*piece = 1;
	}
}

int main(int argc, char **argv)
{
	if (argc == 2)
		return puts("started") < 0 || fflush(stdout) || getchar() != EOF;
	CHECK(argc == 3);
	(strcmp(argv[1], "heap") == 0 ? fill_heap : start_threads)(atoi(argv[2]));
	return 0;
}
