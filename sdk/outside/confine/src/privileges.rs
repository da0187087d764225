//! What the process gives up, whatever its policy.

#![allow(unsafe_code, reason = "makes raw system calls")]

use std::io;

use linux_raw_sys::errno::EPERM;
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::PR_SET_NO_NEW_PRIVS;
use linux_raw_sys::ptrace::{
    AUDIT_ARCH_X86_64, BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW,
    SECCOMP_RET_ERRNO, SECCOMP_SET_MODE_FILTER, sock_filter, sock_fprog,
};
use veil_calls::table::ROWS;
use veil_policy::Policy;

use crate::sys::{self, address, checked};

/// The rules on paths and addresses bound all that these allow. The last is for the log.
const KEPT: [u32; 7] = [
    CAP_CHOWN,
    CAP_DAC_OVERRIDE,
    CAP_FOWNER,
    CAP_SETGID,
    CAP_SETUID,
    CAP_NET_BIND_SERVICE,
    CAP_AUDIT_WRITE,
];

pub fn drop_capabilities() -> io::Result<()> {
    let mut header = [_LINUX_CAPABILITY_VERSION_3, 0];
    let mut sets = [[0_u32; 3]; 2];
    let args = [address(&raw mut header), address(&raw mut sets)];
    // SAFETY: Linux writes only to `header` and `sets`.
    checked("read capabilities", unsafe {
        sys::call(__NR_capget, &args)
    })?;
    let kept: u32 = KEPT.iter().map(|bit| 1 << bit).sum();
    let sets = [[sets[0][0] & kept, sets[0][1] & kept, 0], [0; 3]];
    let args = [address(&raw mut header), address(&sets)];
    // SAFETY: Linux writes only to `header`.
    checked("drop capabilities", unsafe {
        sys::call(__NR_capset, &args)
    })?;
    // SAFETY: it takes no pointer.
    let result = unsafe { sys::call(__NR_prctl, &[PR_SET_NO_NEW_PRIVS.into(), 1]) };
    checked("give up new privileges", result).map(drop)
}

/// What the process needs for itself, besides the calls of the table.
const OWN_CALLS: [u32; 19] = [
    __NR_mmap,
    __NR_mprotect,
    __NR_munmap,
    __NR_mremap,
    __NR_msync,
    __NR_madvise,
    __NR_brk,
    __NR_shmat,
    __NR_shmdt,
    __NR_futex,
    __NR_clone,
    __NR_set_tid_address,
    __NR_rt_sigaction,
    __NR_rt_sigreturn,
    __NR_restart_syscall,
    __NR_capget,
    __NR_capset,
    __NR_exit,
    __NR_exit_group,
];

/// The filter looks at numbers alone, so Linux caches its verdicts and never runs it again.
pub fn filter_calls(policy: &Policy) -> io::Result<()> {
    const NUMBER: u32 = 0;
    const ARCHITECTURE: u32 = 4;
    let instruction = |code: u32, k, jt, jf| sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let load = |field| instruction(BPF_LD | BPF_W | BPF_ABS, field, 0, 0);
    let skip =
        |value, if_equal, if_not| instruction(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, if_not);
    let give = |verdict| instruction(BPF_RET | BPF_K, verdict, 0, 0);
    let deny = give(SECCOMP_RET_ERRNO | EPERM);

    let mut program = vec![
        load(ARCHITECTURE),
        skip(AUDIT_ARCH_X86_64, 1, 0),
        deny,
        load(NUMBER),
    ];
    let forwarded = ROWS.iter().filter(|row| policy.admits(row));
    for number in forwarded.map(|row| row.number.into()).chain(OWN_CALLS) {
        program.extend([skip(number, 0, 1), give(SECCOMP_RET_ALLOW)]);
    }
    program.push(deny);
    let program = sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    let args = [SECCOMP_SET_MODE_FILTER.into(), 0, address(&program)];
    // SAFETY: Linux only reads.
    checked("set a seccomp filter", unsafe {
        sys::call(__NR_seccomp, &args)
    })
    .map(drop)
}
