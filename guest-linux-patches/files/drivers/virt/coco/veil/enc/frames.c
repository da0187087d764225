// SPDX-License-Identifier: GPL-2.0-only
/*
 * The frames that Linux gives to enclaves.
 *
 * Touching one would stop the VM, so it is mapped nowhere while it is away: not
 * even in the direct map, where load_unaligned_zeropad() could stray into it.
 */

#include <linux/gfp.h>
#include <linux/io.h>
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

/**
 * veil_enc_alloc_frames() - Allocate frames at the calling task's expense
 * @frames: an empty list, which gets them
 * @least: how many are needed
 * @most: how many to take if they are easy to get
 * @effort: for the needed ones: 0 to kill a process if need be, or __GFP_RETRY_MAYFAIL
 *
 * Return: their number, or -ENOMEM with the list empty.
 */
int veil_enc_alloc_frames(struct list_head *frames, unsigned int least, unsigned int most,
			  gfp_t effort)
{
	unsigned int count;
	struct page *page;

	for (count = 0; count < most; count++) {
		page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_NOWARN |
				  (count < least ? effort : __GFP_NORETRY));
		if (!page)
			break;
		list_add_tail(&page->lru, frames);
	}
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

/* No TLB holds an entry that is not present, so this needs no flush. */
struct page *veil_enc_reveal_frame(u64 frame)
{
	struct page *page = pfn_to_page(PHYS_PFN(frame));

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
long veil_enc_take_back(struct veil_enclave *enc, struct veil_enc_call *call)
{
	long count = min(call->reply_size, call->capacity) / sizeof(u64);
	u64 *frames = call->list;

	for (long i = 0; i < count; i++)
		__free_page(veil_enc_reveal_frame(frames[i]));
	veil_enc_account(enc, -count, 0);
	return count;
}

/* Only if one is free: no reclaim is worth it. */
static bool alloc_large_page(struct veil_enclave *enc, struct list_head *frames)
{
	gfp_t gfp = (GFP_KERNEL_ACCOUNT | __GFP_NOWARN | __GFP_NOMEMALLOC) & ~__GFP_RECLAIM;
	struct page *page;

	if (READ_ONCE(enc->frames) < GETS_LARGE_PAGES || veil_enc_allowance(enc) < MOST_DONATION)
		return false;

	page = alloc_pages(gfp, PMD_ORDER);
	if (!page)
		return false;

	split_page(page, PMD_ORDER);
	for (int i = 0; i < MOST_DONATION; i++)
		list_add_tail(&page[i].lru, frames);
	return true;
}

static int give(struct veil_enclave *enc, struct list_head *frames, int count)
{
	struct veil_enc_call call = { .number = VEIL_ENC_DONATE, .request.pages = count };
	int error;

	guard(mutex)(&enc->lock);
	call.size = veil_enc_list_frames(enc->list, frames);
	error = veil_enc_insist(enc, &call);
	if (!error)
		veil_enc_account(enc, count, 0);
	return error;
}

/* Adds at least one frame to the pool, with @effort as for veil_enc_alloc_frames(). */
int veil_enc_donate(struct veil_enclave *enc, gfp_t effort)
{
	unsigned long most = clamp(READ_ONCE(enc->frames) / 4, LEAST_DONATION, MOST_DONATION);
	LIST_HEAD(frames);
	int count, error;

	most = min(most, veil_enc_allowance(enc));
	if (!most)
		return -ENOMEM;

	veil_enc_note_memcg(enc);
	if (alloc_large_page(enc, &frames))
		count = MOST_DONATION;
	else
		count = veil_enc_alloc_frames(&frames, 1, most, effort);
	if (count < 0)
		return count;

	error = veil_enc_hide_frames(&frames) ?: give(enc, &frames, count);
	if (error)
		veil_enc_free_frames(&frames);
	return error;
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
	if (error != -ENOSPC && error != -EAGAIN)
		return error;
	if (fatal_signal_pending(current))
		return -EINTR;
	if (error == -ENOSPC)
		return veil_enc_donate(enc, 0);

	schedule_timeout_killable(1);
	return 0;
}
