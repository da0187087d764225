// SPDX-License-Identifier: GPL-2.0-only
/*
 * Records that reach VMPL1 before a system call takes effect.
 *
 * Paths, addresses and arguments are taken from the kernel's own copy, after
 * it was made and before it is used, so no other thread can swap them.
 */

#include <linux/binfmts.h>
#include <linux/fs_struct.h>
#include <linux/mm.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>

#include <asm/syscall.h>
#include <asm/unistd.h>

#include "internal.h"

/* Tools for audit's format take lines of about 8 KB, and hex doubles an argument. */
#define ARGV_RECORD_SIZE	7500
#define ARGV_PIECE_SIZE		3000
#define ARGV_NAME_SIZE		20

static bool is_exec(struct audit_context *ctx)
{
	int call = veil_audit_native_call(ctx);

	return call == __NR_execve || call == __NR_execveat;
}

static bool stays_strict(struct audit_context *ctx)
{
	unsigned int call = veil_audit_native_call(ctx);

	switch (call) {
	case __NR_execve:
	case __NR_execveat:
	case __NR_init_module:
	case __NR_finit_module:
	case __NR_delete_module:
	case __NR_setuid:
	case __NR_setreuid:
	case __NR_setresuid:
	case __NR_setfsuid:
	case __NR_setgid:
	case __NR_setregid:
	case __NR_setresgid:
	case __NR_setfsgid:
	case __NR_setgroups:
	case __NR_capset:
	case __NR_prctl:
	case __NR_setns:
	case __NR_unshare:
		return true;
	}
	/* The list cannot name the calls of other ABIs. */
	if (call / 8 >= sizeof(veil_audit_policy.strict_calls))
		return true;
	return veil_audit_policy.strict_calls[call / 8] & BIT(call % 8);
}

/* The call may go on when this returns. */
static void commit(struct audit_context *ctx)
{
	if (!veil_audit_may_batch() || stays_strict(ctx))
		veil_audit_sync(true);
}

static void write_call(struct audit_context *ctx, char *key)
{
	struct audit_buffer *ab = veil_audit_start(ctx, VEIL_LOG_TYPE_CALL, "call");

	veil_audit_log_call(ab, ctx);
	audit_log_key(ab, *key ? key : NULL);
	audit_log_end(ab);
}

static void write_path(struct audit_context *ctx, const char *name)
{
	struct audit_buffer *ab = veil_audit_start(ctx, VEIL_LOG_TYPE_PATH, "path");
	struct path cwd;

	audit_log_format(ab, " name=");
	audit_log_untrustedstring(ab, name);
	if (name[0] != '/') {
		get_fs_pwd(current->fs, &cwd);
		audit_log_d_path(ab, " cwd=", &cwd);
		path_put(&cwd);
	}
	audit_log_end(ab);
}

static void write_address(struct audit_context *ctx)
{
	struct audit_buffer *ab = veil_audit_start(ctx, VEIL_LOG_TYPE_ADDRESS, "address");

	audit_log_format(ab, " saddr=");
	audit_log_n_hex(ab, (const u8 *)ctx->sockaddr, ctx->sockaddr_len);
	audit_log_end(ab);
}

static void write_argv(struct audit_context *ctx, int argc, const char *arg)
{
	struct audit_buffer *ab = veil_audit_start(ctx, VEIL_LOG_TYPE_ARGV, "argv");
	size_t used = 0;
	int i;

	audit_log_format(ab, " argc=%d", argc);
	for (i = 0; i < argc; i++, arg++) {
		size_t left = strlen(arg);
		bool in_pieces = left > ARGV_PIECE_SIZE;
		int piece = 0;

		do {
			size_t size = min_t(size_t, left, ARGV_PIECE_SIZE);
			size_t most = ARGV_NAME_SIZE + 2 * size;

			if (used + most > ARGV_RECORD_SIZE) {
				audit_log_end(ab);
				ab = veil_audit_start(ctx, VEIL_LOG_TYPE_ARGV, "argv");
				used = 0;
			}
			if (in_pieces)
				audit_log_format(ab, " arg%d[%d]=", i, piece++);
			else
				audit_log_format(ab, " arg%d=", i);
			audit_log_n_untrustedstring(ab, arg, size);
			used += most;
			arg += size;
			left -= size;
		} while (left);
	}
	audit_log_end(ab);
}

