/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _VEIL_ENC_INTERNAL_H
#define _VEIL_ENC_INTERNAL_H

#include <linux/cleanup.h>
#include <linux/kref.h>
#include <linux/list.h>
#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/mutex.h>
#include <linux/rbtree.h>
#include <linux/rwsem.h>
#include <linux/veil.h>
#include <linux/wait.h>
#include <uapi/linux/veil_enc.h>

/* An enclave's record and its top page table. */
#define VEIL_ENC_FIRST_FRAMES	2

/* By how many frames a thread that holds its family's lock may exceed any limit. */
#define VEIL_ENC_OVERDRAFT	256

/* Bits in veil_enclave.spent: reclaim found nothing there, and no thread has run since. */
enum {
	VEIL_ENC_POOL_SPENT,
	VEIL_ENC_PAGES_SPENT,
};

/**
 * struct veil_enclave - Linux's side of an enclave
 * @references: one for the file, and one for each reclaimer at work
 * @flags: the VEIL_ENC_FLAG_ bits
 * @activity: shared to run a thread and serve its needs; exclusive to build,
 *	adopt or fork. Reclaim never takes it.
 * @forks: how many threads hold @activity for a fork, or are about to
 * @forks_done: where other threads wait for those
 * @added_end: the end of the last range that was added
 * @started: it has a thread
 * @limited: @limit is the process's choice
 * @limit: on loans and on memory
 * @owner: the address space that runs it, once there is one
 * @notifier: watches all of @owner
 * @lock: held for each call to the service, so that the records below agree
 *	with the service's. Reclaim and @notifier take it, so its holder never
 *	waits for memory or for a folio.
 * @handle: the service's name for it, or 0 once it is destroyed
 * @evictable: it is complete, and no fork is reading it
 * @list: a page for the list in a request or a reply
 * @loans: by the enclave's address
 * @loans_by_source: by the process's address
 * @evicted: the evicted pages, by address
 * @next_restore: where the last read-ahead ended
 * @restore_run: how long it was
 * @growing: how many tasks are filling the pool, which reclaim then spares
 * @spent: the _SPENT bits
 * @node: in the list of all enclaves. It and the rest are account.c's.
 * @family: a ring of the forks that may share frames
 * @payer: the address space whose counters include @frames and @swapped
 * @memcg: the control group that paid for the last frames
 * @account: for the frames that it is given, or NULL once it is destroyed
 * @accounts: that one, and those that it has inherited
 * @original: its nearest living ancestor, if any
 * @copies: those of which it is the @original
 * @sibling: in the @copies of @original
 * @borrowed: how many frames it took from the pool of @original
 * @shared: how many pages it began to share with @original
 * @frames: the sum of @accounts
 * @swapped: the number of evicted pages
 */
struct veil_enclave {
	struct kref references;
	u64 flags;

	struct rw_semaphore activity;
	atomic_t forks;
	wait_queue_head_t forks_done;
	u64 added_end;
	bool started;
	bool limited;
	struct veil_enc_limit limit;
	struct mm_struct *owner;
	struct mmu_interval_notifier notifier;

	struct mutex lock; /* See above. */
	u64 handle;
	bool evictable;
	void *list;
	struct rb_root loans;
	struct rb_root loans_by_source;
	struct rb_root evicted;
	u64 next_restore;
	unsigned int restore_run;

	atomic_t growing;
	unsigned long spent;

	struct list_head node;
	struct list_head family;
	struct mm_struct *payer;
	struct mem_cgroup *memcg;
	struct veil_enc_account *account;
	struct list_head accounts;
	struct veil_enclave *original;
	struct list_head copies;
	struct list_head sibling;
	long borrowed;
	long shared;
	long frames;
	long swapped;
};

/**
 * struct veil_enc_call - One call to the service
 * @number: a VEIL_ENC_ call
 * @request: its fixed part, but for the enclave's handle
 * @list: the request's list, and then the reply's; NULL for the enclave's own
 * @size: how many bytes the request's list has
 * @capacity: the room for the reply's list
 * @reply: the fixed part of the reply
 * @reply_size: how many bytes the reply's list has, even if they did not fit
 */
struct veil_enc_call {
	u32 number;
	struct veil_enc_request request;
	void *list;
	size_t size;
	size_t capacity;
	struct veil_enc_reply reply;
	size_t reply_size;
};

