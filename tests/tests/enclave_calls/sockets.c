#include "transcript.h"

#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/un.h>

static void interfaces(int fd)
{
	struct ifreq *request = fresh();

	strcpy(request->ifr_name, "lo");
	SAME(ioctl, fd, SIOCGIFINDEX, request);
	SAME(ioctl, fd, SIOCGIFNAME, request);
	BYTES(request->ifr_name, 3);
	SAME(ioctl, fd, SIOCGIFFLAGS, request);
	SHOW(request->ifr_flags);
	SAME(ioctl, fd, SIOCGIFMTU, request);
	SHOW(request->ifr_mtu);
	SAME(ioctl, fd, SIOCGIFHWADDR, request);
	BYTES(&request->ifr_hwaddr, 8);
	SAME(ioctl, fd, SIOCGIFADDR, request);
	BYTES(&request->ifr_addr, 16);
	SAME(ioctl, fd, SIOCGIFNETMASK, request);
	BYTES(&request->ifr_addr, 16);
	BYTES(request + 1, 4);
}

static void internet(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	int server = SAME(socket, AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
	int length = sizeof(address), on = 1, peer;

	SAME(socket, 999, SOCK_STREAM, 0);
	SAME(setsockopt, server, SOL_SOCKET, SO_REUSEADDR, &on, 4);
	SAME(setsockopt, server, IPPROTO_TCP, TCP_NODELAY, BAD, 4);
	SAME(setsockopt, server, SOL_SOCKET, SO_REUSEADDR, &on, -1);
	SAME(setsockopt, server, 4242, 1, &on, 4);
	SAME(setsockopt, CLOSED, 4242, 1, &on, 4);
	SAME(bind, server, &address, 3);
	SAME(bind, server, &address, 129);
	SAME(bind, server, BAD, 16);
	SAME(bind, CLOSED, BAD, 16);
	SAME(bind, server, &address, 16);
	SAME(getsockname, server, &address, &length);
	SAME(getsockname, server, BAD, &length);
	SAME(getsockname, server, &address, NULL);
	SAME(connect, client, &address, 16);
	SAME(accept, server, NULL, NULL);
	SAME(listen, server, 4);
	SAME(listen, 1, 4);
	SAME(connect, client, &address, 16);
	length = 2;
	peer = SAME(accept, server, fresh(), &length);
	BYTES(buffer, 8);
	SHOW(length);
	connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, 16);
	SAME(accept4, server, NULL, NULL, 1);
	SAME(accept4, server, NULL, BAD, SOCK_CLOEXEC);
	length = 4096;
	SAME(getpeername, client, fresh(), &length);
	BYTES(buffer + 4, 16);
	SAME(getpeername, server, buffer, &length);
	SAME(getsockopt, server, SOL_SOCKET, SO_ACCEPTCONN, fresh(), &length);
	BYTES(buffer, 8);
	SHOW(length);
	SAME(getsockopt, server, SOL_SOCKET, SO_TYPE, BAD, &length);
	SAME(getsockopt, server, SOL_SOCKET, SO_TYPE, buffer, BAD);
	length = -1;
	SAME(getsockopt, server, SOL_SOCKET, SO_TYPE, buffer, &length);
	SAME(sendto, client, "0123456789", 10, 0, NULL, 0);
	SAME(recvfrom, peer, NULL, 2, MSG_TRUNC | MSG_WAITALL, NULL, NULL);
	SAME(recvfrom, peer, fresh(), 1, MSG_TRUNC, NULL, NULL);
	BYTES(buffer, 2);
	SAME(recvfrom, peer, fresh(), 4, MSG_PEEK, NULL, NULL);
	BYTES(buffer, 6);
	SAME(ioctl, peer, SIOCATMARK, &on);
	SAME(shutdown, client, SHUT_WR);
	SAME(shutdown, client, 9);
	SAME(recvfrom, peer, buffer, 99, MSG_WAITALL, NULL, NULL);
	SAME(sendto, client, "x", 1, MSG_NOSIGNAL, NULL, 0);
	interfaces(server);
}

