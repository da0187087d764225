/*
 * `grow heap MIB` touches so much new memory, and `grow threads COUNT` has so many at once.
 * `grow forks MIB COUNT` touches the memory, and then forks so many times between two marks.
 * `grow wait` prints a line, and waits for the end of its input.
 */
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "mark.h"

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

static void fork_and_wait(size_t count)
{
	while (count--) {
		pid_t child = fork();
		int status;

		if (!child)
			_exit(0);
		CHECK(waitpid(child, &status, 0) == child && status == 0);
	}
}

static void measure_forks(size_t mib, size_t count)
{
	volatile char *memory = malloc(mib << 20);

	CHECK(memory);
	for (size_t i = 0; i < mib << 20; i += 4096)
		memory[i] = 1;
	/* The emulator translates the code in the first. */
	fork_and_wait(1);
	mark(PART_WORK);
	fork_and_wait(count);
	mark(PART_NONE);
}

int main(int argc, char **argv)
{
	if (argc == 2)
		return puts("started") < 0 || fflush(stdout) || getchar() != EOF;
	if (argc == 4) {
		measure_forks(atoi(argv[2]), atoi(argv[3]));
		return 0;
	}
	CHECK(argc == 3);
	(strcmp(argv[1], "heap") == 0 ? fill_heap : start_threads)(atoi(argv[2]));
	return 0;
}
