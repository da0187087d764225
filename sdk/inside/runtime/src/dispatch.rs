//! Decides who answers each system call.

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_GET_MDWE, PR_SET_MDWE};
use veil_calls::Call;

use crate::descriptors::forward;
use crate::fs::{self, handout};
use crate::memory::{advice, mapping, resize, user};
use crate::process::clone::{self, Arguments};
use crate::process::futex::{calls as futex, robust};
use crate::process::signal::{actions, delivery, frame as signal_frame, masks};
use crate::process::{credentials, debug, ending, fork, own_memory, random, thread, time, timers};
use crate::profiles::{exec, inputs};
use crate::sys::errno::{self, EINVAL, ENOSPC, ENOSYS, INTERRUPTED, NOT_STARTED, Result, require};
use crate::sys::frame::Frame;
use crate::sys::{boot, family};

const VEIL_CALLS: core::ops::Range<u32> = 0x5600..0x5700;

/// Answers the call in `frame`, which points past its instruction of `size` bytes.
///
/// If a signal interrupted the call, `frame` is set to make it again. Returns `size` if that stands
/// only for a handler with `SA_RESTART`.
pub fn system_call(frame: &mut Frame, size: u64) -> Option<u64> {
    let it = &mut frame.registers;
    let call = Call {
        number: it.rax & u64::from(u32::MAX),
        args: [it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9],
    };
    (it.rcx, it.r11) = (frame.upcall.rip, frame.upcall.rflags);
    if let __NR_exit | __NR_exit_group | __NR_execve | __NR_execveat = call.number as u32 {
        debug::trace(&call, None);
    }
    // The RAX that it restores is no result, and must not be taken for a restart.
    if call.number == __NR_rt_sigreturn.into() {
        if delivery::sigreturn(frame).is_err() {
            frame.upcall.rip -= size;
        }
        return None;
    }
    let result = answer(&call, frame);
    if let Err(error @ (INTERRUPTED | NOT_STARTED)) = result {
        frame.upcall.rip -= size;
        return (error == INTERRUPTED).then_some(size);
    }
    frame.registers.rax = errno::encode(result) as u64;
    debug::trace(&call, Some(errno::encode(result)));
    None
}

