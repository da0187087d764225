/* SPDX-License-Identifier: GPL-2.0-only */
/* Calls to the other levels, with none of the kernel's own checks. Interrupts must be off. */
#include <linux/veil.h>
#include <uapi/linux/veil_enc.h>
#include <asm/sev.h>

static inline u64 msr_request(u64 request)
{
	u64 saved = __rdmsr(MSR_AMD64_SEV_ES_GHCB);
	u64 reply;

	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, request);
	asm volatile("rep; vmmcall" : : : "memory");
	reply = __rdmsr(MSR_AMD64_SEV_ES_GHCB);
	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, saved);
	return reply;
}

static inline struct svsm_ca *calling_area(void)
{
	return __va(__rdmsr(MSR_SVSM_CAA));
}

/* The registers are RAX, RCX, RDX and R8. */
static inline void svsm_call(struct svsm_ca *area, u64 *regs)
{
	register u64 r8 asm("r8");
	u64 saved = __rdmsr(MSR_AMD64_SEV_ES_GHCB);

	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, GHCB_MSR_VMPL_REQ_LEVEL(0));
	area->call_pending = 1;
	r8 = regs[3];
	asm volatile("rep; vmmcall"
		     : "+a" (regs[0]), "+c" (regs[1]), "+d" (regs[2]), "+r" (r8)
		     : : "memory");
	regs[3] = r8;
	area->call_pending = 0;
	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, saved);
}

static inline void block_call(struct veil_block_header *header)
{
	WRITE_ONCE(header->state, VEIL_STATE_PENDING);
	while (READ_ONCE(header->state) != VEIL_STATE_DONE)
		msr_request(GHCB_MSR_VMPL_REQ_LEVEL(1));
}

static inline void gate_call(struct veil_gate_slot *slot)
{
	WRITE_ONCE(slot->state, VEIL_STATE_PENDING);
	while (READ_ONCE(slot->state) != VEIL_STATE_DONE)
		msr_request(GHCB_MSR_VMPL_REQ_LEVEL(VEIL_LEVEL_ENCLAVES));
}
