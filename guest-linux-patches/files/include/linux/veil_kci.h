/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Hooks for Veil's kernel code integrity service. Once the kernel is locked it
 * can neither write its text nor execute anything else, so the service writes
 * modules and patch sites for it. Until then, or with kci off, the hooks do
 * nothing.
 */
#ifndef _LINUX_VEIL_KCI_H
#define _LINUX_VEIL_KCI_H

#include <linux/errno.h>
#include <linux/types.h>
#include <uapi/linux/veil_kci.h>

struct load_info;
struct module;
struct veil_module;

#ifdef CONFIG_VEIL_KCI

void veil_kci_lock(void);
bool veil_kci_lock_pending(void);
bool veil_kci_locked(void);

bool veil_kci_protects(const void *address);
void veil_kci_patch_add(const void *site, const u8 *code, size_t size);
void veil_kci_patch_step(u64 step);

int veil_module_check(struct veil_module **checked, const void *file, unsigned long *size);
int veil_module_link(struct veil_module **checked, struct module *mod,
		     const struct load_info *info);
void veil_module_withdraw(struct veil_module *checked);
void veil_module_end_init(struct module *mod);
void veil_module_release(struct module *mod);

#else

static inline void veil_kci_lock(void) { }
static inline bool veil_kci_lock_pending(void) { return false; }
static inline bool veil_kci_locked(void) { return false; }

static inline bool veil_kci_protects(const void *address) { return false; }
static inline void veil_kci_patch_add(const void *site, const u8 *code, size_t size) { }
static inline void veil_kci_patch_step(u64 step) { }

static inline int veil_module_check(struct veil_module **checked, const void *file,
				    unsigned long *size)
{
	return -ENODEV;
}

static inline int veil_module_link(struct veil_module **checked, struct module *mod,
				   const struct load_info *info)
{
	return 0;
}

static inline void veil_module_withdraw(struct veil_module *checked) { }
static inline void veil_module_end_init(struct module *mod) { }
static inline void veil_module_release(struct module *mod) { }

#endif /* CONFIG_VEIL_KCI */

#endif /* _LINUX_VEIL_KCI_H */
