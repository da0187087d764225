// SPDX-License-Identifier: MIT OR Apache-2.0
/* System calls for the log's tests that no shell command makes. It runs in the guest. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/audit.h>
#include <linux/netlink.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <unistd.h>

#define FLOOD_GID	4242
#define FLOOD_TAG	0xf100d0000000000
#define IOCTL_RELAY	0xb901
#define IOCTL_CREATE	0xb910
#define IOCTL_START	_IOWR(0xb9, 0x12, long[5])

static long check(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

/*
 * One worker on each CPU writes one byte at a time. An unused argument, which
 * audit records all the same, names the worker and counts its calls.
 */
static int flood(long workers, long calls, const char *path)
{
	int file = check(open(path, O_WRONLY | O_CREAT | O_APPEND, 0600), path);
	int status, failed = 0;

	for (long worker = 0; worker < workers; worker++) {
		cpu_set_t cpus;

		if (check(fork(), "fork"))
			continue;
		CPU_ZERO(&cpus);
		CPU_SET(worker, &cpus);
		check(sched_setaffinity(0, sizeof(cpus), &cpus), "sched_setaffinity");
		check(setgid(FLOOD_GID), "setgid");
		for (long call = 0; call < calls; call++)
			check(syscall(SYS_write, file, "x", 1, FLOOD_TAG | worker << 32 | call),
			      "write");
		_exit(0);
	}
	while (wait(&status) > 0)
		failed |= status;
	return failed != 0;
}

static struct {
	struct nlmsghdr header;
	char data[100000];
} request;

static void send_request(int type, long size, long times)
{
	int audit = check(socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT), "socket");

	request.header.nlmsg_len = NLMSG_LENGTH(size);
	request.header.nlmsg_type = type;
	request.header.nlmsg_flags = NLM_F_REQUEST;
	while (times--)
		check(send(audit, &request, request.header.nlmsg_len, 0), "send");
}

/* Sends standard input to audit as a user's message. */
static int message(int type, long times)
{
	/* This type has no limit on its size, but is taken only from an audited terminal. */
	if (type == AUDIT_USER_TTY) {
		struct audit_tty_status status = { .enabled = 1 };

		memcpy(request.data, &status, sizeof(status));
		send_request(AUDIT_TTY_SET, sizeof(status), 1);
	}
	send_request(type, check(read(0, request.data, sizeof(request.data) - 1), "read") + 1, times);
	return 0;
}

/*
 * Leaves Linux 16 MiB in large pieces, and 4 MiB in single pages between those of a
 * pipe, which cannot be moved. So large allocations soon fail, and small ones never.
 */
static void starve(void)
{
	static char page[4096];
	struct sysinfo memory;
	int pipes[2][2];

	check(sysinfo(&memory), "sysinfo");
	check((long)mmap(NULL, memory.freeram - (24 << 20), PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0), "mmap");
	for (int i = 0; i < 2; i++) {
		check(pipe(pipes[i]), "pipe");
		check(fcntl(pipes[i][0], F_SETPIPE_SZ, 4 << 20), "fcntl");
	}
	for (int i = 0; i < 2048; i++)
		check(write(pipes[i % 2][1], page, sizeof(page)), "write");
	close(pipes[0][0]);
	close(pipes[0][1]);
}

/* Gives a datagram socket a peer on the guest's loopback. Nothing is sent. */
static int connect_to(int port)
{
	struct sockaddr_in peer = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
	int udp = check(socket(AF_INET, SOCK_DGRAM, 0), "socket");

	check(connect(udp, (struct sockaddr *)&peer, sizeof(peer)), "connect");
	return udp;
}

/* Claims the relay's exemption, and then does what the relay does not. */
static int pose_as_relay(const char *path)
{
	check(ioctl(check(open("/dev/veil", O_RDWR), "/dev/veil"), IOCTL_RELAY), "ioctl");
	check(write(check(creat(path, 0600), path), "x", 1), "write");
	check(write(connect_to(7411), "x", 1), "write");
	return 0;
}

/* Runs a program with many arguments, and then standard input as one more. */
static int long_exec(const char *program, long count)
{
	static char last[128 << 10];
	char **argv = calloc(count + 3, sizeof(*argv));

	check(read(0, last, sizeof(last) - 1), "read");
	argv[0] = (char *)program;
	for (long i = 1; i <= count; i++)
		argv[i] = i % 2 ? "odd" : "not odd";
	argv[count + 1] = last;
	return check(execv(program, argv), program);
}

static void set_login(const char *uid)
{
	int file = check(open("/proc/self/loginuid", O_WRONLY | O_CLOEXEC), "loginuid");

	check(write(file, uid, strlen(uid)), "loginuid");
}

