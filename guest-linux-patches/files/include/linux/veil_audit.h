/* SPDX-License-Identifier: GPL-2.0-only */
/* What code outside audit tells Veil's protected log. */
#ifndef _LINUX_VEIL_AUDIT_H
#define _LINUX_VEIL_AUDIT_H

#include <linux/types.h>

struct dentry;
struct file;
struct linux_binprm;

#ifdef CONFIG_AUDIT_VEIL

void veil_audit_argv(struct linux_binprm *bprm);
void veil_audit_may_create(const struct dentry *dentry);
void veil_audit_claim_relay(struct file *device);
int veil_audit_user_call(u32 service, u32 call);

#else

static inline void veil_audit_argv(struct linux_binprm *bprm) { }
static inline void veil_audit_may_create(const struct dentry *dentry) { }
static inline void veil_audit_claim_relay(struct file *device) { }

static inline int veil_audit_user_call(u32 service, u32 call)
{
	return 0;
}

#endif /* CONFIG_AUDIT_VEIL */

#endif /* _LINUX_VEIL_AUDIT_H */
