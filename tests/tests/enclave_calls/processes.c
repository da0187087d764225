#include "transcript.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <sys/utsname.h>

static void timers(void)
{
	long hour[] = { 7, 0, 3600, 0 }, *left = fresh(), wrong[] = { 0, 0, 0, -1 };
	struct sigevent event = { .sigev_notify = SIGEV_NONE };
	int timer, fd = SAME(timerfd_create, CLOCK_MONOTONIC, 0);

	SAME(alarm, 1000);
	VARIES(alarm, 0);
	SAME(setitimer, ITIMER_VIRTUAL, hour, left);
	BYTES(left, 40);
	SAME(getitimer, ITIMER_VIRTUAL, left);
	SHOW(left[0] + (left[2] > 3000));
	SAME(setitimer, ITIMER_VIRTUAL, wrong, NULL);
	SAME(getitimer, 9, left);
	SAME(timer_create, CLOCK_MONOTONIC, &event, &timer);
	SAME(timer_create, CLOCK_MONOTONIC, BAD, &timer);
	SAME(timer_settime, timer, 0, hour, fresh());
	BYTES(left, 40);
	SAME(timer_settime, timer, 0, wrong, NULL);
	SAME(timer_gettime, timer, left);
	SHOW(left[0] + (left[2] > 3000));
	SAME(timer_gettime, timer, BAD);
	SAME(timer_getoverrun, timer);
	SAME(timer_delete, timer);
	SAME(timer_delete, timer);
	SAME(timer_getoverrun, timer);
	SAME(timerfd_create, 99, 0);
	SAME(timerfd_settime, fd, 0, hour, NULL);
	SAME(timerfd_settime, fd, 0, NULL, NULL);
	SAME(timerfd_gettime, fd, fresh());
	SHOW(left[0] + (left[2] > 3000));
	SAME(timerfd_gettime, 1, left);
}

void clocks(void)
{
	long now[4], moment[] = { 0, 1000 }, wrong[] = { 0, 1000000000 }, minute[] = { 60, 0 };

	SAME(clock_gettime, CLOCK_REALTIME, now);
	SAME(gettimeofday, now + 2, NULL);
	SHOW(labs(now[2] - now[0]) < 30);
	VARIES(time, now + 2);
	SHOW(labs(now[2] - now[0]) < 30);
	SAME(clock_gettime, CLOCK_THREAD_CPUTIME_ID, now);
	SAME(clock_gettime, 99, now);
	SAME(clock_gettime, CLOCK_MONOTONIC, BAD);
	SAME(gettimeofday, BAD, NULL);
	SAME(time, BAD);
	SAME(clock_getres, CLOCK_MONOTONIC, now);
	BYTES(now, 16);
	SAME(clock_getres, 99, NULL);
	SAME(clock_settime, CLOCK_MONOTONIC, moment);
	SAME(clock_settime, CLOCK_REALTIME, BAD);
	VARIES(times, fresh());
	BYTES(buffer + 16, 20);
	SAME(times, BAD);
	SAME(nanosleep, moment, BAD);
	SAME(nanosleep, wrong, NULL);
	SAME(clock_nanosleep, CLOCK_MONOTONIC, TIMER_ABSTIME, moment, NULL);
	SAME(clock_nanosleep, CLOCK_MONOTONIC, 0, moment, fresh());
	BYTES(buffer, 16);
	SAME(clock_nanosleep, CLOCK_MONOTONIC, 0, BAD, NULL);
	interrupt_every(20000);
	SAME(nanosleep, minute, now);
	SAME(nanosleep, minute, BAD);
	SAME(clock_nanosleep, CLOCK_MONOTONIC, 0, minute, now + 2);
	interrupt_every(0);
	SHOW(now[0] > 30 && now[2] > 30);
	timers();
}

