#include "cases.h"

#include <fenv.h>
#include <linux/futex.h>
#include <semaphore.h>
#include <stdatomic.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;
static long total;
static __thread long own;

static void *count_up(void *index)
{
	own = (long)index;
	pthread_barrier_wait(&barrier);
	for (int i = 0; i < 200; i++) {
		CHECK(!pthread_mutex_lock(&lock));
		long seen = total;
		if (i % 50 == 0)
			sched_yield();
		total = seen + 1;
		CHECK(!pthread_mutex_unlock(&lock));
		free(malloc(i << 6));
	}
	CHECK(syscall(SYS_gettid) != getpid() && fegetround() == FE_UPWARD);
	return (void *)own;
}

static void count_in_threads(long count)
{
	pthread_t threads[count];

	CHECK(!fesetround(FE_UPWARD) && !pthread_barrier_init(&barrier, NULL, count));
	for (long i = 0; i < count; i++)
		threads[i] = start(count_up, (void *)i);
	for (long i = 0; i < count; i++)
		CHECK(join(threads[i]) == (void *)i);
	CHECK(total == 200 * count);
}

CASE(sixty_four_threads_share_a_lock)
{
	count_in_threads(64);
}

CASE(priority_inheriting_locks_exclude)
{
	pthread_mutexattr_t kind;

	CHECK(!pthread_mutexattr_init(&kind));
	CHECK(!pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT));
	CHECK(!pthread_mutex_init(&lock, &kind));
	count_in_threads(4);
}

static void *take(void *semaphore)
{
	CHECK(!sem_wait(semaphore));
	return semaphore;
}

/* For a program that is linked with a limit of 8. */
CASE(thread_slots_run_out_and_are_reused)
{
	pthread_t threads[8];
	sem_t go;

	CHECK(!sem_init(&go, 0, 0));
	for (int i = 0; i < 7; i++)
		threads[i] = start(take, &go);
	CHECK(pthread_create(&threads[7], NULL, take, &go) == EAGAIN);
	FAILS(syscall(SYS_clone3, NULL, 0), EINVAL);
	for (int i = 0; i < 7; i++)
		sem_post(&go);
	for (long i = 0; i < number; i++) {
		join(threads[i % 7]);
		sem_post(&go);
		threads[i % 7] = start(take, &go);
	}
}

static atomic_int first, second, woken;

static long futex(atomic_int *word, int operation, int value, long time, void *other, int last)
{
	return syscall(SYS_futex, word, operation | FUTEX_PRIVATE_FLAG, value, time, other, last);
}

static void *wait_with_bits(void *bits)
{
	CHECK(!futex(&first, FUTEX_WAIT_BITSET, 0, 0, NULL, (long)bits));
	woken |= (long)bits;
	return NULL;
}

CASE(futexes_requeue_and_match_bits)
{
	pthread_t threads[3];

	FAILS(futex(&first, FUTEX_WAIT, 1, 0, NULL, 0), EAGAIN);
	FAILS(futex(&first, FUTEX_WAKE_BITSET, 1, 0, NULL, 0), EINVAL);
	FAILS(futex(&first, FUTEX_CMP_REQUEUE, 0, 1, &second, 1), EAGAIN);
	for (long i = 0; i < 3; i++)
		threads[i] = start(wait_with_bits, (void *)(1L << i));
	for (int moved = 0; moved < 3; usleep(1000))
		moved += futex(&first, FUTEX_CMP_REQUEUE, 0, 3, &second, 0);
	CHECK(futex(&first, FUTEX_WAKE, 3, 0, NULL, 0) == 0);
	CHECK(futex(&second, FUTEX_WAKE_BITSET, 3, 0, NULL, 2) == 1);
	join(threads[1]);
	CHECK(woken == 2);
	CHECK(futex(&first, FUTEX_WAKE_OP, 1, 2, &second,
		    FUTEX_OP(FUTEX_OP_ADD, 5, FUTEX_OP_CMP_EQ, 0)) == 2);
	join(threads[0]);
	join(threads[2]);
	CHECK(woken == 7 && second == 5);
}

static int condition, condition_lock;

static void *wait_for_the_lock(void *unused)
{
	CHECK(!syscall(SYS_futex, &condition, FUTEX_WAIT_REQUEUE_PI_PRIVATE, 0, NULL, &condition_lock, 0));
	CHECK((condition_lock & FUTEX_TID_MASK) == gettid());
	CHECK(!syscall(SYS_futex, &condition_lock, FUTEX_UNLOCK_PI_PRIVATE));
	return NULL;
}

