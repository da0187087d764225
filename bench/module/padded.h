/* SPDX-License-Identifier: GPL-2.0-only */
/* A module with CALLS calls into the kernel, each of which takes a relocation. */
#include <linux/module.h>

static __used void never_called(void)
{
	asm volatile(".rept " CALLS "; call schedule; .fill 27, 1, 0x90; .endr");
}

MODULE_DESCRIPTION("A subject of Veil's benchmark of scaling");
MODULE_LICENSE("GPL");
