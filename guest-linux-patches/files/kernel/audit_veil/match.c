// SPDX-License-Identifier: GPL-2.0-only
/*
 * Judges a system call by root's rules or by the measured ones.
 *
 * Linux asks only at the call's exit. This also asks at its entry, and again
 * each time that the call reaches a file or an address, with what is known by
 * then. So it puts a rule's fields to Linux's matcher one at a time.
 */

#include <linux/err.h>
#include <linux/rculist.h>
#include <linux/string.h>

#include "internal.h"

struct search {
	/* NULL for the lists that judge no call. */
	struct audit_context *ctx;
	enum veil_audit_stage stage;
	bool measured;
	/* The type of the record that is judged, if one is. */
	int type;
	/* The file that the call is about to create, or NULL. */
	const struct dentry *created;
	const struct audit_krule *best;
};

/*
 * Whether a call does the work of one that the rule names, so that it would be
 * a way round the rule. With no rule: whether it does that for any.
 */
bool veil_audit_stands_in(const struct audit_krule *rule, int number)
{
	static const int transfers[] = {
		__NR_read, __NR_readv, __NR_pread64, __NR_preadv, __NR_preadv2,
		__NR_write, __NR_writev, __NR_pwrite64, __NR_pwritev, __NR_pwritev2,
	};

	if (number == __NR_execveat)
		return !rule || audit_in_mask(rule, __NR_execve);
	if (number != __NR_io_submit)
		return false;

	for (int i = 0; i < ARRAY_SIZE(transfers); i++) {
		if (!rule || audit_in_mask(rule, transfers[i]))
			return true;
	}
	return false;
}

/* Audit compares results as unsigned numbers of 32 bits. */
static bool asks_for_failure(const struct audit_field *field)
{
	if (field->type == AUDIT_SUCCESS)
		return field->op == (field->val ? Audit_not_equal : Audit_equal);
	if (field->op == Audit_lt)
		return !field->val;
	return field->op != Audit_not_equal && field->op != Audit_le &&
	       field->val >= (u32)-MAX_ERRNO;
}

/* Whether the field is about something that the call has yet to reach at its entry. */
static bool comes_later(const struct audit_context *ctx, const struct audit_field *field)
{
	switch (field->type) {
	case AUDIT_DEVMAJOR:
	case AUDIT_DEVMINOR:
	case AUDIT_INODE:
	case AUDIT_OBJ_UID:
	case AUDIT_OBJ_GID:
	case AUDIT_OBJ_USER ... AUDIT_OBJ_LEV_HIGH:
	case AUDIT_WATCH:
	case AUDIT_DIR:
	case AUDIT_FILETYPE:
	case AUDIT_SADDR_FAM:
	case AUDIT_FIELD_COMPARE:
		return true;
	case AUDIT_PERM:
		return ctx->major == __NR_openat2;
	default:
		return false;
	}
}

static bool linux_matches(struct search *search, const struct audit_krule *rule,
			  struct audit_field *field, struct audit_names *name)
{
	struct audit_context *ctx = search->ctx;
	/* The matcher reads no more of a rule than this. The mask is too large to copy. */
	struct audit_krule probe;
	enum audit_state unused;
	bool matches;
	pid_t ppid;
	u64 prio;

	probe.action = rule->action;
	probe.prio = 1;
	probe.field_count = 1;
	probe.fields = field;
	probe.filterkey = NULL;
	probe.watch = rule->watch;
	probe.tree = rule->tree;
	probe.exe = rule->exe;
	if (!ctx)
		return audit_filter_rules(current, &probe, NULL, NULL, &unused, false);

	/* Matching changes these, and the exit must find them as they were. */
	prio = ctx->prio;
	ppid = ctx->ppid;
	ctx->prio = 0;
	matches = audit_filter_rules(current, &probe, ctx, name, &unused, false);
	ctx->prio = prio;
	ctx->ppid = ppid;
	return matches;
}

static bool field_matches(struct search *search, const struct audit_krule *rule,
			  struct audit_field *field, struct audit_names *name)
{
	struct audit_context *ctx = search->ctx;
	/* A guess may select a call, but never exempt one. */
	bool may_guess = rule->action != AUDIT_NEVER;

	if (search->stage == VEIL_STAGE_EVER && comes_later(ctx, field))
		return may_guess;