void signals(void)
{
	long set = 1L << (SIGUSR1 - 1), none = 0, at_once[2] = { 0 }, got;
	siginfo_t sent = { .si_code = SI_QUEUE }, *info = fresh();
	int me = getpid(), handle = SAME(pidfd_open, me, 0), fd;

	sent.si_signo = SIGUSR1;
	sent.si_value.sival_int = 77;
	SAME(pidfd_open, NOBODY, 0);
	SAME(rt_sigprocmask, SIG_BLOCK, &set, &got, 8);
	SAME(rt_sigprocmask, 9, &set, NULL, 8);
	SAME(rt_sigprocmask, SIG_BLOCK, BAD, NULL, 8);
	SAME(kill, me, SIGUSR1);
	SAME(kill, me, 99);
	SAME(rt_sigpending, &got, 8);
	SHOW(got);
	SAME(rt_sigpending, BAD, 8);
	SAME(rt_sigtimedwait, &set, info, NULL, 8);
	SHOW(info->si_pid == me);
	SAME(rt_sigtimedwait, &set, info, at_once, 8);
	SAME(tkill, gettid(), SIGUSR1);
	SAME(tkill, NOBODY, 0);
	SAME(tgkill, me, gettid(), SIGUSR1);
	SAME(tgkill, me, NOBODY, 0);
	SAME(rt_sigtimedwait, &set, NULL, at_once, 8);
	SAME(rt_sigqueueinfo, me, SIGUSR1, &sent);
	SAME(rt_sigqueueinfo, me, SIGUSR1, BAD);
	SAME(rt_sigtimedwait, &set, fresh(), at_once, 8);
	BYTES(info, 132);
	fd = SAME(signalfd, -1, &none, 8);
	SAME(signalfd, 1, &set, 8);
	SAME(signalfd4, fd, &set, 8, 0);
	SAME(signalfd4, -1, &set, 4, 0);
	SAME(rt_tgsigqueueinfo, me, gettid(), SIGUSR1, &sent);
	SAME(rt_tgsigqueueinfo, me, 0, SIGUSR1, &sent);
	SAME(read, fd, fresh(), 200);
	BYTES(buffer, 56);
	SAME(pidfd_send_signal, handle, SIGUSR1, &sent, 0);
	SAME(pidfd_send_signal, 1, SIGUSR1, NULL, 0);
	catch_signal(SIGUSR1);
	SAME(rt_sigsuspend, &none, 8);
	SAME(rt_sigsuspend, BAD, 8);
	interrupt_every(20000);
	SAME(pause, 0);
	interrupt_every(0);
}

static void children(void)
{
	static char too_long[140000];
	char *arguments[] = { "sh", "-c", "echo \"  $0 $V\"; exit 3", "named", NULL };
	char *variables[] = { "V=passed", NULL }, *torn[] = { "a", BAD, NULL };
	char *large[] = { memset(too_long, 'a', sizeof(too_long) - 1), NULL };
	siginfo_t *info = fresh();
	int status = -1, child;

	SAME(execve, "none", arguments, variables);
	SAME(execve, "/bin/sh", BAD, variables);
	SAME(execve, "/bin/sh", torn, NULL);
	SAME(execveat, AT_FDCWD, "/bin/sh", large, NULL, 0);
	SAME(wait4, -1, &status, 0, NULL);
	SAME(waitid, P_ALL, 0, NULL, 0, NULL);
	fflush(stdout);
	child = fork();
	if (!child)
		_exit(SAME(execve, "/bin/sh", arguments, variables));
	SAME(waitid, P_PID, child, info, WEXITED | WNOWAIT, NULL);
	SHOW(info->si_pid == child);
	BYTES(buffer + 20, 20);
	VARIES(wait4, child, &status, 0, fresh());
	BYTES(buffer + 140, 8);
	SHOW(status);
	fflush(stdout);
	child = fork();
	if (!child) {
		sigwait(&(sigset_t){ 0 }, &status);
		_exit(0);
	}
	SAME(wait4, child, &status, WNOHANG, NULL);
	SHOW(status);
	SAME(setpgid, child, child);
	SAME(setpgid, NOBODY, 0);
	SHOW(VARIES(getpgid, child) == child);
	SAME(getpgid, NOBODY);
	SHOW(VARIES(getsid, child) == getsid(0));
	SAME(getsid, NOBODY);
	kill(child, SIGKILL);
	wait(&status);
}

