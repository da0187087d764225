/* Ordinary use of the driver: threads, signals, loans and forks. */
#include <sys/resource.h>
#include <sys/time.h>

#include "probe.h"

#define PRIVATE (MAP_KIND_PRIVATE | READ_WRITE)
#define SIGNALS (DATA + offsetof(struct record, signals))

static volatile u64 *const flag = (void *)FLAG;
static volatile u64 *const spare = (void *)SPARE;

SCENARIO(an_enclave_grows_and_keeps_its_memory)
{
	struct thread it = new_enclave();

	map_inside(&it, HEAP, 1 << 20, PRIVATE);
	SAME(ORDER(&it, ORDER_CHECK, HEAP, 1, 7), 1);
	SAME(ORDER(&it, ORDER_FILL, HEAP, 2000, 7), 0);
	SAME(ORDER(&it, ORDER_CHECK, HEAP, 2000, 7), 0);
	map_inside(&it, HEAP, 1000, PRIVATE);
	SAME(ORDER(&it, ORDER_CHECK, HEAP, 2000, 7), 1000);
}

static void raise_flag(int signal)
{
	*flag = 1;
}

SCENARIO(time_inside_is_the_tasks_user_time)
{
	struct itimerval timer = { .it_value.tv_usec = 300000 };
	struct thread it = new_enclave();
	struct rusage usage;

	/* Only time that counts as the user's brings this signal. */
	signal(SIGVTALRM, raise_flag);
	SAME(setitimer(ITIMER_VIRTUAL, &timer, NULL), 0);
	SAME(ORDER(&it, ORDER_AWAIT, FLAG, 5), 5);
	SAME(getrusage(RUSAGE_SELF, &usage), 0);
	CHECK(usage.ru_utime.tv_sec || usage.ru_utime.tv_usec > 100000);
}

SCENARIO(a_signal_interrupts_a_run_and_is_passed_on_once)
{
	struct thread it = new_enclave();

	signal(SIGALRM, raise_flag);
	place_order(&it, (struct order){ ORDER_AWAIT, SIGNALS, 5 });
	ualarm(50000, 50000);
	FAILS(ioctl(it.file, VEIL_IOCTL_ENC_RUN, &it.run), EINTR);
	ualarm(0, 0);

	it.run.signal = 1;
	SAME(resume(&it), 0);
	SAME(it.run.value, 5);
	SAME(it.run.signal, 0);
	SAME(ORDER(&it, ORDER_READ, SIGNALS), 1);
}

/* Spreads RSI over a vector register, a base and R8, and gives their changes once *RDI is set. */
static const char hold_registers[] =
	"\xc4\x61\xf9\x6e\xfe"			/* vmovq %rsi, %xmm15 */
	"\xc4\x42\x7d\x59\xff"			/* vpbroadcastq %xmm15, %ymm15 */
	"\xf3\x48\x0f\xae\xd6"			/* wrfsbase %rsi */
	"\x49\x89\xf0"				/* mov %rsi, %r8 */
	"\xf0\x48\xff\x47\x08"			/* lock incq 8(%rdi) */
	"\x48\x83\x3f\x00\x74\xfa"		/* 1: cmpq $0, (%rdi); je 1b */
	"\xc4\x63\x7d\x19\xf8\x01"		/* vextractf128 $1, %ymm15, %xmm0 */
	"\xc4\xe1\xf9\x7e\xc0"			/* vmovq %xmm0, %rax */
	"\xf3\x48\x0f\xae\xc1"			/* rdfsbase %rcx */
	"\x48\x31\xf0\x48\x31\xf1\x49\x31\xf0"	/* xor %rsi into %rax, %rcx and %r8 */
	"\x48\x09\xc8\x4c\x09\xc0\xc3";		/* or them into %rax; ret */

static pthread_barrier_t all_created;

static void *hold(void *thread)
{
	struct thread *it = thread;

	pthread_barrier_wait(&all_created);
	SAME(ORDER(it, ORDER_CALL, SCRATCH, FLAG, 0x5ec0000 + it->number), 0);
	return NULL;
}

SCENARIO(many_threads_share_two_cpus_and_keep_their_registers)
{
	static struct thread threads[MOST_THREADS];
	pthread_t tasks[MOST_THREADS];

	pthread_barrier_init(&all_created, NULL, MOST_THREADS);
	threads[0] = new_enclave();
	load_code(&threads[0], hold_registers, sizeof(hold_registers));
	for (int i = 1; i < MOST_THREADS; i++)
		threads[i] = new_thread(&threads[0], i);
	for (int i = 0; i < MOST_THREADS; i++)
		SAME(pthread_create(&tasks[i], NULL, hold, &threads[i]), 0);

	/* None of them ever leaves by itself, so all can have begun only by pre-emption. */
	while (flag[1] < MOST_THREADS)
		usleep(10000);
	*flag = 1;
	for (int i = 0; i < MOST_THREADS; i++)
		pthread_join(tasks[i], NULL);
}

