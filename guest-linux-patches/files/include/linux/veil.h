/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Calls from the kernel to Veil's services at VMPL1.
 *
 *	payload = veil_call_begin(&flags);
 *	if (!payload)
 *		return -ENODEV;
 *	... write the request to payload ...
 *	status = veil_call(service, call, request_size, &reply_size);
 *	... read the reply from payload ...
 *	veil_call_end(flags);
 *
 * This works in any context from the postcore initcalls on, and never sleeps.
 */
#ifndef _LINUX_VEIL_H
#define _LINUX_VEIL_H

#include <linux/cred.h>
#include <linux/types.h>
#include <linux/user_namespace.h>
#include <uapi/linux/veil.h>

/*
 * A user namespace can give one user many uids. They all count as the user who
 * made the outermost one, but root's own namespaces do not make anyone root.
 */
static inline kuid_t veil_current_user(void)
{
	kuid_t user = current_uid();
	struct user_namespace *ns;

	for (ns = current_user_ns(); ns != &init_user_ns; ns = ns->parent)
		if (!uid_eq(ns->owner, GLOBAL_ROOT_UID))
			user = ns->owner;
	return user;
}

#ifdef CONFIG_VEIL

bool veil_present(void);
void *veil_call_begin(unsigned long *flags);
void veil_call_end(unsigned long flags);

void veil_call_post(u32 service, u32 call, u32 request_size);
void veil_call_spin(u32 microseconds);
u32 veil_call_finish(u32 *reply_size);

/* A whole call, by a level switch. The holder of a block may make any number. */
static inline u32 veil_call(u32 service, u32 call, u32 request_size, u32 *reply_size)
{
	veil_call_post(service, call, request_size);
	return veil_call_finish(reply_size);
}

#else

static inline bool veil_present(void)
{
	return false;
}

#endif /* CONFIG_VEIL */

#endif /* _LINUX_VEIL_H */
