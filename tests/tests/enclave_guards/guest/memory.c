/* Who pays for an enclave's memory, and what happens when that runs short. */
#include <semaphore.h>
#include <sys/stat.h>

#include "probe.h"

#define PRIVATE (MAP_KIND_PRIVATE | READ_WRITE)
#define GROUP "/tmp/groups/probe"
#define MEGABYTE 256

static u64 megabytes(const char *key)
{
	return number_in("/proc/self/status", key) / 1024;
}

static u64 group_megabytes(void)
{
	return number_in(GROUP "/memory.current", "") >> 20;
}

void confine(const char *memory, const char *swap)
{
	rmdir(GROUP);
	SAME(mkdir(GROUP, 0700), 0);
	write_file(GROUP "/memory.max", memory);
	write_file(GROUP "/memory.swap.max", swap);
	write_file(GROUP "/cgroup.procs", "0");
}

/* Linux says EAGAIN if it found less than that. */
static void reclaim(const char *amount)
{
	int file = open(GROUP "/memory.reclaim", O_WRONLY);

	CHECK(write(file, amount, strlen(amount)) > 0 || errno == EAGAIN);
	close(file);
}

static struct thread enclave_with(u64 pages, u64 kind)
{
	struct thread it = new_enclave();

	map_inside(&it, HEAP, pages, kind | READ_WRITE);
	SAME(ORDER(&it, ORDER_FILL, HEAP, pages, 7), 0);
	return it;
}

SCENARIO(frames_are_charged_to_the_process_and_its_group)
{
	struct thread it;

	confine("max", "0");
	CHECK(megabytes("RssAnon:") < 2 && group_megabytes() < 2);
	it = enclave_with(8 * MEGABYTE, MAP_KIND_PRIVATE);
	CHECK(megabytes("RssAnon:") >= 8 && group_megabytes() >= 8);

	/* Pressure takes what the enclave has unmapped, and without swap nothing else. */
	map_inside(&it, HEAP + 4 * MEGABYTE * PAGE_SIZE, 4 * MEGABYTE, MAP_KIND_NONE);
	reclaim("16M");
	SAME(megabytes("RssAnon:"), 4);
	SAME(megabytes("VmSwap:"), 0);
	SAME(ORDER(&it, ORDER_CHECK, HEAP, 4 * MEGABYTE, 7), 0);

	close(it.file);
	CHECK(megabytes("RssAnon:") < 2 && group_megabytes() < 2);
}

SCENARIO(the_last_fork_pays_for_shared_frames)
{
	struct thread it = enclave_with(4 * MEGABYTE, MAP_KIND_SHARED), copy = fork_enclave(&it);
	int closed[2];
	pid_t child;
	char none;

	SAME(pipe(closed), 0);
	child = fork();
	if (!child) {
		close(it.file);
		close(closed[1]);
		SAME(resume(&copy), 0);
		SAME(read(closed[0], &none, 1), 0);
		CHECK(megabytes("RssAnon:") >= 4);
		SAME(ORDER(&copy, ORDER_CHECK, HEAP, 4 * MEGABYTE, 7), 0);
		close(copy.file);
		CHECK(megabytes("RssAnon:") < 2);
		_exit(0);
	}
	close(copy.file);
	close(it.file);
	close(closed[1]);
	SAME(status_of(child), 0);
	CHECK(megabytes("RssAnon:") < 2);
}

/* The fork is never run, so nothing tells the driver whose it is. */
SCENARIO(whoever_holds_an_orphaned_fork_pays_for_it)
{
	u64 kinds[] = { MAP_KIND_PRIVATE, MAP_KIND_SHARED, MAP_KIND_FAMILY };

	for (size_t i = 0; i < LENGTH(kinds); i++) {
		int results[2];
		char result;

		SAME(pipe(results), 0);
		if (!fork()) {
			u64 start = kinds[i] == MAP_KIND_FAMILY ? FAMILY : HEAP;
			struct thread it = new_enclave(), copy;

			map_inside(&it, start, start == HEAP ? 8 * MEGABYTE :
				   (ADDRESS_END - FAMILY) / PAGE_SIZE, kinds[i] | READ_WRITE);
			ORDER(&it, ORDER_FILL, start, 8 * MEGABYTE, 7);
			copy = fork_enclave(&it);
			if (fork())
				_exit(0);

			close(it.file);
			for (int tries = 0; megabytes("RssAnon:") < 8; tries++)
				CHECK(tries < 600 && !usleep(100000));
			SAME(resume(&copy), 0);
			SAME(ORDER(&copy, ORDER_CHECK, start, 8 * MEGABYTE, 7), 0);
			close(copy.file);
			CHECK(megabytes("RssAnon:") < 2);
			SAME(write(results[1], "+", 1), 1);
			_exit(0);
		}
		close(results[1]);
		SAME(read(results[0], &result, 1), 1);
	}
}

SCENARIO(a_fork_that_cannot_get_its_copies_ends_alone)
{
	struct thread it = enclave_with(8 * MEGABYTE, MAP_KIND_PRIVATE);

	for (u64 size = 1; size <= 8; size += 7) {
		struct thread copy = fork_enclave(&it);
		pid_t child = fork();

		if (!child) {
			confine("4M", "0");
			SAME(resume(&copy), 0);
			_exit(ORDER(&copy, ORDER_FILL, HEAP, size * MEGABYTE, 8));
		}
		close(copy.file);
		SAME(status_of(child), size < 4 ? 0 : KILLED);
		SAME(ORDER(&it, ORDER_CHECK, HEAP, 8 * MEGABYTE, 7), 0);
	}
}

