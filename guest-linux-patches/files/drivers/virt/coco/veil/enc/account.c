// SPDX-License-Identifier: GPL-2.0-only
/*
 * The list of all enclaves, and who pays for each.
 *
 * A frame is charged to a control group when it is allocated. Here it is also
 * counted as a process's anonymous memory, and an evicted page as its swap, for
 * /proc and for the OOM killer. Frames pass between the forks of a family unseen,
 * so each stays on the account of the one that was given it until it comes back.
 */

#include <linux/memcontrol.h>
#include <linux/minmax.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <linux/spinlock.h>

#include "internal.h"

/* A frame's page_private() names one. It passes to a relative, or else to nobody. */
struct veil_enc_account {
	struct veil_enclave *holder;
	struct list_head node;
	long frames;
};

static LIST_HEAD(enclaves);
static DEFINE_SPINLOCK(accounts_lock);

static void adjust(struct veil_enclave *enc, long frames, long swapped)
{
	lockdep_assert_held(&accounts_lock);
	if (frames < 0)
		update_hiwater_rss(enc->payer);
	WRITE_ONCE(enc->frames, enc->frames + frames);
	WRITE_ONCE(enc->swapped, enc->swapped + swapped);
	if (frames)
		add_mm_counter(enc->payer, MM_ANONPAGES, frames);
	if (swapped)
		add_mm_counter(enc->payer, MM_SWAPENTS, swapped);
}

void veil_enc_count_swapped(struct veil_enclave *enc, long pages)
{
	guard(spinlock)(&accounts_lock);
	adjust(enc, 0, pages);
}

void veil_enc_bill_frames(struct veil_enclave *enc, struct list_head *frames)
{
	struct page *frame;
	long count = 0;

	guard(spinlock)(&accounts_lock);
	list_for_each_entry(frame, frames, lru) {
		set_page_private(frame, (unsigned long)enc->account);
		count++;
	}
	if (enc->account) {
		enc->account->frames += count;
		adjust(enc, count, 0);
	}
}

static void close_if_settled(struct veil_enc_account *account)
{
	if (account->frames || (account->holder && account->holder->account == account))
		return;
	list_del(&account->node);
	kfree(account);
}

void veil_enc_refund_frame(struct page *frame)
{
	struct veil_enc_account *account = (void *)page_private(frame);

	if (!account)
		return;
	set_page_private(frame, 0);

	guard(spinlock)(&accounts_lock);
	account->frames--;
	if (account->holder)
		adjust(account->holder, -1, 0);
	close_if_settled(account);
}

/* Return: the former payer, for mmdrop(). */
static struct mm_struct *change_payer(struct veil_enclave *enc, struct mm_struct *mm)
{
	long frames = enc->frames, swapped = enc->swapped;

	mmgrab(mm);
	adjust(enc, -frames, -swapped);
	swap(enc->payer, mm);
	adjust(enc, frames, swapped);
	return mm;
}

/* Makes the calling process pay for all that the enclave has. */
void veil_enc_bill_current(struct veil_enclave *enc)
{
	struct mm_struct *former;

	scoped_guard(spinlock, &accounts_lock)
		former = change_payer(enc, current->mm);
	mmdrop(former);
}

/* An enclave with an owner ends with that. Any other can outlive the process that pays. */
static bool is_orphan(struct veil_enclave *enc)
{
	return !READ_ONCE(enc->owner) && !atomic_read(&enc->payer->mm_users);
}

/* Says whether there is an orphan, and in @unowned whether any enclave is or could become one. */
bool veil_enc_find_orphans(bool *unowned)
{
	struct veil_enclave *enc;

	*unowned = false;
	guard(spinlock)(&accounts_lock);
	list_for_each_entry(enc, &enclaves, node) {
		*unowned |= !READ_ONCE(enc->owner);
		if (is_orphan(enc))
			return true;
	}
	return false;
}

void veil_enc_bill_if_orphan(struct veil_enclave *enc, struct mm_struct *mm)
{
	struct mm_struct *former = NULL;

	scoped_guard(spinlock, &accounts_lock) {
		if (is_orphan(enc))
			former = change_payer(enc, mm);
	}
	if (former)
		mmdrop(former);
}

/* Has the calling task's control group, which is about to pay for frames, reclaim from @enc. */
void veil_enc_note_memcg(struct veil_enclave *enc)
{
	struct mem_cgroup *memcg = get_mem_cgroup_from_current();

	veil_enc_offer_to_reclaim(memcg);
	scoped_guard(mutex, &enc->lock) {
		guard(spinlock)(&accounts_lock);
		swap(enc->memcg, memcg);
	}
	mem_cgroup_put(memcg);
}

/* Return: the nearest living ancestor with a reference, or NULL. */
struct veil_enclave *veil_enc_get_original(struct veil_enclave *enc)
{
	guard(spinlock)(&accounts_lock);
	if (enc->original)
		kref_get(&enc->original->references);
	return enc->original;
}

