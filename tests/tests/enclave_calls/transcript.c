#include "transcript.h"

#include <sys/mman.h>
#include <sys/time.h>

char *edge;
char buffer[4096] __attribute__((aligned(64)));

long note(int varies, const char *name, const char *text, long result)
{
	if (result == -1)
		printf("%s(%s) fails: %s\n", name, text, strerror(errno));
	else if (varies)
		printf("%s(%s) gives a value\n", name, text);
	else
		printf("%s(%s) gives %ld\n", name, text, result);
	return result;
}

void show_bytes(const char *name, const void *pointer, size_t size)
{
	printf("  %s: ", name);
	for (size_t i = 0; i < size; i++)
		printf("%02x", ((const unsigned char *)pointer)[i]);
	puts("");
}

void *fresh(void)
{
	return memset(buffer, 0xee, sizeof(buffer));
}

size_t written(void)
{
	size_t size = sizeof(buffer);

	while (size && buffer[size - 1] == (char)0xee)
		size--;
	return size;
}

int file_with(const char *name, const char *text)
{
	int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0644);

	if (fd < 0 || pwrite(fd, text, strlen(text), 0) < 0)
		abort();
	return fd;
}

static void ignore(int number)
{
}

void catch_signal(int number)
{
	sigaction(number, &(struct sigaction){ .sa_handler = ignore }, NULL);
}

void interrupt_every(long microseconds)
{
	fflush(stdout);
	catch_signal(SIGALRM);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, microseconds }, { 0, microseconds } }, NULL);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} parts[] = {
		{ "transfers", transfers }, { "descriptors", descriptors }, { "files", files },
		{ "sockets", sockets },	    { "polling", polling },	    { "clocks", clocks },
		{ "signals", signals },	    { "processes", processes },	    { "ipc", ipc },
		{ "privileges", privileges }, { "mounts", mounts }, { "whole_system", whole_system },
		{ "disks", disks },	    { "devices", devices },
	};

	edge = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
	mprotect(edge, 4096, PROT_NONE);
	for (size_t i = 0; i < sizeof(parts) / sizeof(*parts); i++) {
		if (argc == 2 && !strcmp(argv[1], parts[i].name)) {
			parts[i].run();
			return 0;
		}
	}
	return 2;
}
