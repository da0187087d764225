// SPDX-License-Identifier: GPL-2.0-only
/*
 * Loans of the process's own pages to its enclave.
 *
 * The enclave's page tables are a secondary MMU, like a KVM guest's: a page is
 * lent when the enclave touches it, and recalled before Linux unmaps it, write-
 * protects it or writes it back.
 */

#include <linux/io.h>
#include <linux/minmax.h>
#include <linux/pagemap.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "internal.h"

struct loan {
	struct rb_node by_address;
	struct rb_node by_source;
	u64 address;
	unsigned long source;
	struct page *page;
	bool writable;
};

/* Pages that follow each other in the process, each with a reference and room for its record. */
struct offer {
	u64 address;
	unsigned long source;
	bool writable;
	unsigned int count;
	struct page *pages[VEIL_ENC_MAX_PAGES];
	struct loan *loans[VEIL_ENC_MAX_PAGES];
};

static bool address_less(struct rb_node *a, const struct rb_node *b)
{
	return rb_entry(a, struct loan, by_address)->address <
	       rb_entry(b, struct loan, by_address)->address;
}

static bool source_less(struct rb_node *a, const struct rb_node *b)
{
	return rb_entry(a, struct loan, by_source)->source <
	       rb_entry(b, struct loan, by_source)->source;
}

static struct loan *first_at(struct veil_enclave *enc, u64 address)
{
	return veil_enc_first_from(&enc->loans, struct loan, by_address, address, address);
}

static struct loan *first_of(struct veil_enclave *enc, unsigned long source)
{
	return veil_enc_first_from(&enc->loans_by_source, struct loan, by_source, source, source);
}

/* Drops the records of loans that the service has ended. */
void veil_enc_forget_loans(struct veil_enclave *enc, u64 start, u64 end)
{
	struct loan *loan;

	lockdep_assert_held(&enc->lock);
	while ((loan = first_at(enc, start)) && loan->address < end) {
		rb_erase(&loan->by_address, &enc->loans);
		rb_erase(&loan->by_source, &enc->loans_by_source);
		/* The folio needs no lock: it is mapped, and truncation waits for the notifier. */
		if (loan->writable)
			folio_mark_dirty(page_folio(loan->page));
		put_page(loan->page);
		kfree(loan);
		cond_resched();
	}
}

/* Recalls @first, and the loans after it that belong to the same mapping and lie below @end. */
static void recall_from(struct veil_enclave *enc, struct loan *first, unsigned long end)
{
	struct veil_enc_call call = {
		.number = VEIL_ENC_RECALL,
		.request = { .address = first->address, .argument = first->source },
	};
	struct loan *loan = first;
	int error;

	end = min(end, first->source + VEIL_ENC_MAX_FRAMES * PAGE_SIZE);
	while (loan && loan->source < end &&
	       loan->source - first->source == loan->address - first->address) {
		call.request.pages = (loan->address - first->address) / PAGE_SIZE + 1;
		loan = rb_entry_safe(rb_next(&loan->by_address), struct loan, by_address);
	}

	error = veil_enc_insist(enc, &call);
	end = first->address + call.request.pages * PAGE_SIZE;
	if (WARN_ONCE(error, "veil: cannot recall a loan (%d)\n", error)) {
		/* What the enclave may still reach must never be used for anything else. */
		for (loan = first; loan && loan->address < end;
		     loan = first_at(enc, loan->address + PAGE_SIZE))
			get_page(loan->page);
	}
	veil_enc_forget_loans(enc, first->address, end);
}

/* Recalls all loans of the process's memory from @start to @end. */
void veil_enc_recall(struct veil_enclave *enc, unsigned long start, unsigned long end)
{
	struct loan *loan;

	lockdep_assert_held(&enc->lock);
	while ((loan = first_of(enc, start & PAGE_MASK)) && loan->source < end)
		recall_from(enc, loan, end);
}

/* Recalls all loans at the enclave's addresses from @start to @end. */
void veil_enc_recall_at(struct veil_enclave *enc, u64 start, u64 end)
{
	struct loan *loan;

	guard(mutex)(&enc->lock);
	while ((loan = first_at(enc, start)) && loan->address < end)
		recall_from(enc, loan, loan->source + (end - loan->address));
}

static int get_first_page(struct offer *offer, unsigned int flags)
{
	char __user *source = (char __user *)offer->source;

	if (!fatal_signal_pending(current))
		return get_user_pages_unlocked(offer->source, 1, offer->pages, flags);

	/* That would refuse a killed task, which may yet have its family's lock to release. */
	if (flags & FOLL_WRITE ? fault_in_safe_writeable(source, 1) : fault_in_readable(source, 1))
		return -EINTR;
	return get_user_pages_fast_only(offer->source, 1, flags, offer->pages) ?: -EINTR;
}

/*
 * Faults the first page in, and adds those that are present already. Pages that
 * the process could write at once are lent for writing, to save a second fault.
 */
