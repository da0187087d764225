// SPDX-License-Identifier: GPL-2.0-only
/*
 * Gathers audit records and hands them over to the log service at VMPL1.
 *
 * There is one queue for all CPUs, so an event's records stay in order when its
 * task migrates. One CPU at a time hands over all that the queue holds. Others
 * that need the same done wait for it, and so share its level switch.
 */

#define pr_fmt(fmt) "veil: " fmt

#include <linux/hrtimer.h>
#include <linux/init.h>
#include <linux/panic_notifier.h>
#include <linux/reboot.h>
#include <linux/spinlock.h>
#include <linux/timekeeping.h>
#include <linux/wait.h>
#include <net/netlink.h>

#include "internal.h"

bool veil_audit_active __ro_after_init;
struct veil_log_policy veil_audit_policy __ro_after_init;

static struct {
	/* Bytes handed over since boot. */
	u64 handed_over;
	u32 size;
	struct veil_log_loss lost;
	/* The store is full, and its policy is to block. */
	bool stalled;
	bool may_batch;
	bool ticking;
	/* Something that is still here was here at the last tick. */
	bool overdue;
	u8 entries[VEIL_MAX_PAYLOAD - sizeof(struct veil_log_append)];
} queue;

static DEFINE_RAW_SPINLOCK(queue_lock);
/* Held across a call to VMPL1. Taken before queue_lock, and never waited for. */
static DEFINE_RAW_SPINLOCK(hand_over_lock);
static DECLARE_WAIT_QUEUE_HEAD(stall_wait);
static struct hrtimer timer;
/* The machine is going down, and the timer may never fire again. */
static bool closing;

/* As in the Veil paper: each record is handed over by itself, as soon as it is made. */
static bool append_each __ro_after_init;

static int __init set_append_each(char *value)
{
	return !kstrtobool(value, &append_each);
}
__setup("veil.append_each=", set_append_each);

static bool queue_has_news(void)
{
	return READ_ONCE(queue.size) || READ_ONCE(queue.lost.records);
}

/* Returns whether a stall made progress. */
static bool hand_over(void *payload)
{
	const struct veil_log_receipt *receipt = payload;
	struct veil_log_append *request = payload;
	u32 size, taken, status;
	bool resumed;

	scoped_guard(raw_spinlock, &queue_lock) {
		size = queue.size;
		memcpy(request + 1, queue.entries, size);
		request->lost = queue.lost;
		queue.lost = (struct veil_log_loss){};
		queue.overdue = false;
	}
	request->time_ms = ktime_get_real_fast_ns() / NSEC_PER_MSEC;

	veil_call_post(VEIL_SERVICE_LOG, VEIL_LOG_APPEND, sizeof(*request) + size);
	veil_call_spin(veil_audit_policy.spin_us);
	status = veil_call_finish(NULL);
	/* Only a bug can cause this, and going on would let calls run unrecorded. */
	if (status != VEIL_STATUS_OK)
		panic("veil: the log refused audit records (status %u)", status);
	taken = receipt->taken;

	guard(raw_spinlock)(&queue_lock);
	resumed = queue.stalled && taken;
	memmove(queue.entries, queue.entries + taken, queue.size - taken);
	WRITE_ONCE(queue.size, queue.size - taken);
	WRITE_ONCE(queue.stalled, taken < size);
	WRITE_ONCE(queue.may_batch, receipt->may_batch);
	WRITE_ONCE(queue.handed_over, queue.handed_over + taken);
	return resumed;
}

/* Returns false if another CPU is handing over. */
static bool try_hand_over(void)
{
	unsigned long flags;
	bool locked, resumed = false;
	void *payload;

	payload = veil_call_begin(&flags);
	if (!payload)
		return false;

	locked = raw_spin_trylock(&hand_over_lock);
	if (locked) {
		if (queue_has_news())
			resumed = hand_over(payload);
		raw_spin_unlock(&hand_over_lock);
	}
	veil_call_end(flags);

	if (resumed)
		wake_up_all(&stall_wait);
	return locked;
}

/* Returns false if the store has no room for it all and the caller cannot wait. */
static bool hand_over_until(u64 mark, bool may_sleep)
{
	while (READ_ONCE(queue.handed_over) < mark) {
		if (!READ_ONCE(queue.stalled)) {
			if (!try_hand_over())
				cpu_relax();
		} else if (may_sleep) {
			/* Not killable: the hooks have no way to call off a system call. */
			wait_event_idle(stall_wait, !READ_ONCE(queue.stalled) ||
					READ_ONCE(queue.handed_over) >= mark);
		} else {
			return false;
		}
	}
	return true;
}

/* Returns when all records and losses so far are at VMPL1. */
void veil_audit_sync(bool may_sleep)
{
	u64 mark;

	scoped_guard(raw_spinlock_irqsave, &queue_lock)
		mark = queue.handed_over + queue.size;
	hand_over_until(mark, may_sleep);
	if (READ_ONCE(queue.lost.records))
		veil_audit_flush();
}

/* Offers VMPL1 all records and losses so far, even during a stall, and does not wait for room. */
void veil_audit_flush(void)
{
	while (queue_has_news() && !try_hand_over())
		cpu_relax();
}

/* The service decides, by its mode and by the room that it has left. */
bool veil_audit_may_batch(void)
{
	return READ_ONCE(queue.may_batch);
}

static ktime_t tick_period(void)
{
	return ms_to_ktime(veil_audit_policy.delay_ms) / 2;
}

