/* Starts programs in each way that glibc has, and says what came of it. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CALL_ATTEST 0x5600
#define CALL_IDENTITY 0x5605

static void *replace_program(void *arguments)
{
	fexecve(open("/proc/self/exe", O_RDONLY | O_CLOEXEC), arguments, environ);
	abort();
}

static void ignore(int signal)
{
}

static int describe(void)
{
	char path[256] = "";

	printf("%s\n", readlink("/proc/self/exe", path, 255) > 0 ? path : "?");
	printf("kept %d, closed %d\n", fcntl(20, F_GETFD), fcntl(21, F_GETFD));
	printf("default %d, ignored %d\n", signal(SIGUSR1, SIG_DFL) == SIG_DFL,
	       signal(SIGUSR2, SIG_DFL) == SIG_IGN);
	return 7;
}

int main(int count, char **arguments)
{
	static char bytes[1 << 18];
	char *echo[] = { "echo", "spawned", NULL }, *again[] = { "again", "describe", NULL };
	char *too_long[] = { bytes, NULL };
	pthread_t thread;
	pid_t child;
	int status;

	setbuf(stdout, NULL);
	if (count > 1 && !strcmp(arguments[1], "describe"))
		return describe();
	if (count > 1 && !strcmp(arguments[1], "attest"))
		return write(1, bytes, syscall(CALL_ATTEST, bytes, bytes, sizeof(bytes))) < 0;
	if (count > 1)
		return puts(syscall(CALL_IDENTITY, bytes, 4096) > 0 ? "inside" : "outside") < 0;

	FILE *pipe = popen("echo piped | tr a-z A-Z; exit 4", "r");

	printf("%s", fgets(bytes, 64, pipe));
	printf("%d\n", WEXITSTATUS(pclose(pipe)));
	posix_spawnp(&child, "echo", NULL, NULL, echo, environ);
	waitpid(child, &status, 0);
	printf("%d %d\n", status, WTERMSIG(system("kill $$")));

	memset(bytes, 'x', sizeof(bytes) - 1);
	execv("/bin/busybox", too_long);
	puts(strerrorname_np(errno));
	for (char **path = (char *[]){ "/none", "/tmp", "/etc/passwd", "/tmp/cut", "/tmp/loop",
				       "/tmp/orphan", (char *)1, NULL }; *path; path++) {
		execv(*path, echo);
		puts(strerrorname_np(errno));
	}

	dup2(1, 20);
	dup3(1, 21, O_CLOEXEC);
	signal(SIGUSR1, ignore);
	signal(SIGUSR2, SIG_IGN);
	pthread_create(&thread, NULL, replace_program, again);
	for (;;)
		pause();
}