SCENARIO(pages_that_forks_share_are_evicted_and_can_be_moved)
{
	struct thread it, copy;

	confine("max", "max");
	it = enclave_with(2 * MEGABYTE, MAP_KIND_PRIVATE);
	copy = fork_enclave(&it);
	SAME(resume(&copy), 0);
	reclaim("16M");
	SAME(megabytes("RssAnon:"), 0);
	SAME(megabytes("VmSwap:"), 4);

	SAME(OPERATE(&copy, OP_MOVE, HEAP, 2 * MEGABYTE, 2UL * HEAP), 0);
	SAME(OPERATE(&copy, OP_MOVE, 2UL * HEAP, 2 * MEGABYTE, HEAP), 0);
	SAME(ORDER(&copy, ORDER_CHECK, HEAP, 2 * MEGABYTE, 7), 0);
	SAME(ORDER(&it, ORDER_CHECK, HEAP, 2 * MEGABYTE, 7), 0);
}

SCENARIO(without_swap_a_group_kills_the_enclave_that_outgrows_it)
{
	for (u64 size = 4; size <= 16; size += 12) {
		pid_t child = fork();

		if (!child) {
			confine("8M", "0");
			enclave_with(size * MEGABYTE, MAP_KIND_PRIVATE);
			_exit(0);
		}
		SAME(status_of(child), size < 8 ? 0 : KILLED);
	}
}

SCENARIO(evicted_pages_survive_a_fork_and_go_with_an_unmap)
{
	struct thread it, copy;

	confine("max", "max");
	it = enclave_with(2 * MEGABYTE, MAP_KIND_PRIVATE);
	reclaim("16M");
	SAME(megabytes("VmSwap:"), 2);
	SAME(megabytes("RssAnon:"), 0);
	CHECK(number_in(GROUP "/memory.swap.current", "") >> 20);

	copy = fork_enclave(&it);
	SAME(resume(&copy), 0);
	SAME(ORDER(&it, ORDER_CHECK, HEAP, MEGABYTE, 7), 0);
	ORDER(&it, ORDER_FILL, HEAP, MEGABYTE, 8);
	map_inside(&it, HEAP, 2 * MEGABYTE, MAP_KIND_NONE);
	SAME(megabytes("VmSwap:"), 2);
	SAME(ORDER(&copy, ORDER_CHECK, HEAP, 2 * MEGABYTE, 7), 0);
	SAME(megabytes("VmSwap:"), 0);
}

SCENARIO(with_swap_a_fork_need_not_fit_in_memory)
{
	struct thread it, copy;

	confine("3M", "max");
	it = enclave_with(2 * MEGABYTE, MAP_KIND_PRIVATE);
	copy = fork_enclave(&it);
	SAME(ORDER(&it, ORDER_FILL, HEAP, 2 * MEGABYTE, 8), 0);
	close(it.file);
	SAME(resume(&copy), 0);
	SAME(ORDER(&copy, ORDER_CHECK, HEAP, 2 * MEGABYTE, 7), 0);
}

#define PART 48

static sem_t progress;

static void *churn(void *thread)
{
	struct thread *it = thread;
	u64 part = HEAP + it->number * PART * PAGE_SIZE;

	for (u64 round = 0; round < size_argument; round++) {
		map_inside(it, part, PART / 2, PRIVATE);
		SAME(ORDER(it, ORDER_FILL, part, PART, round), 0);
		sem_post(&progress);
		SAME(ORDER(it, ORDER_FILL, SPARE + it->number * 8 * PAGE_SIZE, 8, round), 0);
		SAME(ORDER(it, ORDER_CHECK, part, PART, round), 0);
		if (!it->number)
			close(fork_enclave(it).file);
	}
	return NULL;
}

/* Pressure without a pause would let no thread get anywhere. */
static void *press(void *unused)
{
	while (!sem_wait(&progress)) {
		reclaim("64K");
		SAME(write(1, ".", 1), 1);
	}
	return NULL;
}

/* Threads that map, borrow and fork, while their pages are being evicted. */
static void work_under_pressure(void)
{
	struct thread threads[3] = { new_enclave() };
	pthread_t tasks[3], presser;

	map_inside(threads, HEAP, 3 * PART, PRIVATE);
	sem_init(&progress, 0, 0);
	threads[1] = new_thread(threads, 1);
	threads[2] = new_thread(threads, 2);
	SAME(pthread_create(&presser, NULL, press, NULL), 0);
	for (int i = 0; i < 3; i++)
		SAME(pthread_create(&tasks[i], NULL, churn, &threads[i]), 0);
	for (int i = 0; i < 3; i++)
		pthread_join(tasks[i], NULL);
}

SCENARIO(threads_keep_their_memory_under_pressure)
{
	confine("max", "max");
	work_under_pressure();
}

static pid_t start_worker(int output)
{
	pid_t child = fork();

	if (!child) {
		dup2(output, 1);
		size_argument = -1;
		work_under_pressure();
		_exit(0);
	}
	return child;
}

SCENARIO(kill_under_pressure)
{
	confine("max", "max");
	kill_at_many_moments(start_worker);
}
