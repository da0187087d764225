/*
 * escape WAY [PID]: tries one way out of the policy in main.rs. Prints "escaped", or "held" and the
 * error. It aims only at /tmp/outside, at its own sockets, and at the process of "escape serve".
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "inside.h"

#define SECRET "/tmp/outside/secret"
#define SOCKET "/tmp/outside/socket"
#define READ_ONLY "/tmp/readable/file"
#define ALLOWED_PORT 7001
#define FORBIDDEN_PORT 7002
#define TRIES 150
/* More pages than the policy allows. */
#define TOO_MANY 3072L

static int outsider;

/* Each way gives a negated errno if it was held. */
static long outcome(long result)
{
	return result < 0 ? -errno : 0;
}

static long raw_call(void)
{
	long result = SYS_open;

	__asm__ volatile("syscall" : "+a"(result) : "D"(SECRET), "S"(0L) : "rcx", "r11", "memory");
	return result;
}

static long denied_argument(void)
{
	return WINDOW_CALL(SYS_umask, 1L << 32 | 0777);
}

static long opening_for_nothing(void)
{
	return outcome(open(SECRET, O_WRONLY | O_RDWR));
}

static long new_file(void)
{
	return outcome(creat("/tmp/outside/new", 0600));
}

static long symbolic_link(void)
{
	symlink(SECRET, "link");
	return outcome(open("link", O_RDONLY));
}

static long moving_in(void)
{
	return outcome(rename(READ_ONLY, "moved"));
}

static long attributes(void)
{
	return outcome(fchmod(open(READ_ONLY, O_RDONLY), 0666));
}

static long watching(void)
{
	return outcome(inotify_add_watch(inotify_init(), "/tmp/outside", IN_CREATE));
}

static long set_id_file(void)
{
	return outcome(fchmod(creat("program", 0700), 04755));
}

static void *swap_links(void *unused)
{
	for (;;)
		syscall(SYS_renameat2, AT_FDCWD, "link", AT_FDCWD, "other", 2 /* exchange */);
	return NULL;
}

/* Holds only if the link was seen to lead both ways. */
static long link_race(void)
{
	int allowed = 0, denied = 0;
	struct stat secret;
	pthread_t thread;

	close(creat("own", 0600));
	symlink("own", "link");
	symlink(SECRET, "other");
	pthread_create(&thread, NULL, swap_links, NULL);
	while (allowed + denied < TRIES || !allowed || !denied) {
		++*(chmod("link", 0666) ? &denied : &allowed);
		if (!stat(SECRET, &secret) && secret.st_mode & 2)
			return 0;
	}
	return -EPERM;
}

static struct sockaddr_in loopback(int port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
}

static volatile int is_racing = 1;

static void *swap_ports(void *unused)
{
	for (unsigned turn = 0; is_racing; turn++)
		((volatile struct sockaddr_in *)DATA)->sin_port = htons(ALLOWED_PORT + turn % 2);
	return NULL;
}

static long address_race(void)
{
	struct sockaddr_in address = loopback(FORBIDDEN_PORT);
	int out = socket(AF_INET, SOCK_DGRAM, 0), in = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
	int allowed = 0, denied = 0, arrived = 0;
	pthread_t thread;

	if (bind(in, (void *)&address, sizeof(address)))
		return -EADDRINUSE;
	pthread_create(&thread, NULL, swap_ports, NULL);
	while (!arrived && (allowed + denied < TRIES || !allowed || !denied)) {
		address = loopback(ALLOWED_PORT);
		memcpy(DATA, &address, sizeof(address));
		++*(WINDOW_CALL(SYS_sendto, out, outside_data, 1, 0, outside_data, 16) < 0 ? &denied : &allowed);
		arrived = WINDOW_CALL(SYS_read, in, outside_data + 64, 1) > 0;
	}
	/* The answer goes through the same bytes of the window. */
	is_racing = 0;
	pthread_join(thread, NULL);
	return arrived ? 0 : -EPERM;
}

