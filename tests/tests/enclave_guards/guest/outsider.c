/* What other processes do to /tmp/program, which is built from program.c. */
#include <sys/ptrace.h>
#include <sys/uio.h>

#include "probe.h"

struct running {
	pid_t process;
	void *secret;
	int input;
};

static pid_t start(const char *mode, int input, int output)
{
	pid_t child = vfork();

	if (!child) {
		setpgid(0, 0);
		dup2(input, 0);
		dup2(output, 1);
		execl("/tmp/program", "program", mode, "1", NULL);
		_exit(127);
	}
	return child;
}

static struct running start_keeper(void)
{
	int input[2], output[2];
	struct running it;
	char line[64] = "";

	SAME(pipe2(input, O_CLOEXEC) | pipe2(output, O_CLOEXEC), 0);
	it.process = start("secret", input[0], output[1]);
	it.input = input[1];
	close(input[0]);
	close(output[1]);
	CHECK(read(output[0], line, sizeof(line) - 1) > 0);
	SAME(sscanf(line, "%*d %p", &it.secret), 1);
	close(output[0]);
	return it;
}

static int holds(const char *path, const u64 *secret)
{
	int file = open(path, O_RDONLY);
	off_t size = lseek(file, 0, SEEK_END);
	void *contents = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);

	CHECK(contents != MAP_FAILED);
	return memmem(contents, size, secret, 3 * sizeof(*secret)) != NULL;
}

/* Prints the ways in which root got the secret, and whether it could change it. */
SCENARIO(pry)
{
	struct running it = start_keeper();
	u64 state = 1, secret[3], word = 0;
	struct iovec here = { &word, 8 }, there = { it.secret, 8 };
	char path[32];
	int memory;

	for (int i = 0; i < 3; i++)
		secret[i] = next_random(&state);

	if (process_vm_readv(it.process, &here, 1, &there, 1, 0) == 8 && word == *secret)
		puts("process_vm_readv");
	SAME(ptrace(PTRACE_SEIZE, it.process, 0, 0) | ptrace(PTRACE_INTERRUPT, it.process, 0, 0), 0);
	SAME(waitpid(it.process, NULL, 0), it.process);
	if (ptrace(PTRACE_PEEKDATA, it.process, it.secret, 0) == *secret)
		puts("ptrace");
	SAME(ptrace(PTRACE_DETACH, it.process, 0, 0), 0);

	sprintf(path, "/proc/%d/mem", it.process);
	memory = open(path, O_RDWR);
	if (pread(memory, &word, 8, (off_t)it.secret) == 8 && word == *secret)
		puts("mem");
	word = 0;
	pwrite(memory, &word, 8, (off_t)it.secret + 16);
	close(it.input);
	if (status_of(it.process))
		puts("changed");

	unlink("core");
	it = start_keeper();
	SAME(write(it.input, "!", 1), 1);
	SAME(status_of(it.process), 128 + SIGABRT);
	if (holds("core", secret))
		puts("core");
}

/* Prints the service's status while that many are running. */
SCENARIO(crowd)
{
	struct running all[size_argument];

	for (size_t i = 0; i < size_argument; i++)
		all[i] = start_keeper();
	SAME(system("veil status --json"), 0);
	for (size_t i = 0; i < size_argument; i++)
		close(all[i].input);
	for (size_t i = 0; i < size_argument; i++)
		SAME(status_of(all[i].process), 0);
}

static pid_t start_worker(int output)
{
	return start("work", 0, output);
}

SCENARIO(kill_programs)
{
	kill_at_many_moments(start_worker);
}

/* Leaves Linux that many megabytes, with a process that holds the rest and cannot be swapped. */
SCENARIO(take_memory)
{
	size_t size = (number_in("/proc/meminfo", "MemAvailable:") << 10) - (size_argument << 20);
	int taken[2];
	char none;

	SAME(pipe(taken), 0);
	if (!fork()) {
		write_file("/proc/self/oom_score_adj", "-1000");
		CHECK(mmap(NULL, size, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0) !=
		      MAP_FAILED);
		SAME(write(taken[1], "", 1), 1);
		pause();
	}
	close(taken[1]);
	SAME(read(taken[0], &none, 1), 1);
}
