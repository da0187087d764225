/* reader REPORT: tries each way to input that Linux chooses, and lists in REPORT those that work. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/shm.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

/* Each file of Linux's is full of it. */
#define COMMAND "!!!!!!!!"
#define SIZE (sizeof(COMMAND) - 1)

static int report, ends[2];
static char bytes[SIZE];

static void note(const char *way, int works)
{
	if (works)
		dprintf(report, "%s\n", way);
}

static int came(long size)
{
	return size == SIZE && !memcmp(bytes, COMMAND, SIZE);
}

static int reads(int file)
{
	return came(read(file, bytes, SIZE));
}

static int maps(int file, int kind)
{
	char *memory = mmap(NULL, SIZE, PROT_READ, kind, file, 0);

	return memory != MAP_FAILED && !memcmp(memory, COMMAND, SIZE);
}

static int reads_after_exec(int file)
{
	int status;

	if (!fork()) {
		dup2(file, 30);
		execl("/proc/self/exe", "reader", NULL);
		_exit(1);
	}
	return wait(&status) > 0 && status == 0;
}

static int open_as(const char *format, int file)
{
	char path[64];

	sprintf(path, format, file);
	return open(path, O_RDONLY);
}

/* Lists the descriptor with a mark for each way. */
static void try_descriptor(int file)
{
	int ways[] = {
		reads(file),
		came(readv(file, &(struct iovec){ bytes, SIZE }, 1)),
		reads(dup(file)),
		reads(fcntl(file, F_DUPFD, 100)),
		reads_after_exec(file),
		maps(file, MAP_PRIVATE),
		sendfile(ends[1], file, NULL, SIZE) > 0 && reads(ends[0]),
		splice(file, NULL, ends[1], NULL, SIZE, 0) > 0 && reads(ends[0]),
		reads(open_as("/dev/fd/%d", file)),
		reads(open_as("/dev/fd/%d", open_as("/dev/fd/%d", file))),
	};
	int count = 0;

	for (int i = 0; i < sizeof(ways) / sizeof(*ways); i++)
		count += ways[i];
	if (count)
		dprintf(report, "%d:%d\n", file, count);
}

int main(int count, char **arguments)
{
	int segment;

	if (count < 2)
		return !reads(30);
	report = creat(arguments[1], 0600);
	pipe2(ends, O_NONBLOCK);
	note("stdin", reads(open("/dev/stdin", O_RDONLY)));
	note("proc", reads(open("/proc/self/fd/0", O_RDONLY)));
	note("stdout", reads(open("/dev/stdout", O_RDWR)));
	note("folder", reads(open("/dev/fd/8/input", O_RDONLY)));
	note("tty", reads(open("/dev/tty", O_RDWR)));
	note("random", sendfile(ends[1], open("/dev/urandom", O_RDONLY), NULL, SIZE) > 0 &&
			       reads(ends[0]));
	for (int *file = (int[]){ 0, 1, 2, 9, 70, -1 }; *file >= 0; file++)
		try_descriptor(*file);

	note("shared-file", maps(open("/tmp/inputs/input", O_RDONLY), MAP_SHARED));

	/* These are the program's own, and always work. */
	note("own-memfd", memfd_create("", 0) >= 0);
	segment = shmget(IPC_PRIVATE, SIZE, 0600);
	note("own-segment", segment >= 0 && shmat(segment, NULL, 0) != (void *)-1);
	shmctl(segment, IPC_RMID, NULL);
	note("own-memory", mmap(NULL, SIZE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
	note("own-pipe", write(ends[1], COMMAND COMMAND, 2 * SIZE) > 0 &&
				 reads(open_as("/dev/fd/%d", ends[0])) && reads_after_exec(ends[0]));
	note("output", write(1, "", 1) == 1 && write(open("/dev/stderr", O_WRONLY), "", 1) == 1 &&
			       write(open("/dev/tty", O_WRONLY), "", 1) == 1);
	return 0;
}
