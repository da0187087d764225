//! The life of a Veil VM on the host: from the options of `veilctl run` to its exit status.

mod command_line;
mod console;
mod emulator;
mod ending;
mod options;
mod process;
mod rescue;
mod session;
mod supervisor;
mod terminal;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;

pub use ending::{STATUS_FAILED, STATUS_TIMEOUT, STATUS_VIOLATION};
pub use options::{Forward, RunOptions, parse_size};
pub use process::die_with_this_thread;

/// What to boot, and on what.
#[derive(Clone, Debug)]
pub struct Boot {
    pub emulator: PathBuf,
    pub igvm: PathBuf,
    /// Offered to the image's loader, which checks them.
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    pub host_access: HostAccess,
}

/// Whether the guest will start the agent, which runs commands and mounts shared folders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostAccess {
    On,
    Off,
    /// The image, kernel or initrd is not Veil's own.
    Unknown,
}

/// Runs the VM to its end, says on standard error what went wrong in it, and gives the exit status.
///
/// This takes over the process's standard streams and termination signals. The emulator dies with
/// the calling thread.
pub fn run(options: &RunOptions, boot: &Boot) -> anyhow::Result<u8> {
    options.check(boot)?;
    supervisor::supervise(options, boot)
}

/// Standard error may be closed, and that must not change how the VM ends.
fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("veilctl: {message}\n").as_bytes());
}
