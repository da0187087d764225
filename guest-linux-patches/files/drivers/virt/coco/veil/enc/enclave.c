// SPDX-License-Identifier: GPL-2.0-only
/* An enclave's life: it is created, filled, started, adopted and destroyed. */

#define pr_fmt(fmt) "veil: " fmt

#include <linux/memblock.h>
#include <linux/memcontrol.h>
#include <linux/minmax.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "internal.h"

/* The service searches so many entries of its table in the time that one small page costs it. */
#define ENTRIES_PER_FRAME	1024

static_assert(VEIL_ENC_MAX_FRAMES * sizeof(u64) <= PAGE_SIZE);

static void free_enclave(struct kref *references)
{
	struct veil_enclave *enc = container_of(references, struct veil_enclave, references);

	if (enc->payer)
		mmdrop(enc->payer);
	mem_cgroup_put(enc->memcg);
	free_page((unsigned long)enc->list);
	kfree(enc);
}

void veil_enc_put(struct veil_enclave *enc)
{
	kref_put(&enc->references, free_enclave);
}

static int get_handle(struct veil_enclave *enc)
{
	struct veil_enc_call call = {
		.number = VEIL_ENC_CREATE,
		.request.argument = enc->flags,
		.list = enc->list,
	};
	LIST_HEAD(frames);
	int error;

	if (veil_enc_alloc_frames(enc, &frames, VEIL_ENC_FIRST_FRAMES, VEIL_ENC_FIRST_FRAMES) < 0)
		return -ENOMEM;

	call.size = veil_enc_list_frames(enc->list, &frames);
	error = veil_enc_hide_frames(&frames);
	while (!error && (error = veil_enc_call_once(&call)) == -EAGAIN)
		error = veil_enc_make_room(enc, error);

	if (error)
		veil_enc_free_frames(&frames);
	else
		enc->handle = call.reply.thread;
	return error;
}

/* Frames from @parent's pool stay on their account, and cost no change of their owner. */
static bool get_handle_from(struct veil_enclave *enc, struct veil_enclave *parent, u64 frames)
{
	struct veil_enc_call call = { .number = VEIL_ENC_CREATE, .request.argument = enc->flags };

	if (frames < VEIL_ENC_FIRST_FRAMES)
		return false;

	call.request.pages = frames - VEIL_ENC_FIRST_FRAMES;
	guard(mutex)(&parent->lock);
	if (veil_enc_call(parent, &call))
		return false;

	enc->handle = call.reply.thread;
	WRITE_ONCE(enc->borrowed, frames);
	return true;
}

/*
 * Makes an empty enclave. Unless @parent is NULL, it is to become a copy of that,
 * and may take so many @frames of its pool.
 */
struct veil_enclave *veil_enc_create(u64 flags, struct veil_enclave *parent, u64 frames)
{
	struct veil_enclave *enc;
	int error;

	error = veil_enc_lend_slots();
	if (error)
		return ERR_PTR(error);

	enc = kzalloc(sizeof(*enc), GFP_KERNEL_ACCOUNT);
	if (!enc)
		return ERR_PTR(-ENOMEM);

	kref_init(&enc->references);
	init_rwsem(&enc->activity);
	init_waitqueue_head(&enc->forks_done);
	mutex_init(&enc->lock);
	enc->flags = flags;
	enc->limit.lendable_size = TASK_SIZE_MAX;
	/* Reclaim has nothing to gain until a thread has run. */
	enc->spent = ULONG_MAX;
	enc->list = (void *)__get_free_page(GFP_KERNEL_ACCOUNT);

	error = enc->list ? veil_enc_enlist(enc, parent) : -ENOMEM;
	if (!error && !get_handle_from(enc, parent, frames)) {
		error = get_handle(enc);
		if (error)
			veil_enc_delist(enc);
	}
	if (error) {
		veil_enc_put(enc);
		return ERR_PTR(error);
	}
	return enc;
}

