#include "cases.h"

#include <cpuid.h>
#include <semaphore.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/stat.h>

CASE(a_fork_copies_private_memory_and_shares_the_rest)
{
	char *private = map_zeros(PAGE, MAP_PRIVATE), *shared = map_zeros(2 * PAGE, MAP_SHARED);
	pid_t parent = getpid(), child;
	long random;

	*private = *shared = 1;
	if (!(child = fork())) {
		CHECK(getppid() == parent && getpid() != parent && getpid() == gettid());
		CHECK(++*private == 2 && ++*shared == 2 && getrandom(shared + PAGE, 8, 0) == 8);
		_exit(42);
	}
	CHECK(WEXITSTATUS(status_of(child)) == 42 && *private == 1 && *shared == 2);
	CHECK(getrandom(&random, 8, 0) == 8 && random != *(long *)(shared + PAGE));
	CHECK(*(long *)(shared + PAGE));
}

static void take_turns(sem_t *turns)
{
	pid_t child;

	CHECK(turns != MAP_FAILED && !sem_init(turns, 1, 0) && !sem_init(turns + 1, 1, 0));
	child = fork();
	for (int i = 0; i < 100; i++)
		CHECK(child ? !sem_post(turns) && !sem_wait(turns + 1) :
			      !sem_wait(turns) && !sem_post(turns + 1));
	if (!child)
		_exit(0);
	CHECK(!status_of(child));
}

CASE(processes_wait_on_shared_memory_and_on_files)
{
	take_turns((sem_t *)map_zeros(PAGE, MAP_SHARED));
	take_turns(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, new_file(PAGE), 0));
}

CASE(a_death_by_signal_reaches_the_parent)
{
	int signals[] = { SIGSEGV, SIGABRT, SIGTERM, SIGKILL };

	for (int i = 0; i < 4; i++) {
		pid_t child = fork();
		int status;

		if (!child && i == 0)
			*(volatile int *)number = 1;
		if (!child && i == 1)
			abort();
		while (!child)
			;
		CHECK(i < 2 || !kill(child, signals[i]));
		status = status_of(child);
		CHECK(WIFSIGNALED(status) && WTERMSIG(status) == signals[i]);
	}
}

CASE(vfork_waits_and_reports_through_the_stack)
{
	volatile int error = 0;
	pid_t child = vfork();

	if (!child) {
		usleep(20000);
		execl("/absent", "absent", NULL);
		error = errno;
		_exit(3);
	}
	CHECK(error == ENOENT && WEXITSTATUS(status_of(child)) == 3);
}

CASE(other_programs_can_be_run)
{
	char *arguments[] = { own_path, "the_break_moves", NULL }, line[16];
	FILE *output = popen("echo $((6 * 7))", "r");
	pid_t child;

	CHECK(output && fgets(line, sizeof(line), output) && !strcmp(line, "42\n"));
	CHECK(!pclose(output) && WEXITSTATUS(system("exit 5")) == 5);
	CHECK(posix_spawn(&child, "/absent", NULL, NULL, arguments, environ) == ENOENT);
	CHECK(!posix_spawn(&child, own_path, NULL, NULL, arguments, environ) && !status_of(child));
}

CASE(all_descriptors_are_the_programs)
{
	struct stat status;
	pid_t child;

	CHECK(!syscall(SYS_close_range, 3, ~0U, 0));
	for (int descriptor = 3; descriptor < 1024; descriptor++) {
		FAILS(fstat(descriptor, &status), EBADF);
		FAILS(close(descriptor), EBADF);
	}
	CHECK(dup(0) == 3);
	for (int descriptor = 1023; descriptor > 1000; descriptor--)
		CHECK(dup2(0, descriptor) == descriptor);
	if (!(child = fork()))
		_exit(dup(0));
	CHECK(WEXITSTATUS(status_of(child)) == 4);
}

CASE(a_fork_needs_a_free_descriptor)
{
	pid_t child;

	while (dup(0) >= 0)
		;
	FAILS(fork(), EAGAIN);
	CHECK(!close(3));
	if (!(child = fork()))
		_exit(dup(0));
	CHECK(WEXITSTATUS(status_of(child)) == 3);
}

