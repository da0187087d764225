// SPDX-License-Identifier: GPL-2.0-only
/* Tells whose share of the log pays for what the current task does. No user can choose another's. */

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/umh.h>
#include <linux/user_namespace.h>

#include "internal.h"

/* Not valid for the kernel itself. */
kuid_t veil_audit_payer(void)
{
	struct audit_context *ctx = audit_context();
	struct user_namespace *ns = current_user_ns();

	if (!in_task() || current->flags & PF_KTHREAD)
		return INVALID_UID;
	if (audit_loginuid_set(current) && !(ctx && ctx->veil.task.own_login))
		return audit_get_loginuid(current);

	if (ns != &init_user_ns) {
		while (ns->parent != &init_user_ns)
			ns = ns->parent;
		return ns->owner;
	}
	/* A program such as su must not let its user flood as root. */
	if (ctx && uid_eq(current_uid(), GLOBAL_ROOT_UID))
		return ctx->veil.task.last_user;
	return current_uid();
}

/* A task with no login uid may give itself any. That must not get it another user's share. */
void veil_audit_login(void)
{
	struct audit_context *ctx = audit_context();

	if (ctx)
		ctx->veil.task.own_login = !has_capability_noaudit(current, CAP_AUDIT_CONTROL);
}

/* Any user can make the kernel run modprobe, as root. These two have that user pay. */
void *veil_audit_helper_data(void)
{
	kuid_t payer = veil_audit_payer();

	return (void *)(unsigned long)(uid_valid(payer) ? __kuid_val(payer) : 0);
}

int veil_audit_init_helper(struct subprocess_info *info, struct cred *new)
{
	struct audit_context *ctx = audit_context();

	if (!veil_audit_active || !ctx || !info->data)
		return 0;

	ctx->veil.task.last_user = KUIDT_INIT((unsigned long)info->data);
	/* Only a few helpers may run at once, so one that waited would hold up other users. */
	return veil_audit_pay_for_event() ? 0 : -ENOBUFS;
}