static void datagrams(void)
{
	static char large[1 << 20];
	struct sockaddr_un here = { AF_UNIX, "here" }, there = { AF_UNIX, "there" };
	int a = socket(AF_UNIX, SOCK_DGRAM, 0), b = socket(AF_UNIX, SOCK_DGRAM, 0);
	int length = 99, room = sizeof(large);

	SAME(bind, a, &here, sizeof(here));
	SAME(sendto, a, "x", 1, 0, &there, sizeof(there));
	SAME(bind, b, &there, 7);
	SAME(sendto, a, "0123456789", 10, 0, &there, sizeof(there));
	SAME(recvfrom, b, fresh(), 4, MSG_TRUNC, buffer + 8, &length);
	BYTES(buffer, 20);
	SHOW(length);
	SAME(recvfrom, b, buffer, 4, MSG_DONTWAIT, NULL, NULL);
	SAME(sendto, a, edge - 2, 4, 0, &there, sizeof(there));
	SAME(sendto, a, large, sizeof(large), 0, &there, sizeof(there));
	SAME(setsockopt, a, SOL_SOCKET, SO_SNDBUFFORCE, &room, 4);
	SAME(sendto, a, large, 700000, 0, &there, sizeof(there));
	SAME(recvfrom, b, large, sizeof(large), 0, NULL, NULL);
}