/* The lowest node of a tree whose key, in @member of its @type, is at least @key. */
#define veil_enc_first_from(root, type, link, member, key) ({		\
	struct rb_node *__node = (root)->rb_node;			\
	type *__found = NULL;						\
									\
	while (__node) {						\
		if (rb_entry(__node, type, link)->member >= (key)) {	\
			__found = rb_entry(__node, type, link);		\
			__node = __node->rb_left;			\
		} else {						\
			__node = __node->rb_right;			\
		}							\
	}								\
	__found;							\
})

/* account.c */
int veil_enc_enlist(struct veil_enclave *enc, struct veil_enclave *parent);
void veil_enc_delist(struct veil_enclave *enc);
void veil_enc_bill_current(struct veil_enclave *enc);
bool veil_enc_find_orphans(bool *unowned);
void veil_enc_bill_if_orphan(struct veil_enclave *enc, struct mm_struct *mm);
void veil_enc_note_memcg(struct veil_enclave *enc);
struct veil_enclave *veil_enc_get_original(struct veil_enclave *enc);
void veil_enc_bill_frames(struct veil_enclave *enc, struct list_head *frames);
void veil_enc_refund_frame(struct page *frame);
void veil_enc_count_swapped(struct veil_enclave *enc, long pages);
long veil_enc_allowance(struct veil_enclave *enc);
unsigned long veil_enc_count_reclaimable(struct mem_cgroup *memcg, unsigned long wanted);
struct veil_enclave *veil_enc_next_reclaimable(struct mem_cgroup *memcg, unsigned long wanted);

/* call.c */
int veil_enc_call_once(struct veil_enc_call *call);
int veil_enc_call(struct veil_enclave *enc, struct veil_enc_call *call);
int veil_enc_insist(struct veil_enclave *enc, struct veil_enc_call *call);
int veil_enc_decline(struct veil_enclave *enc, u64 thread);

/* enclave.c */
struct veil_enclave *veil_enc_create(u64 flags, struct veil_enclave *parent, u64 frames);
int veil_enc_add(struct veil_enclave *enc, struct veil_enc_add *add);
int veil_enc_start(struct veil_enclave *enc, struct veil_enc_start *start);
int veil_enc_adopt(struct veil_enclave *enc);
void veil_enc_close(struct veil_enclave *enc);
void veil_enc_put(struct veil_enclave *enc);

/* evict.c */
long veil_enc_evict(struct veil_enclave *enc, unsigned int pages, bool *wrapped);
int veil_enc_restore(struct veil_enclave *enc, u64 address);
void veil_enc_detach_evicted(struct veil_enclave *enc, u64 start, u64 end, struct list_head *out);
void veil_enc_free_evicted(struct list_head *detached);
int veil_enc_share_evicted(struct veil_enclave *enc, struct veil_enclave *copy);

/* fork.c */
struct veil_enclave *veil_enc_fork(struct veil_enclave *enc, u64 thread, const u64 *details,
				   u64 *new_thread);

/* frames.c */
int veil_enc_alloc_frames(struct veil_enclave *enc, struct list_head *frames, unsigned int least,
			  unsigned int most);
int veil_enc_hide_frames(struct list_head *frames);
void veil_enc_free_frames(struct list_head *frames);
struct page *veil_enc_reveal_frame(u64 frame);
size_t veil_enc_list_frames(u64 *list, struct list_head *frames);
long veil_enc_take_back(struct veil_enc_call *call);
long veil_enc_shrink(struct veil_enclave *enc, unsigned long most);
long veil_enc_usual_pool(struct veil_enclave *enc);
int veil_enc_donate(struct veil_enclave *enc);
int veil_enc_donate_up_to(struct veil_enclave *enc, long most);
int veil_enc_donate_in_reclaim(struct veil_enclave *enc, unsigned int most);
int veil_enc_overdraw(struct veil_enclave *enc);
int veil_enc_make_room(struct veil_enclave *enc, int error);

/* loan.c */
int veil_enc_lend(struct veil_enclave *enc, u64 thread, u64 address, u64 source, bool write);
void veil_enc_recall(struct veil_enclave *enc, unsigned long start, unsigned long end);
void veil_enc_recall_at(struct veil_enclave *enc, u64 start, u64 end);
void veil_enc_forget_loans(struct veil_enclave *enc, u64 start, u64 end);

/* orphan.c */
void veil_enc_watch_for_orphans(void);

/* reclaim.c */
void veil_enc_offer_to_reclaim(struct mem_cgroup *memcg);

/* run.c */
int veil_enc_lend_slots(void);
int veil_enc_run(struct veil_enclave *enc, struct veil_enc_run *run, struct veil_enclave **copy);

#endif /* _VEIL_ENC_INTERNAL_H */
