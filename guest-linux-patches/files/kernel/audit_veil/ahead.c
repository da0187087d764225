// SPDX-License-Identifier: GPL-2.0-only
/*
 * Records that reach VMPL1 before a system call takes effect.
 *
 * Paths, addresses and arguments are taken from the kernel's own copy, after
 * it was made and before it is used, so no other thread can swap them.
 */

#include <linux/binfmts.h>
#include <linux/capability.h>
#include <linux/fs_struct.h>
#include <linux/mm.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>

#include <asm/syscall.h>

#include "internal.h"

/* Tools for audit's format take lines of about 8 KB, and hex doubles an argument. */
#define ARGV_RECORD_SIZE	7500
#define ARGV_PIECE_SIZE		3000
#define ARGV_NAME_SIZE		20
/* What a brief entry takes, beside the names of its paths. */
#define BRIEF_SIZE		1024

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

/* The call may go on if this returns 0. */
static int commit(struct audit_context *ctx, enum veil_audit_patience patience)
{
	return veil_audit_may_batch() && !stays_strict(ctx) ? 0 : veil_audit_sync(patience);
}

static bool matches(struct audit_context *ctx, enum veil_audit_stage stage,
		    const struct dentry *created, char keys[VEIL_KEYS_SIZE])
{
	bool by_measure;

	if (!veil_audit_in_call(ctx))
		return false;

	keys[0] = '\0';
	by_measure = veil_audit_match_measured(ctx, stage, keys);
	return veil_audit_match_root(ctx, stage, created, keys) || by_measure;
}

/*
 * A call can wait only while it holds no lock and can still fail. It has passed
 * that point when it reaches a file, so it waits here if it could ever match.
 */
static int wait_for_room(struct audit_context *ctx)
{
	char keys[VEIL_KEYS_SIZE];

	if (likely(veil_audit_has_room()))
		return 0;
	/* A full store must not keep the machine from going down. The margin has room for this. */
	if (veil_audit_in_call(ctx) && veil_audit_native_call(ctx) == __NR_reboot &&
	    has_capability_noaudit(current, CAP_SYS_BOOT))
		return 0;

	if (ctx->veil.call.selected || matches(ctx, VEIL_STAGE_EVER, NULL, keys) ||
	    veil_audit_is_overrun())
		return veil_audit_wait_for_room();
	return 0;
}

static void write_call(struct audit_context *ctx, char *keys, enum veil_audit_form form)
{
	struct audit_buffer *ab = veil_audit_start(ctx, VEIL_LOG_TYPE_CALL, "call");

	veil_audit_log_call(ab, ctx, form);
	audit_log_key(ab, *keys ? keys : NULL);
	audit_log_end(ab);
}