static void messages(void)
{
	struct {
		struct cmsghdr header;
		int fds[4];
	} control = { { .cmsg_len = CMSG_LEN(12), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct iovec out[] = { { "ab", 2 }, { "cde", 3 } }, in[] = { { buffer, 1 }, { buffer + 2, 3 } };
	struct msghdr sent = { .msg_iov = out, .msg_iovlen = 2, .msg_control = &control,
			       .msg_controllen = sizeof(control) };
	struct msghdr got = { .msg_name = buffer + 64, .msg_namelen = 99, .msg_iov = in,
			      .msg_iovlen = 2, .msg_control = buffer + 8, .msg_controllen = 24 };
	struct mmsghdr many[3] = { { { .msg_iov = out, .msg_iovlen = 2 } },
				   { { .msg_iov = out, .msg_iovlen = 1 } },
				   { { .msg_iov = BAD, .msg_iovlen = 1 } } };
	struct timespec limit = { 100 };
	int ends[2];

	SAME(socketpair, AF_UNIX, SOCK_DGRAM, 0, BAD);
	SAME(socketpair, AF_UNIX, SOCK_DGRAM, 0, ends);
	control.fds[0] = file_with("a", "passed");
	SAME(sendmsg, ends[0], &sent, 0);
	fresh();
	SAME(recvmsg, ends[1], &got, MSG_CMSG_CLOEXEC);
	BYTES(buffer, 40);
	SHOW(got.msg_flags);
	SHOW(got.msg_namelen);
	SHOW(got.msg_controllen);
	SHOW(lseek(*(int *)(buffer + 24), 0, SEEK_END));
	SAME(sendmsg, ends[0], BAD, 0);
	SAME(sendmsg, CLOSED, BAD, 0);
	SAME(recvmsg, ends[1], &got, MSG_DONTWAIT);
	control.fds[1] = CLOSED;
	SAME(sendmsg, ends[0], &sent, 0);
	control.header.cmsg_len = 99;
	SAME(sendmsg, ends[0], &sent, 0);
	sent.msg_control = BAD;
	SAME(sendmsg, ends[0], &sent, 0);
	sent.msg_iovlen = 1025;
	SAME(sendmsg, ends[0], &sent, 0);

	SAME(sendmmsg, ends[0], many, 3, 0);
	SHOW(many[0].msg_len * 10 + many[1].msg_len);
	SAME(sendmmsg, ends[0], many + 2, 1, 0);
	SAME(sendmmsg, ends[0], BAD, 0, 0);
	SAME(sendmmsg, 1, many, 0, 0);
	many[0].msg_hdr.msg_iov = many[1].msg_hdr.msg_iov = many[2].msg_hdr.msg_iov = in;
	SAME(recvmmsg, ends[1], many, 3, MSG_WAITFORONE, &limit);
	SHOW(many[0].msg_len * 10 + many[1].msg_len);
	SHOW(many[1].msg_hdr.msg_flags);
	SHOW(limit.tv_sec > 50 && limit.tv_sec < 100);
	SAME(recvmmsg, ends[1], many, 3, MSG_DONTWAIT, NULL);
	limit.tv_nsec = -1;
	SAME(recvmmsg, ends[1], many, 3, 0, &limit);
}

void sockets(void)
{
	internet();
	datagrams();
	messages();
}

static void epoll(int ready, int idle)
{
	int poller = SAME(epoll_create1, EPOLL_CLOEXEC);
	struct epoll_event event = { EPOLLIN, { .u64 = 0x1122334455667788 } }, other = { EPOLLIN };
	struct timespec moment = { 0, 1000 };
	long mask = 0;

	SAME(epoll_create, 1);
	SAME(epoll_create, 0);
	SAME(epoll_create1, 1);
	SAME(epoll_ctl, poller, EPOLL_CTL_ADD, ready, &event);
	SAME(epoll_ctl, poller, EPOLL_CTL_ADD, ready, &other);
	SAME(epoll_ctl, poller, EPOLL_CTL_ADD, idle, BAD);
	SAME(epoll_ctl, poller, EPOLL_CTL_MOD, idle, &other);
	SAME(epoll_wait, poller, fresh(), 300, -1);
	BYTES(buffer, 16);
	SAME(epoll_wait, poller, buffer, 0, 0);
	SAME(epoll_wait, poller, BAD, 1, 0);
	event = (struct epoll_event){ EPOLLOUT | EPOLLONESHOT, { .u64 = 7 } };
	SAME(epoll_ctl, poller, EPOLL_CTL_MOD, ready, &event);
	SAME(epoll_pwait, poller, fresh(), 1, 0, &mask, 8);
	BYTES(buffer, 16);
	SAME(epoll_pwait, poller, buffer, 1, 0, &mask, 4);
	SAME(epoll_pwait2, poller, buffer, 1, &moment, NULL, 8);
	SAME(epoll_pwait2, poller, buffer, 1, BAD, NULL, 8);
	SAME(epoll_ctl, poller, EPOLL_CTL_DEL, ready, BAD);
	SAME(epoll_ctl, poller, EPOLL_CTL_DEL, ready, NULL);
}

void polling(void)
{
	int ready = SAME(eventfd, 1), idle = SAME(eventfd2, 0, EFD_NONBLOCK);
	struct pollfd list[] = { { ready, POLLIN, -1 }, { idle, POLLIN, -1 }, { -1, -1, -1 }, { CLOSED } };
	long in = 1 << ready | 1 << idle | 1L << 40, out = in, mask = 0, pair[] = { (long)&mask, 8 };
	long time[] = { 0, 1000 }, loose[] = { 0, 2000000 }, closed[] = { 0, 1L << (70 - 64) };

	SAME(eventfd2, 0, 4);
	SAME(poll, list, 4, -1);
	BYTES(list, sizeof(list));
	SAME(poll, NULL, 0, 1);
	SAME(poll, BAD, 1, 0);
	SAME(poll, list, -1, 0);
	SAME(ppoll, list + 1, 1, time, &mask, 8);
	BYTES(time, 16);
	SAME(ppoll, list, 1, NULL, BAD, 8);
	SAME(select, idle + 1, &in, &out, NULL, loose);
	SHOW(in);
	SHOW(out);
	SAME(select, -1, NULL, NULL, NULL, NULL);
	SAME(select, 9, BAD, NULL, NULL, NULL);
	close(dup2(ready, 80));
	SAME(select, 80, closed, NULL, NULL, time);
	SAME(pselect6, idle + 1, &out, NULL, NULL, NULL, pair);
	SHOW(out);
	SAME(pselect6, 0, NULL, NULL, NULL, time, BAD);
	interrupt_every(20000);
	SAME(poll, list + 1, 1, -1);
	time[0] = 100;
	SAME(select, 0, NULL, NULL, NULL, time);
	interrupt_every(0);
	SHOW(time[0] > 50);
	epoll(ready, idle);
}
