/* SPDX-License-Identifier: GPL-2.0-only */
/* What audit tells Veil's protected log, and what it lends to it. */
#ifndef _KERNEL_AUDIT_VEIL_HOOKS_H
#define _KERNEL_AUDIT_VEIL_HOOKS_H

#include "../audit.h"

/* Who gets a record. */
#define AUDIT_TO_AUDITD	BIT(0)
#define AUDIT_TO_VEIL	BIT(1)

struct audit_buffer *audit_buffer_alloc(struct audit_context *ctx, gfp_t gfp_mask, int type);
void audit_log_bytes(struct audit_buffer *ab, const char *text, size_t size);
void audit_log_exit(void);
struct audit_entry *audit_data_to_entry(struct audit_rule_data *data, size_t datasz);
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

u8 veil_audit_readers(struct audit_context **ctx, int type);
bool veil_audit_takes_message(int type);
void veil_audit_record(struct audit_context *ctx, struct sk_buff *skb, bool cut, gfp_t gfp_mask);
void veil_audit_lost(struct audit_context *ctx, int type);
u32 veil_audit_losses(void);
int veil_audit_before_request(u16 request);
int veil_audit_config(u16 request, const void *data, size_t size);

void veil_audit_fork(struct audit_context *child);
void veil_audit_login(void);

void veil_audit_path(struct audit_context *ctx, const struct filename *name);
struct list_head *veil_audit_lookup(struct audit_context *ctx, const struct dentry *dentry,
				    bool changes);
void veil_audit_object(struct audit_context *ctx, const struct dentry *created);
int veil_audit_address(struct audit_context *ctx);
void veil_audit_module(struct audit_context *ctx, const char *name);
void veil_audit_result(struct audit_context *ctx);
void __veil_audit_finish(struct audit_context *ctx);

static inline void veil_audit_finish(struct audit_context *ctx)
{
	if (!ctx->dummy || ctx->veil.call.parked || ctx->veil.call.moved)
		__veil_audit_finish(ctx);
}

#else

static inline bool veil_audit_is_active(void)
{
	return false;
}

static inline u8 veil_audit_readers(struct audit_context **ctx, int type)
{
	return audit_filter(type, AUDIT_FILTER_EXCLUDE) ? AUDIT_TO_AUDITD : 0;
}

static inline bool veil_audit_takes_message(int type)
{
	return false;
}

static inline u32 veil_audit_losses(void)
{
	return 0;
}

static inline int veil_audit_before_request(u16 request)
{
	return 0;
}

static inline int veil_audit_config(u16 request, const void *data, size_t size)
{
	return 0;
}

static inline struct list_head *veil_audit_lookup(struct audit_context *ctx,
						  const struct dentry *dentry, bool changes)
{
	return NULL;
}

static inline int veil_audit_address(struct audit_context *ctx)
{
	return 0;
}

static inline void veil_audit_record(struct audit_context *ctx, struct sk_buff *skb, bool cut,
				     gfp_t gfp_mask) { }
static inline void veil_audit_lost(struct audit_context *ctx, int type) { }
static inline void veil_audit_fork(struct audit_context *child) { }
static inline void veil_audit_login(void) { }
static inline void veil_audit_path(struct audit_context *ctx, const struct filename *name) { }
static inline void veil_audit_object(struct audit_context *ctx, const struct dentry *created) { }
static inline void veil_audit_module(struct audit_context *ctx, const char *name) { }
static inline void veil_audit_result(struct audit_context *ctx) { }
static inline void veil_audit_finish(struct audit_context *ctx) { }

#endif /* CONFIG_AUDIT_VEIL */

#endif /* _KERNEL_AUDIT_VEIL_HOOKS_H */
