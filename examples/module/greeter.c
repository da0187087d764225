// SPDX-License-Identifier: GPL-2.0-only OR MIT
/*
 * An out-of-tree module. Nothing in it knows of Veil: docs/modules.md shows
 * how to build, sign and load it. Each read of /proc/greeter gives a greeting.
 */

#include <linux/atomic.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

static char *whom = "world";
module_param(whom, charp, 0444);
MODULE_PARM_DESC(whom, "Who is greeted");

static atomic_t greetings = ATOMIC_INIT(0);
static struct proc_dir_entry *entry;

static int greeter_show(struct seq_file *file, void *unused)
{
	seq_printf(file, "Hello, %s (%d)\n", whom, atomic_inc_return(&greetings));
	return 0;
}

static int __init greeter_init(void)
{
	entry = proc_create_single("greeter", 0444, NULL, greeter_show);
	return entry ? 0 : -ENOMEM;
}
module_init(greeter_init);

static void __exit greeter_exit(void)
{
	proc_remove(entry);
}
module_exit(greeter_exit);

MODULE_DESCRIPTION("Greets whoever reads /proc/greeter");
MODULE_LICENSE("Dual MIT/GPL");
