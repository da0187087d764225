/*
 * SEV-SNP guests with several VMPLs, under KVM
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef I386_SEV_VMPL_H
#define I386_SEV_VMPL_H

#include "qom/object.h"

void sev_vmpl_add_properties(ObjectClass *oc);

/* Gives the flags for KVM_SEV_INIT2, which are zero unless vmpls=on. */
bool sev_vmpl_init(uint32_t *flags, Error **errp);

#endif
