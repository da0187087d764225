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
#include <linux/spinlock.h>
#include <linux/timekeeping.h>
#include <linux/wait.h>

#include "internal.h"

bool veil_audit_active __ro_after_init;
struct veil_log_policy veil_audit_policy __ro_after_init;

static struct {
	/* Bytes handed over since boot. */
	u64 handed_over;
	u32 size;
	struct veil_log_loss lost;
	/* Records that VMPL1 has counted as lost. */
	u64 known_losses;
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
	veil_audit_note_receipt(receipt, READ_ONCE(queue.size) - taken);

	guard(raw_spinlock)(&queue_lock);
	resumed = queue.stalled && taken;
	memmove(queue.entries, queue.entries + taken, queue.size - taken);
	WRITE_ONCE(queue.size, queue.size - taken);
	WRITE_ONCE(queue.stalled, taken < size);
	WRITE_ONCE(queue.may_batch, receipt->may_batch);
	WRITE_ONCE(queue.known_losses, receipt->lost);
	WRITE_ONCE(queue.handed_over, queue.handed_over + taken);
	return resumed;
}

/* Returns false if another CPU is handing over. */
static bool try_hand_over(bool even_nothing)
{
	unsigned long flags;
	bool locked, resumed = false;
	void *payload;

	payload = veil_call_begin(&flags);
	if (!payload)
		return false;

	locked = raw_spin_trylock(&hand_over_lock);
	if (locked) {
		if (even_nothing || queue_has_news())
			resumed = hand_over(payload);
		raw_spin_unlock(&hand_over_lock);
	}
	veil_call_end(flags);

	if (resumed)
		wake_up_all(&stall_wait);
	return locked;
}

static bool stall_is_over(u64 mark)
{
	return !READ_ONCE(queue.stalled) || READ_ONCE(queue.handed_over) >= mark;
}

/* Users' shares end short of a full store, so a stall takes a flood of VMPL1's own events. */
static int hand_over_until(u64 mark, enum veil_audit_patience patience)
{
	while (READ_ONCE(queue.handed_over) < mark) {
		if (!READ_ONCE(queue.stalled)) {
			if (!try_hand_over(false))
				cpu_relax();
		} else if (patience == VEIL_GIVE_UP) {
			return -ENOSPC;
		} else if (patience == VEIL_WAIT) {
			wait_event_idle(stall_wait, stall_is_over(mark));
		} else if (wait_event_killable(stall_wait, stall_is_over(mark))) {
			return -EINTR;
		}
	}
	return 0;
}

/* Returns 0 when all records and losses so far are at VMPL1. */
int veil_audit_sync(enum veil_audit_patience patience)
{
	int error;
	u64 mark;

	scoped_guard(raw_spinlock_irqsave, &queue_lock)
		mark = queue.handed_over + queue.size;
	error = hand_over_until(mark, patience);
	if (READ_ONCE(queue.lost.records))
		veil_audit_flush();
	return error;
}

/* Offers VMPL1 all records and losses so far, even during a stall, and does not wait for room. */
void veil_audit_flush(void)
{
	while (queue_has_news() && !try_hand_over(false))
		cpu_relax();
}

/* The same, but it asks even if it has nothing to offer, to learn how much room there is. */
void veil_audit_refresh(void)
{
	while (!try_hand_over(true))
		cpu_relax();
}

static void count_queued(struct veil_log_loss *loss)
{
	struct veil_log_entry entry;

	for (u32 at = 0; at + sizeof(entry) <= queue.size; at += sizeof(entry) + entry.size) {
		memcpy(&entry, queue.entries + at, sizeof(entry));
		veil_audit_count(loss, &entry);
	}
}

/* Hands over once more, and adds to @left what the store did not take. */
void veil_audit_last_hand_over(bool panicking, struct veil_log_loss *left)
{
	if (panicking) {
		/* The other CPUs have stopped, so a lock that is held stays held. */
		if (!raw_spin_is_locked(&queue_lock))
			try_hand_over(false);
		count_queued(left);
		return;
	}

	veil_audit_refresh();
	guard(raw_spinlock_irqsave)(&queue_lock);
	if (queue.stalled)
		count_queued(left);
}

void veil_audit_report(const struct veil_log_report *report)
{
	unsigned long flags;
	void *payload = veil_call_begin(&flags);

	if (!payload)
		return;

	memcpy(payload, report, sizeof(*report));
	veil_call(VEIL_SERVICE_LOG, VEIL_LOG_REPORT, sizeof(*report), NULL);
	veil_call_end(flags);
}

/* How many records Veil's log has lost in this boot, for audit's status. */
u32 veil_audit_losses(void)
{
	if (!veil_audit_active)
		return 0;

	veil_audit_report_room();
	veil_audit_refresh();
	return min_t(u64, READ_ONCE(queue.known_losses), INT_MAX);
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
	bool handed_over = READ_ONCE(queue.overdue) && try_hand_over(false);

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

void veil_audit_count_lost(const struct veil_log_entry *entry)
{
	guard(raw_spinlock_irqsave)(&queue_lock);
	veil_audit_count(&queue.lost, entry);
	start_ticking();
}

/* Returns false if both the queue and the store are full. */
bool veil_audit_enqueue(const struct veil_log_entry *entry, const char *text,
			enum veil_audit_patience patience)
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
	} while (!hand_over_until(mark, patience));

	return false;
}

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
	veil_audit_refresh();
	veil_audit_active = true;
	pr_info("audit records go to the protected log\n");
	return 0;
}
/* After the driver has found Veil, and before audit's first record. */
core_initcall_sync(veil_audit_init);