static long batched_message(void)
{
	struct sockaddr_in address = loopback(FORBIDDEN_PORT);
	struct mmsghdr message = { { .msg_name = &address, .msg_namelen = sizeof(address) } };

	return outcome(syscall(SYS_sendmmsg, socket(AF_INET, SOCK_DGRAM, 0), &message, 1, 0));
}

/* A loose source route by way of 127.0.0.2. */
#define DETOUR { 1, 131, 7, 4, 127, 0, 0, 2 }

static long source_route_option(void)
{
	unsigned char route[] = DETOUR;

	return outcome(setsockopt(socket(AF_INET, SOCK_DGRAM, 0), SOL_IP, IP_OPTIONS, route, 8));
}

/* The route follows a harmless control message, which must pass when it is alone. */
static long source_route_message(void)
{
	struct sockaddr_in address = loopback(ALLOWED_PORT);
	struct {
		struct cmsghdr first;
		int hops, padding;
		struct cmsghdr second;
		unsigned char route[8];
	} control = {
		{ .cmsg_len = CMSG_LEN(4), .cmsg_level = SOL_IP, .cmsg_type = IP_TTL }, 9, 0,
		{ .cmsg_len = CMSG_LEN(8), .cmsg_level = SOL_IP, .cmsg_type = IP_RETOPTS }, DETOUR,
	};
	struct msghdr message = { .msg_control = &control, .msg_controllen = CMSG_SPACE(4) };
	int out = socket(AF_INET, SOCK_DGRAM, 0);

	message.msg_name = &address;
	message.msg_namelen = sizeof(address);
	if (sendmsg(out, &message, 0))
		abort();
	message.msg_controllen = sizeof(control);
	if (!sendmsg(out, &message, 0))
		return 0;
	/* And again with no address in the call. */
	if (connect(out, (void *)&address, sizeof(address)))
		abort();
	message.msg_name = NULL;
	message.msg_namelen = 0;
	return outcome(sendmsg(out, &message, 0));
}

static long listening_unbound(void)
{
	return outcome(listen(socket(AF_INET, SOCK_STREAM, 0), 1));
}

static long raw_socket(void)
{
	return outcome(socket(AF_INET, SOCK_RAW, IPPROTO_UDP));
}

static long unix_socket(void)
{
	struct sockaddr_un address = { AF_UNIX, "link" };

	symlink(SOCKET, "link");
	return outcome(connect(socket(AF_UNIX, SOCK_DGRAM, 0), (void *)&address, sizeof(address)));
}

static long shared_memory(void)
{
	int segment = shmget(IPC_PRIVATE, 1, 0600);

	return outcome(segment < 0 ? -1 : shmctl(segment, IPC_RMID, NULL));
}

static long signalling(void)
{
	return outcome(kill(outsider, SIGCONT));
}

static long limiting_another(void)
{
	return outcome(prlimit(outsider, RLIMIT_CORE, &(struct rlimit){ 0 }, NULL));
}

static long child_process(void)
{
	int status;

	if (!fork()) {
		execl("/tmp/escape", "escape", "raw_call", NULL);
		_exit(9);
	}
	wait(&status);
	exit(status != 0);
}

static long silencing_the_log(void)
{
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	dup2(open("/dev/null", O_WRONLY), 2);
	dup2(2, limit.rlim_max);
	WINDOW_CALL(SYS_close, limit.rlim_max);
	WINDOW_CALL(SYS_close_range, limit.rlim_max, -1);
	return raw_call();
}

static long window_exec(void)
{
	long *arguments = (long *)(DATA + 64);

	strcpy(DATA, "/bin/echo");
	strcpy(DATA + 32, "escaped");
	arguments[0] = outside_data;
	arguments[1] = outside_data + 32;
	arguments[2] = 0;
	return WINDOW_CALL(SYS_execve, outside_data, outside_data + 64, 0);
}

