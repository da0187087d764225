// SPDX-License-Identifier: GPL-2.0-only
/* An honest, small module with every kind of patch site, which its parameters change. */
#include <linux/kstrtox.h>

#include "subject.h"

noinline int subject_one(void)
{
	return 1;
}

static noinline int subject_two(void)
{
	return 2;
}

void subject_count(void)
{
	this_cpu_inc(subject_counter);
}

DEFINE_STATIC_CALL(subject_value, subject_one);
EXPORT_STATIC_CALL_GPL(subject_value);
DEFINE_STATIC_CALL_NULL(subject_hook, subject_count);
EXPORT_STATIC_CALL_GPL(subject_hook);
DEFINE_PER_CPU(int, subject_counter);
EXPORT_PER_CPU_SYMBOL_GPL(subject_counter);
DEFINE_STATIC_KEY_FALSE(subject_key);
EXPORT_SYMBOL_GPL(subject_key);

/* The calls return the mode, and an even one also turns the key and the hook on. */
static int set_mode(const char *text, const struct kernel_param *parameter)
{
	static int (*const functions[])(void) = {
		(void *)__static_call_return0, subject_one, subject_two
	};
	unsigned int mode;

	if (kstrtouint(text, 10, &mode) || mode >= ARRAY_SIZE(functions))
		return -EINVAL;

	static_call_update(subject_value, functions[mode]);
	if (mode % 2) {
		static_branch_disable(&subject_key);
		static_call_update(subject_hook, NULL);
	} else {
		static_branch_enable(&subject_key);
		static_call_update(subject_hook, subject_count);
	}
	return 0;
}

static const struct kernel_param_ops mode_operations = { .set = set_mode };
module_param_cb(mode, &mode_operations, NULL, 0200);

static bool fail;
module_param(fail, bool, 0);

static int __init subject_init(void)
{
	return fail ? -ENXIO : 0;
}
module_init(subject_init);

static void __exit subject_exit(void)
{
}
module_exit(subject_exit);

MODULE_DESCRIPTION("A subject for the tests of Veil's kci");
MODULE_LICENSE("GPL");
