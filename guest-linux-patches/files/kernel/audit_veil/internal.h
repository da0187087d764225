/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _KERNEL_AUDIT_VEIL_INTERNAL_H
#define _KERNEL_AUDIT_VEIL_INTERNAL_H

#include <linux/veil.h>
#include <linux/veil_audit.h>
#include <uapi/linux/veil_log.h>

#include <asm/unistd.h>

#include "hooks.h"

/* queue.c */
extern struct veil_log_policy veil_audit_policy;

/* What a caller does if the store has no room for what it hands over. */
enum veil_audit_patience {
	VEIL_GIVE_UP,
	VEIL_WAIT_KILLABLY,
	VEIL_WAIT,
};

bool veil_audit_enqueue(const struct veil_log_entry *entry, const char *text,
			enum veil_audit_patience patience);
void veil_audit_count_lost(const struct veil_log_entry *entry);
bool veil_audit_may_batch(void);
int veil_audit_sync(enum veil_audit_patience patience);
void veil_audit_flush(void);
void veil_audit_refresh(void);
void veil_audit_last_hand_over(bool panicking, struct veil_log_loss *left);
void veil_audit_report(const struct veil_log_report *report);

/* room.c */
extern struct veil_log_loss veil_audit_parked;

bool veil_audit_has_room(void);
bool veil_audit_is_overrun(void);
int veil_audit_wait_for_room(void);
int veil_audit_wait_for_parked(void);
void veil_audit_deposit(struct veil_audit_call *call, u32 size);
void veil_audit_refund(struct veil_audit_call *call);
void veil_audit_store(const struct veil_log_entry *entry, const char *text, gfp_t gfp_mask);
void veil_audit_note_receipt(const struct veil_log_receipt *receipt, u32 queued);
void veil_audit_unpark(void);
void veil_audit_report_room(void);
void veil_audit_count_unstored(struct veil_log_loss *loss);
bool veil_audit_pay_for_event(void);

/* payer.c */
kuid_t veil_audit_payer(void);

/* end.c */
extern bool veil_audit_closing;

/* rules.c */
extern struct list_head veil_audit_rules[AUDIT_NR_FILTERS];
extern bool veil_audit_has_rules;
extern DECLARE_BITMAP(veil_audit_followed, NR_syscalls);

static inline bool veil_audit_may_be_measured(const struct audit_context *ctx, int number)
{
	const struct audit_krule *rule = ctx->veil.task.rule;

	return ((unsigned int)number < NR_syscalls && test_bit(number, veil_audit_followed)) ||
	       (rule && rule->action == AUDIT_ALWAYS);
}

/* watch.c */
extern unsigned int veil_audit_watches;

int veil_audit_add_watch(const char *path, size_t length);
void veil_audit_resolve_watches(struct audit_context *ctx);
void veil_audit_note_result(struct audit_context *ctx);
void veil_audit_doubt_watches(struct audit_context *ctx);
void veil_audit_note_file(struct audit_context *ctx, const struct dentry *dentry, bool changes);
bool veil_audit_runs(unsigned int watch);

/* match.c */
enum veil_audit_stage {
	/* Whether the call could be selected at any point. */
	VEIL_STAGE_EVER,
	/* Whether it may be selected by what is known before its result. */
	VEIL_STAGE_AHEAD,
	VEIL_STAGE_RESULT,
};

/* The keys of a measured rule and of root's, a separator, and the terminator. */
#define VEIL_KEYS_SIZE	(2 * AUDIT_MAX_KEY_LEN + 2)

void veil_audit_add_key(char keys[VEIL_KEYS_SIZE], const char *key);
bool veil_audit_match_measured(struct audit_context *ctx, enum veil_audit_stage stage,
			       char keys[VEIL_KEYS_SIZE]);
bool veil_audit_match_root(struct audit_context *ctx, enum veil_audit_stage stage,
			   const struct dentry *created, char keys[VEIL_KEYS_SIZE]);
const struct audit_krule *veil_audit_match_list(unsigned int list, int type);
bool veil_audit_stands_in(const struct audit_krule *rule, int number);

/* ahead.c */
int veil_audit_admit(struct audit_context *ctx);
int veil_audit_write_enclave_exec(struct audit_context *ctx, const char *path);

/* relay.c */
bool veil_audit_exempt(struct audit_context *ctx, int call);

/* format.c */
enum veil_audit_form {
	VEIL_FORM_WHOLE,
	/* Without the program and the directory, whose paths may be long. The result has them. */
	VEIL_FORM_BRIEF,
	/* An enclave's claim, which has no registers, and a directory of its own. */
	VEIL_FORM_CLAIM,
};

struct audit_buffer *veil_audit_start(struct audit_context *ctx, u16 type, const char *name);
void veil_audit_log_call(struct audit_buffer *ab, struct audit_context *ctx,
			 enum veil_audit_form form);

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

static inline bool veil_audit_is_exec(int number)
{
	return number == __NR_execve || number == __NR_execveat;
}

static inline bool veil_audit_is_ahead(int type)
{
	return type >= VEIL_LOG_TYPE_CALL && type <= VEIL_LOG_TYPE_CONFIG;
}

static inline void veil_audit_count(struct veil_log_loss *loss, const struct veil_log_entry *entry)
{
	loss->records++;
	loss->events += !!(entry->flags & VEIL_LOG_FLAG_EVENT);
}

#endif /* _KERNEL_AUDIT_VEIL_INTERNAL_H */