/*
 * Returns whether the call is being written ahead. If it matches only now, this
 * writes the call, and the paths and the address that it has named so far.
 */
static bool is_selected(struct audit_context *ctx, const struct dentry *created)
{
	char key[AUDIT_MAX_KEY_LEN + 1];
	struct audit_names *n;

	if (!veil_audit_active || !veil_audit_in_call(ctx) || ctx->dummy)
		return false;
	if (ctx->veil_selected)
		return true;
	if (!veil_audit_match(ctx, created, key))
		return false;

	ctx->veil_selected = true;
	write_call(ctx, key);
	list_for_each_entry(n, &ctx->names_list, list) {
		/* A name can have several entries, and points back to its first. */
		if (n->name && n->name->aname == n)
			write_path(ctx, n->name->name);
	}
	if (ctx->sockaddr_len)
		write_address(ctx);
	return true;
}

/* These do nothing until they have copied their address, so one switch serves for both. */
static bool starts_with_address(struct audit_context *ctx)
{
	unsigned long args[6];

	switch (veil_audit_native_call(ctx)) {
	case __NR_bind:
	case __NR_connect:
		return (int)ctx->argv[2] > 0;
	case __NR_sendto:
		syscall_get_arguments(current, task_pt_regs(current), args);
		return args[4] && (int)args[5] > 0;
	default:
		return false;
	}
}

/* These give an address back, after their effect. */
static bool returns_address(struct audit_context *ctx)
{
	switch (veil_audit_native_call(ctx)) {
	case __NR_accept:
	case __NR_accept4:
	case __NR_getpeername:
	case __NR_getsockname:
	case __NR_recvfrom:
	case __NR_recvmsg:
	case __NR_recvmmsg:
		return true;
	default:
		return false;
	}
}

void veil_audit_entry(struct audit_context *ctx)
{
	ctx->veil_selected = false;
	if (is_selected(ctx, NULL) && !starts_with_address(ctx))
		commit(ctx);
}

/* Runs before @name joins the context's list. */
void veil_audit_path(struct audit_context *ctx, const struct filename *name)
{
	if (!is_selected(ctx, NULL))
		return;

	write_path(ctx, name->name);
	/* The path of a new program goes with its arguments. */
	if (!is_exec(ctx) || ctx->name_count)
		commit(ctx);
}

/* The call has looked up a file, and rules about files may now match. */
void veil_audit_object(struct audit_context *ctx, const struct dentry *created)
{
	if (!ctx->veil_selected && is_selected(ctx, created))
		commit(ctx);
}

/* Network file systems look a file up and create it in one step, which audit hears of too late. */
void veil_audit_may_create(const struct dentry *dentry)
{
	if (!audit_dummy_context())
		veil_audit_object(audit_context(), dentry);
}

void veil_audit_address(struct audit_context *ctx)
{
	bool was_selected = ctx->veil_selected;

	if (returns_address(ctx) || !is_selected(ctx, NULL))
		return;

	if (was_selected)
		write_address(ctx);
	commit(ctx);
}

void veil_audit_argv(struct linux_binprm *bprm)
{
	struct audit_context *ctx = audit_context();
	/* The arguments, and after them the environment. */
	size_t size = bprm->exec - bprm->p;
	char *strings;

	if (!is_selected(ctx, NULL))
		return;

	strings = kvmalloc(size, GFP_KERNEL | __GFP_NOFAIL);
	/* This fails only for a task that is being killed. */
	if (access_remote_vm(bprm->mm, bprm->p, strings, size, 0) == size)
		write_argv(ctx, bprm->argc, strings);
	else
		veil_audit_lost(ctx, VEIL_LOG_TYPE_ARGV);
	kvfree(strings);
	commit(ctx);
}

void veil_audit_module(struct audit_context *ctx, const char *name)
{
	struct audit_buffer *ab;

	if (!is_selected(ctx, NULL))
		return;

	ab = veil_audit_start(ctx, VEIL_LOG_TYPE_MODULE, "module");
	audit_log_format(ab, " name=");
	audit_log_untrustedstring(ab, name);
	audit_log_end(ab);
	commit(ctx);
}

/*
 * Linux has recorded the call. It may be one that matches only by what it did,
 * such as the exec of a set-user-ID program under a rule on euid. Then its
 * records at least arrive before the task is back in user space.
 */
void veil_audit_exit(struct audit_context *ctx)
{
	if (veil_audit_active && !ctx->veil_selected)
		commit(ctx);
}