	switch (field->type) {
	case AUDIT_EXIT:
	case AUDIT_SUCCESS:
		if (search->stage == VEIL_STAGE_RESULT)
			break;
		/* A call that fails takes no effect, so its record need not come first. */
		return may_guess && (search->stage == VEIL_STAGE_EVER || !asks_for_failure(field));
	case AUDIT_ARG0 ... AUDIT_ARG3:
		/* A call that stands in for another has other arguments. */
		if (ctx && !audit_in_mask(rule, ctx->major))
			return true;
		break;
	case AUDIT_MSGTYPE:
		return audit_comparator(search->type, field->op, field->val);
	case AUDIT_EXE:
		if (search->measured)
			return veil_audit_runs(field->val) == (field->op == Audit_equal);
		break;
	case AUDIT_DIR:
		if (search->measured)
			return ctx && test_bit(field->val, ctx->veil.within);
		break;
	case AUDIT_WATCH:
		if (search->measured)
			return ctx && test_bit(field->val, ctx->veil.at);
		/* A watched file that does not exist yet has only its name. */
		if (!name)
			return may_guess && !strcmp(kbasename(audit_watch_path(rule->watch)),
						    search->created->d_name.name);
		break;
	}
	return linux_matches(search, rule, field, name);
}

static bool rule_matches(struct search *search, const struct audit_krule *rule,
			 struct audit_names *name)
{
	struct audit_context *ctx = search->ctx;

	if (ctx && !audit_in_mask(rule, ctx->major) &&
	    !(rule->action == AUDIT_ALWAYS &&
	      veil_audit_stands_in(rule, veil_audit_native_call(ctx))))
		return false;

	for (int i = 0; i < rule->field_count; i++) {
		if (!field_matches(search, rule, &rule->fields[i], name))
			return false;
	}
	return true;
}

static void search_list(struct search *search, struct list_head *list, struct audit_names *name)
{
	struct audit_entry *entry;

	list_for_each_entry_rcu(entry, list, list) {
		const struct audit_krule *rule = &entry->rule;

		if (!(search->best && rule->prio <= search->best->prio) &&
		    rule_matches(search, rule, name))
			search->best = rule;
	}
}

static void search_roots_rules(struct search *search)
{
	struct audit_names *name;

	search_list(search, &audit_filter_list[AUDIT_FILTER_EXIT], NULL);
	if (search->stage == VEIL_STAGE_EVER) {
		for (int i = 0; i < AUDIT_INODE_BUCKETS; i++)
			search_list(search, &audit_inode_hash[i], NULL);
		return;
	}

	list_for_each_entry(name, &search->ctx->names_list, list)
		search_list(search, &audit_inode_hash[audit_hash_ino(name->ino)], name);
	if (search->created)
		search_list(search, &audit_inode_hash[audit_hash_ino((u32)AUDIT_INO_UNSET)], NULL);
}

/* Joins keys as auditctl does, so that a search for either finds the event. */
void veil_audit_add_key(char keys[VEIL_KEYS_SIZE], const char *key)
{
	if (!key || !strcmp(keys, key))
		return;

	if (*keys)
		strlcat(keys, "\001", VEIL_KEYS_SIZE);
	strlcat(keys, key, VEIL_KEYS_SIZE);
}

/* On a match, this adds the rule's key to @keys. @created is as in struct search. */
bool veil_audit_match_root(struct audit_context *ctx, enum veil_audit_stage stage,
			   const struct dentry *created, char keys[VEIL_KEYS_SIZE])
{
	struct search search = { .ctx = ctx, .stage = stage, .created = created };
	const char *key = ctx->filterkey;

	if (!ctx->veil.call.by_root)
		return false;

	guard(rcu)();
	/* A task rule selects all of a task's calls. */
	if (ctx->state != AUDIT_STATE_RECORD) {
		search_roots_rules(&search);
		if (!search.best || search.best->action == AUDIT_NEVER)
			return false;
		key = search.best->filterkey;
	}
	if (!audit_filter(AUDIT_SYSCALL, AUDIT_FILTER_EXCLUDE))
		return false;

	veil_audit_add_key(keys, key);
	return true;
}

/* The first measured rule of a list that matches the current task and a record's type, or NULL. */
const struct audit_krule *veil_audit_match_list(unsigned int list, int type)
{
	struct search search = { .stage = VEIL_STAGE_RESULT, .measured = true, .type = type };

	guard(rcu)();
	search_list(&search, &veil_audit_rules[list], NULL);
	return search.best;
}

/* As veil_audit_match_root(). */
bool veil_audit_match_measured(struct audit_context *ctx, enum veil_audit_stage stage,
			       char keys[VEIL_KEYS_SIZE])
{
	struct search search = { .ctx = ctx, .stage = stage, .measured = true };

	if (!ctx->veil.call.by_measure)
		return false;

	search.best = ctx->veil.task.rule;
	if (!search.best) {
		guard(rcu)();
		search_list(&search, &veil_audit_rules[AUDIT_FILTER_EXIT], NULL);
	}
	if (!search.best || search.best->action == AUDIT_NEVER ||
	    veil_audit_match_list(AUDIT_FILTER_EXCLUDE, AUDIT_SYSCALL))
		return false;

	veil_audit_add_key(keys, search.best->filterkey);
	return true;
}
