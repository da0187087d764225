// SPDX-License-Identifier: GPL-2.0-only
/*
 * Shares the store's room among users, so that a flood holds up only its cause.
 *
 * A user may hold twice the room that is free. Past that, the user's calls wait
 * before they are written ahead, where they hold no lock and can be called off.
 * Other records cannot wait where they are made. They are parked here, and
 * their task waits for them on its way back to user space.
 */

#define pr_fmt(fmt) "veil: " fmt

#include <linux/math64.h>
#include <linux/mutex.h>
#include <linux/sched/signal.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/wait.h>
#include <linux/workqueue.h>

#include "internal.h"

/* Users beyond these have the last share in common. */
#define SHARES		128
/* Kept for the records of calls that were let through just as the room ran out. */
#define MIN_MARGIN	SZ_128K
/* With this much parked, all of a user's calls wait. */
#define OVERRUN		SZ_1M
/* More than VMPL1's events take for an enclave, or for a module. */
#define EVENT_COST	512
/* An owner who is watching trims sooner than this. */
#define QUIET_WAIT	(2 * HZ)

struct parked {
	struct list_head list;
	struct veil_log_entry entry;
	char text[];
};

struct share {
	/* Not valid for the kernel's own share. */
	kuid_t user;
	/* Bytes of the store that the user has filled and the owner has not trimmed. */
	u64 held;
	/* Kept for calls in progress. */
	u64 deposits;
	struct list_head parked;
	size_t parked_size;
	unsigned int waiters;
	/* The console has said why the user waits. */
	bool told;
};

static struct {
	/* As VMPL1 last gave it, plus what was charged since. */
	u64 used;
	u64 deposits;
	/* The capacity, less the margin. */
	u64 limit;
	u64 trimmed;
	/* Dropped here, and not reported yet. */
	struct veil_log_loss dropped;
	bool reported_used_up;
	unsigned int count;
	struct share shares[SHARES];
} room;

/* What all shares have parked. */
struct veil_log_loss veil_audit_parked;

static DEFINE_RAW_SPINLOCK(room_lock);
static DECLARE_WAIT_QUEUE_HEAD(room_wait);

#define for_each_share(share) \
	for (struct share *share = room.shares; share < room.shares + room.count; share++)

static struct share *current_share(void)
{
	kuid_t user = veil_audit_payer();
	struct share *unused = NULL;

	lockdep_assert_held(&room_lock);
	for_each_share(share) {
		if (uid_eq(share->user, user))
			return share;
		if (!share->held && !share->deposits && !share->parked_size && !share->waiters)
			unused = share;
	}
	if (!unused && room.count == SHARES)
		return &room.shares[SHARES - 1];
	if (!unused) {
		unused = &room.shares[room.count++];
		INIT_LIST_HEAD(&unused->parked);
	}
	unused->user = user;
	return unused;
}

static bool policy_is(u32 when_full)
{
	return veil_audit_policy.when_full == when_full;
}

static u64 taken(void)
{
	return READ_ONCE(room.used) + READ_ONCE(room.deposits);
}

static bool is_within_share(const struct share *share)
{
	u64 used = taken(), held = READ_ONCE(share->held) + READ_ONCE(share->deposits);

	/* Those policies say what happens when root fills the store. */
	if (!policy_is(VEIL_LOG_FULL_BLOCK) && uid_eq(share->user, GLOBAL_ROOT_UID))
		return true;
	return used < room.limit && held < 2 * (room.limit - used);
}

static bool has_none_parked(const struct share *share)
{
	return !READ_ONCE(share->parked_size);
}

static bool has_room(const struct share *share)
{
	return has_none_parked(share) && is_within_share(share);
}

static void charge(struct share *share, u32 cost)
{
	WRITE_ONCE(share->held, share->held + cost);
	WRITE_ONCE(room.used, room.used + cost);
}

/* Whether the current task's selected calls may go on. */
bool veil_audit_has_room(void)
{
	/* No user can be past their share of a store that is less than two thirds full. */
	if (likely(3 * taken() < 2 * room.limit && !READ_ONCE(veil_audit_parked.records)) ||
	    policy_is(VEIL_LOG_FULL_DROP))
		return true;

	guard(raw_spinlock_irqsave)(&room_lock);
	return has_room(current_share());
}

/* Keeps room for an entry that the call may have to write where it cannot wait. */
void veil_audit_deposit(struct veil_audit_call *call, u32 size)
{
	struct share *share;

	if (policy_is(VEIL_LOG_FULL_DROP))
		return;

	guard(raw_spinlock_irqsave)(&room_lock);
	share = call->deposit ? &room.shares[call->share] : current_share();
	call->share = share - room.shares;
	call->deposit += size;
	WRITE_ONCE(share->deposits, share->deposits + size);
	WRITE_ONCE(room.deposits, room.deposits + size);
}

