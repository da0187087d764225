// SPDX-License-Identifier: GPL-2.0-only
/*
 * Exempts the work of the owner's relay from auditing. Otherwise fetching the
 * log would add to it, and a full store that blocks could never be emptied.
 *
 * Root can pose as the relay, or take it over. So the claim is itself recorded,
 * and covers only waiting, the channel call, traffic on the channel's port, and
 * what it takes to fork another relay, which is then held to the same.
 */

#include <linux/file.h>
#include <linux/fdtable.h>
#include <linux/net.h>
#include <linux/pipe_fs_i.h>
#include <linux/sched/task_stack.h>
#include <linux/tcp.h>
#include <net/inet_sock.h>

#include <asm/ioctls.h>
#include <asm/syscall.h>

#include "internal.h"

static const struct file_operations *device_operations;

/* The claim is the calling thread's. Its children inherit it, and an exec ends it. */
void veil_audit_claim_relay(struct file *device)
{
	struct audit_context *ctx = audit_context();
	struct audit_buffer *ab;

	if (!veil_audit_active || !ctx || ctx->veil.task.relay)
		return;

	ab = veil_audit_start(ctx, VEIL_LOG_TYPE_CONFIG, "config");
	audit_log_task_info(ab);
	audit_log_format(ab, " op=exempt_relay");
	audit_log_end(ab);
	veil_audit_sync(VEIL_GIVE_UP);

	WRITE_ONCE(device_operations, device->f_op);
	ctx->veil.task.relay = true;
}

static bool is_channel_call(u32 service, u32 call)
{
	return service == VEIL_SERVICE_HOST && call == VEIL_HOST_CHANNEL;
}

/* Runs before each call that a program makes through /dev/veil. */
int veil_audit_before_user_call(u32 service, u32 call)
{
	struct audit_context *ctx = audit_context();

	if (!is_channel_call(service, call))
		return ctx && ctx->veil.task.relay ? -EPERM : 0;

	if (veil_audit_active) {
		/* The owner should see the newest event, even if it was waiting for a ride. */
		veil_audit_flush();
		veil_audit_report_room();
	}
	return 0;
}

/* Linux cannot read the channel, so any call may have been a trim. */
void veil_audit_after_user_call(u32 service, u32 call)
{
	if (veil_audit_active && is_channel_call(service, call)) {
		veil_audit_refresh();
		veil_audit_unpark();
	}
}

static bool is_channel_socket(struct file *file)
{
	struct socket *socket = sock_from_file(file);

	return socket && socket->sk && sk_is_tcp(socket->sk) &&
	       inet_sk(socket->sk)->inet_sport == htons(VEIL_CHANNEL_PORT);
}

static bool is_plain_traffic(int call, const unsigned long *args)
{
	switch (call) {
	case __NR_accept:
	case __NR_accept4:
	case __NR_read:
	case __NR_readv:
	case __NR_recvfrom:
	case __NR_write:
	case __NR_writev:
	case __NR_shutdown:
	case __NR_close:
		return true;
	case __NR_sendto:
		/* With an address it could open a connection. */
		return !args[4];
	case __NR_ioctl:
		return (u32)args[1] == FIONBIO;
	case __NR_setsockopt:
		return (int)args[1] == IPPROTO_TCP && (int)args[2] == TCP_NODELAY;
	default:
		return false;
	}
}

/* These reach nothing but the task itself and its children. */
static bool is_upkeep(int call)
{
	switch (call) {
	case __NR_poll:
	case __NR_ppoll:
	case __NR_clock_gettime:
	case __NR_fork:
	case __NR_wait4:
	case __NR_exit:
	case __NR_exit_group:
	case __NR_getpid:
	case __NR_getppid:
	case __NR_gettid:
	case __NR_set_tid_address:
	case __NR_rt_sigprocmask:
	case __NR_mlockall:
		return true;
	default:
		return false;
	}
}

static bool is_relay_work(int call)
{
	unsigned long args[6];

	if (is_upkeep(call))
		return true;

	/* With a shared table, the descriptor could change between this check and its use. */
	if (atomic_read(&current->files->count) != 1)
		return false;

	syscall_get_arguments(current, task_pt_regs(current), args);
	CLASS(fd, f)(args[0]);
	if (fd_empty(f))
		return false;
	if (fd_file(f)->f_op == READ_ONCE(device_operations))
		return call == __NR_ioctl && (u32)args[1] == VEIL_IOCTL_CALL;
	if (get_pipe_info(fd_file(f), false))
		return call == __NR_close;
	return is_channel_socket(fd_file(f)) && is_plain_traffic(call, args);
}

bool veil_audit_exempt(struct audit_context *ctx, int call)
{
	if (likely(!ctx->veil.task.relay))
		return false;

	if (syscall_get_arch(current) != AUDIT_ARCH_X86_64 || veil_audit_is_exec(call)) {
		ctx->veil.task.relay = false;
		return false;
	}
	return is_relay_work(call);
}
