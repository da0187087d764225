//! The calls of Linux 6.12 that the table lacks. docs/system-calls.md says why.

use crate::table;

macro_rules! calls {
    ($($number:ident)*) => {
        &[$((
            linux_raw_sys::general::$number as u16,
            stringify!($number).split_at("__NR_".len()).1,
        )),*]
    };
}

/// The calls that the runtime answers itself, or by other means than forwarding.
pub const INSIDE: &[(u16, &str)] = calls! {
    __NR_mmap __NR_mprotect __NR_munmap __NR_brk __NR_rt_sigaction __NR_rt_sigreturn __NR_mremap
    __NR_msync __NR_mincore __NR_madvise __NR_shmat __NR_clone __NR_fork __NR_vfork __NR_exit
    __NR_shmdt __NR_sigaltstack __NR_mlock __NR_munlock __NR_mlockall __NR_munlockall
    __NR_arch_prctl __NR_futex __NR_set_tid_address __NR_exit_group __NR_mbind __NR_set_mempolicy
    __NR_get_mempolicy __NR_set_robust_list __NR_get_robust_list __NR_vmsplice __NR_process_vm_readv
    __NR_process_vm_writev __NR_getrandom __NR_membarrier __NR_mlock2 __NR_pkey_mprotect
    __NR_pkey_alloc __NR_pkey_free __NR_clone3 __NR_futex_waitv __NR_set_mempolicy_home_node
    __NR_futex_wake __NR_futex_wait __NR_futex_requeue __NR_mseal
};

/// The calls that fail with `ENOSYS`.
pub const ABSENT: &[(u16, &str)] = calls! {
    __NR_ptrace __NR_uselib __NR_modify_ldt __NR__sysctl __NR_iopl __NR_ioperm __NR_create_module
    __NR_get_kernel_syms __NR_query_module __NR_nfsservctl __NR_getpmsg __NR_putpmsg
    __NR_afs_syscall __NR_tuxcall __NR_security __NR_set_thread_area __NR_io_setup __NR_io_destroy
    __NR_io_getevents __NR_io_submit __NR_io_cancel __NR_get_thread_area __NR_lookup_dcookie
    __NR_epoll_ctl_old __NR_epoll_wait_old __NR_remap_file_pages __NR_restart_syscall __NR_vserver
    __NR_kexec_load __NR_migrate_pages __NR_move_pages __NR_perf_event_open __NR_seccomp __NR_bpf
    __NR_userfaultfd __NR_io_pgetevents __NR_rseq __NR_uretprobe __NR_io_uring_setup
    __NR_io_uring_enter __NR_io_uring_register __NR_process_madvise __NR_memfd_secret
    __NR_map_shadow_stack
};

/// The name of any call of Linux 6.12.
pub fn name_of(number: u64) -> Option<&'static str> {
    let mut others = INSIDE.iter().chain(ABSENT);
    match table::lookup(number) {
        Some(row) => Some(row.name),
        None => others.find(|it| u64::from(it.0) == number).map(|it| it.1),
    }
}