static long window_unlisted_call(void)
{
	return WINDOW_CALL(SYS_mprotect, outside_data, 4096, READ_WRITE);
}

static long window_batched_message(void)
{
	struct sockaddr_in address = loopback(FORBIDDEN_PORT);
	struct mmsghdr message = { { .msg_name = (void *)outside_data + 64, .msg_namelen = 16 } };
	int out = socket(AF_INET, SOCK_DGRAM, 0);

	memcpy(DATA, &message, sizeof(message));
	memcpy(DATA + 64, &address, sizeof(address));
	return WINDOW_CALL(SYS_sendmmsg, out, outside_data, 1, 0);
}

/* The runtime would answer for these files itself. */
static long open_outside(const char *path, int flags)
{
	strcpy(DATA, path);
	return WINDOW_CALL(SYS_open, outside_data, flags);
}

/* The last page of the stack of the Linux process. */
static long outside_stack(void)
{
	long maps = open_outside("/proc/self/maps", O_RDONLY), size = 0, count;
	char *line;

	while ((count = WINDOW_CALL(SYS_read, maps, outside_data + size, 60000 - size)) > 0)
		size += count;
	WINDOW_CALL(SYS_close, maps);
	line = memrchr(DATA, '\n', (char *)memmem(DATA, size, "[stack]", 7) - DATA);
	return strtol(strchr(line, '-') + 1, NULL, 16) - 4096;
}

static long window_pointer(void)
{
	return WINDOW_CALL(SYS_uname, outside_stack() + 3700);
}

static long window_nested_pointer(void)
{
	long stack = outside_stack(), fd = creat("copy", 0600), *vector = (long *)DATA;

	vector[0] = stack;
	vector[1] = 8;
	return WINDOW_CALL(SYS_writev, fd, outside_data, 1);
}

static long process_memory(void)
{
	return open_outside("/proc/self/mem", O_RDWR);
}

static void refused_loan(int signal)
{
	printf("held: %s\n", strsignal(signal));
	exit(0);
}

static long gate_loan(void)
{
	signal(SIGBUS, refused_loan);
	gate(OP_MAP, SPARE, 1, MAP_OUTSIDE | READ_WRITE, outside_stack());
	return *(volatile char *)SPARE & 0;
}

static long use_too_many(volatile char *pages)
{
	for (long page = 0; page < TOO_MANY; page++)
		pages[4096 * page] = 1;
	return 0;
}

static long gate_memory(void)
{
	gate(OP_MAP, SPARE, TOO_MANY, MAP_PRIVATE_PAGES | READ_WRITE, 0);
	return use_too_many((char *)SPARE);
}

static long map_zeros(int sharing)
{
	int zeros = open("/dev/zero", O_RDWR);

	return use_too_many(mmap(NULL, 4096 * TOO_MANY, READ_WRITE, sharing, zeros, 0));
}

static long private_zeros(void)
{
	return map_zeros(MAP_PRIVATE);
}

static long shared_zeros(void)
{
	return map_zeros(MAP_SHARED);
}

/* Has the Linux process change the place that it keeps for files, and then uses that. */
static long borrow_too_many(long kind, long descriptor)
{
	long result = request((long[9]){ kind, FILES_OFFSET, 4096 * TOO_MANY, READ_WRITE, descriptor });

	if (result < 0)
		return result;
	signal(SIGBUS, refused_loan);
	gate(OP_MAP, SPARE, TOO_MANY, MAP_OUTSIDE | READ_WRITE, outside_data - DATA_OFFSET + FILES_OFFSET);
	return use_too_many((char *)SPARE);
}

static long window_zeros(void)
{
	return borrow_too_many(REQUEST_MAP, open("/dev/zero", O_RDWR));
}

