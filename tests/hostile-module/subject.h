/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef SUBJECT_H
#define SUBJECT_H

#include <linux/jump_label.h>
#include <linux/module.h>
#include <linux/percpu.h>
#include <linux/static_call.h>
#include <linux/sysfs.h>

int subject_one(void);
void subject_count(void);

DECLARE_STATIC_KEY_FALSE(subject_key);
DECLARE_STATIC_CALL(subject_value, subject_one);
DECLARE_STATIC_CALL(subject_hook, subject_count);
DECLARE_PER_CPU(int, subject_counter);

/* Each module that includes this has its own sites, and shows what they do as "behaviour". */
static noinline int call_in_tail_position(void)
{
	return static_call(subject_value)();
}

static int show_behaviour(char *text, const struct kernel_param *parameter)
{
	guard(preempt)();
	this_cpu_write(subject_counter, 0);
	static_call_cond(subject_hook)();
	return sysfs_emit(text, "key=%d call=%d tail=%d hook=%d\n",
			  static_branch_unlikely(&subject_key), static_call(subject_value)(),
			  call_in_tail_position(), this_cpu_read(subject_counter));
}

static const struct kernel_param_ops behaviour_operations = { .get = show_behaviour };
module_param_cb(behaviour, &behaviour_operations, NULL, 0444);

#endif /* SUBJECT_H */
