// SPDX-License-Identifier: GPL-2.0-only
/*
 * Loads modules through kci. Linux prepares a module as it always does, but
 * the service checks the signature, and replaces the text before it runs with
 * one that it has made from the checked file.
 */

#define pr_fmt(fmt) "veil: " fmt

#include <linux/delay.h>
#include <linux/jump_label.h>
#include <linux/list.h>
#include <linux/memory.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "module/internal.h"
#include "internal.h"

struct veil_module {
	/* The service's number for it, or 0 if the service holds nothing of it. */
	u32 number;
	/* Memory on loan to the service. */
	void *file;
	void *catalog;
	size_t catalog_size;
	u64 *sections;
	unsigned int section_count;
	/* Once it is linked. */
	struct module *mod;
	struct list_head node;
};

/* Guarded by text_mutex. */
static LIST_HEAD(linked_modules);

/* A patch site as Linux has set it. */
struct site {
	u8 *address;
	u8 size;
	u8 code[KCI_JCC32_SIZE];
};

static struct veil_module *find(unsigned long address)
{
	struct veil_module *module;

	lockdep_assert_held(&text_mutex);
	list_for_each_entry(module, &linked_modules, node)
		if (within_module(address, module->mod))
			return module;
	return NULL;
}

bool kci_module_protects(unsigned long address)
{
	return find(address);
}

/* Linux lets a module wait for the exports of one that is coming, so kci must know them by then. */
static bool link_is_due(void)
{
	struct module *mod;

	guard(mutex)(&text_mutex);
	guard(rcu)();
	list_for_each_entry_rcu(mod, &modules, list)
		if (mod->state == MODULE_STATE_COMING && !find((unsigned long)mod))
			return true;
	return false;
}

static int run(struct veil_module *module, struct kci_job *job)
{
	int error;

	job->progress.module = module->number;
	error = kci_run(job);
	module->number = job->progress.state == VEIL_KCI_REFUSED ? 0 : job->progress.module;
	return error;
}

static void forget(struct veil_module *module)
{
	struct kci_job job = { .call = VEIL_KCI_RELEASE };

	if (module->number && run(module, &job))
		panic("veil: kci keeps a module's pages: %s", job.progress.message);

	vfree(module->file);
	vfree(module->catalog);
	vfree(module->sections);
	kfree(module);
}

/* BusyBox offers such a file as it is, and unpacks it when that fails: no verdict is due yet. */
static const char *foreign_compression(const void *file, unsigned long size)
{
	static const struct {
		const char *name, *magic;
	} formats[] = { { "xz", "\3757zXZ" }, { "gzip", "\37\213" }, { "bzip2", "BZh" } };
	size_t i;

	for (i = 0; i < ARRAY_SIZE(formats); i++)
		if (size > strlen(formats[i].magic) && strstarts(file, formats[i].magic))
			return formats[i].name;
	return NULL;
}

/**
 * veil_module_check() - Have kci judge a module's file
 * @checked: receives what veil_module_link() or veil_module_withdraw() needs
 * @file: the file, which Linux goes on to edit: the service gets a copy
 * @size: the file's size, from which the signature is then taken off
 *
 * Return: 0, or the error that Linux's own checks would give.
 */
int veil_module_check(struct veil_module **checked, const void *file, unsigned long *size)
{
	const char *compression = foreign_compression(file, *size);
	struct kci_area copy = {};
	struct veil_module *module;
	u64 file_size = *size;
	struct kci_job job = {
		.call = VEIL_KCI_CHECK,
		.arguments = &file_size,
		.arguments_size = sizeof(file_size),
		.areas = &copy,
		.area_count = 1,
	};
	int error;

	if (compression) {
		pr_info("a module is compressed with %s, which is for insmod to unpack\n",
			compression);
		return -ENOEXEC;
	}

	module = kzalloc(sizeof(*module), GFP_KERNEL);
	if (!module)
		return -ENOMEM;
	*checked = module;

	/* The service refuses a larger file without a look at it. */
	if (file_size && file_size <= VEIL_KCI_MAX_FILE_SIZE) {
		module->file = __vmalloc(file_size, GFP_KERNEL | __GFP_NOWARN);
		if (!module->file)
			return -ENOMEM;
		copy = (struct kci_area) { memcpy(module->file, file, file_size), file_size };
	}

	while (link_is_due())
		fsleep(USEC_PER_MSEC);

	error = run(module, &job);
	if (error) {
		pr_err("kci refused a module: %s\n", job.progress.message);
		return error;
	}

	*size = job.progress.length;
	module->catalog_size = (size_t)job.progress.catalog_pages * PAGE_SIZE;
	return 0;
}

static void read_site(struct site *site, struct veil_kci_patch *patch, u8 *address, size_t size)
{
	site->address = address;
	site->size = size;
	memcpy(site->code, address, size);
	patch->address = (unsigned long)address;
	patch->target = kci_branch_target(address, address + (size == KCI_JCC32_SIZE), size);
}

