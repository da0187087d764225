//! What `execve` does to a process's credentials. An enclave's `exec` never reaches Linux, and
//! programs such as `setpriv` rely on it to drop the capabilities that they kept until then.

#![allow(unsafe_code, reason = "makes raw system calls")]

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;
use veil_calls::Call;

use crate::filter::FILTER;
use crate::sys::{self, address};
use crate::worker;

const SECBIT_NOROOT: i64 = 1;
const SECBIT_KEEP_CAPS: i64 = 1 << 4;
const UNCHANGED: u64 = u32::MAX as u64;

/// Whether the program has ever asked to change them.
static CHANGED: AtomicBool = AtomicBool::new(false);

/// Returns whether `call` can change its thread's credentials, and remembers that.
#[allow(non_upper_case_globals, reason = "Linux's names")]
pub fn note(call: &Call) -> bool {
    let changes = match call.number as u32 {
        __NR_prctl => matches!(
            call.args[0] as u32,
            PR_SET_KEEPCAPS | PR_SET_SECUREBITS | PR_CAPBSET_DROP | PR_CAP_AMBIENT
        ),
        __NR_setuid | __NR_setgid | __NR_setreuid | __NR_setregid => true,
        __NR_setresuid | __NR_setresgid | __NR_setfsuid | __NR_setfsgid => true,
        __NR_setgroups | __NR_capset | __NR_unshare | __NR_setns => true,
        _ => false,
    };
    if changes {
        CHANGED.store(true, SeqCst);
    }
    changes
}

fn prctl(option: u32, first: u32, second: u32) -> i64 {
    // SAFETY: the options of this file take no pointer.
    unsafe { sys::call(__NR_prctl, &[option, first, second].map(u64::from)) }
}

/// Gives this thread the credentials of a new program. Unlike Linux it cannot give back to root a
/// capability that root has dropped. Returns an error if one that must go could not be dropped.
pub fn renew_for_exec() -> i64 {
    if !CHANGED.load(SeqCst) {
        return 0;
    }
    worker::retire();
    // SAFETY: these take no pointer.
    let [user, acting_user, acting_group] =
        [__NR_getuid, __NR_geteuid, __NR_getegid].map(|it| unsafe { sys::call(it, &[]) } as u64);
    let securebits = prctl(PR_GET_SECUREBITS, 0, 0);
    let is_root = |id| id == 0 && securebits & SECBIT_NOROOT == 0;
    let has_root = is_root(user) || is_root(acting_user);
    // SAFETY: these take no pointer.
    unsafe {
        // The saved IDs and those for files become the effective ones.
        sys::call(__NR_setresgid, &[UNCHANGED, acting_group, acting_group]);
        sys::call(__NR_setresuid, &[UNCHANGED, acting_user, acting_user]);
    }
    if securebits & SECBIT_KEEP_CAPS != 0 {
        prctl(PR_SET_KEEPCAPS, 0, 0);
    }

    let mut header = [_LINUX_CAPABILITY_VERSION_3, 0];
    let mut halves = [[0_u32; 3]; 2];
    // SAFETY: Linux writes only to `header` and `halves`.
    let read = unsafe {
        sys::call(
            __NR_capget,
            &[address(&raw mut header), address(&raw mut halves)],
        )
    };
    if read < 0 {
        return read;
    }
    for capability in 0..64 {
        let [effective, permitted, inheritable] = &mut halves[capability as usize / 32];
        let bit = 1 << (capability % 32);
        // A policy's log needs this one, and it is not the program's to drop.
        let is_for_log = capability == CAP_AUDIT_WRITE && FILTER.get().is_some();
        if *permitted & bit == 0 || is_for_log {
            continue;
        }
        let is_ambient = prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET, capability) == 1;
        let is_roots =
            has_root && (*inheritable & bit != 0 || prctl(PR_CAPBSET_READ, capability, 0) == 1);
        let set = |set: u32, has: bool| if has { set | bit } else { set & !bit };
        *permitted = set(*permitted, is_ambient || is_roots);
        *effective = set(*effective, is_ambient || is_roots && is_root(acting_user));
    }
    // SAFETY: Linux writes only to `header`.
    unsafe { sys::call(__NR_capset, &[address(&raw mut header), address(&halves)]) }
}
