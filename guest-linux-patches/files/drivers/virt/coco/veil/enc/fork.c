// SPDX-License-Identifier: GPL-2.0-only
/* Copies an enclave for a thread that asks to fork. */

#include <linux/sched/signal.h>
#include <linux/smp.h>

#include "internal.h"

static void do_nothing(void *unused)
{
}

/* Returns with enc->activity held exclusively. Other threads wait until resume_others(). */
static int stop_others(struct veil_enclave *enc)
{
	atomic_inc(&enc->forks);
	/* A thread either sees that count, or is in the gate, which any interrupt makes it leave. */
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
			return 0;
		}
		error = fatal_signal_pending(current) ? -EINTR : veil_enc_make_room(copy, error);
		cond_resched();
	} while (!error);
	return error;
}

static struct veil_enclave *make_copy(struct veil_enclave *enc, u64 thread, u64 *new_thread)
{
	struct veil_enclave *copy = veil_enc_create(enc->flags, enc);
	int error;

	if (IS_ERR(copy))
		return copy;

	copy->limit = enc->limit;
	copy->limited = enc->limited;
	scoped_guard(mutex, &enc->lock) {
		enc->evictable = false;
		veil_enc_recall(enc, 0, TASK_SIZE_MAX);
	}

	error = veil_enc_share_evicted(enc, copy) ?: copy_memory(enc, copy, thread, new_thread);
	if (error) {
		/* The service lets go of the copy when it gives the fork up. */
		veil_enc_decline(enc, thread);
		veil_enc_close(copy);
	} else {
		copy->started = true;
		scoped_guard(mutex, &copy->lock)
			copy->evictable = true;
		WRITE_ONCE(copy->spent, 0);
	}

	scoped_guard(mutex, &enc->lock)
		enc->evictable = true;
	return error ? NULL : copy;
}

/**
 * veil_enc_fork() - Answer a thread's request to fork
 * @enc: the enclave, with nothing held
 * @thread: the thread that asks
 * @new_thread: receives the copy's thread
 *
 * The calling process pays for the copy until another one runs it.
 *
 * Return: the copy, NULL if the thread was told that there is none, or an error.
 */
struct veil_enclave *veil_enc_fork(struct veil_enclave *enc, u64 thread, u64 *new_thread)
{
	struct veil_enclave *copy = ERR_PTR(-EINTR);

	if (!stop_others(enc)) {
		copy = make_copy(enc, thread, new_thread);
		if (IS_ERR(copy))
			copy = ERR_PTR(veil_enc_decline(enc, thread));
		up_write(&enc->activity);
	}
	resume_others(enc);
	return copy;
}