/* Runs a command as a user who has logged in, or with a login uid of the user's own choice. */
static int log_in(const char *uid, const char *own_login, char **command)
{
	if (!own_login)
		set_login(uid);
	check(setuid(atoi(uid)), "setuid");
	/* The change of user made the file root's. */
	check(prctl(PR_SET_DUMPABLE, 1), "prctl");
	if (own_login)
		set_login(own_login);
	return check(execvp(command[0], command), command[0]);
}

/* Runs a program with 1.4 MB of arguments that audit must encode. */
static int huge_exec(char *program)
{
	static char argument[100000];
	char *argv[16] = { program };

	memset(argument, ' ', sizeof(argument) - 1);
	for (int i = 1; i < 15; i++)
		argv[i] = argument;
	return check(execv(program, argv), program);
}

static int start_enclaves(long count)
{
	while (count--) {
		int device = check(open("/dev/veil", O_RDWR), "/dev/veil");
		long start[5] = { 0x10000, 0x20000, 1 };

		check(ioctl(device, IOCTL_CREATE, 0), "create");
		check(ioctl(device, IOCTL_START, start), "start");
		close(device);
	}
	return 0;
}

static int open_often(const char *path, long count)
{
	while (count--)
		close(check(open(path, O_RDONLY), path));
	return 0;
}

/* Writes a byte with no call of write(). */
static int submit_write(const char *path)
{
	struct iocb block = {
		.aio_fildes = check(creat(path, 0600), path),
		.aio_lio_opcode = IOCB_CMD_PWRITE,
		.aio_buf = (long)"x",
		.aio_nbytes = 1,
	};
	aio_context_t context = 0;

	check(syscall(SYS_io_setup, 1, &context), "io_setup");
	return check(syscall(SYS_io_submit, context, 1, &(struct iocb *){ &block }), "submit") != 1;
}

/* Waits until the FIFO is opened for writing. */
static int mkdir_after(const char *fifo, const char *path)
{
	check(open(fifo, O_RDONLY), fifo);
	return check(mkdir(path, 0700), path);
}

/* Many tasks ask to remove one file at the same moment, and queue for its directory's lock. */
static int unlink_at_once(const char *path, long tasks)
{
	int gate[2];

	check(pipe(gate), "pipe");
	while (tasks--) {
		if (check(fork(), "fork"))
			continue;
		close(gate[1]);
		check(read(gate[0], gate, 1), "read");
		_exit(!unlink(path));
	}
	close(gate[1]);
	while (wait(NULL) > 0)
		;
	return 0;
}

static int exec_at(char **command)
{
	return check(syscall(SYS_execveat, AT_FDCWD, command[0], command, NULL, 0), command[0]);
}

static int exec_as_auditd(char **command)
{
	struct audit_status status = { .mask = AUDIT_STATUS_PID, .pid = getpid() };

	memcpy(request.data, &status, sizeof(status));
	send_request(AUDIT_SET, sizeof(status), 1);
	return check(execv(command[0], command), command[0]);
}

int main(int argc, char **argv)
{
	if (argc > 3 && !strcmp(argv[1], "as"))
		return log_in(argv[2], NULL, argv + 3);
	if (argc > 4 && !strcmp(argv[1], "as-with-login"))
		return log_in(argv[2], argv[3], argv + 4);
	if (argc == 3 && !strcmp(argv[1], "huge-exec"))
		return huge_exec(argv[2]);
	if (argc == 3 && !strcmp(argv[1], "enclaves"))
		return start_enclaves(atol(argv[2]));
	if (argc == 4 && !strcmp(argv[1], "open"))
		return open_often(argv[2], atol(argv[3]));
	if (argc == 4 && !strcmp(argv[1], "mkdir-after"))
		return mkdir_after(argv[2], argv[3]);
	if (argc == 4 && !strcmp(argv[1], "unlink-at-once"))
		return unlink_at_once(argv[2], atol(argv[3]));
	if (argc == 3 && !strcmp(argv[1], "submit-write"))
		return submit_write(argv[2]);
	if (argc > 2 && !strcmp(argv[1], "execveat"))
		return exec_at(argv + 2);
	if (argc > 2 && !strcmp(argv[1], "as-auditd"))
		return exec_as_auditd(argv + 2);
	if (argc == 5 && !strcmp(argv[1], "flood"))
		return flood(atol(argv[2]), atol(argv[3]), argv[4]);
	if (argc == 4 && !strcmp(argv[1], "message"))
		return message(atoi(argv[2]), atol(argv[3]));
	if (argc == 4 && !strcmp(argv[1], "starved-message")) {
		starve();
		return message(atoi(argv[2]), atol(argv[3]));
	}
	if (argc == 3 && !strcmp(argv[1], "connect"))
		return connect_to(atoi(argv[2])) < 0;
	if (argc == 3 && !strcmp(argv[1], "pose-as-relay"))
		return pose_as_relay(argv[2]);
	if (argc == 4 && !strcmp(argv[1], "long-exec"))
		return long_exec(argv[2], atol(argv[3]));
	errx(2, "unknown command");
}