static int gather(struct offer *offer, bool write, unsigned int most)
{
	int found;

	found = get_user_pages_fast_only(offer->source, most, FOLL_WRITE, offer->pages);
	offer->writable = write || found > 0;
	if (found <= 0) {
		unsigned int flags = write ? FOLL_WRITE : 0;

		found = get_first_page(offer, flags);
		if (found <= 0)
			return found ?: -EFAULT;
		if (most > 1)
			found += max(get_user_pages_fast_only(offer->source + PAGE_SIZE, most - 1,
							      flags, offer->pages + 1), 0);
	}

	offer->count = found;
	for (int i = 0; i < found; i++) {
		if (!offer->loans[i])
			offer->loans[i] = kmalloc(sizeof(struct loan), GFP_KERNEL_ACCOUNT);
		if (!offer->loans[i])
			return -ENOMEM;
	}
	return 0;
}

static void record(struct veil_enclave *enc, struct offer *offer, unsigned int index)
{
	struct loan *loan = no_free_ptr(offer->loans[index]);

	loan->address = offer->address + index * PAGE_SIZE;
	loan->source = offer->source + index * PAGE_SIZE;
	loan->page = offer->pages[index];
	loan->writable = offer->writable;
	get_page(loan->page);
	rb_add(&loan->by_address, &enc->loans, address_less);
	rb_add(&loan->by_source, &enc->loans_by_source, source_less);
}

/* Return: as veil_enc_call(), or -ESTALE if the process's mappings changed since @sequence. */
static int make_offer(struct veil_enclave *enc, struct offer *offer, unsigned long sequence)
{
	struct veil_enc_call call = {
		.number = VEIL_ENC_LEND,
		.request = { .address = offer->address, .argument = offer->writable },
	};
	u64 *frames = enc->list, pages = offer->count;
	struct loan *next;
	int error;

	guard(mutex)(&enc->lock);
	if (mmu_interval_read_retry(&enc->notifier, sequence))
		return -ESTALE;

	next = first_at(enc, offer->address);
	if (next && next->address == offer->address) {
		/* Another thread got here first, or a loan for reading is in a write's way. */
		if (next->source == offer->source && next->writable >= offer->writable)
			return 0;
		recall_from(enc, next, next->source + pages * PAGE_SIZE);
		next = first_at(enc, offer->address);
	}
	if (next)
		pages = min(pages, (next->address - offer->address) / PAGE_SIZE);

	for (unsigned int i = 0; i < pages; i++)
		frames[i] = page_to_phys(offer->pages[i]);
	call.request.pages = pages;
	call.size = pages * sizeof(*frames);
	error = veil_enc_call(enc, &call);

	for (unsigned int i = 0; i < min(pages, call.reply.pages); i++)
		record(enc, offer, i);
	return error;
}

static int try_to_lend(struct veil_enclave *enc, struct offer *offer, bool write, unsigned int most)
{
	unsigned long sequence = mmu_interval_read_begin(&enc->notifier);
	int error = gather(offer, write, most) ?: make_offer(enc, offer, sequence);

	while (offer->count)
		put_page(offer->pages[--offer->count]);
	return error;
}

/* What the loan at @address shows, or 0 if it has been recalled. */
static u64 source_at(struct veil_enclave *enc, u64 address)
{
	struct loan *loan;

	guard(mutex)(&enc->lock);
	loan = first_at(enc, address);
	return loan && loan->address == address ? loan->source : 0;
}

/* Serves @thread's access at @address, which shows the process's memory at @source. */
int veil_enc_lend(struct veil_enclave *enc, u64 thread, u64 address, u64 source, bool write)
{
	struct offer *offer __free(kfree) = NULL;
	unsigned int most;
	u64 offset;
	int error;

	/* For a write to a page that is lent for reading, the gate no longer knows the source. */
	if (write && !source) {
		source = source_at(enc, address);
		if (!source)
			return 0;
	}

	offset = source - enc->limit.lendable;
	if (offset >= enc->limit.lendable_size)
		return veil_enc_decline(enc, thread);

	offer = kzalloc(sizeof(*offer), GFP_KERNEL_ACCOUNT);
	if (!offer)
		return -ENOMEM;
	offer->address = address;
	offer->source = source;
	most = min_t(u64, VEIL_ENC_MAX_PAGES, (enc->limit.lendable_size - offset) / PAGE_SIZE);
	most = min_t(u64, most, (VEIL_ENC_ADDRESS_END - offer->address) / PAGE_SIZE);

	/* Faulting a page in can itself change the mappings. */
	error = try_to_lend(enc, offer, write, most);
	if (error == -ESTALE)
		error = try_to_lend(enc, offer, write, most);

	for (unsigned int i = 0; i < VEIL_ENC_MAX_PAGES; i++)
		kfree(offer->loans[i]);

	switch (error) {
	case -ESTALE:
		/* The thread will ask again. */
		return 0;
	case 0:
	case -EAGAIN:
	case -ENOSPC:
	case -ENOMEM:
	case -EINTR:
		return error;
	default:
		/* There is no such page, or it is not Linux's to lend, like the locked vDSO. */
		return veil_enc_decline(enc, thread);
	}
}
