// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tells whether the rules may select a system call that has not ended yet.
 *
 * Linux asks only at the call's exit. This asks at its entry, and again each
 * time that the call reaches a file or an address, with what is known by then.
 */

#include <linux/rculist.h>
#include <linux/string.h>

#include "internal.h"

struct search {
	struct audit_context *ctx;
	/* The file that the call is about to create, or NULL. */
	const struct dentry *created;
	const struct audit_krule *best;
};

static bool rule_may_match(struct search *search, const struct audit_krule *rule,
			   struct audit_names *name)
{
	/* A guess may select a call, but never exempt one. */
	bool may_guess = rule->action != AUDIT_NEVER;
	struct audit_krule probe = *rule;
	enum audit_state unused;
	int i;

	probe.filterkey = NULL;
	probe.field_count = 1;
	for (i = 0; i < rule->field_count; i++) {
		u32 type = rule->fields[i].type;
		bool matches;

		if (type == AUDIT_EXIT || type == AUDIT_SUCCESS) {
			matches = may_guess;
		} else if (type == AUDIT_WATCH && !name) {
			/* A watched file that does not exist yet has only its name. */
			matches = may_guess && !strcmp(kbasename(audit_watch_path(rule->watch)),
						       search->created->d_name.name);
		} else {
			probe.fields = &rule->fields[i];
			search->ctx->prio = 0;
			matches = audit_filter_rules(current, &probe, search->ctx, name,
						     &unused, false);
		}
		if (!matches)
			return false;
	}
	return true;
}

static void search_list(struct search *search, struct list_head *list, struct audit_names *name)
{
	struct audit_entry *entry;

	list_for_each_entry_rcu(entry, list, list) {
		const struct audit_krule *rule = &entry->rule;

		if (search->best && rule->prio <= search->best->prio)
			continue;
		if (audit_in_mask(rule, search->ctx->major) && rule_may_match(search, rule, name))
			search->best = rule;
	}
}

static void search_exit_rules(struct search *search)
{
	struct audit_context *ctx = search->ctx;
	struct audit_names *name;
	/* Matching changes these, and the exit must find them as they were. */
	u64 prio = ctx->prio;
	pid_t ppid = ctx->ppid;

	search_list(search, &audit_filter_list[AUDIT_FILTER_EXIT], NULL);
	list_for_each_entry(name, &ctx->names_list, list)
		search_list(search, &audit_inode_hash[audit_hash_ino(name->ino)], name);
	if (search->created)
		search_list(search, &audit_inode_hash[audit_hash_ino((u32)AUDIT_INO_UNSET)], NULL);

	ctx->prio = prio;
	ctx->ppid = ppid;
}

/* On a match, @key receives the rule's key, which may be empty. */
bool veil_audit_match(struct audit_context *ctx, const struct dentry *created,
		      char key[AUDIT_MAX_KEY_LEN + 1])
{
	struct search search = { .ctx = ctx, .created = created };
	const char *rule_key = ctx->filterkey;

	guard(rcu)();
	/* A task rule selects all of a task's calls. */
	if (ctx->state != AUDIT_STATE_RECORD) {
		search_exit_rules(&search);
		if (!search.best || search.best->action == AUDIT_NEVER)
			return false;
		rule_key = search.best->filterkey;
	}
	strscpy(key, rule_key ?: "", AUDIT_MAX_KEY_LEN + 1);
	return audit_filter(AUDIT_SYSCALL, AUDIT_FILTER_EXCLUDE);
}
