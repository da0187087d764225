// SPDX-License-Identifier: GPL-2.0-only
/* Has kci take the steps of text_poke_bp_batch() at the sites that Linux cannot write. */

#define pr_fmt(fmt) "veil: " fmt

#include <linux/memory.h>
#include <linux/mm.h>
#include <linux/static_call.h>
#include <linux/unaligned.h>
#include <linux/veil.h>

#include <asm/sections.h>

#include "internal.h"

/* Guarded by text_mutex. */
static struct veil_kci_patch batch[VEIL_KCI_MAX_PATCHES];
static size_t batch_size;

/**
 * veil_kci_protects() - Tell whether a write to text would stop the VM
 * @address: where the write would go
 *
 * Context: the answer holds for as long as the caller holds text_mutex.
 * Return: true if only the service can write there.
 */
bool veil_kci_protects(const void *address)
{
	if (!veil_kci_locked())
		return false;

	return memory_contains(_text, __end_rodata, (void *)address, 1) ||
	       kci_module_protects((unsigned long)address);
}

/**
 * kci_branch_target() - Find where an instruction for a patch site leads
 * @site: the site
 * @code: the instruction; of a conditional jump, all but the first byte
 * @size: the size of the site
 *
 * Return: the address, or 0 for a NOP or a return.
 */
unsigned long kci_branch_target(const void *site, const u8 *code, size_t size)
{
	unsigned long end = (unsigned long)site + size;

	switch (code[0]) {
	case JMP8_INSN_OPCODE:
		return end + (s8)code[1];
	case CALL_INSN_OPCODE:
	case JMP32_INSN_OPCODE:
	case 0x80 ... 0x8f:
		return end + (s32)get_unaligned_le32(code + 1);
	case 0x2e:
		/* The prefix of the XOR that stands for this call. */
		return (unsigned long)__static_call_return0;
	default:
		return 0;
	}
}

/* Adds a site to the batch, if kci protects it. The arguments are kci_branch_target()'s. */
void veil_kci_patch_add(const void *site, const u8 *code, size_t size)
{
	lockdep_assert_held(&text_mutex);
	if (!veil_kci_protects(site) || WARN_ON_ONCE(batch_size == ARRAY_SIZE(batch)))
		return;

	batch[batch_size].address = (unsigned long)site;
	batch[batch_size++].target = kci_branch_target(site, code, size);
}

/* The last step empties the batch. So does a refusal, which only the first can meet. */
void veil_kci_patch_step(u64 step)
{
	size_t size = batch_size * sizeof(*batch);
	unsigned long flags;
	u64 *request;
	u32 status;

	lockdep_assert_held(&text_mutex);
	request = batch_size ? veil_call_begin(&flags) : NULL;
	if (!request)
		return;

	request[0] = step;
	memcpy(request + 1, batch, size);
	status = veil_call(VEIL_SERVICE_KCI, VEIL_KCI_PATCH, sizeof(step) + size, NULL);
	veil_call_end(flags);

	if (status != VEIL_STATUS_OK)
		pr_err("kci refused to patch %pS: the site or its target is not listed\n",
		       (void *)batch[0].address);
	if (status != VEIL_STATUS_OK || step == VEIL_KCI_PATCH_FINISH)
		batch_size = 0;
}