void veil_audit_refund(struct veil_audit_call *call)
{
	struct share *share = &room.shares[call->share];
	bool frees_others;

	if (!call->deposit)
		return;

	scoped_guard(raw_spinlock_irqsave, &room_lock) {
		WRITE_ONCE(share->deposits, share->deposits - call->deposit);
		WRITE_ONCE(room.deposits, room.deposits - call->deposit);
		frees_others = share->waiters && has_room(share);
	}
	call->deposit = 0;
	if (frees_others)
		wake_up_all(&room_wait);
}

/* A task that dies cannot wait for its records, so a user could otherwise park without end. */
bool veil_audit_is_overrun(void)
{
	guard(raw_spinlock_irqsave)(&room_lock);
	return current_share()->parked_size >= OVERRUN;
}

/* A trim takes the oldest records, whose users nobody knows. So it frees all shares alike. */
void veil_audit_note_receipt(const struct veil_log_receipt *receipt, u32 queued)
{
	u64 trimmed;

	/* In a panic, a stopped CPU may hold the lock. */
	if (READ_ONCE(veil_audit_closing))
		return;

	guard(raw_spinlock)(&room_lock);
	trimmed = receipt->trimmed - room.trimmed;
	room.trimmed = receipt->trimmed;
	room.limit = receipt->capacity - max_t(u64, receipt->capacity / 32, MIN_MARGIN);
	WRITE_ONCE(room.used, receipt->used + queued);
	for_each_share(share) {
		u64 held = share->held;

		if (trimmed) {
			held = mul_u64_u64_div_u64(held, room.used, room.used + trimmed);
			share->told = false;
		}
		/* Charges for events are estimates. */
		WRITE_ONCE(share->held, min(held, room.used));
	}
}

static size_t size_of(const struct parked *parked)
{
	return struct_size(parked, text, parked->entry.size);
}

static struct parked *next_to_unpark(struct share *share)
{
	struct parked *parked;

	guard(raw_spinlock_irqsave)(&room_lock);
	parked = list_first_entry_or_null(&share->parked, struct parked, list);
	if (!parked || !(is_within_share(share) || READ_ONCE(veil_audit_closing)))
		return NULL;

	charge(share, parked->entry.size + VEIL_LOG_RECORD_OVERHEAD);
	return parked;
}

static void forget_parked(struct share *share, struct parked *parked)
{
	scoped_guard(raw_spinlock_irqsave, &room_lock) {
		list_del(&parked->list);
		WRITE_ONCE(share->parked_size, share->parked_size - size_of(parked));
		WRITE_ONCE(veil_audit_parked.records, veil_audit_parked.records - 1);
		veil_audit_parked.events -= !!(parked->entry.flags & VEIL_LOG_FLAG_EVENT);
	}
	kvfree(parked);
}

/* Queues the parked records that have room now, and lets waiting tasks look again. */
void veil_audit_unpark(void)
{
	static DEFINE_MUTEX(unpark_lock);
	struct parked *parked;

	guard(mutex)(&unpark_lock);
	for_each_share(share) {
		/* A record stays parked until it is queued, so that no later one passes it. */
		while ((parked = next_to_unpark(share)) &&
		       veil_audit_enqueue(&parked->entry, parked->text, VEIL_GIVE_UP))
			forget_parked(share, parked);
	}
	wake_up_all(&room_wait);
}

static void park(const struct veil_log_entry *entry, const char *text, gfp_t gfp_mask)
{
	struct parked *parked;
	struct share *share;

	/* The user pays for the memory, but must not lose a record by having none. */
	if (gfpflags_allow_blocking(gfp_mask))
		gfp_mask |= __GFP_ACCOUNT | __GFP_NOFAIL;
	parked = kvmalloc(struct_size(parked, text, entry->size), gfp_mask);
	if (!parked) {
		veil_audit_count_lost(entry);
		return;
	}
	parked->entry = *entry;
	memcpy(parked->text, text, entry->size);
	if (in_task() && audit_context())
		audit_context()->veil.call.parked = true;

	guard(raw_spinlock_irqsave)(&room_lock);
	share = current_share();
	list_add_tail(&parked->list, &share->parked);
	WRITE_ONCE(share->parked_size, share->parked_size + size_of(parked));
	veil_audit_count(&veil_audit_parked, entry);
}

