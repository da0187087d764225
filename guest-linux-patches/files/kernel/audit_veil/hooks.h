/* SPDX-License-Identifier: GPL-2.0-only */
/* What audit tells Veil's protected log, and what it lends to it. */
#ifndef _KERNEL_AUDIT_VEIL_HOOKS_H
#define _KERNEL_AUDIT_VEIL_HOOKS_H

#include "../audit.h"

struct audit_buffer *audit_buffer_alloc(struct audit_context *ctx, gfp_t gfp_mask, int type);
void audit_log_bytes(struct audit_buffer *ab, const char *text, size_t size);
int audit_in_mask(const struct audit_krule *rule, unsigned long val);
int audit_filter_rules(struct task_struct *tsk, struct audit_krule *rule,
		       struct audit_context *ctx, struct audit_names *name,
		       enum audit_state *state, bool task_creation);

#ifdef CONFIG_AUDIT_VEIL

extern bool veil_audit_active;

static inline bool veil_audit_is_active(void)
{
	return veil_audit_active;
}

bool veil_audit_record(struct audit_context *ctx, struct sk_buff *skb, bool cut, gfp_t gfp_mask);
void veil_audit_lost(struct audit_context *ctx, int type);
void veil_audit_config(u16 request, const void *data, size_t size);

bool veil_audit_exempt(struct audit_context *ctx, int call);
void veil_audit_entry(struct audit_context *ctx);
void veil_audit_path(struct audit_context *ctx, const struct filename *name);
void veil_audit_object(struct audit_context *ctx, const struct dentry *created);
void veil_audit_address(struct audit_context *ctx);
void veil_audit_module(struct audit_context *ctx, const char *name);
void veil_audit_exit(struct audit_context *ctx);

#else

static inline bool veil_audit_is_active(void)
{
	return false;
}

static inline bool veil_audit_record(struct audit_context *ctx, struct sk_buff *skb, bool cut,
				     gfp_t gfp_mask)
{
	return false;
}

static inline bool veil_audit_exempt(struct audit_context *ctx, int call)
{
	return false;
}

static inline void veil_audit_lost(struct audit_context *ctx, int type) { }
static inline void veil_audit_config(u16 request, const void *data, size_t size) { }
static inline void veil_audit_entry(struct audit_context *ctx) { }
static inline void veil_audit_path(struct audit_context *ctx, const struct filename *name) { }
static inline void veil_audit_object(struct audit_context *ctx, const struct dentry *created) { }
static inline void veil_audit_address(struct audit_context *ctx) { }
static inline void veil_audit_module(struct audit_context *ctx, const char *name) { }
static inline void veil_audit_exit(struct audit_context *ctx) { }

#endif /* CONFIG_AUDIT_VEIL */

#endif /* _KERNEL_AUDIT_VEIL_HOOKS_H */
