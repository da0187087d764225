// SPDX-License-Identifier: GPL-2.0-only
/*
 * An enclave that nobody has run yet lives as long as its file, and so can
 * outlive the process that pays for it. A process that holds the file then takes
 * over, or the OOM killer would not know whose end frees that memory.
 *
 * Nothing tells a driver that a descriptor was inherited, so this has to search.
 */

#include <linux/fdtable.h>
#include <linux/jiffies.h>
#include <linux/sched/signal.h>
#include <linux/sched/task.h>
#include <linux/workqueue.h>

#include "file.h"
#include "internal.h"

#define LEAST_PAUSE	(HZ / 10)
/* An orphan in a socket's queue is never found, so the search gets a small share of the time. */
#define PAUSE_PER_SEARCH	50

static void look_for_orphans(struct work_struct *work);
static DECLARE_DELAYED_WORK(watch, look_for_orphans);

static int bill_holder(const void *task, struct file *file, unsigned int descriptor)
{
	if (file->f_op->release == veil_enc_release && veil_enc_held_by(file))
		veil_enc_bill_if_orphan(veil_enc_held_by(file), ((struct task_struct *)task)->mm);
	return 0;
}

static void search_descriptors(void)
{
	struct task_struct *process, *task;
	struct files_struct *last = NULL;

	guard(rcu)();
	for_each_process_thread(process, task) {
		task_lock(task);
		if (task->mm && task->files != last && !(task->flags & PF_KTHREAD)) {
			last = task->files;
			iterate_fd(last, 0, bill_holder, task);
		}
		task_unlock(task);
	}
}

static void look_for_orphans(struct work_struct *work)
{
	unsigned long start = jiffies;
	bool unowned;

	if (veil_enc_find_orphans(&unowned))
		search_descriptors();
	if (unowned)
		schedule_delayed_work(&watch, LEAST_PAUSE + PAUSE_PER_SEARCH * (jiffies - start));
}

void veil_enc_watch_for_orphans(void)
{
	schedule_delayed_work(&watch, LEAST_PAUSE);
}
