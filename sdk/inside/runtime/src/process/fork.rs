//! `fork` and `vfork`. The service copies the enclave, and the Linux process forks in step.

use linux_raw_sys::general::*;
use veil_window::Request;

use crate::descriptors::forward;
use crate::memory::{advice, user};
use crate::process::clone::{self, Arguments};
use crate::process::futex::queue;
use crate::process::signal::{actions, masks};
use crate::process::{thread, timers, vfork};
use crate::sys::errno::{EINVAL, ENOMEM, Result, require};
use crate::sys::frame::Frame;
use crate::sys::{cpu, family, outside, sync};

/// Forks with these flags of `clone`, and nothing else.
pub fn with_flags(frame: &mut Frame, flags: u32) -> Result {
    let flags = flags.into();
    clone(
        frame,
        &Arguments {
            flags,
            ..Arguments::default()
        },
    )
}

pub fn clone(frame: &mut Frame, arguments: &Arguments) -> Result {
    if arguments.has(CLONE_THREAD) {
        return clone::create(frame, arguments);
    }
    const OPTIONAL: u32 = CLONE_VFORK
        | CLONE_SETTLS
        | CLONE_PIDFD
        | CLONE_PARENT_SETTID
        | CLONE_CHILD_SETTID
        | CLONE_CHILD_CLEARTID
        | CSIGNAL;
    let is_vfork = arguments.has(CLONE_VFORK);
    let allowed = u64::from(OPTIONAL | if is_vfork { CLONE_VM } else { 0 }) | CLONE_CLEAR_SIGHAND;
    require(arguments.flags & !allowed == 0, EINVAL)?;

    // Neither process may take a signal that was meant for the other.
    outside::interruptible_request(Request::PrepareFork {
        exit_signal: arguments.flags & u64::from(CSIGNAL),
        is_vfork: is_vfork.into(),
    })?;
    let result = match arguments.has(CLONE_VM) {
        true => vfork::sharing_stack(frame.upcall.rsp, || fork(frame, arguments)),
        false => fork(frame, arguments),
    };
    masks::restore_outside();
    result
}

fn fork(frame: &mut Frame, arguments: &Arguments) -> Result {
    let thread = thread::current();
    let id = sync::alone(|| -> Result {
        let is_child = family::fork().map_err(|_| ENOMEM)?;
        let id = outside::request(Request::Forked {});
        if !is_child {
            return id.map(thread::checked_id);
        }
        // A copy that was told of a failure would go on as a second parent.
        thread.become_only(id.unwrap_or(0));
        Ok(0)
    })?;
    if id != 0 {
        let _ = user::put_if(
            arguments.given(CLONE_PARENT_SETTID, arguments.parent_id_at),
            &(id as u32),
        );
        if arguments.has(CLONE_PIDFD) {
            let pidfd = forward::plain(__NR_pidfd_open, [id, 0]).unwrap_or(u64::MAX);
            let _ = user::put(arguments.pidfd_at, &(pidfd as u32));
        }
        if arguments.has(CLONE_VFORK) {
            let _ = outside::request(Request::AwaitChild {});
        }
        return Ok(id);
    }

    vfork::forget_parent();
    queue::forget_waiters();
    timers::forget();
    advice::heed_fork_marks();
    thread.robust_list.set(0);
    let place = |flag| arguments.given(flag, arguments.child_id_at);
    thread.clear_id_at.set(place(CLONE_CHILD_CLEARTID));
    let _ = user::put_if(place(CLONE_CHILD_SETTID), &(thread.id.get() as u32));
    if arguments.flags & CLONE_CLEAR_SIGHAND != 0 {
        actions::drop_handlers();
    }
    if arguments.has(CLONE_SETTLS) {
        cpu::set_fs_base(arguments.fs_base);
    }
    if arguments.stack != 0 {
        frame.upcall.rsp = arguments.stack;
    }
    Ok(0)
}
