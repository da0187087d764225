//! The harness of the tests that run a VM. They use the install tree that `cargo xtask build` fills.
//!
//! [`Project::run`] boots a VM for one command, and a [`Vm`] stays up for many. Every VM has a time
//! limit and dies with its test. A [`KvmVm`] runs under KVM, in an [`SnpHost`].

mod enclave;
mod host;
mod hostile;
mod job;
mod kvm_vm;
mod marks;
mod outcome;
mod posix;
pub mod postgres;
mod project;
mod snp_host;
mod storm;
mod user;
mod vm;

use std::collections::BTreeSet;
use std::env;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

pub use enclave::{native_cc, stateless, veil_cc};
pub use host::BadHost;
pub use hostile::{Hostile, Machine};
pub use job::Job;
pub use kvm_vm::KvmVm;
pub use marks::{LevelWork, MARKS_OPTION, Parts, Work};
pub use outcome::{Outcome, Running};
pub use posix::{PosixFailures, PosixSuite};
pub use project::{Project, Stats};
pub use snp_host::{HostStats, SharedHost, SnpHost, snp_host_command};
pub use storm::storm;
pub use user::User;
pub use vm::{SharedVm, Vm};

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The install tree under test: target/veil/, unless `VEIL_INSTALL_TREE` names another.
pub fn install_tree() -> PathBuf {
    let other = env::var_os("VEIL_INSTALL_TREE").map(PathBuf::from);
    let tree = other.unwrap_or_else(|| checkout().join("target/veil"));
    assert!(
        tree.join("bin/veilctl").exists(),
        "run `cargo xtask build` first"
    );
    tree
}

/// Whether long runs should have their full size, as under `cargo xtask test --full`.
pub fn full() -> bool {
    env::var_os("VEIL_FULL").is_some_and(|value| value == "1")
}

/// Whether each VM gets 4 KiB pages alone, as in the second pass of `cargo xtask test --full`.
pub fn small_pages() -> bool {
    env::var_os("VEIL_SMALL_PAGES").is_some_and(|value| value == "1")
}

/// The limit of each wait and VM. Only a hang should reach it, even on a loaded machine.
pub fn time_limit() -> Duration {
    Duration::from_secs(if full() { 3600 } else { 600 })
}

/// A loopback port that nothing listens on, and that no other test of this process has.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    loop {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        if GIVEN.lock().unwrap().insert(port) {
            return port;
        }
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < time_limit(),
            "gave up waiting until {what}"
        );
        thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(50)),
        );
    }
}
