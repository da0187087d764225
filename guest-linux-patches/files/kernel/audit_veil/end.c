// SPDX-License-Identifier: GPL-2.0-only
/* Hands the last records over when Linux ends, and tells VMPL1 how it ends. */

#include <linux/init.h>
#include <linux/panic_notifier.h>
#include <linux/reboot.h>

#include "internal.h"

/* The machine is going down: shares count no longer, and the timer may never fire again. */
bool veil_audit_closing;

static void report_end(u32 end)
{
	struct veil_log_report report = { .end = end };

	veil_audit_last_hand_over(end == VEIL_LOG_END_PANIC, &report.dropped);
	veil_audit_count_unstored(&report.dropped);
	veil_audit_report(&report);
}

static int end_on_reboot(struct notifier_block *block, unsigned long action, void *data)
{
	/* An orderly shutdown ends in process 1. */
	bool orderly = is_global_init(current);

	WRITE_ONCE(veil_audit_closing, true);
	veil_audit_unpark();
	if (action == SYS_RESTART)
		report_end(orderly ? VEIL_LOG_END_REBOOT : VEIL_LOG_END_FORCED_REBOOT);
	else
		report_end(orderly ? VEIL_LOG_END_POWER_OFF : VEIL_LOG_END_FORCED_POWER_OFF);
	return NOTIFY_DONE;
}

static int end_on_panic(struct notifier_block *block, unsigned long action, void *data)
{
	WRITE_ONCE(veil_audit_closing, true);
	report_end(VEIL_LOG_END_PANIC);
	return NOTIFY_DONE;
}

static struct notifier_block reboot_notifier = {
	.notifier_call = end_on_reboot,
	.priority = INT_MAX,
};

static struct notifier_block panic_notifier = {
	.notifier_call = end_on_panic,
	.priority = INT_MAX,
};

static int __init veil_audit_end_init(void)
{
	if (veil_audit_active) {
		register_reboot_notifier(&reboot_notifier);
		atomic_notifier_chain_register(&panic_notifier_list, &panic_notifier);
	}
	return 0;
}
postcore_initcall(veil_audit_end_init);
