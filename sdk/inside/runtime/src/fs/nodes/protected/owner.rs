//! What a directory needs from its owner, through VMPL1: its keys and its state.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::identity::{BIND_MEASUREMENT, BIND_SIGNER, Identity, ROOT_OWNER};
use veil_abi::enc::inside::{OP_IDENTITY, OP_IS_DELIVERED, OP_KEY, OP_SECRET};
use veil_abi::tcb::Tcb;
use veil_files::{Key, Keys, Storage, at_tcb, key_request};
use veil_manifest::{KeySource, Protected};
use veil_window::INTERRUPTIBLE;
use zerocopy::{IntoBytes, transmute};

use crate::descriptors::report;
use crate::fs::nodes::protected::refusal::Refusal;
use crate::fs::nodes::protected::storage::Folder;
use crate::process::veil_calls::sealing_tcb;
use crate::sys::clock::{self, Clock, SECOND};
use crate::sys::errno::{EKEYREJECTED, EKEYREVOKED, ERANGE, ETIMEDOUT, Errno, NOT_STARTED, Result};
use crate::sys::gate::ask;
use crate::sys::sleep::{self, Patience};

/// How long a process waits for the owner, for all its directories together.
const LONGEST_WAIT: u64 = 30 * SECOND;
const SILENT_WAIT: u64 = 2 * SECOND;
const POLL_INTERVAL: u64 = SECOND / 10;

/// When this process began to wait, by the monotonic clock.
static WAITING_SINCE: AtomicU64 = AtomicU64::new(u64::MAX);

/// Returns the directory's keys, once VMPL1 has all that it takes to open it. The caller must hold
/// no lock. After a signal, the program's call is made again.
pub fn await_keys(
    directory: &'static Protected<'static>,
) -> Result<core::result::Result<Keys, Refusal>> {
    loop {
        // Asked first, so that a delivery that ends just now is not taken for one that lacks this.
        let is_delivered = matches!(ask(OP_IS_DELIVERED, &[]), Ok(([1], 1)));
        match keys(directory) {
            Err(Refusal::NoKey(_) | Refusal::NoState) if !is_delivered => {
                if !pause(directory)? {
                    return Ok(Err(Refusal::NoOwner));
                }
            }
            result => return Ok(result),
        }
    }
}

/// Returns false once the process has waited for long enough.
fn pause(directory: &Protected) -> Result<bool> {
    let now = clock::now(Clock::Monotonic);
    let waited = now.saturating_sub(WAITING_SINCE.fetch_min(now, Relaxed));
    if waited >= LONGEST_WAIT {
        return Ok(false);
    }
    if waited >= SILENT_WAIT {
        report::say_once(format_args!(
            "waiting up to {} s for the owner (`veilctl run` or `veilctl watch`) to unlock {}",
            LONGEST_WAIT / SECOND,
            report::shown(directory.path.as_bytes())
        ));
    }
    let patience = Patience {
        flags: INTERRUPTIBLE,
        deadline: now + POLL_INTERVAL,
    };
    match sleep::park_until(patience, || false) {
        Ok(()) | Err(ETIMEDOUT) => Ok(true),
        Err(_) => Err(NOT_STARTED),
    }
}

fn keys(directory: &'static Protected<'static>) -> core::result::Result<Keys, Refusal> {
    let refusal = |errno| match errno {
        EKEYREVOKED => Refusal::Retired,
        EKEYREJECTED => Refusal::NoChipKey,
        ERANGE => Refusal::NotAKey,
        _ => Refusal::NoKey(directory.key),
    };
    let mut version = 0;
    if directory.key == KeySource::Signer {
        let (bytes, _) = ask::<{ size_of::<Identity>() }>(OP_IDENTITY, &[]).map_err(refusal)?;
        let identity: Identity = transmute!(bytes);
        if identity.signer == [0; _] {
            return Err(Refusal::Unsigned);
        }
        version = identity.version;
    }
    let tcb = sealing_tcb().map_err(refusal)?;
    key(directory, version, tcb).map_err(refusal)?;
    let derive = move |version, tcb| {
        key(directory, version, tcb)
            .map(Into::into)
            .map_err(|it| it.0)
    };
    match Folder::new(directory).state().map_err(Errno) {
        Err(EKEYREVOKED) => Err(Refusal::Retired),
        Ok(state) if directory.needs_state && state == [0; _] => Err(Refusal::NoState),
        // The volume meets any other error again.
        _ if directory.key == KeySource::Sealed => {
            Ok(Keys::up_to_tcb(tcb, move |it| derive(0, it)))
        }
        _ => Ok(Keys::up_to(version, move |it| derive(it, tcb))),
    }
}

fn key(directory: &Protected, version: u32, tcb: Tcb) -> Result<Key> {
    let name = directory.padded_name();
    let request = |binding| key_request(ROOT_OWNER, binding, version, &name);
    let (key, size) = match directory.key {
        KeySource::Sealed => ask(OP_KEY, at_tcb(request(BIND_MEASUREMENT), tcb).as_bytes()),
        KeySource::Portable => ask(OP_KEY, request(BIND_MEASUREMENT).as_bytes()),
        KeySource::Signer => ask(OP_KEY, request(BIND_SIGNER).as_bytes()),
        KeySource::Provisioned => ask(OP_SECRET, &name),
    }?;
    (size == size_of::<Key>()).then_some(key).ok_or(ERANGE)
}
