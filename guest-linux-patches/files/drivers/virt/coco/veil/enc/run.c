// SPDX-License-Identifier: GPL-2.0-only
/* Runs an enclave's thread as the calling task, and serves its needs. */

#include <linux/gfp.h>
#include <linux/hrtimer.h>
#include <linux/rcupdate.h>
#include <linux/resume_user_mode.h>
#include <linux/sched/signal.h>
#include <linux/smp.h>
#include <linux/uaccess.h>

#include <asm/apic.h>
#include <asm/vmpl.h>

#include "internal.h"

/* Another thread can overtake a request or end the enclave, but not again and again. */
#define MOST_REFUSALS	3

/* How long a thread that must leave may stay to release its family's lock. */
#define LONGEST_GRACE	(2 * NSEC_PER_SEC)
#define SHORTEST_SLICE	(100 * NSEC_PER_USEC)

/**
 * struct grace - A thread's stay past the point where it had to leave
 * @overdrawn: it was given frames beyond a limit
 * @since: when it had to leave, or 0
 * @slice: for how long to run it before the next look at its lock, or 0
 */
struct grace {
	bool overdrawn;
	ktime_t since;
	ktime_t slice;
};

static struct veil_gate_slot *gate_slots;

static_assert(VEIL_MAX_CPUS * sizeof(*gate_slots) == PAGE_SIZE);

/* The first enclave does this, so that a VM without any never calls the service. */
int veil_enc_lend_slots(void)
{
	struct veil_enc_call call = { .number = VEIL_ENC_LEND_SLOTS };
	static DEFINE_MUTEX(lock);
	static bool service_is_off;
	unsigned long page;
	int error;

	guard(mutex)(&lock);
	if (gate_slots || service_is_off)
		return gate_slots ? 0 : -ENODEV;

	page = get_zeroed_page(GFP_KERNEL);
	if (!page)
		return -ENOMEM;

	call.request.address = __pa(page);
	error = veil_enc_call_once(&call);
	if (error)
		free_page(page);
	else
		gate_slots = (void *)page;
	service_is_off = error == -ENODEV;
	return error;
}

static void switch_to_gate(struct veil_enclave *enc, struct veil_enc_run *run,
			   struct veil_gate_slot *result)
{
	struct veil_gate_slot *slot = &gate_slots[cpu_physical_id(smp_processor_id())];

	slot->thread = run->thread;
	slot->signal = run->signal;
	slot->argument = run->argument;
	slot->details[0] = enc->handle;
	/* The host may run the gate at any time, so the request must precede its state. */
	smp_store_release(&slot->state, VEIL_STATE_PENDING);

	/* The gate writes the state last. */
	while (smp_load_acquire(&slot->state) != VEIL_STATE_DONE)
		snp_run_vmpl(VEIL_LEVEL_ENCLAVES);

	*result = *slot;
	if (result->exit != VEIL_EXIT_BUSY)
		run->signal = 0;
}

/* Nothing tells Linux when the lock is released, so a timer has the thread leave now and then. */
static void switch_for(ktime_t slice, struct veil_enclave *enc, struct veil_enc_run *run,
		       struct veil_gate_slot *result)
{
	struct hrtimer_sleeper alarm;

	hrtimer_init_sleeper_on_stack(&alarm, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	hrtimer_start(&alarm.timer, slice, HRTIMER_MODE_REL_PINNED_HARD);
	switch_to_gate(enc, run, result);
	hrtimer_cancel(&alarm.timer);
	destroy_hrtimer_on_stack(&alarm.timer);
}

static void enter(struct veil_enclave *enc, struct veil_enc_run *run, ktime_t slice,
		  struct veil_gate_slot *result)
{
	result->exit = VEIL_EXIT_INTERRUPTED;

	local_irq_disable();
	if (!need_resched() && (slice || !signal_pending(current)) && !atomic_read(&enc->forks)) {
		/* As for a KVM guest: the tick that ends this stay counts as user time. */
		current->flags |= PF_VCPU;
		rcu_virt_note_context_switch();
		if (slice)
			switch_for(slice, enc, run, result);
		else
			switch_to_gate(enc, run, result);
	}
	local_irq_enable();
	/* Interrupts arrive one instruction after they are enabled. */
	cpu_relax();
	current->flags &= ~PF_VCPU;

