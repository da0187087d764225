// SPDX-License-Identifier: GPL-2.0-only
/* Describes the kernel to kci, and has it locked for good. */

#define pr_fmt(fmt) "veil: " fmt
#define INCLUDE_VERMAGIC

#include <linux/cache.h>
#include <linux/init.h>
#include <linux/jump_label.h>
#include <linux/kstrtox.h>
#include <linux/memory.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/percpu.h>
#include <linux/static_call.h>
#include <linux/veil.h>
#include <linux/vermagic.h>
#include <linux/vmalloc.h>

#include <asm/alternative.h>
#include <asm/nospec-branch.h>
#include <asm/realmode.h>
#include <asm/sections.h>

#include "module/internal.h"
#include "internal.h"

static bool wanted __ro_after_init;
/* It guards nothing: a kernel that forgets the lock only stops the VM sooner. */
static bool locked __read_mostly;

static int __init parse_option(char *value)
{
	return !kstrtobool(value, &wanted);
}
__setup("veil.kci=", parse_option);

bool veil_kci_locked(void)
{
	return locked;
}

/* Until this is false, no process may run. */
bool veil_kci_lock_pending(void)
{
	return wanted && veil_present() && !locked;
}

/*
 * This follows layout_and_allocate(). kci checks each section's place at every
 * load, so a difference shows. Raise the version when a table's fields change.
 */
static void describe_modules(struct veil_kci_kernel *kernel)
{
	static const char unloaded[] = ".modinfo\0__versions";
	static const char sealed[] = ".data..ro_after_init\0__jump_table";

	kernel->module_format = 1;
	kernel->module_struct_size = sizeof(struct module);
	kernel->entry_sizes[0] = sizeof(struct alt_instr);
	kernel->entry_sizes[1] = sizeof(struct kernel_symbol);
	kernel->entry_sizes[2] = sizeof(struct jump_entry);
	kernel->entry_sizes[3] = sizeof(struct static_call_site);
	memcpy(kernel->unloaded_sections, unloaded, sizeof(unloaded));
	memcpy(kernel->sealed_sections, sealed, sizeof(sealed));
}

static void describe(struct veil_kci_kernel *kernel)
{
	static_assert(sizeof(boot_cpu_data.x86_capability) <= sizeof(kernel->features));
	static_assert(sizeof(VERMAGIC_STRING) <= sizeof(kernel->vermagic));

	kernel->text = (unsigned long)_text;
	kernel->module_area_start = MODULES_VADDR;
	kernel->module_area_end = MODULES_END;
	/* Modules share the reserved chunk, which follows the kernel's own variables. */
	kernel->per_cpu_start = (unsigned long)__per_cpu_end;
	kernel->per_cpu_end = PAGE_ALIGN(kernel->per_cpu_start + PERCPU_MODULE_RESERVE);
	if (cpu_wants_rethunk())
		kernel->return_thunk = (unsigned long)x86_return_thunk;
	kernel->return_zero = (unsigned long)__static_call_return0;
	memcpy(kernel->features, boot_cpu_data.x86_capability,
	       sizeof(boot_cpu_data.x86_capability));
	strscpy(kernel->vermagic, VERMAGIC_STRING);
}

static void lock_with(const struct kci_items *items)
{
	size_t catalog_size = (items->count + 1) * VEIL_KCI_CATALOG_ITEM_SIZE + items->name_bytes;
	const struct real_mode_header *real_mode = real_mode_header;
	enum { TEXT, TRAMPOLINE, READ_ONLY, CATALOG, ITEMS };
	const struct kci_area areas[] = {
		[TEXT] = { _text, _etext - _text },
		/* A CPU that comes online starts here. */
		[TRAMPOLINE] = { __va(real_mode->text_start),
				 real_mode->ro_end - real_mode->text_start },
		[READ_ONLY] = { __start_rodata, __end_rodata - __start_rodata },
		[CATALOG] = { vmalloc(catalog_size), catalog_size },
		[ITEMS] = { items->array, items->count * sizeof(*items->array) },
	};
	struct veil_kci_kernel kernel = {
		.text_pages = PFN_UP(areas[TEXT].size),
		.trampoline_pages = PFN_UP(areas[TRAMPOLINE].size),
		.read_only_pages = PFN_UP(areas[READ_ONLY].size),
		.catalog_pages = PFN_UP(areas[CATALOG].size),
		.items = items->count,
	};
	struct kci_job job = {
		.call = VEIL_KCI_LOCK,
		.arguments = &kernel,
		.arguments_size = sizeof(kernel),
		.areas = areas,
		.area_count = ARRAY_SIZE(areas),
	};

	if (!areas[CATALOG].start)
		panic("veil: no memory for kci's catalog of the kernel");

	describe(&kernel);
	describe_modules(&kernel);
	if (kci_run(&job))
		panic("veil: kci did not lock the kernel: %s", job.progress.message);

	pr_info("kci has locked %u KiB of text and %u KiB of read-only data\n",
		kernel.text_pages * 4, kernel.read_only_pages * 4);
}

/* For kernel_init(), once init text is freed and read-only data is final. */
void veil_kci_lock(void)
{
	struct kci_items items;

	if (!veil_kci_lock_pending())
		return;

	/* After maxcpus=1, the second CPU's arrival would rewrite the LOCK prefixes. */
	if (num_possible_cpus() > 1)
		alternatives_enable_smp();

	guard(mutex)(&text_mutex);
	if (kci_list_items(&items))
		panic("veil: no memory to describe the kernel to kci");
	lock_with(&items);
	vfree(items.array);
	locked = true;
}
