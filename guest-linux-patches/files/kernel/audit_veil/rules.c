// SPDX-License-Identifier: GPL-2.0-only
/*
 * Loads the measured rules from the initrd, before the first process runs.
 *
 * They are kept on lists of their own, which nothing changes afterwards.
 */

#define pr_fmt(fmt) "veil: " fmt

#include <linux/init.h>
#include <linux/initrd.h>
#include <linux/kernel_read_file.h>
#include <linux/magic.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "internal.h"

struct list_head veil_audit_rules[AUDIT_NR_FILTERS];
bool veil_audit_has_rules __ro_after_init;

/* The calls that need an audit context. All others stay as cheap as with no rules. */
DECLARE_BITMAP(veil_audit_followed, NR_syscalls) __ro_after_init;

/*
 * The call has reached a file, whose name it is about to change if @changes.
 * Returns the list of file systems to ignore, or NULL for root's list.
 */
struct list_head *veil_audit_lookup(struct audit_context *ctx, const struct dentry *dentry,
				    bool changes)
{
	struct list_head *ignored = &veil_audit_rules[AUDIT_FILTER_FS];
	unsigned long magic = dentry->d_sb->s_magic;

	if (!ctx->veil.call.by_measure)
		return NULL;

	if (veil_audit_watches)
		veil_audit_note_file(ctx, dentry, changes);
	/* The list is meant for these two. With any other, root could hide files from the rules. */
	if (list_empty(ignored) && (magic == TRACEFS_MAGIC || magic == DEBUGFS_MAGIC))
		return NULL;
	return ignored;
}

/* Whether a call, with the most permissive arguments, can make one of these kinds of access. */
static bool __init may_access(int number, u32 permissions)
{
	static struct audit_context ctx __initdata = {
		/* The same number is SYS_BIND, for socketcall(). */
		.argv = { O_RDWR, O_RDWR, O_RDWR },
		.openat2.flags = O_RDWR,
	};
	static struct audit_field field __initdata = { .type = AUDIT_PERM, .op = Audit_equal };
	static struct audit_krule rule __initdata = {
		.prio = 1, .field_count = 1, .fields = &field,
	};
	static const int abis[] __initconst = { AUDIT_ARCH_X86_64, AUDIT_ARCH_I386 };
	enum audit_state unused;

	field.val = permissions;
	ctx.major = number;
	guard(rcu)();
	for (int i = 0; i < ARRAY_SIZE(abis); i++) {
		ctx.arch = abis[i];
		ctx.prio = 0;
		if (audit_filter_rules(current, &rule, &ctx, NULL, &unused, false))
			return true;
	}
	return false;
}

static void __init follow(int number)
{
	__set_bit(number, veil_audit_followed);
}

/* A watch names all calls, though its permissions leave few. */
static void __init narrow_mask(struct audit_krule *rule)
{
	for (int i = 0; i < rule->field_count; i++) {
		struct audit_field *field = &rule->fields[i];

		if (field->type != AUDIT_PERM || field->op != Audit_equal)
			continue;
		for (int number = 0; number < NR_syscalls; number++) {
			if (audit_in_mask(rule, number) && !may_access(number, field->val))
				rule->mask[AUDIT_WORD(number)] &= ~AUDIT_BIT(number);
		}
	}
}

static void __init follow_rule(struct audit_krule *rule)
{
	if (rule->listnr != AUDIT_FILTER_EXIT)
		return;

	narrow_mask(rule);
	for (int number = 0; rule->action == AUDIT_ALWAYS && number < NR_syscalls; number++) {
		if (audit_in_mask(rule, number) || veil_audit_stands_in(rule, number))
			follow(number);
	}
}

static void __init follow_what_moves_paths(void)
{
	static const int calls[] __initconst = {
		__NR_mount, __NR_umount2, __NR_move_mount, __NR_pivot_root, __NR_chroot, __NR_setns,
	};

	for (int i = 0; i < ARRAY_SIZE(calls); i++)
		follow(calls[i]);
	for (int number = 0; number < NR_syscalls; number++) {
		if (may_access(number, AUDIT_PERM_WRITE))
			follow(number);
	}
}