static void write_path(struct audit_context *ctx, const char *name, enum veil_audit_form form)
{
	struct audit_buffer *ab = veil_audit_start(ctx, VEIL_LOG_TYPE_PATH, "path");
	struct path cwd;

	audit_log_format(ab, " name=");
	audit_log_untrustedstring(ab, name);
	if (form == VEIL_FORM_WHOLE && name[0] != '/') {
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

static int write_argv(struct audit_context *ctx, int argc, const char *arg)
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
				/* The arguments of one program can be larger than the store. */
				if (wait_for_room(ctx))
					return -EINTR;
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
	return 0;
}

/*
 * Returns whether the call is being written ahead. If it matches only now, this
 * writes the call, and the paths and the address that it has named so far.
 */
static bool is_selected(struct audit_context *ctx, const struct dentry *created)
{
	enum veil_audit_form form = VEIL_FORM_WHOLE;
	char keys[VEIL_KEYS_SIZE];
	struct audit_names *n;

	if (!veil_audit_in_call(ctx))
		return false;
	if (ctx->veil.call.selected)
		return true;
	if (!matches(ctx, VEIL_STAGE_AHEAD, created, keys))
		return false;

	/* Many calls may have got this far before the share ran out. Each has only its deposit. */
	if (ctx->veil.call.deposit && !veil_audit_has_room())
		form = VEIL_FORM_BRIEF;
	ctx->veil.call.selected = true;
	write_call(ctx, keys, form);
	list_for_each_entry(n, &ctx->names_list, list) {
		/* A name can have several entries, and points back to its first. */
		if (n->name && n->name->aname == n)
			write_path(ctx, n->name->name, form);
	}
	if (ctx->sockaddr_len)
		write_address(ctx);
	veil_audit_refund(&ctx->veil.call);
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

/* The call has been entered, and may run if this returns 0. */
int veil_audit_admit(struct audit_context *ctx)
{
	if (wait_for_room(ctx))
		return -EINTR;
	if (!is_selected(ctx, NULL) || starts_with_address(ctx))
		return 0;
	return commit(ctx, VEIL_WAIT_KILLABLY);
}

/* Runs before @name joins the context's list. */
void veil_audit_path(struct audit_context *ctx, const struct filename *name)
{
	/* The kernel's own lookups may hold locks, and cannot be called off. */
	bool may_fail = name->uptr;

	if (!veil_audit_active || ctx->veil.call.called_off)
		return;
	if (may_fail && wait_for_room(ctx)) {
		ctx->veil.call.called_off = true;
		return;
	}
	if (!is_selected(ctx, NULL)) {
		/* Its file may yet select the call, under a lock, where it cannot wait for room. */
		if (ctx->veil.call.by_root || ctx->veil.call.by_measure)
			veil_audit_deposit(&ctx->veil.call, BRIEF_SIZE + 2 * strlen(name->name));
		return;
	}

	write_path(ctx, name->name, VEIL_FORM_WHOLE);
	/* The path of a new program goes with its arguments. */
	if (!veil_audit_is_exec(veil_audit_native_call(ctx)) || ctx->name_count)
		ctx->veil.call.called_off = commit(ctx, may_fail ? VEIL_WAIT_KILLABLY : VEIL_WAIT);
}

bool veil_audit_called_off(void)
{
	return audit_context()->veil.call.called_off;
}

/* The call has looked up a file, and rules about files may now match. */
void veil_audit_object(struct audit_context *ctx, const struct dentry *created)
{
	if (!ctx->veil.call.selected && is_selected(ctx, created))
		commit(ctx, VEIL_WAIT);
}

/* Network file systems look a file up and create it in one step, which audit hears of too late. */
void veil_audit_may_create(const struct dentry *dentry)
{
	struct audit_context *ctx = audit_context();

	if (audit_dummy_context())
		return;

	veil_audit_lookup(ctx, dentry, true);
	veil_audit_object(ctx, dentry);
}

int veil_audit_address(struct audit_context *ctx)
{
	bool was_selected = ctx->veil.call.selected;

	if (!veil_audit_active || !veil_audit_in_call(ctx) || returns_address(ctx))
		return 0;
	if (wait_for_room(ctx))
		return -EINTR;
	if (!is_selected(ctx, NULL))
		return 0;

	if (was_selected)
		write_address(ctx);
	return commit(ctx, VEIL_WAIT_KILLABLY);
}

int veil_audit_argv(struct linux_binprm *bprm)
{
	struct audit_context *ctx = audit_context();
	/* The arguments, and after them the environment. */
	size_t size = bprm->exec - bprm->p;

	if (!is_selected(ctx, NULL))
		return 0;

	char *strings __free(kvfree) = kvmalloc(size, GFP_KERNEL_ACCOUNT);

	/* The second fails only for a task that is being killed. */
	if (!strings || access_remote_vm(bprm->mm, bprm->p, strings, size, 0) != size)
		return -ENOMEM;
	return write_argv(ctx, bprm->argc, strings) ?: commit(ctx, VEIL_WAIT_KILLABLY);
}

/* @ctx describes an exec that no system call makes, so no result follows. */
int veil_audit_write_enclave_exec(struct audit_context *ctx, const char *path)
{
	char keys[VEIL_KEYS_SIZE];

	if (!matches(ctx, VEIL_STAGE_AHEAD, NULL, keys))
		return 0;
	if (veil_audit_wait_for_room())
		return -EINTR;

	write_call(ctx, keys, VEIL_FORM_CLAIM);
	write_path(ctx, path, VEIL_FORM_CLAIM);
	return commit(ctx, VEIL_WAIT_KILLABLY);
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
	commit(ctx, VEIL_WAIT);
}
