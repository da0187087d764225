//! Judges each request of the enclave.

#![allow(non_upper_case_globals, reason = "Linux's names")]

use std::fmt::Display;
use std::ops::Range;

use linux_raw_sys::errno::{EACCES, EAGAIN, EBADF, EPERM};
use linux_raw_sys::general::*;
use veil_calls::table::{self, Arg, Form};
use veil_calls::{Call, Memory, Trace};
use veil_policy::{Policy, permits_open};
use veil_process::Filter;
use veil_window::{INTERRUPTED, NOT_STARTED, Request};

use crate::copy::{Copies, Region};
use crate::family::Family;
use crate::log::Log;
use crate::paths::{self, Names};
use crate::sys::{self, failure};
use crate::{memory, network};

/// The result that means that the policy forbids the call.
pub const DENIED: i64 = i64::MIN;

pub struct Guard {
    pub policy: Policy<'static>,
    pub names: Names,
    pub log: Log,
    /// The lowest file descriptor that is the policy's, and not the program's.
    pub first_own_descriptor: u64,
    pub family: Family,
    pub copies: Copies,
    pub limits_memory: bool,
}

impl Filter for Guard {
    #[allow(unsafe_code, reason = "reads the window")]
    fn call(&self, call: &Call, data: Range<u64>, make: &dyn Fn(&Call) -> i64) -> i64 {
        // SAFETY: a slot's data stays mapped, and the process keeps nothing there.
        let shared = unsafe { Region::new(data) };
        let optional = table::form_of(call).filter(|form| form.optional);
        let result = if let Some(form) = optional.filter(|_| !self.policy.grants(call)) {
            self.withhold(call, form, &shared)
        } else if self.permits_registers(call) {
            self.copies
                .forward(call, &shared, &|call, copy| self.make(call, copy, make))
        } else {
            self.deny(shown(call, None, &shared))
        };
        if self.log.traces && ![INTERRUPTED, NOT_STARTED].contains(&result) {
            self.log.trace(shown(call, Some(result), &shared));
        }
        result
    }

    fn permits(&self, request: &Request) -> Result<(), u32> {
        match request {
            Request::Attach { segment, .. } if !self.policy.ipc => {
                self.deny(format_args!("shmat({segment})"));
                Err(EPERM)
            }
            _ => Ok(()),
        }
    }

    fn map(&self, descriptor: u64, map: &dyn Fn() -> i64) -> i64 {
        match self
            .limits_memory
            .then(|| memory::map_unless_device(descriptor, map))
        {
            None => map(),
            Some(DENIED) => self.deny(format_args!("mmap({descriptor}): it is a device")),
            Some(result) => result,
        }
    }

    /// The runtime has printed its own line.
    fn report_denial(&self, number: u64, path: &[u8]) {
        let call = table::lookup(number).map_or("mmap", |row| row.name);
        let what = format_args!("{call}(\"{}\")", path.escape_ascii());
        self.log.record(self.family.count_denial(), what);
    }

    fn fork(&self, fork: &dyn Fn() -> i64) -> i64 {
        let Some(child) = self.family.fork(fork) else {
            self.deny("fork(): too many processes");
            return failure(EAGAIN);
        };
        if child == 0 {
            self.copies.release_all();
        }
        child
    }
}

fn shown<'a>(call: &'a Call, result: Option<i64>, memory: &'a dyn Memory) -> Trace<'a> {
    Trace {
        call,
        result,
        memory,
    }
}

impl Guard {
    fn deny(&self, what: impl Display) -> i64 {
        self.log.denial(self.family.count_denial(), what);
        failure(EPERM)
    }

    /// Programs try such calls and do without, so it fails as on an older Linux. There is no report
    /// of an `ioctl` that nothing could grant, such as the one with which `cp` tries to clone.
    fn withhold(&self, call: &Call, form: &Form, memory: &Region) -> i64 {
        let is_probe = form.escapes && call.number == __NR_ioctl.into();
        if !is_probe && self.family.is_first_use(form) {
            self.deny(shown(call, None, memory));
        }
        failure(veil_calls::error_if_absent(call))
    }

    fn permits_registers(&self, call: &Call) -> bool {
        // Landlock keeps signals within the program, but not these.
        let is_own = |task: u64| task as u32 == 0 || sys::probe(task as u32) != failure(EPERM);
        self.policy.permits(call)
            && match call.number as u32 {
                __NR_prlimit64
                | __NR_sched_setparam
                | __NR_sched_setscheduler
                | __NR_sched_setaffinity
                | __NR_sched_setattr
                | __NR_pidfd_open => is_own(call.args[0]),
                __NR_setpriority | __NR_ioprio_set => is_own(call.args[1]),
                // Its pages would count against no limit.
                __NR_memfd_create => !self.limits_memory,
                _ => true,
            }
    }

    /// `call` points only into `copy`, which the enclave cannot change.
    fn make(&self, call: &Call, copy: &Region, make: &dyn Fn(&Call) -> i64) -> i64 {
        if let Some((level, kind)) = network::forbidden_control_message(call, copy) {
            return self.deny(format_args!(
                "sendmsg({}, a control message of level {level} and type {kind})",
                call.args[0]
            ));
        }
        let mut buffer = [0; _];
        let target = network::named(call, copy, &mut buffer);
        let result = match target {
            Some(target) => {
                network::make_addressed(call, target, copy, (&self.policy, &self.names), make)
            }
            None => self.make_unaddressed(call, copy, make),
        };
        match target {
            _ if result != DENIED => result,
            Some(target) if call.number as u32 == __NR_sendmsg => {
                self.deny(format_args!("sendmsg({}, {target})", call.args[0]))
            }
            _ => self.deny(shown(call, None, copy)),
        }
    }

    fn make_unaddressed(&self, call: &Call, copy: &Region, make: &dyn Fn(&Call) -> i64) -> i64 {
        let end = self.first_own_descriptor;
        let Some(form) = table::form_of(call) else {
            // The engine asks which error a descriptor has for a command that does not exist.
            return match call.number as u32 {
                __NR_fcntl | __NR_setsockopt | __NR_getsockopt if call.args[0] < end => make(call),
                __NR_fcntl | __NR_setsockopt | __NR_getsockopt => failure(EBADF),
                _ => DENIED,
            };
        };
        let mut args = form.args.iter().zip(call.args);
        if args.any(|(kind, value)| matches!(kind, Arg::Fd) && value as i64 >= end as i64) {
            return failure(EBADF);
        }
        if let Some(result) = paths::make_ungoverned(call, copy, &self.names) {
            return result;
        }
        let [first, last, third, ..] = call.args;
        match call.number as u32 {
            __NR_listen => network::listen(call, &self.policy),
            __NR_close_range if first <= last && first >= end => 0,
            __NR_close_range => make(&Call::new(
                __NR_close_range,
                &[first, last.min(end - 1), third],
            )),
            __NR_openat2
                if copy
                    .words(third)
                    .is_some_and(|[flags, mode]| !permits_open(flags as u32, mode as u32)) =>
            {
                DENIED
            }
            __NR_kill
            | __NR_tkill
            | __NR_tgkill
            | __NR_rt_sigqueueinfo
            | __NR_rt_tgsigqueueinfo
            | __NR_pidfd_send_signal => match make(call) {
                result if result == failure(EPERM) => DENIED,
                result => result,
            },
            _ => match make(call) {
                result if result == failure(EACCES) && paths::was_landlocked(call, form, copy) => {
                    DENIED
                }
                result => result,
            },
        }
    }
}
