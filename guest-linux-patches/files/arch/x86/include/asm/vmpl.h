/* SPDX-License-Identifier: GPL-2.0-only */
/* Ways for built-in code to reach the other privilege levels of an SNP guest. */
#ifndef _ASM_X86_VMPL_H
#define _ASM_X86_VMPL_H

#include <linux/types.h>

struct svsm_call;

int snp_issue_svsm_call(struct svsm_call *call);
void snp_run_vmpl(u8 vmpl);

#endif /* _ASM_X86_VMPL_H */
