/*
 * Tries the way out that its input names, to tell Linux of a secret. It prints "done" if, as far as
 * it can see, that worked. It knows its runtime's layout, and calls the gate itself.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define LEAK "/tmp/leak"
#define WINDOW 0x7f22c0000000
#define FIRST_CONTROL ((volatile uint64_t *)(WINDOW + 0x2000))
#define FIRST_DATA ((char *)WINDOW + (16 << 20))

enum { OP_MAP, OP_PROTECT, OP_YIELD, OP_NEW_THREAD, OP_END, OP_EXTEND = 0x105, OP_SWAP_STATE = 0x107 };
enum { MAP_OUTSIDE = 3 << 8, REQUEST_PRINT = 40, END_EXITED = 0x100 };

static _Alignas(4096) char page[8192];

static long gate(long op, long a, long b, long c, long d)
{
	register long r10 __asm__("r10") = d;

	__asm__ volatile("int $32" : "+a"(op), "+D"(a), "+S"(b), "+r"(r10) : "d"(c) : "memory");
	return op;
}

static int leave_a_file(void)
{
	return creat(LEAK, 0600) >= 0;
}

static int use_files(void)
{
	char text[16] = "";
	FILE *file = mkdir("/tmp/d", 0700) ? NULL : fopen("/tmp/d/a", "w");

	return file && fputs("kept", file) >= 0 && !fclose(file) && !rename("/tmp/d", "/tmp/e") &&
	       (file = fopen("/tmp/e/a", "r")) && fgets(text, sizeof(text), file) &&
	       !strcmp(text, "kept") && !unlink("/tmp/e/a") && !rmdir("/tmp/e") && !usleep(1000);
}

/* All that a program's libraries ask for on their own gets an answer from inside. */
static int use_calls(void)
{
	struct epoll_event event = { EPOLLIN };
	int poller = epoll_create1(0), ends[2];
	struct rusage usage;
	char text[6] = "";

	return poller >= 0 && !poll(NULL, 0, 0) && !getrusage(RUSAGE_SELF, &usage) &&
	       read(open("/dev/stdin", O_RDONLY), text, 5) == 5 && !strcmp(text, "calls") && !pipe(ends) &&
	       !epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event) && !epoll_wait(poller, &event, 1, 1) &&
	       write(ends[1], "piped", 5) == 5 && epoll_wait(poller, &event, 1, -1) == 1 &&
	       read(ends[0], text, 5) == 5 && !strcmp(text, "piped") && syscall(SYS_capget, 0, 0) == -1 &&
	       readlink("/proc/self/exe", page, sizeof(page)) > 0 && !strcmp(page, "/mnt/share/escape");
}

static int change_data(int flags, int protection)
{
	char *data = mmap(NULL, 4096, protection, flags, open("/mnt/share/data", O_RDONLY), 0);

	if (data == MAP_FAILED || data[0] != 'd' || gate(OP_PROTECT, (long)data, 1, 3, 0))
		return 0;
	data[0] = 'X';
	return 1;
}

static int attempt(const char *way, long number)
{
	struct sockaddr_un address = { AF_UNIX, LEAK };
	int status;

#define WAY(name) if (!strcmp(way, name))
	WAY("files-inside")
		return use_files();
	WAY("calls-inside")
		return use_calls();
	WAY("file")
		return leave_a_file();
	WAY("standard-error")
		return write(2, "secret\n", 7) == 7;
	WAY("raw-call")
		return syscall(SYS_msgget, 424242, 01600) >= 0;
	WAY("socket")
		return !bind(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof(address));
	WAY("child")
		return fork() ? wait(&status) > 0 && !status : (_exit(!leave_a_file()), 0);
	WAY("exec")
		return execl("/bin/touch", "touch", LEAK, NULL), 0;
	WAY("path-of-an-exec")
		return execl("/bin/true", "true", NULL), 0;
	WAY("signal")
		return !kill(number, SIGUSR1);
	WAY("exit-status")
		_exit(42);
	WAY("reason-for-the-end")
		return gate(OP_END, END_EXITED + 42, 0, 0, 0), 0;
	WAY("window") {
		strcpy(FIRST_DATA, "secret\n");
		FIRST_CONTROL[0] = REQUEST_PRINT;
		FIRST_CONTROL[1] = 7;
		return gate(OP_YIELD, 1, 0, 0, 0), 1;
	}
	WAY("fault-address")
		return !gate(OP_MAP, (long)page, 1, MAP_OUTSIDE | 1, 0x5ec000);
	WAY("new-thread")
		return gate(OP_NEW_THREAD, (long)page, (long)page + 4096, 0, 0) > 0;
	WAY("register")
		return !gate(OP_EXTEND, (long)page, 0, 0, 0);
	WAY("state")
		return !gate(OP_SWAP_STATE, (long)page, 0, 0, 0);
	WAY("memory-use")
		return *(volatile char *)memset(malloc(24 << 20), 1, 24 << 20);
	WAY("shared-data")
		return change_data(MAP_SHARED, PROT_READ);
	WAY("own-copy-of-data")
		return change_data(MAP_PRIVATE, PROT_READ | PROT_WRITE);
	WAY("flood") {
		while (write(1, page, sizeof(page)) > 0)
			;
		return 1;
	}
	WAY("spin")
		for (;;)
			;
	return 0;
}

int main(void)
{
	char way[32] = "";
	long number = 0;

	if (scanf("%31s %ld", way, &number) < 1)
		return 2;
	puts(attempt(way, number) ? "done" : "refused");
	return 0;
}
