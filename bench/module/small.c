// SPDX-License-Identifier: GPL-2.0-only
/* As in the Veil paper, it only prints a line. */
#include <linux/module.h>

static int __init small_init(void)
{
	pr_info("loaded\n");
	return 0;
}
module_init(small_init);

static void __exit small_exit(void)
{
}
module_exit(small_exit);

MODULE_DESCRIPTION("The subject of Veil's benchmark of modules");
MODULE_LICENSE("GPL");
