// SPDX-License-Identifier: GPL-2.0-only
/*
 * Pages that an enclave has given up in encrypted form.
 *
 * They lie in one shmem file, from where Linux swaps them out like any others.
 * The service checks each on its return, so nothing here has to be trusted.
 */

#include <linux/highmem.h>
#include <linux/idr.h>
#include <linux/init.h>
#include <linux/io.h>
#include <linux/memcontrol.h>
#include <linux/minmax.h>
#include <linux/pagemap.h>
#include <linux/refcount.h>
#include <linux/sched/mm.h>
#include <linux/shmem_fs.h>
#include <linux/slab.h>

#include "internal.h"

#define MOST_READ_AHEAD	16
#define RECLAIM_GFP	(GFP_NOWAIT | __GFP_ACCOUNT)

static_assert(VEIL_ENC_MAX_PAGES * sizeof(struct veil_enc_page) <= PAGE_SIZE);

/* Forks share one. It is at @slot in the store, or in @frame if the store could not take it. */
struct ciphertext {
	refcount_t references;
	int slot;
	struct page *frame;
	u8 tag[sizeof_field(struct veil_enc_page, tag)];
};

struct evicted {
	union {
		struct rb_node node;
		struct list_head detached;
	};
	u64 address;
	struct ciphertext *text;
};

static struct file *store __ro_after_init;
static DEFINE_IDA(store_slots);

static bool address_less(struct rb_node *a, const struct rb_node *b)
{
	return rb_entry(a, struct evicted, node)->address <
	       rb_entry(b, struct evicted, node)->address;
}

static struct evicted *first_at(struct veil_enclave *enc, u64 address)
{
	return veil_enc_first_from(&enc->evicted, struct evicted, node, address, address);
}

/* This can wait for a folio, so no enclave may be locked. */
static void put_text(struct ciphertext *text)
{
	if (!refcount_dec_and_test(&text->references))
		return;

	if (text->frame) {
		__free_page(text->frame);
	} else {
		loff_t start = (loff_t)text->slot * PAGE_SIZE;

		shmem_truncate_range(file_inode(store), start, start + PAGE_SIZE - 1);
		ida_free(&store_slots, text->slot);
	}
	kfree(text);
}

/* Moves the records from @start to @end to a list for veil_enc_free_evicted(). */
void veil_enc_detach_evicted(struct veil_enclave *enc, u64 start, u64 end, struct list_head *out)
{
	struct evicted *page;
	long count = 0;

	lockdep_assert_held(&enc->lock);
	while ((page = first_at(enc, start)) && page->address < end) {
		rb_erase(&page->node, &enc->evicted);
		list_add_tail(&page->detached, out);
		count++;
		cond_resched();
	}
	if (count)
		veil_enc_count_swapped(enc, -count);
}

void veil_enc_free_evicted(struct list_head *detached)
{
	struct evicted *page, *next;

	list_for_each_entry_safe(page, next, detached, detached) {
		put_text(page->text);
		kfree(page);
		cond_resched();
	}
}

/* Neither enclave can run or be evicted from meanwhile. */
int veil_enc_share_evicted(struct veil_enclave *enc, struct veil_enclave *copy)
{
	for (struct rb_node *node = rb_first(&enc->evicted); node; node = rb_next(node)) {
		struct evicted *page = kmemdup(rb_entry(node, struct evicted, node), sizeof(*page),
					       GFP_KERNEL_ACCOUNT);

		if (!page)
			return -ENOMEM;
		refcount_inc(&page->text->references);
		rb_add(&page->node, &copy->evicted, address_less);
		veil_enc_count_swapped(copy, 1);
		cond_resched();
	}
	return 0;
}

/* Trades the frame for a folio of the store. A free slot has no folio to wait for. */
static void move_to_store(struct ciphertext *text)
{
	struct folio *folio;

	text->slot = ida_alloc(&store_slots, GFP_NOWAIT);
	if (text->slot < 0)
		return;

	if (shmem_get_folio(file_inode(store), text->slot, 0, &folio, SGP_WRITE)) {
		ida_free(&store_slots, text->slot);
		return;
	}
	copy_highpage(folio_file_page(folio, text->slot), text->frame);
	folio_mark_uptodate(folio);
	folio_mark_dirty(folio);
	folio_unlock(folio);
	folio_put(folio);
	__free_page(no_free_ptr(text->frame));
}

/* A page without its record would be lost, so the records come first. */
static unsigned int alloc_records(struct list_head *spares, unsigned int most)
{
	unsigned int count;

	for (count = 0; count < most; count++) {
		struct evicted *page = kmalloc(sizeof(*page), RECLAIM_GFP);

		if (page)
			page->text = kmalloc(sizeof(*page->text), RECLAIM_GFP);
		if (!page || !page->text) {
			kfree(page);
			break;
		}
		list_add(&page->detached, spares);
	}
	return count;
}

static void keep(struct veil_enclave *enc, struct veil_enc_page *given, struct list_head *spares)
{
	struct evicted *page = list_first_entry(spares, struct evicted, detached);

	list_del(&page->detached);
	page->address = given->address;
	refcount_set(&page->text->references, 1);
	memcpy(page->text->tag, given->tag, sizeof(given->tag));
	page->text->frame = veil_enc_reveal_frame(given->frame);
	move_to_store(page->text);
	rb_add(&page->node, &enc->evicted, address_less);
}

