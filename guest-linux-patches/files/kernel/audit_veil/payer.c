// SPDX-License-Identifier: GPL-2.0-only
/* Tells whose share of the log pays for the current task. No user can choose another's. */

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/slab.h>
#include <linux/umh.h>
#include <linux/user_namespace.h>

#include "internal.h"

/* Not valid for the kernel itself. */
kuid_t veil_audit_payer(void)
{
	struct audit_context *ctx = audit_context();
	kuid_t user;

	if (!in_task() || current->flags & PF_KTHREAD)
		return INVALID_UID;
	if (audit_loginuid_set(current) && !(ctx && ctx->veil.task.own_login))
		return audit_get_loginuid(current);

	user = veil_current_user();
	/* A program such as su must not let its user flood as root. */
	if (ctx && uid_eq(user, GLOBAL_ROOT_UID))
		return ctx->veil.task.last_user;
	return user;
}

/* A task with no login uid may give itself any. That must not get it another user's share. */
void veil_audit_login(void)
{
	struct audit_context *ctx = audit_context();

	if (ctx)
		ctx->veil.task.own_login = !has_capability_noaudit(current, CAP_AUDIT_CONTROL);
}

/* Any user can make the kernel run a helper as root, such as modprobe. That user pays for it. */
struct helper {
	/* First, since its owner frees it. */
	struct subprocess_info info;
	kuid_t payer;
};

struct subprocess_info *veil_audit_alloc_helper(gfp_t gfp_mask)
{
	struct helper *helper = kzalloc(sizeof(*helper), gfp_mask);

	if (!helper)
		return NULL;

	helper->payer = veil_audit_payer();
	return &helper->info;
}

/* Runs in the helper's task. */
int veil_audit_start_helper(struct subprocess_info *info)
{
	kuid_t payer = container_of(info, struct helper, info)->payer;
	struct audit_context *ctx = audit_context();

	if (!veil_audit_active || !ctx || !uid_valid(payer) || uid_eq(payer, GLOBAL_ROOT_UID))
		return 0;

	ctx->veil.task.last_user = payer;
	ctx->veil.task.users_helper = true;
	return veil_audit_pay_for_event() ? 0 : -ENOBUFS;
}
