/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __SVM_VMPL_VECTORS_H
#define __SVM_VMPL_VECTORS_H

/* The text of vmpl_rules.vectors. */
extern const char vmpl_vectors[];

#endif
