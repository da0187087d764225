// SPDX-License-Identifier: GPL-2.0-only
/*
 * Exempts the work of the owner's relay from auditing. Otherwise fetching the
 * log would add to it, and a full store that blocks could never be emptied.
 *
 * Root can pose as the relay, or take it over. So the claim is itself recorded,
 * and covers only waiting, the channel call, and traffic on the channel's port.
 */

#include <linux/file.h>
#include <linux/fdtable.h>
#include <linux/net.h>
#include <linux/sched/task_stack.h>
#include <linux/tcp.h>
#include <net/inet_sock.h>

#include <asm/ioctls.h>
#include <asm/syscall.h>
#include <asm/unistd.h>

#include "internal.h"

static const struct file_operations *device_operations;

/* The claim is the calling thread's. Its children do not inherit it, and an exec ends it. */
void veil_audit_claim_relay(struct file *device)
{
	struct audit_context *ctx = audit_context();
	struct audit_buffer *ab;

	if (!veil_audit_active || !ctx)
		return;

	ab = veil_audit_start(ctx, VEIL_LOG_TYPE_CONFIG, "config");
	audit_log_task_info(ab);
	audit_log_format(ab, " op=exempt_relay");
	audit_log_end(ab);
	veil_audit_sync(true);

	WRITE_ONCE(device_operations, device->f_op);
	ctx->veil_relay = true;
}

/* Runs before each call that a program makes through /dev/veil. */
int veil_audit_user_call(u32 service, u32 call)
{
	struct audit_context *ctx = audit_context();

	if (service != VEIL_SERVICE_HOST || call != VEIL_HOST_CHANNEL)
		return ctx && ctx->veil_relay ? -EPERM : 0;

	/* The owner should see the newest event, even if its result was waiting for a ride. */
	veil_audit_flush();
	return 0;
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

static bool is_relay_work(int call)
{
	unsigned long args[6];

	if (call == __NR_poll || call == __NR_ppoll || call == __NR_clock_gettime)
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
	return is_channel_socket(fd_file(f)) && is_plain_traffic(call, args);
}

bool veil_audit_exempt(struct audit_context *ctx, int call)
{
	if (likely(!ctx->veil_relay))
		return false;

	if (syscall_get_arch(current) != AUDIT_ARCH_X86_64 ||
	    call == __NR_execve || call == __NR_execveat) {
		ctx->veil_relay = false;
		return false;
	}
	return is_relay_work(call);
}
