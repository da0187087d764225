#include "cases.h"

long number;
char *own_path;

static struct {
	const char *name;
	void (*run)(void);
} cases[128];
static int count;

void add_case(const char *name, void (*run)(void))
{
	cases[count].name = name;
	cases[count++].run = run;
}

void failed(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: %s does not hold (errno %d)\n", file, line, condition, errno);
	_exit(1);
}

char *map_zeros(size_t size, int sharing)
{
	char *memory = mmap(NULL, size, READ_WRITE, sharing | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

int new_file(size_t size)
{
	char path[] = "/tmp/caseXXXXXX";
	int file = mkstemp(path);

	CHECK(file >= 0 && !unlink(path) && !ftruncate(file, size));
	return file;
}

int status_of(pid_t child)
{
	int status;

	CHECK(child > 0 && waitpid(child, &status, 0) == child);
	return status;
}

void on_signal(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags };

	CHECK(!sigaction(signal, &action, NULL));
}

void tick_every(long microseconds)
{
	struct itimerval timer = { { 0, microseconds }, { 0, microseconds } };

	CHECK(!setitimer(ITIMER_REAL, &timer, NULL));
}

int64_t nanoseconds(clockid_t clock)
{
	struct timespec now;

	CHECK(!clock_gettime(clock, &now));
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

pthread_t start(void *(*run)(void *), void *argument)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, run, argument));
	return thread;
}

void *join(pthread_t thread)
{
	void *result;

	CHECK(!pthread_join(thread, &result));
	return result;
}

int main(int argc, char **argv)
{
	CHECK(argc > 1);
	own_path = argv[0];
	number = argc > 2 ? atol(argv[2]) : 0;
	for (int i = 0; i < count; i++) {
		if (!strcmp(cases[i].name, argv[1])) {
			cases[i].run();
			return 0;
		}
	}
	CHECK(!"a case of that name");
}