static int add_frames(struct veil_enclave *enc, struct veil_enc_add *add, u64 pages,
		      struct list_head *frames)
{
	struct veil_enc_call call = {
		.number = VEIL_ENC_ADD,
		.request = { .address = add->address, .pages = pages, .argument = add->protection },
	};
	int error;

	do {
		scoped_guard(mutex, &enc->lock) {
			call.size = veil_enc_list_frames(enc->list, frames);
			error = veil_enc_call(enc, &call);
		}
		if (!error) {
			enc->added_end = add->address + pages * PAGE_SIZE;
			return 0;
		}
		error = veil_enc_make_room(enc, error);
	} while (!error);
	return error;
}

static int add_contents(struct veil_enclave *enc, struct veil_enc_add *add, unsigned int pages)
{
	const u8 __user *source = u64_to_user_ptr(add->source);
	struct page *page;
	LIST_HEAD(frames);
	int error = 0;

	if (pages > veil_enc_allowance(enc) ||
	    veil_enc_alloc_frames(enc, &frames, pages, pages) < 0)
		return -ENOMEM;

	list_for_each_entry(page, &frames, lru) {
		if (copy_from_user(page_address(page), source, PAGE_SIZE)) {
			error = -EFAULT;
			break;
		}
		source += PAGE_SIZE;
	}

	error = error ?: veil_enc_hide_frames(&frames) ?: add_frames(enc, add, pages, &frames);
	if (error)
		veil_enc_free_frames(&frames);
	return error;
}

static bool is_range(u64 address, u64 pages)
{
	return PAGE_ALIGNED(address) && address < VEIL_ENC_ADDRESS_END &&
	       pages && pages <= (VEIL_ENC_ADDRESS_END - address) / PAGE_SIZE;
}

/* The caller holds enc->activity exclusively. If this fails, the range may be added in part. */
int veil_enc_add(struct veil_enclave *enc, struct veil_enc_add *add)
{
	LIST_HEAD(no_frames);

	if (enc->started || !is_range(add->address, add->pages) || add->address < enc->added_end ||
	    add->protection & ~VEIL_ENC_PROT_ALL)
		return -EINVAL;

	veil_enc_bill_current(enc);
	if (!add->source)
		return add_frames(enc, add, add->pages, &no_frames);

	while (add->pages) {
		unsigned int pages = min_t(u64, add->pages, VEIL_ENC_MAX_PAGES);
		int error = fatal_signal_pending(current) ? -EINTR : add_contents(enc, add, pages);

		if (error)
			return error;
		add->address += pages * PAGE_SIZE;
		add->source += pages * PAGE_SIZE;
		add->pages -= pages;
		cond_resched();
	}
	return 0;
}

/* The caller holds enc->activity exclusively. */
int veil_enc_start(struct veil_enclave *enc, struct veil_enc_start *start)
{
	u8 signature[VEIL_ENC_SIGNATURE_SIZE];
	struct veil_enc_call call = {
		.number = VEIL_ENC_START,
		.request.address = start->entry,
		.request.pages = start->stack_pages,
		.request.argument = start->stack,
		.list = signature,
		.size = start->signature ? sizeof(signature) : 0,
	};
	int error;

	if (enc->started || start->entry >= VEIL_ENC_ADDRESS_END ||
	    !is_range(start->stack, start->stack_pages))
		return -EINVAL;
	if (copy_from_user(signature, u64_to_user_ptr(start->signature), call.size))
		return -EFAULT;

	do {
		scoped_guard(mutex, &enc->lock) {
			error = veil_enc_call(enc, &call);
			enc->evictable = !error;
		}
		if (!error) {
			enc->started = true;
			start->thread = call.reply.thread;
			return 0;
		}
		error = veil_enc_make_room(enc, error);
	} while (!error);
	return error == -EACCES ? -EKEYREJECTED : error;
}

static bool has_room_for(struct veil_enclave *heir, struct veil_enclave *enc)
{
	return !heir->limit.max_pages || heir->limit.max_pages >=
	       READ_ONCE(heir->frames) + READ_ONCE(heir->swapped) + READ_ONCE(enc->frames);
}

