/* Wrong use of /dev/veil. */
#include <grp.h>

#include "probe.h"
#include "veil.h"

#define NOBODY 65534
#define FILES 3
#define TASKS 4

static void become_nobody(void)
{
	SAME(setgroups(0, NULL), 0);
	SAME(setgid(NOBODY), 0);
	SAME(setuid(NOBODY), 0);
}

SCENARIO(any_user_has_enclaves_and_only_root_has_calls)
{
	struct veil_device_call status = { .reply = SPARE, .reply_capacity = 4 * PAGE_SIZE };
	struct veil_device_call enc = { .service = VEIL_SERVICE_ENC };
	int roots = open("/dev/veil", O_RDWR), roots_enclave = create_enclave(0), own;
	struct thread it;

	SAME(ioctl(roots, VEIL_IOCTL_CALL, &status), 0);
	FAILS(ioctl(roots, VEIL_IOCTL_CALL, &enc), EPERM);

	become_nobody();
	own = open("/dev/veil", O_RDWR);
	FAILS(ioctl(own, VEIL_IOCTL_CALL, &status), EPERM);
	FAILS(ioctl(own, VEIL_IOCTL_RELAY), EPERM);
	FAILS(ioctl(roots_enclave, VEIL_IOCTL_CALL, &status), EPERM);
	it = new_enclave();
	SAME(ORDER(&it, ORDER_WRITE, DATA + 64, 7), 7);
}

#define ADD(file, ...) ioctl(file, VEIL_IOCTL_ENC_ADD, &(struct veil_enc_add){ __VA_ARGS__ })
#define START(file, ...) ioctl(file, VEIL_IOCTL_ENC_START, &(struct veil_enc_start){ __VA_ARGS__ })

SCENARIO(each_wrong_step_gets_its_error_and_spoils_nothing)
{
	int file = open("/dev/veil", O_RDWR);
	struct thread it = { .file = file };

	FAILS(ADD(file, CODE, 1, PROT_READ), EINVAL);
	FAILS(resume(&it), EINVAL);
	FAILS(ioctl(file, VEIL_IOCTL_ENC_CREATE + 0x40), ENOTTY);
	FAILS(ioctl(file, VEIL_IOCTL_ENC_CREATE, VEIL_ENC_FLAGS_ALL + 1), EINVAL);
	SAME(ioctl(file, VEIL_IOCTL_ENC_CREATE, 0), 0);
	FAILS(ioctl(file, VEIL_IOCTL_ENC_CREATE, 0), EEXIST);

	FAILS(resume(&it), EINVAL);
	FAILS(ioctl(file, VEIL_IOCTL_ENC_ADD, NULL), EFAULT);
	FAILS(ADD(file, CODE, 1, PROT_READ, 1), EFAULT);
	FAILS(ADD(file, CODE + 1, 1, PROT_READ), EINVAL);
	FAILS(ADD(file, CODE, 0, PROT_READ), EINVAL);
	FAILS(ADD(file, CODE, 1UL << 52, PROT_READ), EINVAL);
	FAILS(ADD(file, ADDRESS_END, 1, PROT_READ), EINVAL);
	FAILS(ADD(file, CODE, 1, PROT_ALL + 1), EINVAL);
	fill_enclave(file);
	FAILS(ADD(file, DATA, 1, PROT_READ), EINVAL);

	FAILS(START(file, GATE_ENTRY, STACKS, 1), EINVAL);
	FAILS(START(file, CODE, DIRECT_MAP, 1), EINVAL);
	FAILS(START(file, CODE, STACKS, 1, 1), EFAULT);
	FAILS(START(file, CODE, STACKS, 1, SPARE), EKEYREJECTED);
	it = start_enclave(file);
	FAILS(START(file, CODE, STACKS, 1), EINVAL);
	FAILS(ADD(file, HEAP, 1, PROT_READ), EINVAL);
	FAILS(ioctl(file, VEIL_IOCTL_ENC_CLIENT, &(struct veil_enc_client){ 0 }), EINVAL);
	SAME(mmap(NULL, PAGE_SIZE, PROT_READ, MAP_SHARED, file, 0), MAP_FAILED);

	SAME(resume(&it), 0);
	SAME(ORDER(&it, ORDER_WRITE, DATA + 64, 7), 7);
}

