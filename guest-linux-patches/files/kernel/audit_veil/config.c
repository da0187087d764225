// SPDX-License-Identifier: GPL-2.0-only
/*
 * Records each request to change what is audited, before it applies: in every
 * mode, whatever the rules say, and even while auditing is off.
 */

#include <linux/bitmap.h>
#include <linux/string.h>

#include "internal.h"

/* The top bits of a rule's mask select classes of calls. */
#define RULE_CALLS	(AUDIT_BITMASK_SIZE * 32)

static void format_status(struct audit_buffer *ab, const void *data, size_t size)
{
	struct audit_status status = {};

	memcpy(&status, data, min(size, sizeof(status)));
	if (status.mask & AUDIT_STATUS_ENABLED)
		audit_log_format(ab, " audit_enabled=%u", status.enabled);
	if (status.mask & AUDIT_STATUS_FAILURE)
		audit_log_format(ab, " audit_failure=%u", status.failure);
	if (status.mask & AUDIT_STATUS_PID)
		audit_log_format(ab, " audit_pid=%u", status.pid);
	if (status.mask & AUDIT_STATUS_RATE_LIMIT)
		audit_log_format(ab, " audit_rate_limit=%u", status.rate_limit);
	if (status.mask & AUDIT_STATUS_BACKLOG_LIMIT)
		audit_log_format(ab, " audit_backlog_limit=%u", status.backlog_limit);
	if (status.mask & AUDIT_STATUS_BACKLOG_WAIT_TIME)
		audit_log_format(ab, " audit_backlog_wait_time=%u", status.backlog_wait_time);
	if (status.mask & AUDIT_STATUS_LOST)
		audit_log_format(ab, " lost=0");
}

static void format_rule(struct audit_buffer *ab, const struct audit_rule_data *rule, size_t size)
{
	DECLARE_BITMAP(calls, RULE_CALLS);
	u32 i;

	/* Audit is about to refuse it. */
	if (size < sizeof(*rule))
		return;

	bitmap_from_arr32(calls, rule->mask, RULE_CALLS);
	audit_log_format(ab, " list=%u prepend=%d rule_action=%u calls=%*pbl",
			 rule->flags & ~AUDIT_FILTER_PREPEND,
			 !!(rule->flags & AUDIT_FILTER_PREPEND), rule->action, RULE_CALLS, calls);
	for (i = 0; i < min_t(u32, rule->field_count, AUDIT_MAX_FIELDS); i++)
		audit_log_format(ab, " field%u=%u,%x,%x", i, rule->fields[i], rule->fieldflags[i],
				 rule->values[i]);
	audit_log_format(ab, " strings=");
	audit_log_n_untrustedstring(ab, rule->buf, min(size - sizeof(*rule), (size_t)rule->buflen));
}

static const char *operation(u16 request)
{
	switch (request) {
	case AUDIT_SET:
		return "set";
	case AUDIT_SET_FEATURE:
		return "set_feature";
	case AUDIT_TTY_SET:
		return "tty_set";
	case AUDIT_ADD_RULE:
		return "add_rule";
	case AUDIT_DEL_RULE:
		return "remove_rule";
	case AUDIT_TRIM:
		return "trim";
	case AUDIT_MAKE_EQUIV:
		return "make_equiv";
	default:
		return NULL;
	}
}

/* Waits before audit takes its lock, which every login needs. */
int veil_audit_before_request(u16 request)
{
	return veil_audit_active && operation(request) ? veil_audit_wait_for_room() : 0;
}

/* The request must not apply if this fails. */
int veil_audit_config(u16 request, const void *data, size_t size)
{
	const char *op = operation(request);
	struct audit_buffer *ab;

	if (!veil_audit_active || !op)
		return 0;

	/* The sender comes first, so that no rule is long enough to push it out of the record. */
	ab = veil_audit_start(audit_context(), VEIL_LOG_TYPE_CONFIG, "config");
	audit_log_task_info(ab);
	audit_log_format(ab, " op=%s", op);
	if (request == AUDIT_SET) {
		format_status(ab, data, size);
	} else if (request == AUDIT_ADD_RULE || request == AUDIT_DEL_RULE) {
		format_rule(ab, data, size);
	} else if (size) {
		audit_log_format(ab, " data=");
		audit_log_n_hex(ab, data, size);
	}
	audit_log_end(ab);
	return veil_audit_sync(VEIL_WAIT_KILLABLY);
}