SCENARIO(a_loan_follows_the_processs_mapping)
{
	struct thread it = new_enclave();

	/* The first read is of the zero page, which the write must replace. */
	SAME(ORDER(&it, ORDER_READ, SPARE), 0);
	ORDER(&it, ORDER_WRITE, SPARE, 1);
	SAME(spare[0], 1);
	SAME(ORDER(&it, ORDER_READ, SPARE + PAGE_SIZE), 0);
	spare[PAGE_SIZE / 8] = 2;
	SAME(ORDER(&it, ORDER_READ, SPARE + PAGE_SIZE), 2);

	SAME(OPERATE(&it, OP_MAP, HEAP, 1, MAP_KIND_OUTSIDE | READ_WRITE, SPARE), 0);
	SAME(ORDER(&it, ORDER_READ, HEAP), 1);
	SAME(madvise((void *)SPARE, PAGE_SIZE, MADV_DONTNEED), 0);
	SAME(ORDER(&it, ORDER_READ, HEAP), 0);
	SAME(ORDER(&it, ORDER_WRITE, SPARE, 3), 3);

	SAME(mprotect((void *)SPARE, PAGE_SIZE, PROT_READ), 0);
	SAME(ORDER(&it, ORDER_READ, HEAP), 3);
	SAME(ORDER(&it, ORDER_WRITE, HEAP, 4), FAULTED + VECTOR_NO_LOAN);
	SAME(munmap((void *)SPARE, PAGE_SIZE), 0);
	SAME(ORDER(&it, ORDER_READ, SPARE), FAULTED + VECTOR_NO_LOAN);

	map_inside(&it, HEAP, 1, PRIVATE);
	SAME(ORDER(&it, ORDER_READ, HEAP), 0);
}

static u64 word_on_disk(const char *path, off_t offset)
{
	int file = open(path, O_RDONLY);
	u64 word;

	SAME(posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED), 0);
	SAME(pread(file, &word, 8, offset), 8);
	close(file);
	return word;
}

/* In the current folder, whose file system must write pages back. */
SCENARIO(writes_to_a_lent_file_reach_the_disk)
{
	int file = open("lent", O_RDWR | O_CREAT | O_TRUNC, 0600);
	struct thread it = new_enclave();

	SAME(ftruncate(file, 2 * PAGE_SIZE), 0);
	SAME(mmap((void *)SPARE, 2 * PAGE_SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0), SPARE);
	ORDER(&it, ORDER_WRITE, SPARE, 1);
	SAME(fsync(file), 0);
	ORDER(&it, ORDER_WRITE, SPARE, 2);
	SAME(ORDER(&it, ORDER_READ, SPARE + PAGE_SIZE), 0);

	SAME(ftruncate(file, PAGE_SIZE), 0);
	SAME(ORDER(&it, ORDER_READ, SPARE + PAGE_SIZE), FAULTED + VECTOR_NO_LOAN);
	SAME(munmap((void *)SPARE, 2 * PAGE_SIZE), 0);
	SAME(fsync(file), 0);
	SAME(word_on_disk("lent", 0), 2);
}

static void *await_flag(void *thread)
{
	SAME(ORDER(thread, ORDER_AWAIT, FLAG, 5), 5);
	return NULL;
}

SCENARIO(a_fork_copies_private_memory_and_outlives_its_parent)
{
	int results[2];
	char result;

	SAME(pipe(results), 0);
	if (!fork()) {
		struct thread it = new_enclave(), other = new_thread(&it, 1), copy;
		pid_t parent = getpid();
		pthread_t task;

		map_inside(&it, HEAP, 100, PRIVATE);
		map_inside(&it, SCRATCH, 1, MAP_KIND_SHARED | READ_WRITE);
		ORDER(&it, ORDER_FILL, HEAP, 100, 7);
		SAME(pthread_create(&task, NULL, await_flag, &other), 0);
		usleep(20000);

		copy = fork_enclave(&it);
		ORDER(&it, ORDER_FILL, HEAP, 100, 8);
		ORDER(&it, ORDER_WRITE, SCRATCH, 9);
		if (fork()) {
			*flag = 1;
			pthread_join(task, NULL);
			_exit(0);
		}

		FAILS(resume(&it), EPERM);
		while (getppid() == parent)
			usleep(1000);
		SAME(resume(&copy), 0);
		SAME(copy.run.value, 1);
		SAME(ORDER(&copy, ORDER_CHECK, HEAP, 100, 7), 0);
		SAME(ORDER(&copy, ORDER_READ, SCRATCH), 9);
		close(copy.file);
		SAME(write(results[1], "+", 1), 1);
		_exit(0);
	}
	close(results[1]);
	SAME(read(results[0], &result, 1), 1);
}

SCENARIO(limits_bind_an_enclave_and_its_forks)
{
	struct veil_enc_limit limit = { WINDOW, 2 * PAGE_SIZE, 200 };
	int file = create_enclave(0);
	struct thread both[2];

	SAME(ioctl(file, VEIL_IOCTL_ENC_LIMIT, &limit), 0);
	FAILS(ioctl(file, VEIL_IOCTL_ENC_LIMIT, &limit), EEXIST);
	fill_enclave(file);
	both[0] = start_enclave(file);
	SAME(resume(&both[0]), 0);
	both[1] = fork_enclave(&both[0]);
	SAME(resume(&both[1]), 0);

	memset((void *)WINDOW, 0, 3 * PAGE_SIZE);
	for (struct thread *it = both; it < both + 2; it++) {
		SAME(ORDER(it, ORDER_READ, WINDOW + PAGE_SIZE), 0);
		SAME(ORDER(it, ORDER_READ, WINDOW + 2 * PAGE_SIZE), FAULTED + VECTOR_NO_LOAN);
		map_inside(it, HEAP, 200, PRIVATE);
		SAME(ORDER(it, ORDER_FILL, HEAP, 100, 7), 0);
		place_order(it, (struct order){ ORDER_FILL, HEAP, 200 });
		FAILS(resume(it), ENOMEM);
	}
}
