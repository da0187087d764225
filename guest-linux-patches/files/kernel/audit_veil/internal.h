/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _KERNEL_AUDIT_VEIL_INTERNAL_H
#define _KERNEL_AUDIT_VEIL_INTERNAL_H

#include <linux/veil.h>
#include <linux/veil_audit.h>
#include <uapi/linux/veil_log.h>

#include "hooks.h"

/* queue.c */
extern struct veil_log_policy veil_audit_policy;

bool veil_audit_may_batch(void);
void veil_audit_sync(bool may_sleep);
void veil_audit_flush(void);

/* match.c */
bool veil_audit_match(struct audit_context *ctx, const struct dentry *created,
		      char key[AUDIT_MAX_KEY_LEN + 1]);

/* format.c */
struct audit_buffer *veil_audit_start(struct audit_context *ctx, u16 type, const char *name);
void veil_audit_log_call(struct audit_buffer *ab, struct audit_context *ctx);

static inline bool veil_audit_in_call(const struct audit_context *ctx)
{
	return ctx && ctx->context == AUDIT_CTX_SYSCALL;
}

/* A dummy context is not reset at the call's exit, so it must not be given a serial. */
static inline bool veil_audit_shares_serial(const struct audit_context *ctx)
{
	return veil_audit_in_call(ctx) && !ctx->dummy;
}

/* The x86-64 number of the current call, or -1 if it came through another ABI. */
static inline int veil_audit_native_call(const struct audit_context *ctx)
{
	return ctx->arch == AUDIT_ARCH_X86_64 ? ctx->major : -1;
}

#endif /* _KERNEL_AUDIT_VEIL_INTERNAL_H */
