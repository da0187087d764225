// SPDX-License-Identifier: GPL-2.0-only
/*
 * The text that every selected call is written ahead with. It is what
 * audit_log_format() would make, in a fraction of the instructions.
 */

#include <linux/cred.h>
#include <linux/hex.h>
#include <linux/sched/task_stack.h>
#include <linux/string.h>
#include <linux/timekeeping.h>
#include <linux/tty.h>

#include <asm/syscall.h>

#include "internal.h"

/* These take the end of the text so far, and return its new end. */
#define put_literal(end, literal) \
	((char *)memcpy(end, literal, sizeof(literal) - 1) + sizeof(literal) - 1)

static __always_inline char *put_number(char *end, u64 number, unsigned int base)
{
	char *digit;

	for (u64 rest = number; rest >= base; rest /= base)
		end++;
	digit = end;
	do {
		*digit-- = hex_asc[number % base];
		number /= base;
	} while (number);
	return end + 1;
}

static char *put_decimal(char *end, u64 number)
{
	return put_number(end, number, 10);
}

static char *put_hex(char *end, u64 number)
{
	return put_number(end, number, 16);
}

/*
 * Unlike audit_log_start(), this heeds neither auditd's backlog nor the exclude
 * list, and does not make Linux record the call.
 */
struct audit_buffer *veil_audit_start(struct audit_context *ctx, u16 type, const char *name)
{
	/* A hook can run under a file system's locks, where the system call cannot fail. */
	struct audit_buffer *ab = audit_buffer_alloc(ctx, GFP_NOFS | __GFP_NOFAIL, type);
	struct timespec64 time;
	char text[64], *end, *point;
	unsigned int serial;

	if (veil_audit_shares_serial(ctx)) {
		if (!ctx->serial)
			ctx->serial = audit_serial();
		serial = ctx->serial;
		time = ctx->ctime;
	} else {
		serial = audit_serial();
		ktime_get_coarse_real_ts64(&time);
	}
	point = put_decimal(put_literal(text, "audit("), time.tv_sec);
	/* The thousand keeps the leading zeros, and the point takes its place. */
	end = put_decimal(point, MSEC_PER_SEC + time.tv_nsec / NSEC_PER_MSEC);
	*point = '.';
	end = put_decimal(put_literal(end, ":"), serial);
	end = put_literal(end, "): veil=");
	audit_log_bytes(ab, text, end - text);
	audit_log_bytes(ab, name, strlen(name));
	return ab;
}

static void log_arguments(struct audit_buffer *ab, struct audit_context *ctx, bool real)
{
	char text[176], *end;
	unsigned long args[6] = {};

	if (real)
		syscall_get_arguments(current, task_pt_regs(current), args);
	memcpy(args, ctx->argv, sizeof(ctx->argv));

	end = put_hex(put_literal(text, " arch="), (u32)ctx->arch);
	/* Outside SYSCALL records, ausearch -i shows any field named syscall as read. */
	end = put_literal(end, " entry_syscall=");
	if (ctx->major < 0)
		*end++ = '-';
	end = put_decimal(end, abs((s64)ctx->major));
	for (int i = 0; i < ARRAY_SIZE(args); i++) {
		end = put_decimal(put_literal(end, " a"), i);
		end = put_hex(put_literal(end, "="), args[i]);
	}
	audit_log_bytes(ab, text, end - text);
}

static char *put_users(char *end, const struct cred *cred)
{
	struct user_namespace *ns = &init_user_ns;

	end = put_decimal(put_literal(end, " auid="), from_kuid(ns, audit_get_loginuid(current)));
	end = put_decimal(put_literal(end, " uid="), from_kuid(ns, cred->uid));
	end = put_decimal(put_literal(end, " gid="), from_kgid(ns, cred->gid));
	end = put_decimal(put_literal(end, " euid="), from_kuid(ns, cred->euid));
	end = put_decimal(put_literal(end, " suid="), from_kuid(ns, cred->suid));
	end = put_decimal(put_literal(end, " fsuid="), from_kuid(ns, cred->fsuid));
	end = put_decimal(put_literal(end, " egid="), from_kgid(ns, cred->egid));
	end = put_decimal(put_literal(end, " sgid="), from_kgid(ns, cred->sgid));
	return put_decimal(put_literal(end, " fsgid="), from_kgid(ns, cred->fsgid));
}

/* As audit_log_task_info(). */
static void log_task(struct audit_buffer *ab, bool with_program)
{
	struct tty_struct *tty = audit_get_tty();
	const char *terminal = tty ? tty_name(tty) : "(none)";
	char text[208], comm[TASK_COMM_LEN], *end;

	end = put_decimal(put_literal(text, " ppid="), task_ppid_nr(current));
	end = put_decimal(put_literal(end, " pid="), task_tgid_nr(current));
	end = put_literal(put_users(end, current_cred()), " tty=");
	audit_log_bytes(ab, text, end - text);
	audit_log_bytes(ab, terminal, strlen(terminal));
	audit_put_tty(tty);

	end = put_decimal(put_literal(text, " ses="), audit_get_sessionid(current));
	end = put_literal(end, " comm=");
	audit_log_bytes(ab, text, end - text);
	audit_log_untrustedstring(ab, get_task_comm(comm, current));
	audit_log_d_path_exe(ab, with_program ? current->mm : NULL);
	audit_log_task_context(ab);
}

void veil_audit_log_call(struct audit_buffer *ab, struct audit_context *ctx,
			 enum veil_audit_form form)
{
	log_arguments(ab, ctx, form != VEIL_FORM_CLAIM);
	log_task(ab, form != VEIL_FORM_BRIEF);
	if (form == VEIL_FORM_CLAIM)
		audit_log_format(ab, " claim=enclave");
}
