/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _VEIL_KCI_INTERNAL_H
#define _VEIL_KCI_INTERNAL_H

#include <linux/compiler.h>
#include <linux/static_call_types.h>
#include <linux/veil_kci.h>
#include <asm/text-patching.h>

/* Memory whose pages a job takes: in the kernel's image, the direct map or vmalloc space. */
struct kci_area {
	const void *start;
	size_t size;
};

struct kci_job {
	u32 call;
	const void *arguments;
	size_t arguments_size;
	const struct kci_area *areas;
	size_t area_count;
	/* The last answer. Its module is also the one that the job is about. */
	struct veil_kci_progress progress;
};

int kci_run(struct kci_job *job);

struct kci_items {
	struct veil_kci_item *array;
	size_t count;
	size_t name_bytes;
};

extern struct static_call_site __start_static_call_sites[], __stop_static_call_sites[];

int kci_list_items(struct kci_items *items);

bool kci_module_protects(unsigned long address);
unsigned long kci_branch_target(const void *site, const u8 *code, size_t size);

#define KCI_JCC32_SIZE	6

/* The second opcode byte of the conditional jump at a static call's site, or 0. */
static inline u8 kci_condition(const u8 *site)
{
	return site[0] == 0x0f && (site[1] & 0xf0) == 0x80 ? site[1] : 0;
}

static inline u8 *kci_call_site(const struct static_call_site *site)
{
	return offset_to_ptr(&site->addr);
}

#endif /* _VEIL_KCI_INTERNAL_H */