static void scheduling(void)
{
	long limits[] = { 50, 60 }, inverted[] = { 2, 1 }, first = 1;
	int priority = 0;

	SAME(setrlimit, RLIMIT_MSGQUEUE, limits);
	SAME(setrlimit, RLIMIT_MSGQUEUE, inverted);
	limits[0] = 40;
	SAME(prlimit64, 0, RLIMIT_MSGQUEUE, limits, fresh());
	SAME(prlimit64, 0, RLIMIT_MSGQUEUE, BAD, NULL);
	SAME(getrlimit, RLIMIT_MSGQUEUE, buffer + 16);
	BYTES(buffer, 36);
	SAME(getrlimit, 99, buffer);
	SAME(getrusage, RUSAGE_SELF, fresh());
	BYTES(buffer + 140, 8);
	SAME(getrusage, 9, buffer);
	SAME(setpriority, PRIO_PROCESS, 0, 1);
	SAME(setpriority, 9, 0, 1);
	SAME(getpriority, PRIO_PROCESS, 0);
	SAME(getpriority, PRIO_PROCESS, NOBODY);
	SAME(sched_yield, 0);
	SAME(sched_setscheduler, 0, SCHED_BATCH, &priority);
	SAME(sched_setscheduler, 0, SCHED_FIFO, &priority);
	SAME(sched_getscheduler, 0);
	SAME(sched_getscheduler, -1);
	SAME(sched_setparam, 0, &priority);
	SAME(sched_setparam, 0, NULL);
	SAME(sched_getparam, 0, fresh());
	BYTES(buffer, 8);
	SAME(sched_getparam, 0, BAD);
	SAME(sched_get_priority_max, SCHED_RR);
	SAME(sched_get_priority_max, 99);
	SAME(sched_get_priority_min, SCHED_RR);
	SAME(sched_get_priority_min, 99);
	SAME(sched_rr_get_interval, 0, buffer);
	SAME(sched_rr_get_interval, 0, BAD);
	SAME(sched_setaffinity, 0, 8, &first);
	SAME(sched_setaffinity, 0, 8, BAD);
	SAME(sched_getaffinity, 0, 128, fresh());
	BYTES(buffer, 16);
	SAME(sched_getaffinity, 0, 3, buffer);
	SAME(getcpu, fresh(), buffer + 4, NULL);
	BYTES(buffer, 12);
	SAME(getcpu, BAD, NULL, NULL);
}

static void controls(void)
{
	SAME(prctl, PR_SET_NAME, "a name that is too long");
	SAME(prctl, PR_GET_NAME, fresh());
	BYTES(buffer, 20);
	SAME(prctl, PR_GET_NAME, BAD);
	SAME(prctl, PR_SET_PDEATHSIG, SIGHUP);
	SAME(prctl, PR_GET_PDEATHSIG, fresh());
	SAME(prctl, PR_SET_CHILD_SUBREAPER, 1);
	SAME(prctl, PR_GET_CHILD_SUBREAPER, buffer + 4);
	BYTES(buffer, 12);
	SAME(prctl, PR_SET_DUMPABLE, 0);
	SAME(prctl, PR_GET_DUMPABLE);
	SAME(prctl, PR_SET_KEEPCAPS, 0);
	SAME(prctl, PR_GET_KEEPCAPS);
	SAME(prctl, PR_CAPBSET_READ, 0);
	SAME(prctl, PR_SET_TIMERSLACK, 1234);
	SAME(prctl, PR_GET_TIMERSLACK);
	SAME(prctl, PR_SET_NO_NEW_PRIVS, 1);
	SAME(prctl, PR_GET_NO_NEW_PRIVS);
	SAME(prctl, 9999);
}

static void credentials(void)
{
	int groups[] = { 4, 5 };

	SAME(setgroups, 2, groups);
	SAME(setgroups, -1, groups);
	SAME(getgroups, 0, NULL);
	SAME(getgroups, 1, buffer);
	SAME(getgroups, 9, fresh());
	BYTES(buffer, 12);
	SAME(setgid, 1);
	SAME(setregid, -1, 2);
	SAME(setresgid, -1, -1, 3);
	SAME(setfsgid, 4);
	SAME(setfsuid, 4);
	SAME(setreuid, 5, -1);
	SAME(setresuid, -1, 6, 7);
	SAME(getresuid, fresh(), buffer + 4, buffer + 8);
	SAME(getresgid, buffer + 12, buffer + 16, buffer + 20);
	BYTES(buffer, 28);
	SAME(getuid, 0);
	SAME(geteuid, 0);
	SAME(getgid, 0);
	SAME(getegid, 0);
	SAME(setuid, 7);
	SAME(geteuid, 0);
	SAME(setuid, 0);
	SAME(setgid, 0);
	SAME(setreuid, 0, 0);
	SAME(setregid, 0, 0);
	SAME(setresuid, 0, 0, 0);
	SAME(setresgid, 0, 0, 0);
	SAME(getresuid, buffer, BAD, buffer);
	SAME(getresgid, buffer, buffer, NULL);
}

void processes(void)
{
	SHOW(VARIES(getpid, 0) == VARIES(gettid, 0));
	SHOW(VARIES(getppid, 0) != getpid());
	SHOW(VARIES(getpgrp, 0) == getpgid(0));
	SAME(uname, fresh());
	BYTES(buffer, 392);
	SAME(uname, BAD);
	SAME(sysinfo, fresh());
	SHOW(((struct sysinfo *)buffer)->totalram);
	BYTES(buffer + 104, 12);
	SAME(sysinfo, NULL);
	children();
	scheduling();
	controls();
	SAME(chroot, "none");
	SAME(chroot, ".");
	SHOW(access("/bin", F_OK));
	credentials();
}
