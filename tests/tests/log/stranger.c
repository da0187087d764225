// SPDX-License-Identifier: MIT OR Apache-2.0
/* What a user with no privileges can do to the relay. It runs in the guest. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define NOBODY		65534
#define RELAY_PORT	7411
#define KIND_OFFER	2
#define HELD		200

static struct sockaddr_in address(const char *host, int port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { inet_addr(host) } };
}

/*
 * Opens 200 connections a second, from both of the guest's addresses. In turn they send nothing,
 * half a frame, a frame that VMPL1 refuses, and a hello. Prints a dot for each offer that it gets.
 */
static void crowd(void)
{
	static const char hello[54] = { 50, 0, 0, 0, 1, 1 }, refused[54] = { 50 };
	static const struct { const char *bytes; int size; } words[] = {
		{ hello, 0 }, { hello, 20 }, { refused, 54 }, { hello, 54 },
	};
	static int held[HELD];
	struct timespec next;

	clock_gettime(CLOCK_MONOTONIC, &next);
	for (long count = 0;; count++) {
		struct sockaddr_in to = address(count / 4 % 2 ? "127.0.0.1" : "10.0.2.15", RELAY_PORT);
		int *link = &held[count % HELD];

		if (*link) {
			char answer[6];

			if (recv(*link, answer, 6, MSG_DONTWAIT) == 6 && answer[5] == KIND_OFFER)
				dprintf(1, ".");
			close(*link);
		}
		*link = socket(AF_INET, SOCK_STREAM, 0);
		if (connect(*link, (struct sockaddr *)&to, sizeof(to)))
			err(1, "connect");
		send(*link, words[count % 4].bytes, words[count % 4].size, MSG_NOSIGNAL);
		next.tv_nsec += 5000000;
		next.tv_sec += next.tv_nsec / 1000000000;
		next.tv_nsec %= 1000000000;
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
	}
}

/* Ends as soon as it listens on the port. */
static int squat(int port)
{
	struct sockaddr_in at = address("10.0.2.15", port);
	int link = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	setsockopt(link, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	setsockopt(link, SOL_SOCKET, SO_REUSEPORT, &on, sizeof(on));
	while (bind(link, (struct sockaddr *)&at, sizeof(at)))
		usleep(5000);
	return listen(link, 1);
}

/* A file's pages count against no process, so Linux kills every larger one first. */
static void hog(void)
{
	static char block[1 << 16];
	int file = memfd_create("hog", 0);

	for (;;)
		if (write(file, block, sizeof(block)) < 0)
			usleep(1000);
}

int main(int argc, char **argv)
{
	dprintf(open("/proc/self/oom_score_adj", O_WRONLY), "0");
	if (setgid(NOBODY) || setuid(NOBODY))
		err(1, "setuid");
	if (argc == 2 && !strcmp(argv[1], "crowd"))
		crowd();
	if (argc == 3 && !strcmp(argv[1], "squat"))
		return squat(atoi(argv[2]));
	if (argc == 2 && !strcmp(argv[1], "hog"))
		hog();
	errx(2, "unknown command");
}