/* How many more frames the process lets the enclave have. It is negative after an overdraft. */
long veil_enc_allowance(struct veil_enclave *enc)
{
	long limit = min_t(u64, READ_ONCE(enc->limit.max_pages), PFN_DOWN(VEIL_ENC_ADDRESS_END));
	struct veil_enclave *relative;
	long own, together;

	if (!limit)
		return INT_MAX;

	guard(spinlock)(&accounts_lock);
	own = limit - enc->swapped - enc->borrowed - (enc->account ? enc->account->frames : 0);
	together = limit - enc->swapped - enc->frames;
	list_for_each_entry(relative, &enc->family, family)
		together += limit - relative->swapped - relative->frames;
	/* It goes on paying for pages that its forks may keep, so it needs room to copy those. */
	list_for_each_entry(relative, &enc->copies, sibling)
		own += READ_ONCE(relative->borrowed) + READ_ONCE(relative->shared);
	return min(own, together);
}

int veil_enc_enlist(struct veil_enclave *enc, struct veil_enclave *parent)
{
	enc->account = kzalloc(sizeof(*enc->account), GFP_KERNEL_ACCOUNT);
	if (!enc->account)
		return -ENOMEM;

	enc->account->holder = enc;
	INIT_LIST_HEAD(&enc->accounts);
	list_add(&enc->account->node, &enc->accounts);
	mmgrab(current->mm);
	enc->payer = current->mm;
	INIT_LIST_HEAD(&enc->family);
	INIT_LIST_HEAD(&enc->copies);
	INIT_LIST_HEAD(&enc->sibling);

	scoped_guard(spinlock, &accounts_lock) {
		list_add_tail(&enc->node, &enclaves);
		if (parent) {
			list_add(&enc->family, &parent->family);
			list_add(&enc->sibling, &parent->copies);
			enc->original = parent;
		}
	}
	veil_enc_note_memcg(enc);
	veil_enc_watch_for_orphans();
	return 0;
}

/* The frames that have not come back are in use by relatives, so one of them takes the accounts. */
void veil_enc_delist(struct veil_enclave *enc)
{
	struct veil_enclave *heir = NULL, *copy, *next_copy;
	struct veil_enc_account *account, *next;

	guard(spinlock)(&accounts_lock);
	if (!list_empty(&enc->family)) {
		heir = enc->original ?: list_next_entry(enc, family);
		adjust(heir, enc->frames, 0);
	}
	adjust(enc, -enc->frames, 0);

	enc->account = NULL;
	list_for_each_entry_safe(account, next, &enc->accounts, node) {
		account->holder = heir;
		list_del_init(&account->node);
		if (heir)
			list_add(&account->node, &heir->accounts);
		close_if_settled(account);
	}
	list_for_each_entry_safe(copy, next_copy, &enc->copies, sibling) {
		copy->original = enc->original;
		list_del_init(&copy->sibling);
		if (enc->original)
			list_add(&copy->sibling, &enc->original->copies);
	}
	enc->original = NULL;
	list_del(&enc->sibling);
	list_del_init(&enc->family);
	list_del(&enc->node);
}

static bool reclaimable(struct veil_enclave *enc, struct mem_cgroup *memcg, unsigned long wanted)
{
	struct mem_cgroup *payer = enc->memcg;

	if (atomic_read(&enc->growing))
		wanted &= ~BIT(VEIL_ENC_POOL_SPENT);
	if (!READ_ONCE(enc->evictable))
		wanted &= ~BIT(VEIL_ENC_PAGES_SPENT);

	/* The charges of a group that was removed have passed to its parent. */
	while (payer && !mem_cgroup_online(payer))
		payer = parent_mem_cgroup(payer);
	return payer == memcg && (wanted & ~READ_ONCE(enc->spent));
}

/* Counts the frames of @memcg's enclaves that lack one of the _SPENT bits in @wanted. */
unsigned long veil_enc_count_reclaimable(struct mem_cgroup *memcg, unsigned long wanted)
{
	struct veil_enclave *enc;
	unsigned long frames = 0;

	guard(spinlock)(&accounts_lock);
	list_for_each_entry(enc, &enclaves, node) {
		if (reclaimable(enc, memcg, wanted))
			frames += enc->frames;
	}
	return frames;
}

/* Gives those enclaves in turn, each with a reference. */
struct veil_enclave *veil_enc_next_reclaimable(struct mem_cgroup *memcg, unsigned long wanted)
{
	struct veil_enclave *enc;

	guard(spinlock)(&accounts_lock);
	list_for_each_entry(enc, &enclaves, node) {
		if (reclaimable(enc, memcg, wanted)) {
			list_move_tail(&enc->node, &enclaves);
			kref_get(&enc->references);
			return enc;
		}
	}
	return NULL;
}