	if (READ_ONCE(enc->spent))
		WRITE_ONCE(enc->spent, 0);
}

static int ask_service(struct veil_enclave *enc, u64 thread)
{
	struct veil_enc_call call = { .number = VEIL_ENC_SERVE, .request.argument = thread };
	LIST_HEAD(evicted);
	int error;

	scoped_guard(mutex, &enc->lock) {
		u64 end;

		error = veil_enc_call(enc, &call);
		end = call.reply.address + call.reply.pages * PAGE_SIZE;
		if (call.reply.pages) {
			veil_enc_forget_loans(enc, call.reply.address, end);
			veil_enc_detach_evicted(enc, call.reply.address, end, &evicted);
		}
	}
	veil_enc_free_evicted(&evicted);
	return error;
}

/* A request may need many donations. If reclaim took each back, it would never be answered. */
static int serve_request(struct veil_enclave *enc, u64 thread)
{
	int error = ask_service(enc, thread);

	if (error != -ENOSPC)
		return error;

	atomic_inc(&enc->growing);
	while (error == -ENOSPC) {
		cond_resched();
		error = fatal_signal_pending(current) ? -EINTR : veil_enc_donate(enc);
		error = error ?: ask_service(enc, thread);
	}
	atomic_dec(&enc->growing);
	return error;
}

static void take_spares(struct veil_enclave *enc, u64 frames)
{
	long count;

	do {
		cond_resched();
		guard(mutex)(&enc->lock);
		count = veil_enc_shrink(enc, frames);
		frames -= count;
	} while (count && frames);
}

/* A need that is not met comes up again when the thread next runs. */
static int serve(struct veil_enclave *enc, u64 thread, struct veil_gate_slot *result)
{
	u64 *details = result->details;

	switch (result->exit) {
	case VEIL_EXIT_NEEDS_FRAMES:
		return veil_enc_donate(enc);
	case VEIL_EXIT_NEEDS_PAGE:
		return veil_enc_restore(enc, details[0]);
	case VEIL_EXIT_NEEDS_LOAN:
		return veil_enc_lend(enc, thread, details[0], details[1], details[2]);
	case VEIL_EXIT_NEEDS_SERVICE:
		return serve_request(enc, thread);
	case VEIL_EXIT_NEEDS_RECALL:
		veil_enc_recall_at(enc, details[0], details[1]);
		return 0;
	case VEIL_EXIT_HAS_SPARES:
		take_spares(enc, details[0]);
		return 0;
	case VEIL_EXIT_BUSY:
		return -EBUSY;
	default:
		return 0;
	}
}

static bool holds_lock(struct veil_enc_run *run)
{
	u32 word;

	return run->busy && !get_user(word, (u32 __user *)u64_to_user_ptr(run->busy)) && word;
}

/* Return: why the thread must leave now, or 0. */
static int must_leave(struct veil_enc_run *run, struct grace *grace)
{
	int reason = signal_pending(current) ? -EINTR : grace->overdrawn ? -ENOMEM : 0;
	ktime_t stayed;

	if (!reason || !holds_lock(run)) {
		grace->since = 0;
		grace->slice = 0;
		return reason;
	}
	grace->since = grace->since ?: ktime_get();
	stayed = ktime_get() - grace->since;
	/* Slices grow, in case entering takes up all of a short one. */
	grace->slice = SHORTEST_SLICE + stayed / 8;
	return stayed < LONGEST_GRACE ? 0 : reason;
}

static int step(struct veil_enclave *enc, struct veil_enc_run *run, struct grace *grace,
		struct veil_gate_slot *result)
{
	int error;

	/* Timers on CPU time, and memory.high, act on the way to user mode. */
	if (test_thread_flag(TIF_NOTIFY_RESUME))
		resume_user_mode_work(NULL);
	cond_resched();

	if (wait_event_killable(enc->forks_done, !atomic_read(&enc->forks)) ||
	    down_read_killable(&enc->activity))
		return -EINTR;

	enter(enc, run, grace->slice, result);
	error = veil_enc_make_room(enc, serve(enc, run->thread, result));
	up_read(&enc->activity);

	if (error == -ENOMEM && holds_lock(run)) {
		grace->overdrawn = true;
		error = veil_enc_overdraw(enc);
	}
	return error;
}

/**
 * veil_enc_run() - Run a thread until it needs its process
 * @enc: the enclave, which the calling process owns
 * @run: names the thread and gets its exit; its signal is cleared if passed on
 * @copy: receives the new enclave, if the exit is VEIL_EXIT_FORKED
 *
 * Return: 0 or an error, after which the thread can be run again.
 */
int veil_enc_run(struct veil_enclave *enc, struct veil_enc_run *run, struct veil_enclave **copy)
{
	struct veil_gate_slot result;
	unsigned int refusals = 0;
	struct grace grace = {};
	int error;

	for (;;) {
		error = must_leave(run, &grace);
		if (error)
			return error;

		error = step(enc, run, &grace, &result);
		/* A killed task cannot wait for anything, so it polls. */
		if (error == -EINTR && signal_pending(current) && holds_lock(run)) {
			schedule_timeout_uninterruptible(1);
			continue;
		}

		if (!error && result.exit == VEIL_EXIT_NEEDS_FORK) {
			*copy = veil_enc_fork(enc, run->thread, result.details, &run->value);
			if (!IS_ERR_OR_NULL(*copy)) {
				run->exit = VEIL_EXIT_FORKED;
				return 0;
			}
			error = PTR_ERR(*copy);
		}

		if (error == -EINVAL || error == -EACCES) {
			if (++refusals > MOST_REFUSALS)
				return -EIO;
		} else if (error) {
			return error;
		} else if (result.exit == VEIL_EXIT_YIELDED || result.exit == VEIL_EXIT_ENDED) {
			run->exit = result.exit;
			run->value = result.details[0];
			return 0;
		} else if (result.exit != VEIL_EXIT_INTERRUPTED) {
			refusals = 0;
		}
	}
}
