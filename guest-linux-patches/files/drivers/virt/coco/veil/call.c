// SPDX-License-Identifier: GPL-2.0-only
/*
 * Finds Veil, lends it one block of memory for each CPU, and calls its
 * services through those blocks.
 */

#define pr_fmt(fmt) "veil: " fmt

#include <linux/cache.h>
#include <linux/cpumask.h>
#include <linux/cred.h>
#include <linux/gfp.h>
#include <linux/init.h>
#include <linux/irqflags.h>
#include <linux/mm.h>
#include <linux/percpu.h>
#include <linux/sched.h>
#include <linux/smp.h>
#include <linux/time64.h>
#include <linux/veil.h>

#include <asm/apic.h>
#include <asm/sev.h>
#include <asm/tsc.h>
#include <asm/vmpl.h>

/* How long to leave the poller to a request that it has already taken. */
#define VEIL_POLLER_WORK_US	10000

struct veil_block {
	struct veil_block_header header;
	u8 payload[VEIL_MAX_PAYLOAD];
};

static_assert(sizeof(struct veil_block) == VEIL_BLOCK_SIZE);

static DEFINE_PER_CPU_READ_MOSTLY(struct veil_block *, veil_block);
static DEFINE_PER_CPU(bool, veil_block_taken);

static bool present __ro_after_init;
static u32 poller_apic_id __ro_after_init;

/**
 * veil_present() - Tell whether Linux runs under Veil
 *
 * Return: the answer, which is final once the core initcalls have run.
 */
bool veil_present(void)
{
	return present;
}

/**
 * veil_call_begin() - Turn interrupts off and take this CPU's block
 * @flags: receives the interrupt state, for veil_call_end()
 *
 * The block keeps nothing from one holder to the next.
 *
 * Return: room for VEIL_MAX_PAYLOAD bytes of request. NULL, with interrupts as
 * they were, if there is no Veil or if an NMI has interrupted the holder.
 */
void *veil_call_begin(unsigned long *flags)
{
	if (!present)
		return NULL;

	local_irq_save(*flags);
	if (this_cpu_xchg(veil_block_taken, true)) {
		local_irq_restore(*flags);
		return NULL;
	}
	barrier();
	return __this_cpu_read(veil_block)->payload;
}

/**
 * veil_call_end() - Give this CPU's block back
 * @flags: from veil_call_begin()
 */
void veil_call_end(unsigned long flags)
{
	barrier();
	this_cpu_write(veil_block_taken, false);
	local_irq_restore(flags);
}

static struct veil_block_header *held_header(void)
{
	lockdep_assert_irqs_disabled();
	return &__this_cpu_read(veil_block)->header;
}

static bool answered(struct veil_block_header *header)
{
	/* VMPL1 writes the state last, after the reply. */
	return smp_load_acquire(&header->state) == VEIL_STATE_DONE;
}

/* What comes through the channel is the owner's doing, and not the relay's. */
static bool is_caused_by_process(u32 service, u32 call)
{
	return in_task() && current->mm &&
	       !(service == VEIL_SERVICE_HOST && call == VEIL_HOST_CHANNEL);
}

/**
 * veil_call_post() - Offer the request in the held block to VMPL1
 * @service: a VEIL_SERVICE_ number
 * @call: one of that service's calls
 * @request_size: how much of the payload is the request
 *
 * The payload is then VMPL1's until veil_call_finish().
 */
void veil_call_post(u32 service, u32 call, u32 request_size)
{
	struct veil_block_header *header = held_header();

	header->version = VEIL_PROTOCOL_VERSION;
	header->service = service;
	header->call = call;
	header->request_size = request_size;
	header->uid = from_kuid(&init_user_ns, veil_current_user());
	header->pid = is_caused_by_process(service, call) ? task_tgid_nr(current) : 0;
	/*
	 * A full barrier on both sides. The request precedes its state, and a
	 * poller that is falling asleep either sees the state or is seen asleep.
	 */
	xchg(&header->state, VEIL_STATE_PENDING);
}

/**
 * veil_call_spin() - Give the polling vCPU time to answer a posted request
 * @microseconds: the longest wait
 *
 * Wakes the poller if it sleeps, and returns at once if there is none.
 */
void veil_call_spin(u32 microseconds)
{
	struct veil_block_header *header = held_header();
	u64 cycles = (u64)microseconds * tsc_khz / USEC_PER_MSEC;
	u8 poller = READ_ONCE(header->poller);
	u64 start;

	if (poller == VEIL_POLLER_NONE)
		return;

	if (poller == VEIL_POLLER_ASLEEP) {
		/* An x2APIC write could otherwise overtake the request. */
		weak_wrmsr_fence();
		apic_wait_icr_idle();
		apic_icr_write(APIC_DM_NMI | APIC_DEST_PHYSICAL, poller_apic_id);
	}

	start = rdtsc();
	while (!answered(header) && rdtsc() - start < cycles)
		cpu_relax();
}

/**
 * veil_call_finish() - Switch to VMPL1 until the posted request has an answer
 * @reply_size: unless NULL, receives how much of the payload is now the reply
 *
 * This returns only with an answer. If the host could make it give up, the
 * host could choose which audit records are lost.
 *
 * Return: a VEIL_STATUS_ code.
 */
u32 veil_call_finish(u32 *reply_size)
{
	struct veil_block_header *header = held_header();

	while (!answered(header)) {
		snp_run_vmpl(VEIL_LEVEL_SERVICES);
		if (!answered(header))
			veil_call_spin(VEIL_POLLER_WORK_US);
	}

	if (reply_size)
		*reply_size = min_t(u32, header->reply_size, VEIL_MAX_PAYLOAD);
	return header->status;
}

static bool __init monitor_is_veil(void)
{
	struct svsm_call call = {
		.rax = SVSM_CORE_CALL(VEIL_SVSM_QUERY_PROTOCOL),
		.rcx = (u64)VEIL_PROTOCOL << 32 | VEIL_PROTOCOL_VERSION,
	};

	if (!snp_vmpl)
		return false;

	/* The host can make a call fail, and must not turn Veil off that way. */
	if (snp_issue_svsm_call(&call))
		panic("veil: the monitor did not answer a query (%#llx)", call.rax_out);

	return call.rcx_out != 0;
}

static void __init lend_block(unsigned int cpu)
{
	struct veil_block *block = alloc_pages_exact(sizeof(*block), GFP_KERNEL | __GFP_ZERO);
	struct svsm_call call = {
		.rax = (u64)VEIL_PROTOCOL << 32 | VEIL_LEND_BLOCK,
		.rcx = __pa(block),
		.rdx = VEIL_LEVEL_SERVICES,
		.r8 = cpu_physical_id(cpu),
	};

	if (!block)
		panic("veil: no memory for the block of CPU %u", cpu);
	if (snp_issue_svsm_call(&call))
		panic("veil: the monitor refused the block of CPU %u (%#llx)", cpu, call.rax_out);

	per_cpu(veil_block, cpu) = block;
}

static int __init veil_init(void)
{
	unsigned int cpu;

	if (!monitor_is_veil())
		return 0;

	/* The loader describes no empty sockets, so no other CPU can appear. */
	for_each_present_cpu(cpu)
		lend_block(cpu);

	/* APIC IDs count up from zero, and a poller's is the first that Linux lacks. */
	poller_apic_id = num_present_cpus();
	present = true;
	pr_info("services at VMPL%u, protocol version %u\n",
		VEIL_LEVEL_SERVICES, VEIL_PROTOCOL_VERSION);
	return 0;
}
/* Audit makes its first record in a postcore initcall. */
core_initcall(veil_init);