enum fate { QUEUE, PARK, DROP };

static enum fate decide(const struct veil_log_entry *entry)
{
	bool drops = policy_is(VEIL_LOG_FULL_DROP);
	struct share *share;

	guard(raw_spinlock_irqsave)(&room_lock);
	share = current_share();
	/* What is written ahead has had its wait, where one was possible. */
	if (has_room(share) || READ_ONCE(veil_audit_closing) ||
	    (drops ? entry->kind == VEIL_LOG_TYPE_CONFIG : veil_audit_is_ahead(entry->kind))) {
		charge(share, entry->size + VEIL_LOG_RECORD_OVERHEAD);
		return QUEUE;
	}
	/* Nothing makes the kernel itself wait. */
	if (!drops && (uid_valid(share->user) || share->parked_size < OVERRUN))
		return PARK;

	veil_audit_count(&room.dropped, entry);
	return DROP;
}

static void report_drops(struct work_struct *work)
{
	veil_audit_report_room();
}

static DECLARE_DELAYED_WORK(report_work, report_drops);

/* Sends a record on its way to VMPL1, at the current task's cost. */
void veil_audit_store(const struct veil_log_entry *entry, const char *text, gfp_t gfp_mask)
{
	/* A parked entry would let its call run first. */
	enum veil_audit_patience patience = veil_audit_is_ahead(entry->kind) ? VEIL_WAIT :
									       VEIL_GIVE_UP;
	enum fate fate = decide(entry);

	if (fate == DROP)
		schedule_delayed_work(&report_work, msecs_to_jiffies(veil_audit_policy.delay_ms));
	else if (fate == PARK || !veil_audit_enqueue(entry, text, patience))
		park(entry, text, gfp_mask);
}

static int wait_until(bool (*ready)(const struct share *share))
{
	struct share *share;
	long result;

	scoped_guard(raw_spinlock_irqsave, &room_lock) {
		share = current_share();
		share->waiters++;
	}
	/* Charges are estimates, so VMPL1 may know of more room. */
	veil_audit_refresh();
	veil_audit_unpark();

	result = wait_event_killable_timeout(room_wait, ready(share), QUIET_WAIT);
	if (!result) {
		if (!xchg(&share->told, true))
			pr_err("the audit log has no more room for uid %u, whose audited calls wait until the owner trims it: see veilctl watch\n",
			       from_kuid(&init_user_ns, share->user));
		/* Only a few helpers may run at once, so one that waits holds up other users. */
		if (audit_context() && audit_context()->veil.task.users_helper)
			send_sig(SIGKILL, current, 1);
		result = wait_event_killable(room_wait, ready(share));
	}

	guard(raw_spinlock_irqsave)(&room_lock);
	share->waiters--;
	return result < 0 ? -EINTR : 0;
}

int veil_audit_wait_for_room(void)
{
	/* Many wake for one trim, and the first of them may use its room up. */
	while (!veil_audit_has_room()) {
		if (wait_until(has_room))
			return -EINTR;
	}
	return 0;
}

int veil_audit_wait_for_parked(void)
{
	return wait_until(has_none_parked);
}

/* Pays for an event that VMPL1 is about to write, if the user has room. */
bool veil_audit_pay_for_event(void)
{
	struct share *share;

	guard(raw_spinlock_irqsave)(&room_lock);
	share = current_share();
	if (!has_room(share))
		return false;

	charge(share, EVENT_COST);
	return true;
}

/* VMPL1 records each start. It cannot drop a user's events, so this waits under every policy. */
int veil_audit_enclave_start(void)
{
	while (veil_audit_active && !veil_audit_pay_for_event()) {
		if (wait_until(has_room))
			return -EINTR;
	}
	return 0;
}

/* Tells VMPL1 what was dropped here, and whether a user is held up. */
void veil_audit_report_room(void)
{
	struct veil_log_report report = {};

	scoped_guard(raw_spinlock_irqsave, &room_lock) {
		for_each_share(share)
			report.share_used_up |= !has_room(share);
		if (!report.share_used_up && !room.reported_used_up && !room.dropped.records)
			return;

		room.reported_used_up = report.share_used_up;
		swap(report.dropped, room.dropped);
	}
	veil_audit_report(&report);
}

/* Adds what will never be stored now that Linux ends. It takes no lock, as Linux may panic. */
void veil_audit_count_unstored(struct veil_log_loss *loss)
{
	loss->records += veil_audit_parked.records + room.dropped.records;
	loss->events += veil_audit_parked.events + room.dropped.events;
	room.dropped = (struct veil_log_loss){};
}