static void read_sites(struct module *mod, struct site *sites, struct veil_kci_patch *patches)
{
	unsigned int i;

	for (i = 0; i < mod->num_jump_entries; i++) {
		struct jump_entry *entry = &mod->jump_entries[i];

		read_site(sites++, patches++, (u8 *)jump_entry_code(entry), jump_entry_size(entry));
	}
	for (i = 0; i < mod->num_static_call_sites; i++) {
		u8 *address = kci_call_site(&mod->static_call_sites[i]);

		read_site(sites++, patches++, address,
			  kci_condition(address) ? KCI_JCC32_SIZE : CALL_INSN_SIZE);
	}
}

static int link(struct veil_module *module, struct module *mod, struct site *sites,
		struct veil_kci_patch *patches, size_t count)
{
	const struct kci_area areas[] = {
		{ mod->mem[MOD_TEXT].base, mod->mem[MOD_TEXT].size },
		{ mod->mem[MOD_INIT_TEXT].base, mod->mem[MOD_INIT_TEXT].size },
		{ module->catalog, module->catalog_size },
		{ patches, count * sizeof(*patches) },
		{ module->sections, module->section_count * sizeof(*module->sections) },
		{ mod->mem[MOD_RODATA].base, mod->mem[MOD_RODATA].size },
	};
	struct veil_kci_placement placement = {
		.per_cpu = (__force unsigned long)mod->percpu,
		.sites = count,
		.sections = module->section_count,
	};
	struct kci_job job = {
		.call = VEIL_KCI_LINK,
		.arguments = &placement,
		.arguments_size = sizeof(placement),
		.areas = areas,
		.area_count = ARRAY_SIZE(areas),
	};
	int error;

	static_assert(ARRAY_SIZE(placement.bases) == MOD_MEM_NUM_TYPES);
	for_each_mod_mem_type(type) {
		placement.bases[type] = (unsigned long)mod->mem[type].base;
		placement.sizes[type] = mod->mem[type].size;
	}

	/* No site may change between this look at it and the service's taking over. */
	guard(mutex)(&text_mutex);
	read_sites(mod, sites, patches);
	error = run(module, &job);
	if (!error) {
		module->mod = mod;
		list_add(&module->node, &linked_modules);
		return 0;
	}

	pr_err("kci refused module %s: %s\n", mod->name, job.progress.message);
	/* The text is wiped, but its sites are registered for a moment longer. */
	while (!module->number && count--)
		text_poke(sites[count].address, sites[count].code, sites[count].size);
	return error;
}

/**
 * veil_module_link() - Have kci write a module's text, and make it executable
 * @checked: from veil_module_check(), or NULL if Linux checked; NULL on success
 * @mod: the module, with its patch sites set, of which nothing has run
 * @info: its file, with the address of each section
 *
 * Return: 0 or an error.
 */
int veil_module_link(struct veil_module **checked, struct module *mod,
		     const struct load_info *info)
{
	size_t count = mod->num_jump_entries + mod->num_static_call_sites;
	struct veil_module *module = *checked;
	struct veil_kci_patch *patches;
	struct site *sites;
	int error = -ENOMEM;
	unsigned int i;

	if (!module)
		return 0;

	module->section_count = info->hdr->e_shnum;
	module->sections = vmalloc_array(module->section_count, sizeof(*module->sections));
	if (!module->sections)
		return -ENOMEM;
	for (i = 0; i < module->section_count; i++)
		module->sections[i] = info->sechdrs[i].sh_addr;

	module->catalog = vmalloc(module->catalog_size);
	/* One more, since vmalloc() takes no size of 0. */
	patches = vmalloc_array(count + 1, sizeof(*patches));
	sites = kvmalloc_array(count, sizeof(*sites), GFP_KERNEL);
	if (module->catalog && patches && sites)
		error = link(module, mod, sites, patches, count);
	kvfree(sites);
	vfree(patches);
	if (error)
		return error;

	vfree(module->file);
	module->file = NULL;
	vfree(module->sections);
	module->sections = NULL;
	*checked = NULL;
	return 0;
}

/* Ends a load that did not get as far as linking. Takes NULL too. */
void veil_module_withdraw(struct veil_module *checked)
{
	if (checked)
		forget(checked);
}

/* The notifiers must know that the module is live, so that they leave its init text alone. */
void veil_module_end_init(struct module *mod)
{
	struct kci_job job = { .call = VEIL_KCI_END_INIT };
	struct veil_module *module;

	guard(mutex)(&text_mutex);
	module = find((unsigned long)mod);
	if (module && mod->mem[MOD_INIT_TEXT].size && run(module, &job))
		panic("veil: kci keeps the init text of %s: %s", mod->name, job.progress.message);
}

/* Must precede the freeing of a module's memory. */
void veil_module_release(struct module *mod)
{
	struct veil_module *module;

	guard(mutex)(&text_mutex);
	module = find((unsigned long)mod);
	if (module) {
		list_del(&module->node);
		forget(module);
	}
}