/*
 * Linux's parser would tie a path to the file that is there now. So it sees each
 * path as a plain number, that of a watch, and the key as the only string.
 */
static int __init hide_paths(struct audit_rule_data *data, u32 types[AUDIT_MAX_FIELDS])
{
	const char *string = data->buf, *end = string + data->buflen;

	if (data->field_count > AUDIT_MAX_FIELDS)
		return -EINVAL;

	for (int i = 0; i < data->field_count; i++) {
		u32 type = data->fields[i], size = data->values[i];
		bool is_path = type == AUDIT_WATCH || type == AUDIT_DIR || type == AUDIT_EXE;
		int watch;

		types[i] = is_path ? type : 0;
		if (!is_path && type != AUDIT_FILTERKEY)
			continue;
		if (size > end - string)
			return -EINVAL;

		if (is_path) {
			watch = veil_audit_add_watch(string, size);
			if (watch < 0)
				return watch;
			data->fields[i] = AUDIT_ARG0;
			data->values[i] = watch;
		} else {
			memmove(data->buf, string, size);
		}
		string += size;
	}
	return 0;
}

static int __init add_rule(struct audit_rule_data *data, u64 priority)
{
	u32 types[AUDIT_MAX_FIELDS];
	struct audit_entry *entry;
	int error;

	error = hide_paths(data, types);
	if (error)
		return error;
	entry = audit_data_to_entry(data, struct_size(data, buf, data->buflen));
	if (IS_ERR(entry))
		return PTR_ERR(entry);

	for (int i = 0; i < data->field_count; i++)
		entry->rule.fields[i].type = types[i] ?: entry->rule.fields[i].type;
	entry->rule.prio = priority;
	follow_rule(&entry->rule);
	list_add_tail(&entry->list, &veil_audit_rules[entry->rule.listnr]);
	return 0;
}

static int __init add_rules(void *file, size_t size)
{
	for (u64 priority = VEIL_LOG_MAX_RULES; size; priority--) {
		struct audit_rule_data *data = file;
		size_t rule_size;
		int error;

		if (!priority || size < sizeof(*data))
			return -EINVAL;
		rule_size = ALIGN(struct_size(data, buf, data->buflen), 4);
		if (size < rule_size)
			return -EINVAL;

		error = add_rule(data, priority);
		if (error)
			return error;
		file += rule_size;
		size -= rule_size;
	}
	return 0;
}

static int __init load_rules(void)
{
	void *file = NULL;
	ssize_t size;
	int error;

	/* Process 1 has none unless the command line turned audit on. */
	if (!audit_context() || !audit_enabled)
		return -EOPNOTSUPP;

	wait_for_initramfs();
	size = kernel_read_file_from_path(VEIL_LOG_RULES_PATH, 0, &file, INT_MAX, NULL,
					  READING_POLICY);
	if (size < 0)
		return size;

	/* The host could cut the initrd short by giving it too little memory. */
	error = size == veil_audit_policy.rules_size ? add_rules(file, size) : -ENODATA;
	vfree(file);
	return error;
}

static int __init veil_audit_rules_init(void)
{
	int error;

	if (!veil_audit_active || !veil_audit_policy.rules_size)
		return 0;

	for (int i = 0; i < AUDIT_NR_FILTERS; i++)
		INIT_LIST_HEAD(&veil_audit_rules[i]);
	error = load_rules();
	if (error)
		panic("veil: cannot load the measured audit rules (%pe)", ERR_PTR(error));

	if (veil_audit_watches) {
		follow_what_moves_paths();
		veil_audit_doubt_watches(audit_context());
		veil_audit_resolve_watches(audit_context());
		/* The kernel may yet mount a root of its own. */
		veil_audit_doubt_watches(audit_context());
	}
	audit_context()->veil.task.rule = veil_audit_match_list(AUDIT_FILTER_TASK, 0);
	/* Otherwise audit would not note whom a signal is sent to. */
	audit_signals++;
	veil_audit_has_rules = true;
	return 0;
}
late_initcall(veil_audit_rules_init);
