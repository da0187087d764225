// SPDX-License-Identifier: GPL-2.0-only
/* Takes memory from enclaves when Linux or a control group is short of it. */

#include <linux/init.h>
#include <linux/memcontrol.h>
#include <linux/minmax.h>
#include <linux/nodemask.h>
#include <linux/shrinker.h>
#include <linux/swap.h>

#include "internal.h"

/* A page that was used lately is passed over once, and the first pass may begin anywhere. */
#define MOST_PASSES	3

static struct shrinker *shrinker __ro_after_init;

void veil_enc_offer_to_reclaim(struct mem_cgroup *memcg)
{
	int node;

	for_each_node(node)
		set_shrinker_bit(memcg, node, shrinker->id);
}

static bool has_swap(struct mem_cgroup *memcg)
{
	return (memcg ? mem_cgroup_get_nr_swap_pages(memcg) : get_nr_swap_pages()) > 0;
}

/* The _SPENT bits of the kinds of memory that this reclaimer can use. */
static unsigned long wanted_by(struct shrink_control *control)
{
	unsigned long wanted = BIT(VEIL_ENC_POOL_SPENT);

	/* Eviction frees nothing without swap, and is not what drop_caches asks for. */
	if (has_swap(control->memcg) && current->reclaim_state && control->gfp_mask & __GFP_FS)
		wanted |= BIT(VEIL_ENC_PAGES_SPENT);
	return wanted;
}

static unsigned long shrink_pool(struct veil_enclave *enc, unsigned long most)
{
	long count;

	guard(mutex)(&enc->lock);
	if (atomic_read(&enc->growing) || test_and_set_bit(VEIL_ENC_POOL_SPENT, &enc->spent))
		return 0;

	count = veil_enc_shrink(enc, most);
	if (count == min(most, VEIL_ENC_MAX_FRAMES))
		clear_bit(VEIL_ENC_POOL_SPENT, &enc->spent);
	mm_account_reclaimed_pages(count);
	return count;
}

static unsigned long evict_pages(struct veil_enclave *enc, unsigned long most)
{
	unsigned int passes = 0;
	bool wrapped;
	long count;

	do {
		cond_resched();
		guard(mutex)(&enc->lock);
		if (!enc->evictable || !enc->handle)
			return 0;
		count = veil_enc_evict(enc, most, &wrapped);
		passes += wrapped;
	} while (!count && passes < MOST_PASSES);

	if (!count)
		set_bit(VEIL_ENC_PAGES_SPENT, &enc->spent);
	return max(count, 0L);
}

static unsigned long count_frames(struct shrinker *self, struct shrink_control *control)
{
	return veil_enc_count_reclaimable(control->memcg, wanted_by(control));
}

static unsigned long scan_frames(struct shrinker *self, struct shrink_control *control)
{
	unsigned long wanted = wanted_by(control), most = control->nr_to_scan, count;
	struct veil_enclave *enc = veil_enc_next_reclaimable(control->memcg, wanted);

	if (!enc)
		return SHRINK_STOP;

	count = shrink_pool(enc, most);
	if (count < most && wanted & BIT(VEIL_ENC_PAGES_SPENT))
		count += evict_pages(enc, most - count);
	veil_enc_put(enc);
	return count;
}

static int __init veil_enc_reclaim_init(void)
{
	if (!veil_present())
		return 0;

	shrinker = shrinker_alloc(SHRINKER_MEMCG_AWARE | SHRINKER_NONSLAB, "veil-enc");
	if (!shrinker)
		panic("veil: no memory for a shrinker");

	shrinker->count_objects = count_frames;
	shrinker->scan_objects = scan_frames;
	shrinker->batch = VEIL_ENC_MAX_PAGES;
	/* An evicted page waits in memory for its turn to be swapped, so fewer at a time do. */
	shrinker->seeks = 4 * DEFAULT_SEEKS;
	shrinker_register(shrinker);
	return 0;
}
device_initcall(veil_enc_reclaim_init);
