//! The process's own file descriptors, which the program must neither see nor close.

#![allow(unsafe_code, reason = "moves descriptors")]

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::errno::{EINVAL, EMFILE};
use linux_raw_sys::general::*;
use veil_calls::Call;
use veil_calls::table::{self, Arg, Row};

use crate::sys::{self, failure};
use crate::threads;

const NONE: u32 = u32::MAX;
const NEVER_OPEN: u64 = i32::MAX as u64;

pub struct Hidden(AtomicU32);

pub static DEVICE: Hidden = Hidden(AtomicU32::new(NONE));
/// The parent of a `vfork` waits until this pipe is closed.
pub static PARENT: Hidden = Hidden(AtomicU32::new(NONE));

impl Hidden {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst).into()
    }

    /// Takes over `descriptor`, in place of any other. It stays where it is if none above is free.
    pub fn set(&self, descriptor: u64) {
        self.close();
        self.0.store(descriptor as u32, SeqCst);
        self.relocate(descriptor + 1);
    }

    pub fn close(&self) {
        let old = self.0.swap(NONE, SeqCst);
        if old != NONE {
            sys::close(old.into());
        }
    }

    /// Moves to a high number, so that the program gets the numbers that it would get natively.
    fn relocate(&self, lowest: u64) -> bool {
        let old = self.get();
        for from in (lowest..sys::limit(RLIMIT_NOFILE).min(1024)).rev() {
            // SAFETY: it takes no pointer.
            let new = unsafe { sys::call(__NR_fcntl, &[old, F_DUPFD_CLOEXEC.into(), from]) };
            if new >= 0 {
                self.0.store(new as u32, SeqCst);
                sys::close(old);
                return true;
            }
        }
        false
    }
}

/// Whether the process could open one more descriptor.
pub fn has_room() -> bool {
    // SAFETY: it takes no pointer.
    let spare = unsafe { sys::call(__NR_fcntl, &[DEVICE.get(), F_DUPFD_CLOEXEC.into(), 0]) };
    u64::try_from(spare).map(sys::close).is_ok()
}

fn find(descriptor: u64) -> Option<&'static Hidden> {
    let descriptor = descriptor as u32;
    let is_it = |hidden: &&Hidden| descriptor != NONE && hidden.get() == descriptor.into();
    [&DEVICE, &PARENT].into_iter().find(is_it)
}

/// Puts a number that is never open in the place of each hidden descriptor that `call` would use.
fn disguised(call: &Call) -> Call {
    let mut disguised = *call;
    // The second descriptor of these is the number that the program wants.
    let used = match [__NR_dup2, __NR_dup3].contains(&(call.number as u32)) {
        true => 1,
        false => call.args.len(),
    };
    for index in (0..used).filter(|&index| find(call.args[index]).is_some()) {
        let is_descriptor = match table::form_of(call) {
            Some(form) => matches!(form.args.get(index), Some(Arg::Fd)),
            None => {
                index == 0 && table::lookup(call.number).is_some_and(Row::starts_with_descriptor)
            }
        };
        if is_descriptor {
            disguised.args[index] = NEVER_OPEN;
        }
    }
    disguised
}

/// Has `make` carry out `call` as if the hidden descriptors were not open.
#[allow(non_upper_case_globals, reason = "Linux's names")]
pub fn around(call: &Call, make: impl Fn(&Call) -> i64) -> i64 {
    let call = &disguised(call);
    let [first, second, third, ..] = call.args;
    match call.number as u32 {
        // The enclave's threads have one table of descriptors, so those of Linux's must too.
        __NR_unshare if first as u32 & CLONE_FILES != 0 && threads::count() > 1 => failure(EINVAL),
        __NR_dup2 | __NR_dup3 if find(second).is_some_and(|hidden| !hidden.relocate(0)) => {
            failure(EMFILE)
        }
        __NR_close_range if first as u32 <= second as u32 => {
            let (mut from, last) = (u64::from(first as u32), u64::from(second as u32));
            let (device, parent) = (DEVICE.get(), PARENT.get());
            for gap in [device.min(parent), device.max(parent), last + 1] {
                let end = gap.min(last + 1);
                if from < end {
                    let result = make(&Call::new(__NR_close_range, &[from, end - 1, third]));
                    if result < 0 {
                        return result;
                    }
                }
                from = from.max(gap + 1);
            }
            0
        }
        _ => make(call),
    }
}
