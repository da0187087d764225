/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What code outside audit tells Veil's protected log.
 *
 * A hook that returns an error number may wait for room in the log. It gives
 * -EINTR if the task was killed meanwhile, and the call must then not run.
 */
#ifndef _LINUX_VEIL_AUDIT_H
#define _LINUX_VEIL_AUDIT_H

#include <linux/slab.h>
#include <linux/types.h>
#include <linux/umh.h>

struct dentry;
struct file;
struct linux_binprm;
struct pt_regs;

#ifdef CONFIG_AUDIT_VEIL

int veil_audit_entry(struct pt_regs *regs, int number);
bool veil_audit_called_off(void);
int veil_audit_argv(struct linux_binprm *bprm);
void veil_audit_may_create(const struct dentry *dentry);

struct subprocess_info *veil_audit_alloc_helper(gfp_t gfp_mask);
int veil_audit_start_helper(struct subprocess_info *info);
int veil_audit_enclave_start(void);
int veil_audit_enclave_exec(const char __user *path);

void veil_audit_claim_relay(struct file *device);
int veil_audit_before_user_call(u32 service, u32 call);
void veil_audit_after_user_call(u32 service, u32 call);

#else

static inline int veil_audit_entry(struct pt_regs *regs, int number)
{
	return 0;
}

static inline bool veil_audit_called_off(void)
{
	return false;
}

static inline int veil_audit_argv(struct linux_binprm *bprm)
{
	return 0;
}

static inline struct subprocess_info *veil_audit_alloc_helper(gfp_t gfp_mask)
{
	return kzalloc(sizeof(struct subprocess_info), gfp_mask);
}

static inline int veil_audit_start_helper(struct subprocess_info *info)
{
	return 0;
}

static inline int veil_audit_enclave_start(void)
{
	return 0;
}

static inline int veil_audit_enclave_exec(const char __user *path)
{
	return 0;
}

static inline int veil_audit_before_user_call(u32 service, u32 call)
{
	return 0;
}

static inline void veil_audit_may_create(const struct dentry *dentry) { }
static inline void veil_audit_claim_relay(struct file *device) { }
static inline void veil_audit_after_user_call(u32 service, u32 call) { }

#endif /* CONFIG_AUDIT_VEIL */

#endif /* _LINUX_VEIL_AUDIT_H */
