//! Starts the VM again after a reboot.
//!
//! veilctl replaces itself to do so. That ends every thread and connection of the last boot, and
//! reads a bundle that has been replaced meanwhile.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Error;

/// Holds the milliseconds that the earlier boots have taken, since `--timeout` is for all of them.
const EARLIER_BOOTS: &str = "VEIL_EARLIER_BOOTS";

/// Returns nothing in the first boot.
pub fn earlier_boots() -> Option<Duration> {
    let millis = env::var(EARLIER_BOOTS).ok()?.parse().ok()?;
    Some(Duration::from_millis(millis))
}

/// Returns only if it fails.
pub fn again(this_boot: Duration) -> Error {
    let all = earlier_boots().unwrap_or_default() + this_boot;
    let mut words = env::args_os();
    let mut veilctl = Command::new(words.next().unwrap_or_default());
    veilctl.env(EARLIER_BOOTS, all.as_millis().to_string());
    Error::new(veilctl.args(words).exec()).context("cannot start veilctl again")
}
