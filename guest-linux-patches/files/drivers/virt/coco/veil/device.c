// SPDX-License-Identifier: GPL-2.0-only
/* /dev/veil, through which root calls Veil's services and anyone runs an enclave. */

#include <linux/capability.h>
#include <linux/cleanup.h>
#include <linux/fs.h>
#include <linux/init.h>
#include <linux/minmax.h>
#include <linux/miscdevice.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/veil.h>
#include <linux/veil_audit.h>
#include <uapi/linux/veil_enc.h>

#include "enc/file.h"

/* User memory can fault, and the block is held with interrupts off: hence the copy in @buffer. */
static int call_with_buffer(struct veil_device_call *call, void *buffer)
{
	unsigned long flags;
	void *payload;

	payload = veil_call_begin(&flags);
	if (!payload)
		return -ENODEV;

	memcpy(payload, buffer, call->request_size);
	call->status = veil_call(call->service, call->call, call->request_size, &call->reply_size);
	memcpy(buffer, payload, min(call->reply_size, call->reply_capacity));
	veil_call_end(flags);
	return 0;
}

static long veil_ioctl_call(struct veil_device_call __user *argument)
{
	void *buffer __free(kvfree) = NULL;
	struct veil_device_call call;
	int error;

	if (copy_from_user(&call, argument, sizeof(call)))
		return -EFAULT;
	/* Otherwise a program could forge the kernel's audit records. */
	if (call.service == VEIL_SERVICE_LOG)
		return -EPERM;
	/* Or take a running module's text away. */
	if (call.service == VEIL_SERVICE_KCI)
		return -EPERM;
	/* Or give away frames that are in use. */
	if (call.service == VEIL_SERVICE_ENC)
		return -EPERM;
	if (call.request_size > VEIL_MAX_PAYLOAD)
		return -EMSGSIZE;

	buffer = kvmalloc(VEIL_MAX_PAYLOAD, GFP_KERNEL);
	if (!buffer)
		return -ENOMEM;
	if (copy_from_user(buffer, u64_to_user_ptr(call.request), call.request_size))
		return -EFAULT;

	error = veil_audit_before_user_call(call.service, call.call);
	if (error)
		return error;
	error = call_with_buffer(&call, buffer);
	if (error)
		return error;
	veil_audit_after_user_call(call.service, call.call);

	if (copy_to_user(argument, &call, sizeof(call)))
		return -EFAULT;
	if (call.reply_size > call.reply_capacity)
		return -EOVERFLOW;
	if (copy_to_user(u64_to_user_ptr(call.reply), buffer, call.reply_size))
		return -EFAULT;
	return 0;
}

/* A program that makes an enclave and then drops its privileges must keep none through the file. */
static bool privileged(struct file *file)
{
	return !veil_enc_held_by(file) && file_ns_capable(file, &init_user_ns, CAP_SYS_ADMIN);
}

static long veil_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	switch (command) {
	case VEIL_IOCTL_CALL:
		if (!privileged(file))
			return -EPERM;
		return veil_ioctl_call((struct veil_device_call __user *)argument);
	case VEIL_IOCTL_RELAY:
		if (!privileged(file))
			return -EPERM;
		veil_audit_claim_relay(file);
		return 0;
	default:
		return veil_enc_ioctl(file, command, argument);
	}
}

static int veil_open(struct inode *inode, struct file *file)
{
	/* Its enclave goes here. */
	file->private_data = NULL;
	return 0;
}

static const struct file_operations veil_operations = {
	.open = veil_open,
	.release = veil_enc_release,
	.unlocked_ioctl = veil_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice veil_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "veil",
	.fops = &veil_operations,
	.mode = 0666,
};

static int __init veil_device_init(void)
{
	return veil_present() ? misc_register(&veil_device) : 0;
}
device_initcall(veil_device_init);
