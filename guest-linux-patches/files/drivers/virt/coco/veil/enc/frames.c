// SPDX-License-Identifier: GPL-2.0-only
/*
 * The frames that Linux gives to enclaves.
 *
 * Touching one would stop the VM, so it is mapped nowhere while it is away: not
 * even in the direct map, where load_unaligned_zeropad() could stray into it.
 */

#include <linux/gfp.h>
#include <linux/io.h>
#include <linux/memcontrol.h>
#include <linux/minmax.h>
#include <linux/sched/signal.h>
#include <linux/set_memory.h>

#include <asm/tlbflush.h>

#include "internal.h"

/* A donation adds a quarter to what the enclave has, within these bounds. */
#define LEAST_DONATION	32
#define MOST_DONATION	VEIL_ENC_MAX_FRAMES
/* From this size on it gets large pages, since RMPADJUST takes as long for one as for a frame. */
#define GETS_LARGE_PAGES	256

static_assert(MOST_DONATION == 1 << PMD_ORDER);

/* A task that was killed comes here only to finish what it does under its family's lock. */
static gfp_t last_resort(void)
{
	struct mem_cgroup *own, *memcg;
	long excess = 0;

	if (!fatal_signal_pending(current))
		return 0;

	own = get_mem_cgroup_from_current();
	for (memcg = own; memcg; memcg = parent_mem_cgroup(memcg))
		excess = max_t(long, excess,
			       page_counter_read(&memcg->memory) - READ_ONCE(memcg->memory.max));
	mem_cgroup_put(own);
	return excess < VEIL_ENC_OVERDRAFT ? __GFP_HIGH : 0;
}

/**
 * veil_enc_alloc_frames() - Allocate frames at the calling task's expense
 * @enc: the enclave on whose account they go
 * @frames: an empty list, which gets them
 * @least: how many are needed, even if a process must be killed for them
 * @most: how many to take if they are easy to get
 *
 * Return: their number, or -ENOMEM with the list empty.
 */
int veil_enc_alloc_frames(struct veil_enclave *enc, struct list_head *frames, unsigned int least,
			  unsigned int most)
{
	unsigned int count;
	struct page *page;

	for (count = 0; count < most; count++) {
		page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_NOWARN |
				  (count < least ? last_resort() : __GFP_NORETRY));
		if (!page)
			break;
		list_add_tail(&page->lru, frames);
	}
	veil_enc_bill_frames(enc, frames);
	if (count >= least)
		return count;

	veil_enc_free_frames(frames);
	return -ENOMEM;
}

int veil_enc_hide_frames(struct list_head *frames)
{
	unsigned long start = ULONG_MAX, end = 0;
	struct page *page;

	list_for_each_entry(page, frames, lru) {
		unsigned long address = (unsigned long)page_address(page);

		/* Splitting a large page takes memory. */
		if (set_direct_map_invalid_noflush(page))
			return -ENOMEM;
		start = min(start, address);
		end = max(end, address + PAGE_SIZE);
	}
	if (end)
		flush_tlb_kernel_range(start, end);
	return 0;
}

/* Also refunds the frame. No TLB holds an entry that is not present, so this needs no flush. */
struct page *veil_enc_reveal_frame(u64 frame)
{
	struct page *page = pfn_to_page(PHYS_PFN(frame));

	veil_enc_refund_frame(page);
	if (!kernel_page_present(page))
		set_direct_map_default_noflush(page);
	return page;
}

/* Frees frames, hidden or not, that the service has not taken. */
void veil_enc_free_frames(struct list_head *frames)
{
	struct page *page, *next;

	list_for_each_entry_safe(page, next, frames, lru) {
		list_del(&page->lru);
		__free_page(veil_enc_reveal_frame(page_to_phys(page)));
	}
}

/* Return: the size of @list in bytes. */
size_t veil_enc_list_frames(u64 *list, struct list_head *frames)
{
	struct page *page;
	size_t count = 0;

	list_for_each_entry(page, frames, lru)
		list[count++] = page_to_phys(page);
	return count * sizeof(*list);
}

/* Frees the frames in a reply, and returns their number. */
long veil_enc_take_back(struct veil_enc_call *call)
{
	long count = min(call->reply_size, call->capacity) / sizeof(u64);
	u64 *frames = call->list;

	for (long i = 0; i < count; i++)
		__free_page(veil_enc_reveal_frame(frames[i]));
	return count;
}

