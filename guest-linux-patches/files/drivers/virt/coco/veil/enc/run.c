// SPDX-License-Identifier: GPL-2.0-only
/* Runs an enclave's thread as the calling task, and serves its needs. */

#include <linux/gfp.h>
#include <linux/rcupdate.h>
#include <linux/resume_user_mode.h>
#include <linux/sched/signal.h>
#include <linux/smp.h>

#include <asm/apic.h>
#include <asm/vmpl.h>

#include "internal.h"

/* Another thread can overtake a request or end the enclave, but not again and again. */
#define MOST_REFUSALS	3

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

static void enter(struct veil_enclave *enc, struct veil_enc_run *run, struct veil_gate_slot *result)
{
	result->exit = VEIL_EXIT_INTERRUPTED;

	local_irq_disable();
	if (!need_resched() && !signal_pending(current) && !atomic_read(&enc->forks)) {
		/* As for a KVM guest: the tick that ends this stay counts as user time. */
		current->flags |= PF_VCPU;
		rcu_virt_note_context_switch();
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
		error = veil_enc_make_room(enc, error) ?: ask_service(enc, thread);
	}
	atomic_dec(&enc->growing);
	return error;
}

/* A need that is not met comes up again when the thread next runs. */
static int serve(struct veil_enclave *enc, u64 thread, struct veil_gate_slot *result)
{
	u64 *details = result->details;

	switch (result->exit) {
	case VEIL_EXIT_NEEDS_FRAMES:
		return veil_enc_donate(enc, 0);
	case VEIL_EXIT_NEEDS_PAGE:
		return veil_enc_restore(enc, details[0]);
	case VEIL_EXIT_NEEDS_LOAN:
		return veil_enc_lend(enc, thread, details[0], details[1], details[2]);
	case VEIL_EXIT_NEEDS_SERVICE:
		return serve_request(enc, thread);
	case VEIL_EXIT_BUSY:
		return -EBUSY;
	default:
		return 0;
	}
}

static int step(struct veil_enclave *enc, struct veil_enc_run *run, struct veil_gate_slot *result)
{
	int error;

	/* Timers on CPU time, and memory.high, act on the way to user mode. */
	if (test_thread_flag(TIF_NOTIFY_RESUME))
		resume_user_mode_work(NULL);
	cond_resched();

	if (signal_pending(current) ||
	    wait_event_killable(enc->forks_done, !atomic_read(&enc->forks)) ||
	    down_read_killable(&enc->activity))
		return -EINTR;

	enter(enc, run, result);
	error = veil_enc_make_room(enc, serve(enc, run->thread, result));
	up_read(&enc->activity);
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
	int error;

	for (;;) {
		error = step(enc, run, &result);

		if (!error && result.exit == VEIL_EXIT_NEEDS_FORK) {
			*copy = veil_enc_fork(enc, run->thread, &run->value);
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
