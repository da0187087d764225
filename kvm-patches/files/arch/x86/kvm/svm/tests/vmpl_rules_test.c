// SPDX-License-Identifier: GPL-2.0-only
/*
 * Runs each case of vmpl_rules.vectors, whose head explains the notation.
 */

#include <kunit/test.h>
#include <linux/kstrtox.h>
#include <linux/module.h>
#include <linux/string.h>

/* A copy of its own lets the test run in a kernel without KVM. */
#include "../vmpl_rules.c"
#include "vmpl_vectors.h"

#define CASE_START	"\ncase "
#define MAX_CPUS	4
#define MAX_NUMBERS	4
#define LAUNCH_VMSA	1

struct step {
	char *verb;
	u64 numbers[MAX_NUMBERS];
	/* The operands that are not numbers, each between spaces. */
	char words[64];
};

struct machine {
	struct vmpl_vm vm;
	struct vmpl_cpu cpus[MAX_CPUS];
	char text[64];
};

static bool says(struct step *step, const char *word)
{
	char spaced[32];

	snprintf(spaced, sizeof(spaced), " %s ", word);
	return strstr(step->words, spaced);
}

static struct vmpl_pending pending_of(struct step *step)
{
	return (struct vmpl_pending) {
		.interrupt = says(step, "irq"),
		.nmi = says(step, "nmi"),
		.sipi = says(step, "sipi"),
	};
}

static struct vmpl_replica replica_of(struct step *step, u64 vmsa)
{
	return (struct vmpl_replica) {
		.exists = true,
		.vmsa = vmsa,
		.sev_features = says(step, "restricted") ?
				SVM_SEV_FEAT_RESTRICTED_INJECTION : 0,
	};
}

static const char *verdict(bool allowed)
{
	return allowed ? "ok" : "refused";
}

static const char *outcome_name(int outcome)
{
	static const char * const names[] = {
		[VMPL_END_REPEATED] = "repeated",
		[VMPL_END_HELD] = "held",
		[VMPL_END_STOPPED] = "stopped",
	};

	return outcome < 0 ? "refused" : names[outcome];
}

static const char *do_launch(struct machine *m, struct step *step)
{
	struct vmpl_replica launch = replica_of(step, LAUNCH_VMSA);

	m->vm = (struct vmpl_vm) {
		.cpus = m->cpus,
		.nr_cpus = min_t(u64, step->numbers[0], MAX_CPUS),
		.may_hold = says(step, "hold"),
	};
	vmpl_boot(&m->vm, &launch);
	return "ok";
}

static const char *do_create(struct machine *m, struct step *step)
{
	struct vmpl_replica replica = replica_of(step, step->numbers[3]);
	u64 *n = step->numbers;

	replica.exists = strcmp(step->verb, "destroy");
	if (vmpl_create(&m->vm, n[0], n[1], n[2], &replica))
		return "refused";

	if (!strcmp(step->verb, "start"))
		vmpl_start(&m->vm, n[0], n[1], n[2]);
	return "ok";
}

static const char *do_switch(struct machine *m, struct step *step)
{
	return verdict(vmpl_switch(&m->vm, step->numbers[0], step->numbers[1]));
}

static const char *do_enter(struct machine *m, struct step *step)
{
	bool woken = vmpl_has_work(&m->vm, step->numbers[0], pending_of(step));
	struct vmpl_choice choice;

	if (!vmpl_choose(&m->vm, step->numbers[0], pending_of(step), &choice))
		return woken && vmpl_all_are_off(&m->vm) ? "dead" : "sleeps";

	snprintf(m->text, sizeof(m->text), "%d %llu%s%s%s", choice.level,
		 choice.replica.vmsa, choice.resumed ? " resumed" : "",
		 choice.reset_apic ? " reset-apic" : "",
		 choice.consume_nmi ? " consume-nmi" : "");
	return m->text;
}

static const char *do_halt(struct machine *m, struct step *step)
{
	m->cpus[step->numbers[0]].activity =
		says(step, "reset-hold") ? VMPL_RESET_HOLD :
		says(step, "irqs-off") ? VMPL_HALTED_IRQS_OFF : VMPL_HALTED;
	return "ok";
}

