/*
 * posix_runner JOBS SECONDS LOGS [COMMAND...] <PATHS
 *
 * Runs each program, under COMMAND if there is one, and prints its file name and its status as a
 * shell gives it, or 124 if it took too long. Its output goes to the folder LOGS. Each runs as
 * nobody, with processes, IPC objects and temporary folders of its own.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOBODY 65534
#define STATUS_TIMED_OUT 124
#define STATUS_NOT_SET_UP 125
#define CHECK(call) ((call) < 0 ? err(STATUS_NOT_SET_UP, #call) : (void)0)

/* Of the current program. */
static char path[4096];

static int status_of(pid_t child)
{
	int status;

	while (wait(&status) != child)
		;
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void give_up(int signal)
{
	_exit(STATUS_TIMED_OUT);
}

/* From a shared folder, a program would be read one page at a time. */
static void copy_to_memory(void)
{
	static char piece[1 << 18];
	int from, to;
	ssize_t size;

	CHECK(from = open(path, O_RDONLY));
	sprintf(piece, "/tmp/%s", basename(path));
	strcpy(path, piece);
	CHECK(to = open(path, O_WRONLY | O_CREAT, 0755));
	while ((size = read(from, piece, sizeof(piece))) > 0)
		CHECK(write(to, piece, size));
	CHECK(size);
	close(from);
	close(to);
}

static void become_test(char **command)
{
	int limit = open("/proc/sys/fs/mqueue/msg_max", O_WRONLY | O_CLOEXEC);

	/* Some tests want longer queues than Linux's default of 10. */
	CHECK(write(limit, "64", 2));
	CHECK(setsid());
	CHECK(setgroups(0, NULL));
	CHECK(setgid(NOBODY));
	CHECK(setuid(NOBODY));
	CHECK(execvp(command[0], command));
}

/* The first process of the namespace: all that the test leaves behind ends with it. */
static void become_init(char **command, int seconds)
{
	pid_t test;

	CHECK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	CHECK(mount("proc", "/proc", "proc", 0, NULL));
	CHECK(mount("tmpfs", "/tmp", "tmpfs", 0, NULL));
	CHECK(mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL));
	CHECK(chdir("/tmp"));
	copy_to_memory();
	CHECK(test = fork());
	if (!test)
		become_test(command);
	signal(SIGALRM, give_up);
	alarm(seconds);
	_exit(status_of(test));
}

static void supervise(char **command, int seconds, const char *logs, const char *name)
{
	int log;
	pid_t init;

	CHECK(chdir(logs));
	CHECK(log = open(name, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0644));
	CHECK(unshare(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS));
	CHECK(init = fork());
	if (!init) {
		CHECK(dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO));
		CHECK(dup2(log, STDOUT_FILENO));
		CHECK(dup2(log, STDERR_FILENO));
		become_init(command, seconds);
	}
	dprintf(STDOUT_FILENO, "%s %d\n", name, status_of(init));
	_exit(0);
}

int main(int count, char **arguments)
{
	char *command[count];
	int free_jobs;
	pid_t child;

	if (count < 4)
		errx(2, "usage: posix_runner JOBS SECONDS LOGS [COMMAND...] <PATHS");
	free_jobs = atoi(arguments[1]);
	memcpy(command, arguments + 4, (count - 4) * sizeof(*command));
	command[count - 4] = path;
	command[count - 3] = NULL;
	while (scanf("%4095s", path) == 1) {
		if (free_jobs)
			free_jobs--;
		else
			wait(NULL);
		CHECK(child = fork());
		if (!child)
			supervise(command, atoi(arguments[2]), arguments[3], basename(path));
	}
	while (wait(NULL) > 0)
		;
	return 0;
}
