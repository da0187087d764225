// SPDX-License-Identifier: GPL-2.0-only
/* Repeats a call to kci until it is done, and offers it frames on the way. */

#include <linux/mm.h>
#include <linux/sched.h>
#include <linux/string.h>
#include <linux/veil.h>
#include <linux/vmalloc.h>

#include "internal.h"

static u64 frame_of(const void *address)
{
	if (is_vmalloc_or_module_addr(address))
		return PFN_PHYS(vmalloc_to_pfn(address));
	return __pa(address);
}

/* Lists the frames that follow the first @taken, and returns how many it has listed. */
static size_t list_frames(const struct kci_job *job, size_t taken, u64 *frames)
{
	size_t count = 0, i;

	for (i = 0; i < job->area_count; i++) {
		const struct kci_area *area = &job->areas[i];
		size_t pages = PFN_UP(area->size);
		size_t page = min(taken, pages);

		taken -= page;
		for (; page < pages && count < VEIL_KCI_STEP_PAGES; page++)
			frames[count++] = frame_of(area->start + page * PAGE_SIZE);
	}
	return count;
}

static u32 step(struct kci_job *job, size_t taken)
{
	unsigned long flags;
	u64 *request, *end;
	u32 status;

	request = veil_call_begin(&flags);
	if (!request)
		return VEIL_STATUS_NO_SERVICE;

	request[0] = job->progress.module;
	memcpy(request + 1, job->arguments, job->arguments_size);
	end = request + 1 + job->arguments_size / sizeof(*request);
	end += list_frames(job, taken, end);

	status = veil_call(VEIL_SERVICE_KCI, job->call, (end - request) * sizeof(*request), NULL);
	if (status == VEIL_STATUS_OK)
		memcpy(&job->progress, request, sizeof(job->progress));
	veil_call_end(flags);
	return status;
}

/**
 * kci_run() - Do a job to its end
 * @job: the job
 *
 * Context: may sleep.
 * Return: 0, or an error whose cause is in the progress's message.
 */
int kci_run(struct kci_job *job)
{
	struct veil_kci_progress *progress = &job->progress;
	size_t taken = 0;

	for (;; cond_resched()) {
		u32 status = step(job, taken);

		if (status == VEIL_STATUS_BUSY)
			continue;
		if (status != VEIL_STATUS_OK) {
			snprintf(progress->message, sizeof(progress->message),
				 "call %u failed with status %u", job->call, status);
			return -EIO;
		}
		if (progress->state != VEIL_KCI_INCOMPLETE)
			return progress->state == VEIL_KCI_DONE ? 0 : -progress->error;
		taken += progress->frames_taken;
	}
}
