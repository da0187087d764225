// SPDX-License-Identifier: GPL-2.0-only
/*
 * Follows a system call from its entry to its result.
 *
 * Linux audits a call only while root's settings let it. For the measured
 * rules, this puts the task's audit context to use even when Linux does not.
 */

#include <linux/err.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/string.h>
#include <linux/timekeeping.h>

#include <asm/syscall.h>

#include "internal.h"

void veil_audit_fork(struct audit_context *child)
{
	if (audit_context())
		child->veil.task = audit_context()->veil.task;
	if (veil_audit_has_rules)
		child->veil.task.rule = veil_audit_match_list(AUDIT_FILTER_TASK, 0);
}

static bool root_has_rules_for(const struct audit_context *ctx)
{
	return audit_enabled && audit_n_rules && ctx->state != AUDIT_STATE_DISABLED;
}

/* As __audit_syscall_entry() does, but for the arguments. */
static void use_context(struct audit_context *ctx, int number)
{
	ctx->arch = syscall_get_arch(current);
	ctx->major = number;
	ctx->context = AUDIT_CTX_SYSCALL;
	ctx->veil.call.unseen = true;
	ktime_get_coarse_real_ts64(&ctx->ctime);
}

static noinline int follow_call(struct audit_context *ctx, struct pt_regs *regs, int number)
{
	struct veil_audit_task *task = &ctx->veil.task;
	struct veil_audit_call *call = &ctx->veil.call;
	unsigned long args[6];
	int error;

	if (veil_audit_exempt(ctx, number)) {
		ctx->context = AUDIT_CTX_UNUSED;
		return 0;
	}

	if (veil_audit_is_exec(number)) {
		if (!uid_eq(current_uid(), GLOBAL_ROOT_UID))
			task->last_user = current_uid();
		task->replaced_auditd |= auditd_test_task(current);
	}

	/* Linux exempts the process that registered as auditd, whatever it has become since. */
	if (veil_audit_in_call(ctx))
		call->by_root = !ctx->dummy;
	else
		call->by_root = task->replaced_auditd && root_has_rules_for(ctx);
	call->by_measure = veil_audit_may_be_measured(ctx, number);

	if (call->by_root || call->by_measure) {
		if (!veil_audit_in_call(ctx)) {
			use_context(ctx, number);
			syscall_get_arguments(current, regs, args);
			memcpy(ctx->argv, args, sizeof(ctx->argv));
		}
		if (!call->by_root)
			ctx->current_state = AUDIT_STATE_BUILD;
		ctx->dummy = 0;
	}
	if (call->by_measure && veil_audit_watches) {
		bitmap_zero(ctx->veil.at, veil_audit_watches);
		bitmap_zero(ctx->veil.within, veil_audit_watches);
	}

	error = veil_audit_admit(ctx);
	if (error) {
		/* A call that left no entry and did not run needs no result. */
		if (!call->selected)
			ctx->context = AUDIT_CTX_UNUSED;
		syscall_set_return_value(current, regs, error, 0);
	}
	return error;
}

/* Runs after Linux's own hook. If it fails, it has set the call's result. */
int veil_audit_entry(struct pt_regs *regs, int number)
{
	struct audit_context *ctx = audit_context();

	if (!ctx || !veil_audit_active)
		return 0;
	/* Every system call comes here, and most concern no rule. */
	if (ctx->dummy && !audit_n_rules && !veil_audit_may_be_measured(ctx, number) &&
	    !veil_audit_is_exec(number) && !READ_ONCE(veil_audit_parked.records))
		return 0;
	return follow_call(ctx, regs, number);
}

/* The rules judge the runtime's claim as they would a call of execve() by this task. */
int veil_audit_enclave_exec(const char __user *path)
{
	struct audit_context *real = audit_context();

	if (!real || !veil_audit_active)
		return 0;

	char *name __free(kfree) = strndup_user(path, PATH_MAX);

	if (IS_ERR(name))
		return PTR_ERR(no_free_ptr(name));

	struct audit_context *ctx __free(kfree) = kzalloc(sizeof(*ctx), GFP_KERNEL_ACCOUNT);

	if (!ctx)
		return -ENOMEM;

	INIT_LIST_HEAD(&ctx->names_list);
	ctx->state = real->state;
	ctx->filterkey = real->filterkey;
	ctx->veil.task = real->veil.task;
	ctx->veil.call.by_root = root_has_rules_for(ctx);
	ctx->veil.call.by_measure = veil_audit_may_be_measured(ctx, __NR_execve);
	use_context(ctx, __NR_execve);
	return veil_audit_write_enclave_exec(ctx, name);
}

/* Whether root's rules may select the call although Linux does not record it. */
static bool linux_may_miss(struct audit_context *ctx)
{
	return ctx->veil.call.unseen || veil_audit_stands_in(NULL, veil_audit_native_call(ctx));
}

static void write_for_veil(struct audit_context *ctx, enum veil_audit_pass pass, char *keys)
{
	enum audit_state state = ctx->current_state;
	char *key = ctx->filterkey;

	ctx->veil.call.pass = pass;
	ctx->filterkey = *keys ? keys : NULL;
	audit_log_exit();
	ctx->filterkey = key;
	ctx->current_state = state;
	ctx->veil.call.pass = VEIL_PASS_AUDITD;
}

/* Linux has judged the call by root's rules, and writes its records after this. */
void veil_audit_result(struct audit_context *ctx)
{
	struct veil_audit_call *call = &ctx->veil.call;
	bool by_linux, by_measure, by_root = false;
	char keys[VEIL_KEYS_SIZE];

	if (!veil_audit_active)
		return;
	if (call->unseen)
		ctx->current_state = AUDIT_STATE_BUILD;
	if (call->by_measure && veil_audit_watches)
		veil_audit_note_result(ctx);

	keys[0] = '\0';
	by_linux = ctx->current_state == AUDIT_STATE_RECORD;
	by_measure = veil_audit_match_measured(ctx, VEIL_STAGE_RESULT, keys);
	if (by_linux)
		veil_audit_add_key(keys, ctx->filterkey);
	else if (linux_may_miss(ctx))
		by_root = veil_audit_match_root(ctx, VEIL_STAGE_RESULT, NULL, keys);

	if (by_measure || by_root)
		write_for_veil(ctx, by_measure ? VEIL_PASS_MEASURED : VEIL_PASS_ROOT, keys);
	else if (by_linux)
		call->pass = VEIL_PASS_SHARED;
}

/* The call is over, and its task holds no lock. */
void __veil_audit_finish(struct audit_context *ctx)
{
	struct veil_audit_call call = ctx->veil.call;
	bool may_wait = !(current->flags & PF_EXITING);

	ctx->veil.call = (struct veil_audit_call){};
	veil_audit_refund(&call);
	if (call.moved)
		veil_audit_resolve_watches(ctx);
	if (call.parked && may_wait)
		veil_audit_wait_for_parked();
	/*
	 * A call may match only by its result, or by what it did, such as the exec
	 * of a set-user-ID program under a rule on euid. Then its records at least
	 * arrive before the task is back in user space.
	 */
	if (!call.selected && (call.pass != VEIL_PASS_NONE || call.parked))
		veil_audit_sync(may_wait ? VEIL_WAIT_KILLABLY : VEIL_GIVE_UP);
}