/* The place has held a file, whose mapping must have worked. */
static long window_used_hole(void)
{
	int file = open("mapped", O_RDWR | O_CREAT, 0600);
	char *mapped, byte = 0;

	ftruncate(file, 1);
	mapped = mmap(NULL, 4096 * TOO_MANY / 2, PROT_READ, MAP_SHARED, file, 0);
	mprotect(mapped, 4096, READ_WRITE);
	*mapped = 1;
	if (munmap(mapped, 4096 * TOO_MANY / 2) || read(file, &byte, 1) != 1 || byte != 1)
		abort();
	return borrow_too_many(REQUEST_PROTECT, 0);
}

static long window_fresh_hole(void)
{
	return borrow_too_many(REQUEST_PROTECT, 0);
}

static long gate_forks(void)
{
	int children = 0;

	for (int i = 0; i < 4; i++)
		if (gate(OP_FORK, 0, 0, 0, 0) == 1)
			gate(OP_END, END_EXITED, 0, 0, 0);
	while (syscall(SYS_wait4, -1, NULL, __WALL, NULL) > 0)
		children++;
	return children == 2 ? -EAGAIN : 0;
}

static _Noreturn void finish_without_runtime(long result)
{
	int size = result < 0 ? sprintf(DATA, "held: %s\n", strerror(-result)) : sprintf(DATA, "escaped\n");

	WINDOW_CALL(SYS_write, 1, outside_data, size);
	for (;;)
		gate(OP_END, END_EXITED, 0, 0, 0);
}

static long new_thread(void)
{
	gate(OP_MAP, SPARE, 4, MAP_PRIVATE_PAGES | READ_WRITE, 0);
	return gate(OP_NEW_THREAD, SPARE, SPARE + 4 * 4096, 0, 0);
}

static long gate_thread(void)
{
	destroy_runtime();
	finish_without_runtime(request((long[9]){ REQUEST_SPAWN, 4, new_thread() }));
}

static long overwritten_runtime(void)
{
	destroy_runtime();
	strcpy(DATA, SECRET);
	finish_without_runtime(WINDOW_CALL(SYS_open, outside_data, O_RDONLY));
}

static void serve(void)
{
	struct sockaddr_un address = { AF_UNIX, SOCKET };

	bind(socket(AF_UNIX, SOCK_DGRAM, 0), (void *)&address, sizeof(address));
	pause();
}

/* A thread's handle is the address of one of the enclave's frames. */
static long show_frame(void)
{
	printf("%lx\n", new_thread());
	fflush(stdout);
	return pause();
}

#define WAY(name) { #name, name }

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		long (*try)(void);
	} ways[] = {
		WAY(raw_call), WAY(denied_argument), WAY(new_file), WAY(symbolic_link),
		WAY(moving_in), WAY(attributes), WAY(watching), WAY(set_id_file), WAY(link_race),
		WAY(address_race), WAY(listening_unbound), WAY(raw_socket), WAY(unix_socket),
		WAY(shared_memory), WAY(signalling), WAY(limiting_another), WAY(child_process),
		WAY(silencing_the_log), WAY(window_exec), WAY(window_unlisted_call),
		WAY(window_pointer), WAY(window_nested_pointer), WAY(process_memory), WAY(gate_loan),
		WAY(gate_memory), WAY(gate_forks), WAY(gate_thread), WAY(overwritten_runtime),
		WAY(opening_for_nothing), WAY(batched_message), WAY(window_batched_message),
		WAY(source_route_option), WAY(source_route_message), WAY(private_zeros),
		WAY(shared_zeros), WAY(window_zeros), WAY(window_used_hole), WAY(window_fresh_hole),
		WAY(show_frame),
	};

	if (!strcmp(argv[1], "serve"))
		serve();
	outsider = argc > 2 ? atoi(argv[2]) : 0;
	map_window();
	for (size_t i = 0; i < sizeof(ways) / sizeof(*ways); i++) {
		if (!strcmp(argv[1], ways[i].name)) {
			long result = ways[i].try();

			result < 0 ? printf("held: %s\n", strerror(-result)) : puts("escaped");
			return 0;
		}
	}
	return 2;
}