/* Gives 1 if it was refused, and then lets the thread finish. */
static void *contend(void *thread)
{
	if (!resume(thread))
		return NULL;
	SAME(errno, EBUSY);
	*(volatile u64 *)FLAG = 1;
	return (void *)1;
}

SCENARIO(a_thread_runs_only_through_its_own_file_and_process)
{
	struct thread mine = new_enclave(), theirs = new_enclave(), wrong = mine;
	u64 handles[] = {
		theirs.run.thread, mine.run.thread + 8, 0, -PAGE_SIZE, 1UL << 40, GATE_ENTRY,
	};
	pthread_t task;
	u64 refusals;
	void *others;
	pid_t child;

	for (size_t i = 0; i < LENGTH(handles); i++) {
		wrong.run.thread = handles[i];
		FAILS(resume(&wrong), EBUSY);
	}

	child = fork();
	if (!child) {
		FAILS(resume(&mine), EPERM);
		FAILS(ADD(mine.file, HEAP, 1, PROT_READ), EBUSY);
		_exit(0);
	}
	SAME(status_of(child), 0);

	/* Of two tasks that want one thread, one is refused. */
	wrong = theirs;
	place_order(&theirs, (struct order){ ORDER_AWAIT, FLAG, 5 });
	wrong.run.argument = theirs.run.argument;
	SAME(pthread_create(&task, NULL, contend, &wrong), 0);
	refusals = (u64)contend(&theirs);
	pthread_join(task, &others);
	SAME(refusals + (u64)others, 1);
	SAME(ORDER(&mine, ORDER_WRITE, DATA + 64, 7), 7);
}

SCENARIO(an_enclave_ends_with_its_process_whoever_has_its_file)
{
	int file = create_enclave(0);
	struct thread it;
	u64 before, after;
	pid_t child;

	fill_enclave(file);
	it = start_enclave(file);
	before = number_in("/proc/self/status", "RssAnon:");
	child = fork();
	if (!child) {
		SAME(resume(&it), 0);
		map_inside(&it, HEAP, 1000, MAP_KIND_PRIVATE | READ_WRITE);
		ORDER(&it, ORDER_FILL, HEAP, 1000);
		SAME(system("veil status | grep -q 'enclaves.*[^0-9]1\\b'"), 0);
		_exit(0);
	}
	SAME(status_of(child), 0);
	after = number_in("/proc/self/status", "RssAnon:");
	CHECK(after < before + 1000);
	SAME(system("veil status | grep -q 'enclaves.*[^0-9]0\\b'"), 0);
	FAILS(resume(&it), EPERM);
}

/* All tasks use these at once, with no lock, and the processes that they fork do too. */
static volatile int files[FILES];
static volatile u64 handles[FILES];

static u64 odd_value(u64 *state)
{
	static const u64 values[] = {
		0, 1, 2, 7, 64, 65, CODE, DATA, STACKS, HEAP, SPARE, SPARE + 1, ADDRESS_END,
		ADDRESS_END - PAGE_SIZE, DIRECT_MAP, -1,
	};
	u64 random = next_random(state);

	return random & 0x70 ? values[random % 16] : random >> (random >> 8 & 63);
}

static void replace_enclave(int which)
{
	int file = create_enclave(0);

	fill_enclave(file);
	handles[which] = start_enclave(file).run.thread;
	SAME(dup2(file, files[which]), files[which]);
	close(file);
}

