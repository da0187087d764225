// SPDX-License-Identifier: GPL-2.0-only
/* Without kci, Linux checks modules itself, against the same measured certificates. */

#define pr_fmt(fmt) "veil: " fmt

#include <keys/system_keyring.h>
#include <linux/init.h>
#include <linux/initrd.h>
#include <linux/kernel_read_file.h>
#include <linux/limits.h>
#include <linux/printk.h>
#include <linux/veil_kci.h>
#include <linux/vmalloc.h>

#define CERTIFICATES	"/etc/veil/module-certificates.der"

/* At this time the root is the initramfs, and no disk of the host's. */
static int __init load_certificates(void)
{
	void *certificates = NULL;
	ssize_t size;

	if (veil_kci_lock_pending())
		return 0;

	wait_for_initramfs();
	size = kernel_read_file_from_path(CERTIFICATES, 0, &certificates, INT_MAX, NULL,
					  READING_X509_CERTIFICATE);
	if (size < 0) {
		pr_notice("no module can load: cannot read %s (%zd)\n", CERTIFICATES, size);
		return 0;
	}

	add_builtin_trusted_certificates(certificates, size);
	vfree(certificates);
	return 0;
}
late_initcall(load_certificates);