pub fn answer(call: &Call, frame: &mut Frame) -> Result {
    let [a, b, c, d, e, f] = call.args;
    if boot::pins() {
        inputs::check(call)?;
    }
    match call.number as u32 {
        __NR_brk => Ok(resize::brk(a)),
        __NR_munmap => mapping::munmap(a, b),
        __NR_mprotect => mapping::mprotect(a, b, c),
        __NR_mremap => resize::mremap(a, b, c, d as u32, e),
        __NR_prctl if matches!(a as u32, PR_SET_MDWE | PR_GET_MDWE) => {
            mapping::code_rules(call.args)
        }
        __NR_mseal => mapping::mseal(a, b, c),
        __NR_madvise => advice::madvise(a, b, c as u32),
        __NR_msync => advice::msync(a, b, c as u32),
        __NR_mincore => advice::mincore(a, b, c),
        __NR_mlock => advice::lock(a, b, true),
        __NR_munlock => advice::lock(a, b, false),
        __NR_mlock2 => {
            require(c as u32 <= MLOCK_ONFAULT, EINVAL).and_then(|()| advice::lock(a, b, true))
        }
        __NR_mlockall => advice::mlockall(a as u32),
        __NR_munlockall => advice::lock_all(false, Some(false)),
        __NR_process_vm_readv => own_memory::copy(call.args, false),
        __NR_process_vm_writev => own_memory::copy(call.args, true),
        // As on a processor that has no key to spare, and a Linux that has no barrier to offer.
        __NR_pkey_mprotect => {
            require(d as i32 == -1, EINVAL).and_then(|()| mapping::mprotect(a, b, c))
        }
        __NR_pkey_alloc => require(a == 0 && b < 4, EINVAL).and(Err(ENOSPC)),
        __NR_pkey_free => Err(EINVAL),
        __NR_membarrier => require(a as u32 == 0 && b as u32 == 0, EINVAL).map(|()| 0),

        __NR_clone => fork::clone(frame, &Arguments::of_clone(call.args)?),
        __NR_clone3 => fork::clone(frame, &Arguments::of_clone3(a, b)?),
        __NR_fork => fork::with_flags(frame, SIGCHLD),
        __NR_vfork => fork::with_flags(frame, CLONE_VM | CLONE_VFORK | SIGCHLD),
        __NR_execve | __NR_execveat if boot::is_vault() => Err(ENOSYS),
        __NR_execve | __NR_execveat if boot::is_from_sdk() => handout::exec(frame, call),
        __NR_execve => exec::replace(frame, AT_FDCWD, a, [b, c], 0),
        __NR_execveat => exec::replace(frame, a as i32, b, [c, d], e as u32),
        __NR_exit => clone::exit().map(|()| exit(a as u8)),
        __NR_exit_group => exit(a as u8),
        __NR_wait4 | __NR_waitid => wait(call),
        __NR_getpid => Ok(thread::PROCESS.get()),
        __NR_gettid => Ok(thread::current().id.get()),
        __NR_set_tid_address => {
            thread::current().clear_id_at.set(a);
            Ok(thread::current().id.get())
        }
        __NR_arch_prctl => thread::arch_prctl(a as u32, b),
        __NR_umask => credentials::umask(call),
        __NR_setuid | __NR_setgid | __NR_setreuid | __NR_setregid | __NR_setresuid
        | __NR_setresgid => credentials::change(call),

        __NR_futex => futex::futex(call.args),
        __NR_futex_waitv => futex::waitv(call.args),
        __NR_futex_wait => futex::wait(call.args),
        __NR_futex_wake => futex::wake(call.args),
        __NR_futex_requeue => futex::requeue(call.args),
        __NR_set_robust_list => robust::set_list(a, b),
        __NR_get_robust_list => robust::get_list(a as u32, b, c),

        __NR_rt_sigaction => actions::sigaction(a as u32, b, c, d),
        __NR_rt_sigprocmask => masks::sigprocmask(a as u32, b, c, d),
        __NR_sigaltstack => signal_frame::sigaltstack(frame, a, b),
        __NR_rt_sigsuspend => masks::wait_under_mask(call, a),
        __NR_ppoll => masks::wait_under_mask(call, d),
        __NR_epoll_pwait | __NR_epoll_pwait2 => masks::wait_under_mask(call, e),
        __NR_pselect6 => masks::wait_under_mask(call, user::get_if(f)?.unwrap_or(0)),

        __NR_clock_gettime => time::clock_gettime(call),
        __NR_gettimeofday => time::gettimeofday(a, b),
        __NR_time => time::time(a),
        __NR_clock_settime | __NR_settimeofday | __NR_adjtimex | __NR_clock_adjtime => {
            time::set(call)
        }
        __NR_timer_create => timers::create(call),
        __NR_timer_delete => timers::delete(call),
        __NR_getrandom => random::getrandom(a, b, c as u32),

        number if VEIL_CALLS.contains(&number) => crate::process::veil_calls::answer(call),
        _ => fs::calls::answer(call, frame),
    }
}

fn exit(status: u8) -> ! {
    fs::calls::exiting(status);
    ending::exit(status)
}

/// A child that was killed has let go of nothing, and its parent expects that to have happened.
fn wait(call: &Call) -> Result {
    let result = forward::program(call)?;
    let has_exited = || user::get::<u32>(call.args[1]).is_ok_and(|status| status & 0x7f == 0);
    if call.number == __NR_waitid.into() || result != 0 && !has_exited() {
        family::with(veil_family::Family::reap);
    }
    Ok(result)
}
