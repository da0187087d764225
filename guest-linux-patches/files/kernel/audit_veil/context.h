/* SPDX-License-Identifier: GPL-2.0-only */
/* What Veil's protected log keeps in each task's audit context. */
#ifndef _KERNEL_AUDIT_VEIL_CONTEXT_H
#define _KERNEL_AUDIT_VEIL_CONTEXT_H

#ifdef CONFIG_AUDIT_VEIL

#include <linux/types.h>
#include <linux/uidgid.h>
#include <uapi/linux/veil_log.h>

/* A call's result may be written twice, so that root's settings shape only auditd's copy. */
enum veil_audit_pass {
	VEIL_PASS_NONE,
	/* For Veil alone, because a measured rule selects the call. */
	VEIL_PASS_MEASURED,
	/* For Veil alone, because one of root's rules selects it where Linux does not look. */
	VEIL_PASS_ROOT,
	/* Linux's own pass, after one of those. */
	VEIL_PASS_AUDITD,
	/* Linux's own pass, which serves Veil too. */
	VEIL_PASS_SHARED,
};

/* A child starts with its parent's. */
struct veil_audit_task {
	/* The measured rule on the task list that matched at the fork. */
	const struct audit_krule *rule;
	/* The last user other than root who ran a program, or root if none did. */
	kuid_t last_user;
	/* The task set its own login uid, with no privilege. */
	bool own_login;
	/* The task registered as auditd, and then ran another program. */
	bool replaced_auditd;
	/* The kernel started the task because of that user. */
	bool users_helper;
	/* The task relays the owner's channel. */
	bool relay;
};

/* Cleared when the system call ends. */
struct veil_audit_call {
	/* Room that is kept for an entry, and the share that it is taken from. */
	u32 deposit;
	u8 share;
	u8 pass;
	/* Which sets of rules may select the call. */
	bool by_root, by_measure;
	/* Linux does not audit the call, and the context is in use for Veil alone. */
	bool unseen;
	/* The call is being written ahead. */
	bool selected;
	/* The task was killed while the call waited, so the call must fail. */
	bool called_off;
	/* Records of the call wait for room. */
	bool parked;
	/* The call may have changed where the stale watches lead. */
	bool moved;
};

struct veil_audit_context {
	struct veil_audit_task task;
	struct veil_audit_call call;
	/* The measured watches whose files the call has reached, and those that lie above them. */
	DECLARE_BITMAP(at, VEIL_LOG_MAX_WATCHES);
	DECLARE_BITMAP(within, VEIL_LOG_MAX_WATCHES);
	/* The watches to look up again when the call is over. */
	DECLARE_BITMAP(stale, VEIL_LOG_MAX_WATCHES);
};

#endif /* CONFIG_AUDIT_VEIL */

#endif /* _KERNEL_AUDIT_VEIL_CONTEXT_H */
