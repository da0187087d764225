// SPDX-License-Identifier: GPL-2.0-only
/* Lists the kernel's exports, functions and patch sites, for the lock. */

#include <linux/jump_label.h>
#include <linux/kallsyms.h>
#include <linux/static_call.h>
#include <linux/string.h>
#include <linux/vmalloc.h>

#include <asm/sections.h>

#include "kallsyms_internal.h"
#include "module/internal.h"
#include "internal.h"

static void add(struct kci_items *items, u32 kind, unsigned long address, u64 value, u32 detail)
{
	items->array[items->count++] = (struct veil_kci_item) {
		.kind = kind,
		.detail = detail,
		.address = address,
		.value = value,
	};
}

/* The tables also name init text, which is gone. */
static bool in_text(unsigned long address)
{
	return address >= (unsigned long)_text && address < (unsigned long)_etext;
}

static bool is_function(const char *name, unsigned long address)
{
	/* The symbols in the entry code are mostly labels, and no static call leads there. */
	if (address >= (unsigned long)__entry_text_start &&
	    address <= (unsigned long)__entry_text_end)
		return false;

	return !strstarts(name, "__pfx_") && !strstr(name, ".cold");
}

static int add_symbol(void *items, const char *name, unsigned long address)
{
	if (!in_text(address))
		return 0;

	if (is_function(name, address))
		add(items, VEIL_KCI_ITEM_FUNCTION, address, 0, 0);
	if (strstarts(name, STATIC_CALL_TRAMP_PREFIX_STR))
		add(items, VEIL_KCI_ITEM_TAIL_CALL, address, 0, 0);
	return 0;
}

static void add_exports(struct kci_items *items, const struct kernel_symbol *symbol,
			const struct kernel_symbol *end)
{
	for (; symbol < end; symbol++) {
		const char *name = offset_to_ptr(&symbol->name_offset);
		size_t length = strlen(name);

		add(items, VEIL_KCI_ITEM_EXPORT, kernel_symbol_value(symbol),
		    name - __start_rodata, length);
		items->name_bytes += length;
	}
}

static void add_jump_labels(struct kci_items *items)
{
	struct jump_entry *entry;

	for (entry = __start___jump_table; entry < __stop___jump_table; entry++)
		if (in_text(jump_entry_code(entry)))
			add(items, VEIL_KCI_ITEM_JUMP_LABEL, jump_entry_code(entry),
			    jump_entry_target(entry), jump_entry_size(entry));
}

static void add_static_calls(struct kci_items *items)
{
	const struct static_call_site *site;

	for (site = __start_static_call_sites; site < __stop_static_call_sites; site++) {
		const u8 *code = kci_call_site(site);

		if (!in_text((unsigned long)code))
			continue;
		if ((unsigned long)offset_to_ptr(&site->key) & STATIC_CALL_SITE_TAIL)
			add(items, VEIL_KCI_ITEM_TAIL_CALL, (unsigned long)code, 0,
			    kci_condition(code));
		else
			add(items, VEIL_KCI_ITEM_CALL, (unsigned long)code, 0, 0);
	}
}

/* The caller holds text_mutex, so that no site is half patched, and frees the array by vfree(). */
int kci_list_items(struct kci_items *items)
{
	/* A symbol can give two items. */
	size_t most = 2 * kallsyms_num_syms +
		      (__stop___ksymtab - __start___ksymtab) +
		      (__stop___ksymtab_gpl - __start___ksymtab_gpl) +
		      (__stop___jump_table - __start___jump_table) +
		      (__stop_static_call_sites - __start_static_call_sites);

	*items = (struct kci_items) { .array = vmalloc_array(most, sizeof(*items->array)) };
	if (!items->array)
		return -ENOMEM;

	kallsyms_on_each_symbol(add_symbol, items);
	add_exports(items, __start___ksymtab, __stop___ksymtab);
	add_exports(items, __start___ksymtab_gpl, __stop___ksymtab_gpl);
	add_jump_labels(items);
	add_static_calls(items);
	return 0;
}
