#include "cases.h"

#include <poll.h>
#include <setjmp.h>
#include <sys/select.h>
#include <ucontext.h>

static volatile int caught;
static siginfo_t last;
static sigset_t mask_in_handler;
static char *stack_in_handler;

static void note(int signal, siginfo_t *info, void *context)
{
	last = *info;
	stack_in_handler = __builtin_frame_address(0);
	sigprocmask(SIG_BLOCK, NULL, &mask_in_handler);
	caught++;
}

static sigset_t only(int signal)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, signal);
	return set;
}

CASE(signals_queue_and_carry_their_information)
{
	sigset_t set = only(SIGRTMIN), pending;
	struct sigaction old;
	siginfo_t info;

	on_signal(SIGRTMIN, note, 0);
	CHECK(!sigprocmask(SIG_BLOCK, &set, NULL));
	for (int i = 0; i < 4; i++)
		CHECK(!sigqueue(getpid(), SIGRTMIN, (union sigval){ .sival_int = i }));
	CHECK(!sigpending(&pending) && sigismember(&pending, SIGRTMIN) && !caught);
	CHECK(sigwaitinfo(&set, &info) == SIGRTMIN && info.si_value.sival_int == 0);
	CHECK(!sigprocmask(SIG_UNBLOCK, &set, NULL) && caught == 3);
	CHECK(last.si_code == SI_QUEUE && last.si_value.sival_int == 3 && last.si_pid == getpid());
	CHECK(sigismember(&mask_in_handler, SIGRTMIN));

	on_signal(SIGUSR1, note, SA_NODEFER | SA_RESETHAND);
	CHECK(!raise(SIGUSR1) && caught == 4 && !sigismember(&mask_in_handler, SIGUSR1));
	CHECK(!sigaction(SIGUSR1, NULL, &old) && old.sa_handler == SIG_DFL);
	FAILS(sigaction(SIGKILL, &old, NULL), EINVAL);
}

CASE(waits_swap_the_mask_atomically)
{
	sigset_t set = only(SIGUSR1), other = only(SIGUSR2), after;

	on_signal(SIGUSR1, note, SA_RESTART);
	CHECK(!sigprocmask(SIG_BLOCK, &set, NULL));
	for (int i = 0; i < 3; i++) {
		CHECK(!raise(SIGUSR1) && caught == i);
		FAILS(i == 0 ? sigsuspend(&other) :
		      i == 1 ? ppoll(NULL, 0, NULL, &other) :
			       pselect(0, NULL, NULL, NULL, NULL, &other), EINTR);
		CHECK(caught == i + 1 && sigismember(&mask_in_handler, SIGUSR2));
		CHECK(!sigprocmask(SIG_BLOCK, NULL, &after));
		CHECK(sigismember(&after, SIGUSR1) && !sigismember(&after, SIGUSR2));
	}
}

static int ends[2];

static void feed_at_third(int signal, siginfo_t *info, void *context)
{
	if (++caught == 3)
		CHECK(write(ends[1], "x", 1) == 1);
}

CASE(sa_restart_decides_on_eintr)
{
	char byte;

	CHECK(!pipe(ends));
	on_signal(SIGALRM, note, 0);
	tick_every(20000);
	FAILS(read(ends[0], &byte, 1), EINTR);
	mknod("/tmp/lonely", S_IFIFO | 0600, 0);
	/* The burst starts the polling worker, which is then the one that blocks. */
	for (int round = 0; round < 5; round++) {
		for (int i = 0; i < 500; i++)
			getppid();
		FAILS(read(ends[0], &byte, 1), EINTR);
		for (int i = 0; i < 500; i++)
			getppid();
		FAILS(open("/tmp/lonely", O_RDONLY), EINTR);
	}
	tick_every(0);
	caught = 0;
	on_signal(SIGALRM, feed_at_third, SA_RESTART);
	tick_every(20000);
	CHECK(read(ends[0], &byte, 1) == 1 && caught >= 3);
	FAILS(sleep(100) ? -1 : 0, EINTR);
}

static void count(int signal, siginfo_t *info, void *context)
{
	caught++;
}

static void read_under_a_timer(int flags)
{
	static uint32_t words[1 << 14];
	uint32_t next = 0, total = (16 << 20) / 4;
	pid_t child;
	long size;

	CHECK(!pipe(ends));
	if (!(child = fork())) {
		while (next < total) {
			for (int i = 0; i < 1 << 14; i++)
				words[i] = next++;
			CHECK(write(ends[1], words, sizeof(words)) == sizeof(words));
		}
		_exit(0);
	}
	close(ends[1]);
	on_signal(SIGALRM, count, flags);
	tick_every(1000);
	while ((size = read(ends[0], words, sizeof(words)))) {
		CHECK(size > 0 ? size % 4 == 0 : errno == EINTR && !flags);
		for (int i = 0; i < size / 4; i++)
			CHECK(words[i] == next++);
	}
	tick_every(0);
	CHECK(next == total && caught && !status_of(child));
}