/*
 * An enclave that has forked is likely to do so again, so it gets the first frames of
 * its fork. Its lock keeps its own calls from finding it busy.
 */
static int take_apart(struct veil_enclave *enc, struct veil_enc_call *call)
{
	struct veil_enclave *heir = veil_enc_get_original(enc);
	bool locked = heir && !call->request.argument && has_room_for(heir, enc) &&
		      mutex_trylock(&heir->lock);
	int error;

	call->request.address = locked ? heir->handle : 0;
	call->request.pages = locked ? veil_enc_usual_pool(heir) : 0;
	error = veil_enc_call(enc, call);
	if (locked) {
		if (heir->handle)
			clear_bit(VEIL_ENC_POOL_SPENT, &heir->spent);
		mutex_unlock(&heir->lock);
	}
	if (heir)
		veil_enc_put(heir);

	call->request.address = 0;
	return error == -EAGAIN ? veil_enc_insist(enc, call) : error;
}

/* No thread of the enclave runs, or ever will again. */
static void destroy(struct veil_enclave *enc)
{
	struct veil_enc_call call = { .number = VEIL_ENC_DESTROY, .capacity = PAGE_SIZE };
	LIST_HEAD(evicted);
	int error;

	scoped_guard(mutex, &enc->lock) {
		if (!enc->handle)
			return;

		/* Reclaim would only wait for the lock. */
		WRITE_ONCE(enc->spent, ULONG_MAX);
		call.request.argument = enc->frames * ENTRIES_PER_FRAME >
					max(max_pfn, PFN_DOWN(SZ_4G));
		do {
			error = take_apart(enc, &call);
			veil_enc_take_back(&call);
			cond_resched();
		} while (call.reply.incomplete);

		if (error)
			pr_err("the service keeps the memory of an ended enclave (%d)\n", error);
		else
			veil_enc_forget_loans(enc, 0, VEIL_ENC_ADDRESS_END);
		veil_enc_detach_evicted(enc, 0, VEIL_ENC_ADDRESS_END, &evicted);
		veil_enc_delist(enc);
		enc->handle = 0;
	}
	veil_enc_free_evicted(&evicted);
}

static bool invalidate(struct mmu_interval_notifier *notifier,
		       const struct mmu_notifier_range *range, unsigned long sequence)
{
	struct veil_enclave *enc = container_of(notifier, struct veil_enclave, notifier);

	/*
	 * Nobody else may run the enclave, whoever still has its file. And the
	 * OOM killer expects a victim's memory back with its address space.
	 */
	if (range->event == MMU_NOTIFY_RELEASE) {
		destroy(enc);
		return true;
	}

	if (mmu_notifier_range_blockable(range))
		mutex_lock(&enc->lock);
	else if (!mutex_trylock(&enc->lock))
		return false;

	mmu_interval_set_seq(notifier, sequence);
	veil_enc_recall(enc, range->start, range->end);
	mutex_unlock(&enc->lock);
	return true;
}

static const struct mmu_interval_notifier_ops notifier_operations = {
	.invalidate = invalidate,
};

/* Gives the enclave to the calling process, unless it has an owner. */
int veil_enc_adopt(struct veil_enclave *enc)
{
	int error = 0;

	if (down_write_killable(&enc->activity))
		return -EINTR;

	if (!enc->started) {
		error = -EINVAL;
	} else if (!enc->owner) {
		error = mmu_interval_notifier_insert(&enc->notifier, current->mm, 0, TASK_SIZE_MAX,
						     &notifier_operations);
		if (!error) {
			veil_enc_bill_current(enc);
			WRITE_ONCE(enc->owner, current->mm);
		}
	}
	up_write(&enc->activity);
	return error;
}

/* Drops the file's reference. */
void veil_enc_close(struct veil_enclave *enc)
{
	destroy(enc);
	if (enc->owner)
		mmu_interval_notifier_remove(&enc->notifier);
	veil_enc_put(enc);
}
