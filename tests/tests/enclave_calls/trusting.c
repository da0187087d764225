/* Makes the call about which liar.c lies, on descriptor 50, and prints what it was told. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static char buffer[256] __attribute__((aligned(8)));

static int marked(int fd)
{
	return dup2(fd, 50);
}

static long passed_descriptor(int ends[2], int wants_length)
{
	struct {
		struct cmsghdr header;
		int fd;
	} control = { { .cmsg_len = CMSG_LEN(4), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct msghdr message = { .msg_control = &control, .msg_controllen = sizeof(control) };

	sendmsg(ends[0], &message, 0);
	recvmsg(marked(ends[1]), &message, 0);
	return wants_length ? control.header.cmsg_len : control.fd;
}

static long ask(const char *lie)
{
	struct epoll_event event = { EPOLLOUT, { .u64 = 7 } };
	socklen_t length = sizeof(buffer);
	int ends[2];

	socketpair(AF_UNIX, SOCK_DGRAM, 0, ends);
	write(ends[1], "data", 4);
	if (!strcmp(lie, "count") || !strcmp(lie, "errno"))
		return read(marked(ends[0]), buffer, 8);
	if (!strcmp(lie, "descriptor"))
		return dup(marked(ends[0]));
	if (!strcmp(lie, "entry")) {
		syscall(SYS_getdents64, marked(open("/", O_DIRECTORY)), buffer, sizeof(buffer));
		return ((struct dirent *)buffer)->d_reclen;
	}
	if (!strcmp(lie, "address")) {
		getsockname(marked(ends[0]), (void *)buffer, &length);
		return length;
	}
	if (!strcmp(lie, "pointer")) {
		epoll_ctl(marked(epoll_create1(0)), EPOLL_CTL_ADD, ends[0], &event);
		return syscall(SYS_epoll_wait, 50, &event, 1, 0) ? event.data.u64 : 0;
	}
	if (!strcmp(lie, "instance")) {
		int poller = epoll_create1(0);

		/* It waits through a duplicate that is older than the watch. */
		marked(poller);
		epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event);
		close(poller);
		event.data.u64 = 9;
		epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, ends[1], &event);
		return syscall(SYS_epoll_wait, 50, &event, 1, 0) ? event.data.u64 : 0;
	}
	return passed_descriptor(ends, !strcmp(lie, "control"));
}

int main(int argc, char **argv)
{
	printf("%ld\n", ask(argv[1]));
	return 0;
}