CASE(no_byte_is_lost_with_sa_restart)
{
	read_under_a_timer(SA_RESTART);
}

CASE(no_byte_is_lost_without_sa_restart)
{
	read_under_a_timer(0);
}

static void spoil_vectors(int signal, siginfo_t *info, void *context)
{
	__asm__ volatile("vzeroall");
	caught++;
}

CASE(a_running_thread_is_interrupted_and_keeps_its_registers)
{
	long before[4] = { 1, 2, 3, 4 }, after[4];

	on_signal(SIGALRM, spoil_vectors, 0);
	tick_every(5000);
	__asm__ volatile("vmovdqu %1, %%ymm7; 1: cmpl $5, %2; jl 1b; vmovdqu %%ymm7, %0"
			 : "=m"(after) : "m"(before), "m"(caught) : "xmm7", "cc");
	CHECK(!memcmp(before, after, sizeof(before)));
}

/* Goes on after an instruction of two bytes, with 42 in RAX. */
static void step_over(int signal, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

	last = *info;
	CHECK(signal == SIGTRAP || info->si_addr == (void *)registers[REG_RIP]);
	registers[REG_RIP] += signal == SIGTRAP ? 0 : 2;
	registers[REG_RAX] = 42;
}

CASE(a_handler_can_change_the_context_of_a_fault)
{
	long result;

	on_signal(SIGILL, step_over, 0);
	on_signal(SIGFPE, step_over, 0);
	on_signal(SIGTRAP, step_over, 0);
	__asm__ volatile("ud2" : "=a"(result) : : "memory");
	CHECK(result == 42 && last.si_signo == SIGILL && last.si_code == ILL_ILLOPN);
	__asm__ volatile("divl %%ecx" : "=a"(result) : "c"(0) : "rdx", "memory");
	CHECK(result == 42 && last.si_signo == SIGFPE && last.si_code == FPE_INTDIV);
	__asm__ volatile("int3" : "=a"(result) : : "memory");
	CHECK(result == 42 && last.si_signo == SIGTRAP);
}

static sigjmp_buf back;

static void escape(int signal, siginfo_t *info, void *context)
{
	stack_t now;

	note(signal, info, context);
	CHECK(!sigaltstack(NULL, &now) && now.ss_flags == SS_ONSTACK);
	FAILS(sigaltstack(&(stack_t){ .ss_flags = SS_DISABLE }, NULL), EPERM);
	siglongjmp(back, 1);
}

CASE(an_overflow_is_caught_on_the_alternate_stack)
{
	stack_t stack = { .ss_sp = map_zeros(SIGSTKSZ, MAP_PRIVATE), .ss_size = SIGSTKSZ };

	CHECK(!sigaltstack(&stack, NULL));
	on_signal(SIGSEGV, escape, SA_ONSTACK);
	if (!sigsetjmp(back, 1))
		__asm__ volatile("1: sub $4000, %rsp; call 1b");
	CHECK(caught == 1 && (size_t)(stack_in_handler - (char *)stack.ss_sp) < SIGSTKSZ);
}

CASE(a_broken_pipe_signals_the_writer)
{
	CHECK(!pipe(ends) && !close(ends[0]));
	on_signal(SIGPIPE, count, 0);
	for (int i = 1; i <= 300; i++) {
		FAILS(write(ends[1], "x", 1), EPIPE);
		CHECK(caught == i);
	}
}

/* Linux lets a process queue any information to itself, so this is what a lying kernel sends. */
CASE(linux_sends_sigsegv_with_this_code)
{
	siginfo_t info = { .si_signo = SIGSEGV, .si_code = number };

	info.si_addr = (void *)0x1234;
	on_signal(SIGSEGV, note, 0);
	CHECK(!syscall(SYS_rt_sigqueueinfo, getpid(), SIGSEGV, &info));
	CHECK(caught);
	printf("code %d, address %#lx", last.si_code, (long)last.si_addr);
}

__attribute__((noinline)) void innermost(volatile int *place)
{
	if (number)
		abort();
	*place = getppid();
}

__attribute__((noinline)) void its_caller(void)
{
	innermost((int *)0x1234);
	caught++;
}

CASE(crashes)
{
	its_caller();
	caught++;
}