CASE(a_requeued_waiter_wakes_with_the_lock)
{
	pthread_t waiter = start(wait_for_the_lock, NULL);

	CHECK(!syscall(SYS_futex, &condition_lock, FUTEX_LOCK_PI_PRIVATE, 0, NULL));
	FAILS(syscall(SYS_futex, &condition, FUTEX_CMP_REQUEUE_PI_PRIVATE, 2, 0L, &condition_lock, 0), EINVAL);
	FAILS(syscall(SYS_futex, &condition, FUTEX_CMP_REQUEUE_PI_PRIVATE, 1, 0L, &condition_lock, 1), EAGAIN);
	while (syscall(SYS_futex, &condition, FUTEX_CMP_REQUEUE_PI_PRIVATE, 1, 0L, &condition_lock, 0) != 1)
		usleep(1000);
	CHECK(!syscall(SYS_futex, &condition_lock, FUTEX_UNLOCK_PI_PRIVATE));
	join(waiter);
}

CASE(timed_waits_are_never_short)
{
	struct timespec span = { 0, 20000000 };
	int64_t begun = nanoseconds(CLOCK_MONOTONIC), deadline;

	FAILS(futex(&first, FUTEX_WAIT, 0, (long)&span, NULL, 0), ETIMEDOUT);
	CHECK(nanoseconds(CLOCK_MONOTONIC) - begun >= span.tv_nsec);
	deadline = nanoseconds(CLOCK_REALTIME) + span.tv_nsec;
	span = (struct timespec){ deadline / 1000000000, deadline % 1000000000 };
	FAILS(futex(&first, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, 0, (long)&span, NULL, -1),
	      ETIMEDOUT);
	CHECK(nanoseconds(CLOCK_REALTIME) >= deadline);
}

static void *lock_and_leave(void *mutex)
{
	CHECK(!pthread_mutex_lock(mutex));
	return NULL;
}

CASE(robust_locks_outlive_their_owners)
{
	pthread_mutex_t *mutex = (void *)map_zeros(PAGE, MAP_SHARED);
	pthread_mutexattr_t kind;
	pid_t child;

	CHECK(!pthread_mutexattr_init(&kind));
	CHECK(!pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST));
	CHECK(!pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED));
	CHECK(!pthread_mutex_init(mutex, &kind));
	join(start(lock_and_leave, mutex));
	CHECK(pthread_mutex_lock(mutex) == EOWNERDEAD && !pthread_mutex_consistent(mutex));
	CHECK(!pthread_mutex_unlock(mutex));
	if (!(child = fork())) {
		lock_and_leave(mutex);
		_exit(0);
	}
	CHECK(!status_of(child) && pthread_mutex_lock(mutex) == EOWNERDEAD);
}

static void *read_for_ever(void *descriptor)
{
	char byte;

	CHECK(read((long)descriptor, &byte, 1) == 2);
	return NULL;
}

static void *spin_for_ever(void *unused)
{
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	for (;;)
		;
	return NULL;
}

CASE(threads_can_be_cancelled)
{
	int ends[2];
	sem_t never;

	CHECK(!pipe(ends) && !sem_init(&never, 0, 0));
	for (int i = 0; i < 12; i++) {
		pthread_t threads[] = {
			start(read_for_ever, (void *)(long)ends[0]),
			start(take, &never),
			start(spin_for_ever, NULL),
		};

		usleep(i * 200);
		for (int j = 0; j < 3; j++)
			CHECK(!pthread_cancel(threads[j]) && join(threads[j]) == PTHREAD_CANCELED);
	}
}

static void *outlive(void *main_thread)
{
	join((pthread_t)main_thread);
	CHECK(write(1, "outlived", 8) == 8);
	return NULL;
}

CASE(the_first_thread_leaves_first)
{
	start(outlive, (void *)pthread_self());
	pthread_exit(NULL);
}

static void *map_for_ever(void *unused)
{
	for (;;) {
		munmap(map_zeros(PAGE, MAP_PRIVATE), PAGE);
		close(dup(0));
		nanoseconds(CLOCK_MONOTONIC);
	}
	return NULL;
}

static void *sleep_with_all_blocked(void *unused)
{
	sigset_t all;

	memset(&all, 0xff, sizeof(all));
	sigsuspend(&all);
	return NULL;
}

CASE(exec_ends_the_other_threads)
{
	int ends[2];
	sem_t never;

	CHECK(!pipe(ends) && !sem_init(&never, 0, 0));
	start(read_for_ever, (void *)(long)ends[0]);
	start(take, &never);
	start(sleep_with_all_blocked, NULL);
	start(map_for_ever, NULL);
	start(spin_for_ever, NULL);
	usleep(20000);
	execl(own_path, own_path, "priority_inheriting_locks_exclude", NULL);
	CHECK(!"execl");
}

CASE(a_fork_among_busy_threads_can_start_threads)
{
	sem_t open;

	CHECK(!sem_init(&open, 0, 1));
	start(map_for_ever, NULL);
	start(map_for_ever, NULL);
	for (int i = 0; i < 8; i++) {
		pid_t child = fork();

		if (!child) {
			CHECK(dup(0) >= 0 && join(start(take, &open)) == &open);
			_exit(0);
		}
		CHECK(!status_of(child));
	}
}
