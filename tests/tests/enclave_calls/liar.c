/*
 * liar LIE PROGRAM: runs PROGRAM LIE under ptrace, and alters what Linux answers to its calls on
 * descriptor 50. With "liar LIE PROGRAM honest" it alters nothing.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

/* Where a program that is linked without PIE starts. */
#define INSIDE_THE_PROGRAM 0x400000

static pid_t victim;
/* The data that the latest epoll_ctl gave to Linux. */
static long last_watched;

static long peek(long address)
{
	return ptrace(PTRACE_PEEKDATA, victim, address, 0);
}

static void poke(long address, long value, int size)
{
	long word = peek(address);

	memcpy(&word, &value, size);
	if (ptrace(PTRACE_POKEDATA, victim, address, word))
		abort();
}

static void tell(const char *lie, struct user_regs_struct *call)
{
#define IS(name, number) (!strcmp(lie, name) && call->orig_rax == SYS_##number)
	if (IS("count", read))
		call->rax = call->rdx + 1;
	else if (IS("errno", read))
		call->rax = -3000;
	else if (IS("descriptor", dup))
		call->rax = 1;
	else if (IS("entry", getdents64))
		poke(call->rsi + 16, 0, 2);
	else if (IS("address", getsockname))
		poke(call->rdx, 4000, 4);
	else if (IS("control", recvmsg))
		poke(peek(call->rsi + 32), 4000, 8);
	else if (IS("rights", recvmsg))
		poke(peek(call->rsi + 32) + 16, 1, 4);
	else if (IS("pointer", epoll_wait))
		poke(call->rsi + 4, INSIDE_THE_PROGRAM, 8);
	else if (IS("instance", epoll_wait))
		poke(call->rsi + 4, last_watched, 8);
}

int main(int argc, char **argv)
{
	struct user_regs_struct call;
	int status, signal = 0, is_exit = 0;

	victim = fork();
	if (!victim) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		execl(argv[2], argv[2], argv[1], NULL);
		return 127;
	}
	waitpid(victim, &status, 0);
	ptrace(PTRACE_SETOPTIONS, victim, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
	for (;;) {
		ptrace(PTRACE_SYSCALL, victim, 0, signal);
		if (waitpid(victim, &status, 0) < 0 || !WIFSTOPPED(status))
			return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
		signal = WSTOPSIG(status) & 0x80 ? 0 : WSTOPSIG(status);
		if (signal)
			continue;
		ptrace(PTRACE_GETREGS, victim, 0, &call);
		if (call.orig_rax == SYS_epoll_ctl)
			last_watched = peek(call.r10 + 4);
		if (is_exit && call.rdi == 50 && argc == 3) {
			tell(argv[1], &call);
			ptrace(PTRACE_SETREGS, victim, 0, &call);
		}
		is_exit = !is_exit;
	}
}
