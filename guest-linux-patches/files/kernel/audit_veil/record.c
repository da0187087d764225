// SPDX-License-Identifier: GPL-2.0-only
/*
 * Decides who gets each audit record, and takes Veil's copy.
 *
 * Root's settings decide for auditd. Where there are measured rules, those
 * decide for Veil, except about calls that only root's rules select.
 */

#include <linux/init.h>
#include <net/netlink.h>

#include "internal.h"

/* As in the Veil paper: each record is handed over by itself, as soon as it is made. */
static bool append_each __ro_after_init;

static int __init set_append_each(char *value)
{
	return !kstrtobool(value, &append_each);
}
__setup("veil.append_each=", set_append_each);

static bool is_message(int type)
{
	return type == AUDIT_USER ||
	       (type >= AUDIT_FIRST_USER_MSG && type <= AUDIT_LAST_USER_MSG) ||
	       (type >= AUDIT_FIRST_USER_MSG2 && type <= AUDIT_LAST_USER_MSG2);
}

static bool measure_wants(int type)
{
	if (is_message(type)) {
		const struct audit_krule *rule = veil_audit_match_list(AUDIT_FILTER_USER, type);

		if (rule && rule->action == AUDIT_NEVER)
			return false;
	}
	return !veil_audit_match_list(AUDIT_FILTER_EXCLUDE, type);
}

/* Whether a program's message is taken, whatever root has set. */
bool veil_audit_takes_message(int type)
{
	return veil_audit_has_rules && is_message(type) && measure_wants(type);
}

static bool root_wants(int type)
{
	/* Linux has checked this, unless the message was taken for Veil. */
	if (veil_audit_has_rules && is_message(type) &&
	    !((audit_enabled || type == AUDIT_USER_AVC) && audit_filter(type, AUDIT_FILTER_USER)))
		return false;
	return audit_filter(type, AUDIT_FILTER_EXCLUDE);
}

/* Returns the AUDIT_TO_ bits, and clears @ctx if the record is no part of the call's event. */
u8 veil_audit_readers(struct audit_context **ctx, int type)
{
	u8 readers;

	if (!veil_audit_active)
		return root_wants(type) ? AUDIT_TO_AUDITD : 0;

	switch (*ctx ? (*ctx)->veil.call.pass : VEIL_PASS_NONE) {
	case VEIL_PASS_MEASURED:
		return measure_wants(type) ? AUDIT_TO_VEIL : 0;
	case VEIL_PASS_ROOT:
		return root_wants(type) ? AUDIT_TO_VEIL : 0;
	case VEIL_PASS_AUDITD:
		return root_wants(type) ? AUDIT_TO_AUDITD : 0;
	case VEIL_PASS_SHARED:
		return root_wants(type) ? AUDIT_TO_AUDITD | AUDIT_TO_VEIL : 0;
	}

	readers = root_wants(type) ? AUDIT_TO_AUDITD : 0;
	/* Joining the event would make Linux record a call that it otherwise would not. */
	if (*ctx && (!readers || (*ctx)->veil.call.unseen))
		*ctx = NULL;
	if (veil_audit_has_rules ? measure_wants(type) : readers)
		readers |= AUDIT_TO_VEIL;
	return readers;
}

static bool stands_alone(struct audit_context *ctx, int type)
{
	if (type == VEIL_LOG_TYPE_CONFIG)
		return !veil_audit_shares_serial(ctx);
	return !veil_audit_is_ahead(type) && !veil_audit_in_call(ctx);
}

static struct veil_log_entry entry_for(struct audit_context *ctx, int type)
{
	bool is_event = type == AUDIT_SYSCALL || stands_alone(ctx, type);

	return (struct veil_log_entry){ .kind = type, .flags = is_event ? VEIL_LOG_FLAG_EVENT : 0 };
}

/* Counts a record that will never reach VMPL1. What auditd alone misses is not one. */
void veil_audit_lost(struct audit_context *ctx, int type)
{
	struct veil_log_entry entry = entry_for(ctx, type);

	veil_audit_count_lost(&entry);
}

/* Takes a copy of a finished record. */
void veil_audit_record(struct audit_context *ctx, struct sk_buff *skb, bool cut, gfp_t gfp_mask)
{
	struct nlmsghdr *header = nlmsg_hdr(skb);
	struct veil_log_entry entry = entry_for(ctx, header->nlmsg_type);

	entry.size = skb->len - NLMSG_HDRLEN;
	if (cut || entry.size > VEIL_LOG_MAX_TEXT) {
		entry.size = min_t(u32, entry.size, VEIL_LOG_MAX_TEXT);
		entry.flags |= VEIL_LOG_FLAG_CUT;
	}
	veil_audit_store(&entry, nlmsg_data(header), gfp_mask);

	/* The hooks of a system call decide when its records go. Nobody does for the rest. */
	if (READ_ONCE(veil_audit_closing))
		veil_audit_flush();
	else if (append_each || (stands_alone(ctx, entry.kind) && !veil_audit_may_batch()))
		veil_audit_sync(gfpflags_allow_blocking(gfp_mask) ? VEIL_WAIT_KILLABLY :
								    VEIL_GIVE_UP);
}
