// SPDX-License-Identifier: GPL-2.0-only
/* Copies an enclave for a thread that asks to fork. */

#include <linux/sched/signal.h>
#include <linux/smp.h>

#include "internal.h"

/* Besides its page tables, a copy needs a thread and the first pages that it writes. */
#define FIRST_NEEDS	(VEIL_ENC_FIRST_FRAMES + 24)

static void do_nothing(void *unused)
{
}

/* Returns with enc->activity held exclusively. Other threads wait until resume_others(). */
static int stop_others(struct veil_enclave *enc)
{
	atomic_inc(&enc->forks);
	/* A thread sees that count, or is in the gate, which any interrupt makes it leave. */
	smp_mb__after_atomic();
	on_each_cpu_mask(mm_cpumask(enc->owner), do_nothing, NULL, false);
	return down_write_killable(&enc->activity);
}

static void resume_others(struct veil_enclave *enc)
{
	if (atomic_dec_and_test(&enc->forks))
		wake_up_all(&enc->forks_done);
}

static int copy_memory(struct veil_enclave *enc, struct veil_enclave *copy, u64 thread,
		       u64 *new_thread)
{
	struct veil_enc_call call = {
		.number = VEIL_ENC_FORK,
		.request = { .address = copy->handle, .argument = thread },
	};
	int error;

	do {
		scoped_guard(mutex, &enc->lock)
			error = veil_enc_call(enc, &call);
		if (!error && !call.reply.incomplete) {
			*new_thread = call.reply.thread;
			WRITE_ONCE(copy->shared, call.reply.pages);
			return 0;
		}
		error = fatal_signal_pending(current) ? -EINTR : veil_enc_make_room(copy, error);
		cond_resched();
	} while (!error);
	return error;
}

/* Nothing can be evicted while the service copies, so the copy's frames come first. */
static int reserve_frames(struct veil_enclave *copy, long wanted)
{
	long lacking;

	while ((lacking = wanted - copy->borrowed - READ_ONCE(copy->frames)) > 0) {
		if (fatal_signal_pending(current))
			return -EINTR;
		/* It may still have enough. */
		if (veil_enc_donate_up_to(copy, lacking))
			break;
		cond_resched();
	}
	return 0;
}

static void set_evictable(struct veil_enclave *enc, bool evictable)
{
	guard(mutex)(&enc->lock);
	enc->evictable = evictable;
}

static int fill_copy(struct veil_enclave *enc, struct veil_enclave *copy, u64 thread, u64 frames,
		     u64 *new_thread)
{
	int error;

	copy->limit = enc->limit;
	copy->limited = enc->limited;
	error = reserve_frames(copy, frames);
	if (error)
		return error;

	set_evictable(enc, false);
	scoped_guard(mutex, &enc->lock)
		veil_enc_recall(enc, 0, TASK_SIZE_MAX);
	error = veil_enc_share_evicted(enc, copy) ?: copy_memory(enc, copy, thread, new_thread);
	set_evictable(enc, true);
	if (error)
		return error;

	copy->started = true;
	set_evictable(copy, true);
	WRITE_ONCE(copy->spent, 0);
	return 0;
}

static struct veil_enclave *copy_or_decline(struct veil_enclave *enc, u64 thread,
					    const u64 *details, u64 *new_thread)
{
	struct veil_enc_call call = { .number = VEIL_ENC_DECLINE, .request.argument = thread };
	u64 frames = details[0] + FIRST_NEEDS;
	/* A sandbox pays for all that it has. */
	u64 pool = enc->flags & VEIL_ENC_FLAG_VAULT ? 0 : min(details[1], VEIL_ENC_MAX_FRAMES);
	struct veil_enclave *copy = veil_enc_create(enc->flags, enc, min(frames, pool));

	if (!IS_ERR(copy)) {
		if (!fill_copy(enc, copy, thread, frames, new_thread))
			return copy;
		veil_enc_close(copy);
	}

	/* Only this lets the original's threads in again. */
	guard(mutex)(&enc->lock);
	return ERR_PTR(veil_enc_insist(enc, &call));
}

/**
 * veil_enc_fork() - Answer a thread's request to fork
 * @enc: the enclave, with nothing held
 * @thread: the thread that asks
 * @details: those of its exit
 * @new_thread: receives the copy's thread
 *
 * The calling process pays for the copy until another one runs it.
 *
 * Return: the copy, NULL if the thread was told that there is none, or an error.
 */
struct veil_enclave *veil_enc_fork(struct veil_enclave *enc, u64 thread, const u64 *details,
				   u64 *new_thread)
{
	struct veil_enclave *copy = ERR_PTR(-EINTR);

	if (!stop_others(enc)) {
		copy = copy_or_decline(enc, thread, details, new_thread);
		up_write(&enc->activity);
	}
	resume_others(enc);
	return copy;
}
