// SPDX-License-Identifier: GPL-2.0-only
/*
 * Lets tests/hostile-kernel make the kernel's calls, from all CPUs at once.
 *
 * A mapping of /proc/conduit shows 4 MiB of Linux's own RAM. An ioctl names a
 * level, and the offset there of a message, which its answer replaces:
 *
 *	0	RAX, RCX, RDX and R8 of an SVSM call
 *	1	a block's header, whose reply_size says how much to send, and payload
 *	2	a slot of the gate
 *	3	a word, for the physical address of the RAM
 */
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/sizes.h>

#include "switches.h"

#define RAM_SIZE	SZ_4M
#define MESSAGE_SIZE	SZ_16K
/* Keeps clear of the numbers that the kernel answers itself. */
#define LEVEL_0		0x5600

/* The addresses of what the kernel does not export. */
static unsigned long begin, end, slots;
module_param(begin, ulong, 0);
module_param(end, ulong, 0);
module_param(slots, ulong, 0);

static void *ram;

static void call_monitor(u64 *regs)
{
	struct svsm_ca *area = calling_area();
	bool moves = regs[0] == SVSM_CORE_CALL(SVSM_CORE_REMAP_CA);
	u64 place = regs[1];

	svsm_call(area, regs);
	/* Linux goes on using its own calling area. */
	for (bool moved = moves && !regs[0]; moved;) {
		u64 back[4] = { SVSM_CORE_CALL(SVSM_CORE_REMAP_CA), __pa(area) };

		svsm_call(__va(place), back);
		moved = back[0];
	}
}

static void call_service(struct veil_block_header *message)
{
	unsigned long flags;
	void *payload = ((void *(*)(unsigned long *))begin)(&flags);
	struct veil_block_header *header = PTR_ALIGN_DOWN(payload, PAGE_SIZE);
	struct veil_block_header saved = *header;
	size_t room = MESSAGE_SIZE - sizeof(*header);

	memcpy(payload, message + 1, min_t(size_t, message->reply_size, room));
	*header = *message;
	block_call(header);
	*message = *header;
	memcpy(message + 1, payload, min_t(size_t, header->reply_size, room));
	*header = saved;
	((void (*)(unsigned long))end)(flags);
}

static void call_gate(struct veil_gate_slot *message)
{
	struct veil_gate_slot *slot = *(struct veil_gate_slot **)slots + smp_processor_id();

	*slot = *message;
	gate_call(slot);
	*message = *slot;
}

static long conduit_ioctl(struct file *file, unsigned int level, unsigned long offset)
{
	if (offset > RAM_SIZE - MESSAGE_SIZE)
		return -EINVAL;

	guard(irqsave)();
	switch (level - LEVEL_0) {
	case 0:
		call_monitor(ram + offset);
		return 0;
	case 1:
		call_service(ram + offset);
		return 0;
	case 2:
		call_gate(ram + offset);
		return 0;
	case 3:
		*(u64 *)(ram + offset) = __pa(ram);
		return 0;
	default:
		return -ENOTTY;
	}
}

static int conduit_mmap(struct file *file, struct vm_area_struct *vma)
{
	return remap_pfn_range(vma, vma->vm_start, PHYS_PFN(__pa(ram)),
			       min(vma->vm_end - vma->vm_start, RAM_SIZE), vma->vm_page_prot);
}

static const struct proc_ops conduit_ops = {
	.proc_ioctl	= conduit_ioctl,
	.proc_mmap	= conduit_mmap,
};

/* There is no exit: a failed run may leave the pages in a state that Linux must never touch. */
static int __init conduit_init(void)
{
	ram = (void *)__get_free_pages(GFP_KERNEL | __GFP_ZERO, get_order(RAM_SIZE));
	if (!ram)
		return -ENOMEM;

	return proc_create("conduit", 0600, NULL, &conduit_ops) ? 0 : -ENOMEM;
}
module_init(conduit_init);

MODULE_DESCRIPTION("Unchecked calls to Veil's levels, for its tests");
MODULE_LICENSE("GPL");
