/*
 * Emulated AMD SEV-SNP: instructions, intercepts and MSRs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cpu.h"
#include "exec/helper-proto.h"
#include "tcg/helper-tcg.h"
#include "internal.h"

#define MSR_SEV_GHCB   0xc0010130
#define MSR_SEV_STATUS 0xc0010131

typedef SnpOutcome RmpInsn(size_t vcpu, uint64_t address, uint32_t size,
                           uint64_t rdx, SnpStatus *status,
                           SnpNestedFault *fault);

/* Sets EAX and the flags, except for CF, which it returns. */
static bool rmp_insn(CPUX86State *env, RmpInsn *insn, vaddr addr, uintptr_t ra)
{
    CPUState *cs = env_cpu(env);
    hwaddr paddr = snp_walk_for_read(env, addr, ra);
    SnpStatus status;
    SnpOutcome outcome = insn(cs->cpu_index, paddr, env->regs[R_ECX],
                              env->regs[R_EDX], &status, &snp_vcpu(cs)->fault);

    if (outcome == SNP_OUTCOME_SHARED_OPERAND) {
        env->cr[2] = addr;
    }
    if (outcome != SNP_OUTCOME_OK) {
        snp_raise_fault(env, snp_fault(outcome), ra);
    }
    env->regs[R_EAX] = status.eax;
    CC_SRC = (cpu_cc_compute_all(env) & CC_C) | compute_pf(status.eax) |
             (status.eax ? 0 : CC_Z);
    CC_OP = CC_OP_EFLAGS;
    return status.unchanged;
}

void helper_pvalidate(CPUX86State *env, target_ulong addr)
{
    bool unchanged = rmp_insn(env, snp_model_pvalidate, addr, GETPC());

    CC_SRC = (CC_SRC & ~CC_C) | (unchanged ? CC_C : 0);
}

void helper_rmpadjust(CPUX86State *env, target_ulong addr)
{
    rmp_insn(env, snp_model_rmpadjust, addr, GETPC());
}

void helper_invlpgb(CPUX86State *env, target_ulong rax)
{
    if (!snp_model_invlpgb(env_cpu(env)->cpu_index, rax, env->regs[R_ECX],
                           env->regs[R_EDX])) {
        raise_exception_ra(env, EXCP0D_GPF, GETPC());
    }
}

void helper_tlbsync(CPUX86State *env)
{
    snp_model_tlbsync(env_cpu(env)->cpu_index);
}

void helper_vmgexit(CPUX86State *env)
{
    do_end_instruction(env);
    snp_exit(env_cpu(env), SNP_EXIT_VMGEXIT, 0);
}

bool snp_may_intercept(uint32_t type)
{
    return snp_model_may_intercept(type);
}

void snp_check_intercept(CPUX86State *env, uint32_t type, uintptr_t retaddr)
{
    if (type == SVM_EXIT_CPUID && snp_meter_mark(env)) {
        return;
    }
    if (snp_model_raises_vc(env_cpu(env)->cpu_index, type, env->regs[R_ECX])) {
        raise_exception_err_ra(env, EXCP1D_VC, type, retaddr);
    }
}

/* Returns false if ECX names an ordinary MSR. */
bool snp_rdmsr(CPUX86State *env)
{
    int vcpu = env_cpu(env)->cpu_index;
    uint64_t value;

    switch ((uint32_t)env->regs[R_ECX]) {
    case MSR_SEV_GHCB:
        value = snp_model_ghcb_msr(vcpu);
        break;
    case MSR_SEV_STATUS:
        value = snp_model_sev_status(vcpu);
        break;
    default:
        return false;
    }
    env->regs[R_EAX] = (uint32_t)value;
    env->regs[R_EDX] = value >> 32;
    return true;
}

bool snp_wrmsr(CPUX86State *env)
{
    if ((uint32_t)env->regs[R_ECX] != MSR_SEV_GHCB) {
        return false;
    }
    snp_model_set_ghcb_msr(env_cpu(env)->cpu_index,
                           deposit64(env->regs[R_EAX], 32, 32,
                                     env->regs[R_EDX]));
    return true;
}

/* If so, this has set the flags, and the result is zero. */
bool snp_entropy_fails(CPUX86State *env)
{
    bool claims_success;

    if (!snp_model_entropy_fails(env_cpu(env)->cpu_index, &claims_success)) {
        return false;
    }
    CC_SRC = claims_success ? CC_C : 0;
    CC_OP = CC_OP_EFLAGS;
    return true;
}
