// SPDX-License-Identifier: GPL-2.0-only
/* The ioctls of a file that holds an enclave. Any user may make them, in any order. */

#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/minmax.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/veil_audit.h>

#include "file.h"
#include "internal.h"

static const struct file_operations fork_operations = {
	.unlocked_ioctl = veil_enc_ioctl,
	.release = veil_enc_release,
};

static long ioctl_create(struct file *file, unsigned long flags)
{
	struct veil_enclave *enc;

	if (flags & ~VEIL_ENC_FLAGS_ALL)
		return -EINVAL;
	if (veil_enc_held_by(file))
		return -EEXIST;

	enc = veil_enc_create(flags, NULL, 0);
	if (IS_ERR(enc))
		return PTR_ERR(enc);
	if (cmpxchg(&file->private_data, NULL, enc)) {
		veil_enc_close(enc);
		return -EEXIST;
	}
	return 0;
}

static long ioctl_add(struct veil_enclave *enc, void __user *argument)
{
	struct veil_enc_add add;

	if (copy_from_user(&add, argument, sizeof(add)))
		return -EFAULT;
	return veil_enc_add(enc, &add);
}

static long ioctl_start(struct veil_enclave *enc, struct veil_enc_start __user *argument)
{
	struct veil_enc_start start;

	if (copy_from_user(&start, argument, sizeof(start)))
		return -EFAULT;
	return veil_enc_start(enc, &start) ?: put_user(start.thread, &argument->thread);
}

static long ioctl_limit(struct veil_enclave *enc, void __user *argument)
{
	struct veil_enc_limit limit;

	if (copy_from_user(&limit, argument, sizeof(limit)))
		return -EFAULT;
	if (!PAGE_ALIGNED(limit.lendable | limit.lendable_size) || limit.lendable > TASK_SIZE_MAX ||
	    limit.lendable_size > TASK_SIZE_MAX - limit.lendable)
		return -EINVAL;
	if (enc->limited)
		return -EEXIST;

	enc->limit = limit;
	enc->limited = true;
	return 0;
}

static long ioctl_prepare(struct veil_enclave *enc, unsigned int command, void __user *argument)
{
	long error;

	/* Checked before the lock too, so that this does not hold running threads up. */
	if (READ_ONCE(enc->owner))
		return -EBUSY;
	if (down_write_killable(&enc->activity))
		return -EINTR;

	if (enc->owner)
		error = -EBUSY;
	else if (command == VEIL_IOCTL_ENC_ADD)
		error = ioctl_add(enc, argument);
	else if (command == VEIL_IOCTL_ENC_START)
		error = ioctl_start(enc, argument);
	else
		error = ioctl_limit(enc, argument);

	up_write(&enc->activity);
	return error;
}

/* The descriptor is installed last, because that cannot be undone. */
static long hand_over(struct veil_enclave *copy, u64 __user *place)
{
	struct file *file = anon_inode_getfile("[veil-enclave]", &fork_operations, copy, O_RDWR);
	int descriptor;

	if (IS_ERR(file)) {
		veil_enc_close(copy);
		return PTR_ERR(file);
	}

	descriptor = get_unused_fd_flags(O_CLOEXEC);
	if (descriptor >= 0 && put_user(descriptor, place)) {
		put_unused_fd(descriptor);
		descriptor = -EFAULT;
	}
	if (descriptor < 0) {
		fput(file);
		return descriptor;
	}
	fd_install(descriptor, file);
	return 0;
}

static long ioctl_run(struct veil_enclave *enc, struct veil_enc_run __user *argument, size_t size)
{
	struct veil_enclave *copy = NULL;
	struct veil_enc_run run = {};
	bool signal;
	int error;

	if (copy_from_user(&run, argument, size))
		return -EFAULT;

	error = READ_ONCE(enc->owner) ? 0 : veil_enc_adopt(enc);
	if (error)
		return error;
	if (READ_ONCE(enc->owner) != current->mm)
		return -EPERM;

	signal = run.signal;
	error = veil_enc_run(enc, &run, &copy);
	if (signal && !run.signal && put_user(0, &argument->signal))
		error = -EFAULT;
	if (!error &&
	    (put_user(run.exit, &argument->exit) || put_user(run.value, &argument->value)))
		error = -EFAULT;

	if (IS_ERR_OR_NULL(copy))
		return error;
	if (!error)
		return hand_over(copy, &argument->file);
	veil_enc_close(copy);
	return error;
}

static long ioctl_client(struct veil_enclave *enc, struct veil_enc_client __user *argument)
{
	struct veil_enc_call call = { .number = VEIL_ENC_CLIENT, .capacity = VEIL_ENC_MAX_MESSAGE };
	struct veil_enc_client client;
	int error;

	if (copy_from_user(&client, argument, sizeof(client)))
		return -EFAULT;
	if (!(enc->flags & VEIL_ENC_FLAG_VAULT))
		return -EINVAL;
	if (client.message_size > VEIL_ENC_MAX_MESSAGE)
		return -EMSGSIZE;

	void *buffer __free(kvfree) = kvmalloc(VEIL_ENC_MAX_MESSAGE, GFP_KERNEL_ACCOUNT);

	if (!buffer)
		return -ENOMEM;
	if (copy_from_user(buffer, u64_to_user_ptr(client.message), client.message_size))
		return -EFAULT;

	call.list = buffer;
	call.size = client.message_size;
	do {
		scoped_guard(mutex, &enc->lock)
			error = veil_enc_call(enc, &call);
	} while (error == -ENOSPC && !(error = veil_enc_make_room(enc, error)));
	if (error)
		return error;

	if (put_user(call.reply_size, &argument->answer_size))
		return -EFAULT;
	if (call.reply_size > min_t(u64, client.answer_size, call.capacity))
		return -EOVERFLOW;
	return copy_to_user(u64_to_user_ptr(client.answer), buffer, call.reply_size) ? -EFAULT : 0;
}

long veil_enc_ioctl(struct file *file, unsigned int command, unsigned long value)
{
	struct veil_enclave *enc = veil_enc_held_by(file);
	void __user *argument = (void __user *)value;

	switch (command) {
	case VEIL_IOCTL_ENC_CREATE:
		return ioctl_create(file, value);
	case VEIL_IOCTL_ENC_START:
		if (enc && veil_audit_enclave_start())
			return -EINTR;
		fallthrough;
	case VEIL_IOCTL_ENC_ADD:
	case VEIL_IOCTL_ENC_LIMIT:
		return enc ? ioctl_prepare(enc, command, argument) : -EINVAL;
	case VEIL_IOCTL_ENC_RUN:
	case VEIL_IOCTL_ENC_RUN_SHORT:
		return enc ? ioctl_run(enc, argument, _IOC_SIZE(command)) : -EINVAL;
	case VEIL_IOCTL_ENC_CLIENT:
		return enc ? ioctl_client(enc, argument) : -EINVAL;
	case VEIL_IOCTL_ENC_EXEC:
		if (!enc || enc->flags & VEIL_ENC_FLAG_VAULT)
			return -EINVAL;
		return veil_audit_enclave_exec(argument);
	default:
		return -ENOTTY;
	}
}

int veil_enc_release(struct inode *inode, struct file *file)
{
	if (file->private_data)
		veil_enc_close(file->private_data);
	return 0;
}
