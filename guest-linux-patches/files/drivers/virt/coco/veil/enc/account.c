// SPDX-License-Identifier: GPL-2.0-only
/*
 * The list of all enclaves, and who pays for each.
 *
 * A frame is charged to a control group when it is allocated. Here it is also
 * counted as a process's anonymous memory, and an evicted page as its swap, for
 * /proc and for the OOM killer.
 */

#include <linux/memcontrol.h>
#include <linux/minmax.h>
#include <linux/sched/mm.h>
#include <linux/spinlock.h>

#include "internal.h"

static LIST_HEAD(enclaves);
static DEFINE_SPINLOCK(accounts_lock);

static long resident(struct veil_enclave *enc)
{
	return max(READ_ONCE(enc->frames), 0L);
}

static void adjust(struct veil_enclave *enc, long frames, long swapped)
{
	long before = resident(enc);

	lockdep_assert_held(&accounts_lock);
	if (frames < 0)
		update_hiwater_rss(enc->payer);
	WRITE_ONCE(enc->frames, enc->frames + frames);
	WRITE_ONCE(enc->swapped, enc->swapped + swapped);
	add_mm_counter(enc->payer, MM_ANONPAGES, resident(enc) - before);
	add_mm_counter(enc->payer, MM_SWAPENTS, swapped);
}

void veil_enc_account(struct veil_enclave *enc, long frames, long swapped)
{
	guard(spinlock)(&accounts_lock);
	adjust(enc, frames, swapped);
}

/* Makes the calling process pay for all that the enclave has. */
void veil_enc_bill_current(struct veil_enclave *enc)
{
	struct mm_struct *former;
	long frames, swapped;

	mmgrab(current->mm);
	scoped_guard(spinlock, &accounts_lock) {
		frames = enc->frames;
		swapped = enc->swapped;
		former = enc->payer;
		adjust(enc, -frames, -swapped);
		enc->payer = current->mm;
		adjust(enc, frames, swapped);
	}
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

/* How many more frames the process lets the enclave have. */
unsigned long veil_enc_allowance(struct veil_enclave *enc)
{
	u64 limit = READ_ONCE(enc->limit.max_pages) ?: U64_MAX;

	return limit - min_t(u64, limit, resident(enc) + READ_ONCE(enc->swapped));
}

void veil_enc_enlist(struct veil_enclave *enc, struct veil_enclave *parent)
{
	mmgrab(current->mm);
	enc->payer = current->mm;
	INIT_LIST_HEAD(&enc->family);

	scoped_guard(spinlock, &accounts_lock) {
		list_add_tail(&enc->node, &enclaves);
		if (parent)
			list_add(&enc->family, &parent->family);
	}
	veil_enc_note_memcg(enc);
}

/* A shared frame comes back from the last fork that maps it, so a relative inherits the balance. */
void veil_enc_delist(struct veil_enclave *enc)
{
	guard(spinlock)(&accounts_lock);
	if (!list_empty(&enc->family))
		adjust(list_next_entry(enc, family), enc->frames, 0);
	adjust(enc, -enc->frames, 0);
	list_del(&enc->family);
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
			frames += resident(enc);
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
