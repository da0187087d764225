/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The decisions about the VMPLs of an SEV-SNP guest: who may create or run
 * which, and where an interrupt goes.  See snp-vmpl.rst.
 */
#ifndef __SVM_VMPL_RULES_H
#define __SVM_VMPL_RULES_H

#include <linux/compiler.h>
#include <linux/types.h>

#define VMPL_MONITOR	0
#define VMPL_SERVICES	1
#define VMPL_ENCLAVES	2
#define VMPL_OS		3
#define NR_VMPLS	4
#define VMPL_NONE	(-1)

/* One VMPL of one vCPU. */
struct vmpl_replica {
	bool exists;
	u64 vmsa;
	/* As its creator declared them.  KVM cannot read the VMSA. */
	u64 sev_features;
};

enum vmpl_activity {
	VMPL_OFF,		/* until it is started */
	VMPL_READY,
	VMPL_HALTED,
	VMPL_HALTED_IRQS_OFF,
	VMPL_RESET_HOLD,	/* until it is started, or gets a SIPI */
};

struct vmpl_cpu {
	struct vmpl_replica replicas[NR_VMPLS];
	enum vmpl_activity activity;

	/* To be done before the next entry.  Other vCPUs set these too. */
	int start;
	bool reset_apic;

	/* Only the vCPU's own task writes these. */
	int level;
	int entered_level;
	u64 entered_vmsa;
	bool hv_sent;
};

struct vmpl_vm {
	struct vmpl_cpu *cpus;
	unsigned int nr_cpus;
	/* The least privileged VMPL without Restricted Injection. */
	int apic_owner;
	bool may_hold;
	bool os_has_run;
	bool services_ended_os;
	bool held;
	bool stopped;
};

/* What waits for a vCPU at its APIC. */
struct vmpl_pending {
	bool interrupt;
	bool nmi;		/* and NMIs are not masked */
	bool sipi;
};

/* The decision to enter a replica. */
struct vmpl_choice {
	int level;
	struct vmpl_replica replica;
	/* It goes on from its last exit, and nobody has asked for it since. */
	bool resumed;
	bool reset_apic;
	bool consume_nmi;
};

enum vmpl_route {
	VMPL_ROUTE_NONE,
	VMPL_ROUTE_DIRECT,	/* inject it, as into any guest */
	VMPL_ROUTE_HV,		/* leave it pending, and inject #HV */
};

enum vmpl_outcome {
	VMPL_END_REPEATED,	/* an earlier end has had the same effect */
	VMPL_END_HELD,
	VMPL_END_STOPPED,
};

/*
 * The caller serializes all calls for one VM.  The exceptions are
 * vmpl_owns_apic(), and vmpl_route() in the task of the vCPU that it names.
 */
void vmpl_boot(struct vmpl_vm *vm, const struct vmpl_replica *launch);
int vmpl_create(struct vmpl_vm *vm, unsigned int caller, unsigned int target,
		unsigned int level, const struct vmpl_replica *replica);
void vmpl_start(struct vmpl_vm *vm, unsigned int caller, unsigned int target,
		int level);
bool vmpl_switch(struct vmpl_vm *vm, unsigned int index, u64 level);

bool vmpl_has_work(struct vmpl_vm *vm, unsigned int index,
		   struct vmpl_pending pending);
bool vmpl_choose(struct vmpl_vm *vm, unsigned int index,
		 struct vmpl_pending pending, struct vmpl_choice *choice);
bool vmpl_all_are_off(struct vmpl_vm *vm);
bool vmpl_park_unfit(struct vmpl_vm *vm, unsigned int index, bool resumed);
enum vmpl_route vmpl_route(struct vmpl_vm *vm, unsigned int index,
			   struct vmpl_pending pending);

bool vmpl_may_be_forged(struct vmpl_vm *vm, unsigned int index);
bool vmpl_is_harmless(u64 exit_code, u64 exit_info_1);

enum vmpl_outcome vmpl_end(struct vmpl_vm *vm, int level, bool on_request);
int vmpl_rescue(struct vmpl_vm *vm);
bool vmpl_awaits_tick(struct vmpl_vm *vm, unsigned int index);

static inline bool vmpl_owns_apic(struct vmpl_vm *vm, int level)
{
	return READ_ONCE(vm->apic_owner) == level;
}

static inline bool vmpl_is_halted(struct vmpl_cpu *cpu)
{
	return cpu->activity == VMPL_HALTED ||
	       cpu->activity == VMPL_HALTED_IRQS_OFF;
}

#endif /* __SVM_VMPL_RULES_H */
