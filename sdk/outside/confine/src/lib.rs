//! Holds an enclave's process to a policy. It trusts nothing that runs in the enclave, the runtime
//! included.
//!
//! Each request is copied, by the engine that made it, from the window to memory that the driver
//! will not lend, and that copy is judged and given to Linux. Landlock judges paths as Linux resolves
//! them. Capabilities and seccomp bound what a mistake here could allow.
//!
//! Once the enclave runs, this code is on threads that the C library does not know of, and in forks
//! of them. So from then on it neither allocates nor takes a lock.

mod aside;
mod copy;
mod descriptors;
mod family;
mod guard;
mod landlock;
mod log;
mod memory;
mod network;
mod paths;
mod privileges;
mod sys;

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use veil_abi::enc::FLAG_CONFINED;
use veil_manifest::Manifest;
use veil_policy::{DEFAULT_PROCESSES, Policy};
use veil_process::Launch;

use crate::guard::Guard;
use crate::sys::checked;

/// Sets the manifest's limit on memory and, if its profile says so, confines this process for good.
/// The process must have one thread, and `launch` must be about to run.
pub fn apply(launch: &mut Launch, manifest: &Manifest, program: &Path) -> io::Result<()> {
    let is_confined = manifest.flags() & FLAG_CONFINED != 0;
    if is_confined || manifest.max_memory.is_some() {
        memory::limit_enclave(launch, manifest.max_memory)?;
    }
    if !is_confined {
        return Ok(());
    }
    let policy = Policy::from_bytes(manifest.confine.to_vec().leak())
        .ok_or_else(|| io::Error::other("the manifest's policy is of another release"))?;
    let places = landlock::Places::of(&policy, manifest, program)?;
    let names = places.names(&policy);
    // A debug enclave traces its calls itself, and shows more.
    let asks_for_trace = !manifest.debug && launch.asks_for_trace();
    privileges::drop_capabilities()?;
    let anchors = places.restrict()?;
    let filler = (manifest.max_memory.map(|_| memory::empty_file())).transpose()?;
    let files = filler.iter().chain(&anchors).map(AsRawFd::as_raw_fd);
    let kept = descriptors::keep(&Vec::from_iter(files.chain([io::stderr().as_raw_fd()])))?;
    if filler.is_some() {
        checked("limit memory", launch.fill_gaps_with(kept[0]))?;
    }
    let first_own = kept[kept.len() - 1];
    let guard = Guard {
        log: log::Log::new(first_own, program, policy.trace || asks_for_trace),
        first_own_descriptor: first_own.into(),
        family: family::Family::found(policy.processes.unwrap_or(DEFAULT_PROCESSES))?,
        copies: copy::Copies::reserve()?,
        names,
        limits_memory: manifest.max_memory.is_some(),
        policy,
    };
    privileges::filter_calls(&guard.policy)?;
    launch.filter(Box::leak(Box::new(guard)));
    Ok(())
}