/*
 * The timer ticks twice in a delay, and hands over what it finds twice. So a
 * busy queue costs neither a timer update for each record nor an extra switch.
 */
static enum hrtimer_restart tick(struct hrtimer *unused)
{
	bool handed_over = READ_ONCE(queue.overdue) && try_hand_over();

	guard(raw_spinlock_irqsave)(&queue_lock);
	queue.ticking = queue_has_news();
	queue.overdue = queue.ticking && !handed_over;
	if (!queue.ticking)
		return HRTIMER_NORESTART;

	hrtimer_set_expires(&timer, ktime_get() + tick_period());
	return HRTIMER_RESTART;
}

static void start_ticking(void)
{
	lockdep_assert_held(&queue_lock);
	if (!queue.ticking)
		hrtimer_start(&timer, tick_period(), HRTIMER_MODE_REL);
	queue.ticking = true;
}

static bool is_ahead(int type)
{
	return type >= VEIL_LOG_TYPE_CALL && type <= VEIL_LOG_TYPE_CONFIG;
}

static bool stands_alone(struct audit_context *ctx, int type)
{
	if (type == VEIL_LOG_TYPE_CONFIG)
		return !veil_audit_shares_serial(ctx);
	return !is_ahead(type) && !veil_audit_in_call(ctx);
}

static bool counts_as_event(struct audit_context *ctx, int type)
{
	return type == AUDIT_SYSCALL || stands_alone(ctx, type);
}

/* Counts a record that will never reach VMPL1. What auditd alone misses is not one. */
void veil_audit_lost(struct audit_context *ctx, int type)
{
	if (!veil_audit_active)
		return;

	guard(raw_spinlock_irqsave)(&queue_lock);
	queue.lost.records++;
	queue.lost.events += counts_as_event(ctx, type);
	start_ticking();
}

static bool add(const struct veil_log_entry *entry, const char *text, bool may_sleep)
{
	u32 size = sizeof(*entry) + entry->size;
	u64 mark;

	do {
		guard(raw_spinlock_irqsave)(&queue_lock);
		if (size <= sizeof(queue.entries) - queue.size) {
			memcpy(queue.entries + queue.size, entry, sizeof(*entry));
			memcpy(queue.entries + queue.size + sizeof(*entry), text, entry->size);
			WRITE_ONCE(queue.size, queue.size + size);
			start_ticking();
			return true;
		}
		mark = queue.handed_over + queue.size;
	} while (hand_over_until(mark, may_sleep));

	return false;
}

/* Takes a copy of a finished record. Returns true if the record is for Veil alone. */
bool veil_audit_record(struct audit_context *ctx, struct sk_buff *skb, bool cut, gfp_t gfp_mask)
{
	struct nlmsghdr *header = nlmsg_hdr(skb);
	bool may_sleep = gfpflags_allow_blocking(gfp_mask);
	struct veil_log_entry entry = {
		.size = skb->len - NLMSG_HDRLEN,
		.kind = header->nlmsg_type,
	};

	if (!veil_audit_active)
		return false;

	if (counts_as_event(ctx, entry.kind))
		entry.flags |= VEIL_LOG_FLAG_EVENT;
	if (cut || entry.size > VEIL_LOG_MAX_TEXT) {
		entry.size = min_t(u32, entry.size, VEIL_LOG_MAX_TEXT);
		entry.flags |= VEIL_LOG_FLAG_CUT;
	}
	if (!add(&entry, nlmsg_data(header), may_sleep))
		veil_audit_lost(ctx, entry.kind);

	/* The hooks of a system call decide when its records go. Nobody does for the rest. */
	if (READ_ONCE(closing))
		veil_audit_flush();
	else if (append_each || (stands_alone(ctx, entry.kind) && !veil_audit_may_batch()))
		veil_audit_sync(may_sleep);

	return is_ahead(entry.kind);
}

static int flush_on_reboot(struct notifier_block *block, unsigned long action, void *data)
{
	WRITE_ONCE(closing, true);
	veil_audit_flush();
	return NOTIFY_DONE;
}

static int flush_on_panic(struct notifier_block *block, unsigned long action, void *data)
{
	/* The other CPUs have stopped, so a lock that is held stays held. */
	if (!raw_spin_is_locked(&queue_lock))
		try_hand_over();
	return NOTIFY_DONE;
}

static struct notifier_block reboot_notifier = {
	.notifier_call = flush_on_reboot,
	.priority = INT_MAX,
};

static struct notifier_block panic_notifier = {
	.notifier_call = flush_on_panic,
	.priority = INT_MAX,
};

static int __init veil_audit_init(void)
{
	unsigned long flags;
	void *payload;
	u32 status;

	payload = veil_call_begin(&flags);
	if (!payload)
		return 0;
	status = veil_call(VEIL_SERVICE_LOG, VEIL_LOG_POLICY, 0, NULL);
	memcpy(&veil_audit_policy, payload, sizeof(veil_audit_policy));
	veil_call_end(flags);

	if (status == VEIL_STATUS_NO_SERVICE)
		return 0;
	if (status != VEIL_STATUS_OK)
		panic("veil: the log did not give its policy (status %u)", status);

	hrtimer_init(&timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL);
	timer.function = tick;
	register_reboot_notifier(&reboot_notifier);
	atomic_notifier_chain_register(&panic_notifier_list, &panic_notifier);
	veil_audit_active = true;
	pr_info("audit records go to the protected log\n");
	return 0;
}
/* After the driver has found Veil, and before audit's first record. */
core_initcall_sync(veil_audit_init);
