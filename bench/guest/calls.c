/*
 * `calls COUNT ROUNDS`: the system calls of the Veil paper's Table 3, and one that does nothing.
 * Each round makes COUNT of each kind, as one part. Standard output takes the printing.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "check.h"
#include "mark.h"

#define SIZE 10240
#define MOST 10000

enum { OPEN = 1, READ, WRITE, SOCKET, PRINTF, MMAP, MUNMAP, NOTHING };

static int count, is_marked, descriptors[MOST];
static void *regions[MOST];

#define EACH(part, call)                        \
	do {                                    \
		if (is_marked)                  \
			mark(part);             \
		for (int i = 0; i < count; i++) \
			CHECK(call);            \
		if (is_marked)                  \
			mark(PART_NONE);        \
	} while (0)

static void *map(void)
{
	return mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void make_round(int file, void *buffer)
{
	EACH(OPEN, (descriptors[i] = open("file", O_RDWR)) >= 0);
	EACH(PART_NONE, close(descriptors[i]) == 0);
	EACH(WRITE, write(file, buffer, SIZE) == SIZE);
	CHECK(lseek(file, 0, SEEK_SET) == 0);
	EACH(READ, read(file, buffer, SIZE) == SIZE);
	EACH(SOCKET, (descriptors[i] = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
	EACH(PART_NONE, close(descriptors[i]) == 0);
	EACH(PRINTF, printf("Hello World!\n") > 0);
	EACH(NOTHING, getppid() > 0);
	EACH(MMAP, (regions[i] = map()) != MAP_FAILED);
	EACH(MUNMAP, munmap(regions[i], SIZE) == 0);
	CHECK(lseek(file, 0, SEEK_SET) == 0);
}

int main(int argc, char **argv)
{
	struct rlimit limit = { MOST + 64, MOST + 64 };
	int file = open("file", O_RDWR | O_CREAT | O_TRUNC, 0600);
	void *buffer = map();

	CHECK(argc == 3 && file >= 0 && buffer != MAP_FAILED);
	count = atoi(argv[1]);
	CHECK(count <= MOST && setrlimit(RLIMIT_NOFILE, &limit) == 0);
	/* As for a console. */
	setvbuf(stdout, NULL, _IOLBF, 0);
	/* The first touch of each page, and the emulator's translating, stay out of it. */
	make_round(file, buffer);
	is_marked = 1;
	for (int round = atoi(argv[2]); round > 0; round--)
		make_round(file, buffer);
	return 0;
}
