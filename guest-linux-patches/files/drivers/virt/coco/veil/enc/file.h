/* SPDX-License-Identifier: GPL-2.0-only */
/* What /dev/veil needs of the enclave driver. */
#ifndef _VEIL_ENC_FILE_H
#define _VEIL_ENC_FILE_H

#include <linux/fs.h>

static inline struct veil_enclave *veil_enc_held_by(struct file *file)
{
	/* Pairs with the cmpxchg() that gives a file its enclave. */
	return smp_load_acquire(&file->private_data);
}

#ifdef CONFIG_VEIL_ENC

long veil_enc_ioctl(struct file *file, unsigned int command, unsigned long argument);
int veil_enc_release(struct inode *inode, struct file *file);

#else

static inline long veil_enc_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	return -ENOTTY;
}

#define veil_enc_release NULL

#endif /* CONFIG_VEIL_ENC */

#endif /* _VEIL_ENC_FILE_H */
