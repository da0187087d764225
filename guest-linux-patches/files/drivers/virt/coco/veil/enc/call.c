// SPDX-License-Identifier: GPL-2.0-only
/* Calls to the enc service, with their statuses as error numbers. */

#include <linux/minmax.h>
#include <linux/sched.h>
#include <linux/string.h>

#include "internal.h"

/* Most conflicts are over by the time that the next call arrives. */
#define QUICK_TRIES	4

static int error_of(u32 status)
{
	switch (status) {
	case VEIL_STATUS_OK:
		return 0;
	case VEIL_STATUS_NO_SERVICE:
		return -ENODEV;
	case VEIL_STATUS_DENIED:
		return -EACCES;
	case VEIL_STATUS_BUSY:
		return -EAGAIN;
	case VEIL_STATUS_FULL:
		return -ENOSPC;
	case VEIL_STATUS_LOG_FULL:
		return -ENOBUFS;
	default:
		return -EINVAL;
	}
}

int veil_enc_call_once(struct veil_enc_call *call)
{
	u32 status, reply_size;
	unsigned long flags;
	void *payload;

	payload = veil_call_begin(&flags);
	if (!payload)
		return -ENODEV;

	memcpy(payload, &call->request, sizeof(call->request));
	memcpy(payload + sizeof(call->request), call->list, call->size);
	status = veil_call(VEIL_SERVICE_ENC, call->number, sizeof(call->request) + call->size,
			   &reply_size);

	call->reply = (struct veil_enc_reply){};
	call->reply_size = 0;
	if (status == VEIL_STATUS_OK && reply_size >= sizeof(call->reply)) {
		memcpy(&call->reply, payload, sizeof(call->reply));
		call->reply_size = reply_size - sizeof(call->reply);
		memcpy(call->list, payload + sizeof(call->reply),
		       min(call->reply_size, call->capacity));
	}
	veil_call_end(flags);
	return error_of(status);
}

/**
 * veil_enc_call() - Call the service about an enclave
 * @enc: the enclave, locked
 * @call: the request, and room for the reply
 *
 * Return: 0, -EAGAIN or -ENOSPC for veil_enc_make_room(), or the refusal.
 */
int veil_enc_call(struct veil_enclave *enc, struct veil_enc_call *call)
{
	lockdep_assert_held(&enc->lock);
	if (!enc->handle)
		return -ESRCH;

	call->request.enclave = enc->handle;
	if (!call->list)
		call->list = enc->list;
	return veil_enc_call_once(call);
}

/* For the calls that take memory back, which need none and so must succeed in the end. */
int veil_enc_insist(struct veil_enclave *enc, struct veil_enc_call *call)
{
	unsigned int tries = 0;
	int error;

	while ((error = veil_enc_call(enc, call)) == -EAGAIN) {
		if (++tries > QUICK_TRIES)
			schedule_timeout_uninterruptible(1);
	}
	return error;
}

/* This must not insist: another task could keep the thread busy, and so the lock from reclaim. */
int veil_enc_decline(struct veil_enclave *enc, u64 thread)
{
	struct veil_enc_call call = { .number = VEIL_ENC_DECLINE, .request.argument = thread };

	guard(mutex)(&enc->lock);
	return veil_enc_call(enc, &call);
}
