/* SPDX-License-Identifier: GPL-2.0-only */

#include <linux/linkage.h>

	.section .rodata
SYM_DATA_START(vmpl_vectors)
	.incbin "vmpl_rules.vectors"
	.byte 0
SYM_DATA_END(vmpl_vectors)
