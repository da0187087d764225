/*
 * Emulated AMD SEV-SNP: what the parts of the glue share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef I386_TCG_SNP_INTERNAL_H
#define I386_TCG_SNP_INTERNAL_H

#include "snp-emulator.h"
#include "sev.h"

/* The rules are in a Rust library. This directory only connects it to QEMU. */
#include <veil-snp.h>

/* Only the vCPU's own thread uses this. */
typedef struct SnpVcpu {
    /* The VMSA whose registers are in the CPU state, or NULL. */
    struct sev_es_save_area *vmsa;
    /* Why the vCPU is halted, while it still has a VMSA. */
    SnpExit exit;
    SnpNestedFault fault;
} QEMU_ALIGNED(64) SnpVcpu;

extern SnpVcpu *snp_vcpus;
extern uint8_t *snp_private_memory;
extern const SnpHost snp_host;

static inline SnpVcpu *snp_vcpu(CPUState *cs)
{
    return &snp_vcpus[cs->cpu_index];
}

void snp_host_start(void);
void snp_memory_init(Object *owner, uint64_t size);
SnpFault snp_fault(SnpOutcome outcome);

void snp_load_vmsa(CPUX86State *env, const struct sev_es_save_area *vmsa);
void snp_save_vmsa(CPUX86State *env, struct sev_es_save_area *vmsa);

void snp_meter_count(CPUState *cs);
bool snp_meter_mark(CPUX86State *env);

void snp_request_exit(CPUState *cs, SnpExit exit);
G_NORETURN void snp_exit(CPUState *cs, SnpExit exit, uintptr_t retaddr);

#endif