static const char *do_unfit(struct machine *m, struct step *step)
{
	return vmpl_park_unfit(&m->vm, step->numbers[0], says(step, "resumed")) ?
	       "parked" : "failed";
}

static const char *do_route(struct machine *m, struct step *step)
{
	static const char * const names[] = {
		[VMPL_ROUTE_NONE] = "none",
		[VMPL_ROUTE_DIRECT] = "direct",
		[VMPL_ROUTE_HV] = "hv",
	};

	return names[vmpl_route(&m->vm, step->numbers[0], pending_of(step))];
}

static const char *do_request(struct machine *m, struct step *step)
{
	return verdict(!vmpl_may_be_forged(&m->vm, step->numbers[0]) ||
		       vmpl_is_harmless(step->numbers[1], step->numbers[2]));
}

static const char *do_end(struct machine *m, struct step *step)
{
	return outcome_name(vmpl_end(&m->vm, step->numbers[0],
				     says(step, "on-request")));
}

static const char *do_rescue(struct machine *m, struct step *step)
{
	return outcome_name(vmpl_rescue(&m->vm));
}

static const char *do_tick(struct machine *m, struct step *step)
{
	unsigned int i;

	for (i = 0; i < m->vm.nr_cpus; i++) {
		if (vmpl_awaits_tick(&m->vm, i))
			m->cpus[i].activity = VMPL_READY;
	}
	return "ok";
}

static const struct {
	const char *name;
	const char *(*perform)(struct machine *m, struct step *step);
} verbs[] = {
	{ "launch", do_launch },
	{ "register", do_create },
	{ "start", do_create },
	{ "destroy", do_create },
	{ "switch", do_switch },
	{ "enter", do_enter },
	{ "halt", do_halt },
	{ "unfit", do_unfit },
	{ "route", do_route },
	{ "request", do_request },
	{ "end", do_end },
	{ "rescue", do_rescue },
	{ "tick", do_tick },
};

static const char *perform(struct machine *m, char *command)
{
	struct step step = { .verb = strsep(&command, " "), .words = " " };
	unsigned int i, count = 0;
	char *word;

	while ((word = strsep(&command, " "))) {
		if (count < MAX_NUMBERS && !kstrtou64(word, 0, &step.numbers[count])) {
			count++;
		} else {
			strlcat(step.words, word, sizeof(step.words));
			strlcat(step.words, " ", sizeof(step.words));
		}
	}

	for (i = 0; i < ARRAY_SIZE(verbs); i++) {
		if (!strcmp(step.verb, verbs[i].name))
			return verbs[i].perform(m, &step);
	}
	return "an unknown verb";
}

static void vmpl_rules_test_vectors(struct kunit *test)
{
	struct machine *m = kunit_kzalloc(test, sizeof(*m), GFP_KERNEL);
	const char *line = test->param_value;
	char copy[128], *command, *expected;
	int length;

	KUNIT_ASSERT_NOT_NULL(test, m);

	while ((line = strchr(line, '\n')) && !str_has_prefix(line, CASE_START)) {
		line++;
		length = strcspn(line, "#\n");
		snprintf(copy, sizeof(copy), "%.*s", length, line);
		expected = copy;
		command = strim(strsep(&expected, ":"));
		if (!*command)
			continue;

		KUNIT_ASSERT_STREQ_MSG(test, perform(m, command),
				       expected ? strim(expected) : "ok",
				       "in the step \"%.*s\"", length, line);
	}
}

/* A parameter points at the title of its case. */
static const void *next_case(const void *previous, char *description)
{
	const char *title = strstr(previous ?: vmpl_vectors, CASE_START);

	if (!title)
		return NULL;

	title += strlen(CASE_START);
	snprintf(description, KUNIT_PARAM_DESC_SIZE, "%.*s",
		 (int)strcspn(title, "\n"), title);
	return title;
}

static struct kunit_case vmpl_rules_cases[] = {
	KUNIT_CASE_PARAM(vmpl_rules_test_vectors, next_case),
	{}
};

static struct kunit_suite vmpl_rules_suite = {
	.name = "kvm_amd_vmpl_rules",
	.test_cases = vmpl_rules_cases,
};
kunit_test_suite(vmpl_rules_suite);

MODULE_DESCRIPTION("KUnit tests of KVM's rules for SEV-SNP VMPLs");
MODULE_LICENSE("GPL");
