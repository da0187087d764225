/*
 * Emulated AMD SEV-SNP: counts of instructions, and the guest's marks
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cpu.h"
#include "qemu/timer.h"
#include "internal.h"

bool snp_meter_active;

void snp_meter_count(CPUState *cs)
{
    CPUX86State *env = cpu_env(cs);

    if (snp_metered()) {
        snp_model_count(cs->cpu_index,
                        qatomic_read(&env->snp_supervisor_insns),
                        qatomic_read(&env->snp_user_insns),
                        qatomic_read(&env->snp_bytes_copied));
    }
}

/* For CPUID.  Returns false if it is an ordinary one. */
bool snp_meter_mark(CPUX86State *env)
{
    struct timespec used;
    CPUState *cs;

    if (!snp_metered() || !snp_model_is_mark(env->regs[R_EAX])) {
        return false;
    }
    CPU_FOREACH(cs) {
        snp_meter_count(cs);
    }
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    snp_model_mark(env->regs[R_ECX],
                   used.tv_sec * NANOSECONDS_PER_SECOND + used.tv_nsec);
    return true;
}