/* Frees some frames of the pool of a locked enclave, and returns their number. */
long veil_enc_shrink(struct veil_enclave *enc, unsigned long most)
{
	struct veil_enc_call call = {
		.number = VEIL_ENC_SHRINK,
		.request.pages = min(most, VEIL_ENC_MAX_FRAMES),
		.capacity = PAGE_SIZE,
	};

	return veil_enc_call(enc, &call) ? 0 : veil_enc_take_back(&call);
}

/* Only if one is free: no reclaim is worth it. */
static bool alloc_large_page(struct veil_enclave *enc, struct list_head *frames)
{
	gfp_t gfp = (GFP_KERNEL_ACCOUNT | __GFP_NOWARN | __GFP_NOMEMALLOC) & ~__GFP_RECLAIM;
	struct page *page = alloc_pages(gfp, PMD_ORDER);

	if (!page)
		return false;

	split_page(page, PMD_ORDER);
	for (int i = 0; i < MOST_DONATION; i++)
		list_add_tail(&page[i].lru, frames);
	veil_enc_bill_frames(enc, frames);
	return true;
}

/* Moves frames into the pool, or else frees them. */
static int give(struct veil_enclave *enc, struct list_head *frames, bool locked)
{
	struct veil_enc_call call = { .number = VEIL_ENC_DONATE };
	int error = veil_enc_hide_frames(frames);

	if (!error) {
		if (!locked)
			mutex_lock(&enc->lock);
		call.size = veil_enc_list_frames(enc->list, frames);
		call.request.pages = call.size / sizeof(u64);
		error = veil_enc_insist(enc, &call);
		if (!locked)
			mutex_unlock(&enc->lock);
	}
	if (error)
		veil_enc_free_frames(frames);
	return error;
}

static int donate(struct veil_enclave *enc, long most, bool large)
{
	LIST_HEAD(frames);

	if (most <= 0)
		return -ENOMEM;

	veil_enc_note_memcg(enc);
	if (!(large && alloc_large_page(enc, &frames)) &&
	    veil_enc_alloc_frames(enc, &frames, 1, min(most, MOST_DONATION)) < 0)
		return -ENOMEM;
	return give(enc, &frames, false);
}

/* Adds at least one frame to the pool, and more the larger the enclave is. */
int veil_enc_donate(struct veil_enclave *enc)
{
	long frames = READ_ONCE(enc->frames), allowance = veil_enc_allowance(enc);

	return donate(enc, min(max(frames / 4, LEAST_DONATION), allowance),
		      frames >= GETS_LARGE_PAGES && allowance >= MOST_DONATION);
}

/* What a donation could leave in the pool, and on top of that the page tables of a fork. */
long veil_enc_usual_pool(struct veil_enclave *enc)
{
	long frames = READ_ONCE(enc->frames);

	return frames < GETS_LARGE_PAGES ? 2 * LEAST_DONATION : MOST_DONATION + frames / 256;
}

int veil_enc_donate_up_to(struct veil_enclave *enc, long most)
{
	most = min(most, veil_enc_allowance(enc));
	return donate(enc, most, most >= MOST_DONATION);
}

/* For a thread that holds its family's lock, and was refused. */
int veil_enc_overdraw(struct veil_enclave *enc)
{
	long allowance = veil_enc_allowance(enc) + VEIL_ENC_OVERDRAFT;

	return donate(enc, min(allowance, LEAST_DONATION), false);
}

/* The enclave is locked, but a task in reclaim never waits for memory. */
int veil_enc_donate_in_reclaim(struct veil_enclave *enc, unsigned int most)
{
	LIST_HEAD(frames);

	if (!(current->flags & PF_MEMALLOC) || veil_enc_alloc_frames(enc, &frames, 1, most) < 0)
		return -ENOMEM;
	return give(enc, &frames, true);
}

/**
 * veil_enc_make_room() - Remove the cause of a passing refusal
 * @enc: the enclave, not locked
 * @error: from veil_enc_call()
 *
 * Return: 0 if the call is to be made again, or why not.
 */
int veil_enc_make_room(struct veil_enclave *enc, int error)
{
	if (error == -ENOSPC)
		return veil_enc_donate(enc);
	if (error != -EAGAIN)
		return error;
	if (fatal_signal_pending(current))
		return -EINTR;

	schedule_timeout_killable(1);
	return 0;
}