static void run_something(int which, unsigned int number, u64 *state, u64 *runs)
{
	const struct order orders[] = {
		{ ORDER_OPERATE, OP_MAP, HEAP, 40, MAP_KIND_PRIVATE | READ_WRITE },
		{ ORDER_OPERATE, OP_MAP, HEAP, 40, MAP_KIND_SHARED | READ_WRITE },
		{ ORDER_OPERATE, OP_MAP, HEAP, 40, MAP_KIND_OUTSIDE | READ_WRITE, SPARE },
		{ ORDER_OPERATE, OP_FORK },
		{ ORDER_FILL, HEAP, 40 },
		{ ORDER_FILL, SPARE, 40 },
		{ ORDER_CHECK, SPARE, 40 },
		{ ORDER_AWAIT, FLAG },
	};
	struct thread it = { .file = files[which], .number = number };
	u64 random = next_random(state);

	it.run.thread = random & 7 ? handles[which] : handles[0] ^ odd_value(state);
	it.run.signal = !(random & 0x30);
	place_order(&it, orders[(random >> 8) % LENGTH(orders)]);
	if (ioctl(it.file, VEIL_IOCTL_ENC_RUN, &it.run))
		return;

	++*runs;
	if (it.run.exit == VEIL_EXIT_FORKED) {
		if (random & 0x40 && dup2(it.run.file, files[0]) >= 0)
			handles[0] = it.run.value;
		close(it.run.file);
	}
}

static void call_oddly(int which, u64 *state)
{
	static const unsigned int commands[] = {
		VEIL_IOCTL_ENC_CREATE, VEIL_IOCTL_ENC_ADD, VEIL_IOCTL_ENC_ADD, VEIL_IOCTL_ENC_START,
		VEIL_IOCTL_ENC_RUN, VEIL_IOCTL_ENC_CLIENT, VEIL_IOCTL_ENC_LIMIT, VEIL_IOCTL_CALL,
	};
	u64 words[8], random = next_random(state);
	int file = random & 0x300 ? create_enclave(random >> 16 & VEIL_ENC_FLAGS_ALL) : -1;

	for (int call = 0; call < 8; call++) {
		for (size_t i = 0; i < LENGTH(words); i++)
			words[i] = odd_value(state);
		/* Now and then the argument lies in memory that others are unmapping. */
		random = next_random(state);
		ioctl(file < 0 ? files[which] : file, commands[random % LENGTH(commands)],
		      random & 0xf00 ? words : (void *)(random & 0x1000 ? SPARE : 8UL));
	}
	close(file);
}

static void *drive_wrongly(void *argument)
{
	u64 number = (u64)argument, state = 0x9e3779b97f4a7c15 * (number + 1), runs = 0;

	for (u64 step = 0; step < size_argument; step++) {
		u64 random = next_random(&state);
		int which = (random >> 8) % FILES;
		pid_t child;

		switch (random % 16) {
		case 0:
			replace_enclave(which);
			break;
		case 1:
		case 2:
			call_oddly(which, &state);
			break;
		case 3:
			madvise((void *)SPARE, 40 * PAGE_SIZE, MADV_DONTNEED);
			break;
		case 4:
			mprotect((void *)SPARE + PAGE_SIZE, 8 * PAGE_SIZE, random >> 16 & READ_WRITE);
			break;
		case 5:
			child = _Fork();
			if (!child) {
				ualarm(20000, 20000);
				run_something(which, number, &state, &runs);
				_exit(0);
			}
			while (waitpid(child, NULL, 0) < 0 && errno == EINTR)
				;
			break;
		default:
			run_something(which, number, &state, &runs);
		}
	}
	return (void *)runs;
}

static void ignore(int signal)
{
}

SCENARIO(seeded_wrong_driving_by_racing_tasks)
{
	pthread_t tasks[TASKS];
	u64 runs = 0;

	become_nobody();
	signal(SIGALRM, ignore);
	for (int i = 0; i < FILES; i++) {
		files[i] = dup(0);
		replace_enclave(i);
	}
	for (u64 i = 0; i < TASKS; i++)
		SAME(pthread_create(&tasks[i], NULL, drive_wrongly, (void *)i), 0);

	/* The signals end the orders that never end by themselves. */
	for (int i = 0; i < TASKS; i++) {
		void *result;

		while (pthread_tryjoin_np(tasks[i], &result)) {
			for (int task = i; task < TASKS; task++)
				pthread_kill(tasks[task], SIGALRM);
			usleep(20000);
		}
		runs += (u64)result;
	}
	CHECK(runs > size_argument / 20);
}