CASE(unknown_calls_give_enosys)
{
	FAILS(syscall(1000), ENOSYS);
	FAILS(syscall(-1), ENOSYS);
}

CASE(the_processor_and_the_first_stack_are_described)
{
	unsigned a, b, c, d;

	CHECK(__get_cpuid(0, &a, &b, &c, &d) && !memcmp(&b, "Auth", 4));
	CHECK(__get_cpuid(1, &a, &b, &c, &d) && c & bit_OSXSAVE && c & bit_AVX);
	CHECK(__get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2);
	CHECK(__get_cpuid_count(0xd, 2, &a, &b, &c, &d) && a == 256 && b == 576);
	CHECK(getauxval(AT_PAGESZ) == PAGE && getauxval(AT_UID) == getuid());
	CHECK(!strcmp((char *)getauxval(AT_EXECFN), own_path) && getenv("PATH"));
}

CASE(clocks_follow_linux_and_never_go_back)
{
	int64_t last = 0, begun = nanoseconds(CLOCK_MONOTONIC);

	while (last < begun + 600000000) {
		int64_t now = nanoseconds(CLOCK_MONOTONIC), deadline = now + 1000000;
		struct timespec until = { deadline / 1000000000, deadline % 1000000000 };

		CHECK(now >= last && !clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL));
		CHECK((last = nanoseconds(CLOCK_MONOTONIC)) >= deadline);
	}
	/* Linux itself answers for this clock, which differs by no leap second in the guest. */
	begun = nanoseconds(CLOCK_TAI);
	last = nanoseconds(CLOCK_REALTIME);
	CHECK(last > begun - 1000000 && last < nanoseconds(CLOCK_TAI) + 1000000);
}

/* Ends with status 0 if both devices give something other than zeros. */
CASE(reads_the_random_devices)
{
	long one = 0, other = 0;

	CHECK(read(open("/dev/urandom", O_RDONLY), &one, 8) == 8);
	CHECK(read(dup(open("/dev/random", O_RDONLY)), &other, 8) == 8);
	CHECK(one && other && one != other);
}

CASE(writes)
{
	int null = open("/dev/null", O_WRONLY);

	for (long i = 0; i < number; i++)
		CHECK(write(null, "x", 1) == 1);
}

CASE(stays_inside)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

	for (long i = 0; i < number; i++) {
		char *memory = map_zeros(PAGE, MAP_PRIVATE);
		long id;

		__asm__ volatile("syscall" : "=a"(id) : "a"(SYS_getpid) : "rcx", "r11");
		CHECK(++*memory && !munmap(memory, PAGE) && id == getpid());
		CHECK(!pthread_mutex_lock(&lock) && !pthread_mutex_unlock(&lock));
		CHECK(nanoseconds(CLOCK_MONOTONIC) > 0);
	}
}

static int count_threads(void)
{
	struct stat status;

	CHECK(!stat("/proc/self/task", &status));
	return status.st_nlink - 2;
}

/* Prints whether a burst of calls started a thread. That must end when the calls do. */
CASE(looks_for_the_worker)
{
	int calls = 0;

	while (calls < 5000 && count_threads() == 1)
		calls++;
	printf(calls < 5000 ? "polled" : "synchronous");
	while (count_threads() > 1)
		usleep(20000);
}

CASE(calls_lose_privileges_with_their_thread)
{
	for (int i = 0; i < 2000; i++) {
		if (i == 1000)
			CHECK(!setuid(1000));
		CHECK(access("/proc/kmsg", R_OK) == (i < 1000 ? 0 : -1));
	}
}

/* Each burst starts the worker, which must not take the thread's place in /proc. */
CASE(a_thread_opens_its_own_status)
{
	for (int round = 0; round < 10; round++) {
		FILE *status;
		int id;

		for (int i = 0; i < 300; i++)
			getppid();
		CHECK((status = fopen("/proc/thread-self/stat", "r")) && fscanf(status, "%d", &id) == 1);
		CHECK(id == syscall(SYS_gettid) && !fclose(status));
	}
}