/* A page that a fork still shares is encrypted into another frame, which the pool may lack. */
static int ask_for_pages(struct veil_enclave *enc, struct veil_enc_call *call)
{
	int error;

	call->request.argument = 1;
	error = veil_enc_call(enc, call);
	if (error || call->reply_size || !call->reply.pages)
		return error;

	call->request.argument = !veil_enc_donate_in_reclaim(enc, call->request.pages);
	clear_bit(VEIL_ENC_POOL_SPENT, &enc->spent);
	return veil_enc_call(enc, call);
}

/**
 * veil_enc_evict() - Have the service give up pages that were not used lately
 * @enc: the enclave, locked by a task in reclaim
 * @pages: the most to take
 * @wrapped: receives whether the service came to the end of the address space
 *
 * Return: how many it gave, or an error.
 */
long veil_enc_evict(struct veil_enclave *enc, unsigned int pages, bool *wrapped)
{
	struct veil_enc_call call = { .number = VEIL_ENC_EVICT, .capacity = PAGE_SIZE };
	struct mem_cgroup *former = set_active_memcg(enc->memcg);
	struct veil_enc_page *given = enc->list;
	struct evicted *spare, *next;
	LIST_HEAD(spares);
	long count;
	int error;

	call.request.pages = alloc_records(&spares, min(pages, VEIL_ENC_MAX_PAGES));
	error = call.request.pages ? ask_for_pages(enc, &call) : -ENOMEM;
	*wrapped = !call.reply.incomplete;

	count = min_t(u64, call.reply_size / sizeof(*given), call.request.pages);
	for (long i = 0; i < count; i++)
		keep(enc, &given[i], &spares);
	veil_enc_count_swapped(enc, count);

	list_for_each_entry_safe(spare, next, &spares, detached) {
		kfree(spare->text);
		kfree(spare);
	}
	set_active_memcg(former);
	return error ?: count;
}

/* Takes references to the page at @address and, while faults are sequential, to some after it. */
static unsigned int choose(struct veil_enclave *enc, u64 address, struct ciphertext **texts)
{
	unsigned int most = 1, count = 0;
	struct evicted *page;

	guard(mutex)(&enc->lock);
	if (address == enc->next_restore)
		most = clamp(2 * enc->restore_run, 1, MOST_READ_AHEAD);

	page = first_at(enc, address);
	while (page && count < most && page->address == address + count * PAGE_SIZE) {
		refcount_inc(&page->text->references);
		texts[count++] = page->text;
		page = rb_entry_safe(rb_next(&page->node), struct evicted, node);
	}
	enc->next_restore = address + count * PAGE_SIZE;
	enc->restore_run = count;
	return count;
}

static int read_text(struct ciphertext *text, struct page *frame)
{
	struct folio *folio;

	if (text->frame) {
		copy_highpage(frame, text->frame);
		return 0;
	}
	folio = shmem_read_folio(store->f_mapping, text->slot);
	if (IS_ERR(folio))
		return PTR_ERR(folio);
	copy_highpage(frame, folio_file_page(folio, text->slot));
	folio_put(folio);
	return 0;
}

/* Moves the first of @frames into the enclave, unless another thread has dealt with the page. */
static int give_back(struct veil_enclave *enc, u64 address, struct ciphertext *text,
		     struct list_head *frames, struct list_head *restored)
{
	struct page *frame = list_first_entry(frames, struct page, lru);
	struct veil_enc_page given = { .address = address, .frame = page_to_phys(frame) };
	struct veil_enc_call call = {
		.number = VEIL_ENC_RESTORE,
		.list = &given,
		.size = sizeof(given),
	};
	struct evicted *page;
	int error;

	list_move_tail(&frame->lru, frames);
	memcpy(given.tag, text->tag, sizeof(given.tag));

	guard(mutex)(&enc->lock);
	page = first_at(enc, address);
	if (!page || page->address != address || page->text != text)
		return 0;

	error = veil_enc_call(enc, &call);
	if (error)
		return error;

	list_del(&frame->lru);
	veil_enc_detach_evicted(enc, address, address + PAGE_SIZE, restored);
	return 0;
}

static int restore_run(struct veil_enclave *enc, u64 address, struct ciphertext **texts,
		       unsigned int most)
{
	int count, error, i = 0;
	LIST_HEAD(restored);
	struct page *frame;
	LIST_HEAD(frames);

	veil_enc_note_memcg(enc);
	count = veil_enc_alloc_frames(enc, &frames, 1, most);
	error = min(count, 0);
	list_for_each_entry(frame, &frames, lru)
		error = error ?: read_text(texts[i++], frame);

	error = error ?: veil_enc_hide_frames(&frames);
	for (i = 0; i < count && !error; i++)
		error = give_back(enc, address + i * PAGE_SIZE, texts[i], &frames, &restored);

	veil_enc_free_frames(&frames);
	veil_enc_free_evicted(&restored);
	return error;
}

/* Serves a thread's access to an evicted page. */
int veil_enc_restore(struct veil_enclave *enc, u64 address)
{
	struct ciphertext *texts[MOST_READ_AHEAD];
	unsigned int count;
	int error;

	address &= PAGE_MASK;
	count = choose(enc, address, texts);
	error = count ? restore_run(enc, address, texts, count) : 0;
	while (count)
		put_text(texts[--count]);
	return error;
}

static int __init veil_enc_store_init(void)
{
	if (!veil_present())
		return 0;

	store = shmem_kernel_file_setup("veil-evicted", MAX_LFS_FILESIZE, VM_NORESERVE);
	if (IS_ERR(store))
		panic("veil: no file for evicted pages (%pe)", store);
	return 0;
}
device_initcall(veil_enc_store_init);
