//! The life of a Veil VM on the host: from the options of `veilctl run` to its exit status.

mod accel;
mod command_line;
mod console;
mod doorkeeper;
mod emulator;
mod ending;
mod hiding;
mod hold;
mod host;
mod network;
mod options;
mod outputs;
mod process;
mod rescue;
mod session;
mod supervisor;
pub mod terminal;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use veil_abi::config::PublicKey;

pub use accel::Accel;
pub use command_line::escape_commas;
pub use ending::{STATUS_BREACH, STATUS_FAILED, STATUS_TIMEOUT, STATUS_VIOLATION};
pub use hiding::Private;
pub use hold::{Watch, Watcher};
pub use host::{Check, Host};
pub use network::Forward;
pub use options::RunOptions;
pub use process::die_with_this_thread;

/// What to boot, and on what.
#[derive(Clone, Debug)]
pub struct Boot {
    /// Veil's QEMU, which also serves for KVM.
    pub emulator: PathBuf,
    pub igvm: PathBuf,
    /// The image's SEV-SNP policy, if it has one.
    pub policy: Option<u64>,
    /// Offered to the image's loader, which checks them.
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    /// Comes before the disks of the options, and is read-only.
    pub root_disk: Option<PathBuf>,
    /// For an image with OVMF, which takes this and the two files as QEMU offers them to any BIOS.
    pub uefi_command_line: Option<String>,
    pub host_access: HostAccess,
    /// For an image with Veil's VMPL1.
    pub services: Option<Services>,
    pub private: Private,
}

/// What an image says of its channel and its log.
#[derive(Clone, Debug)]
pub struct Services {
    pub digest: [u8; 48],
    pub owner: PublicKey,
    pub readers: Vec<PublicKey>,
    pub keeps_log: bool,
    pub has_enclaves: bool,
}

/// Whether the guest will start the agent, which runs commands and mounts shared folders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostAccess {
    On,
    Off,
    /// The image, kernel or initrd is not Veil's own.
    Unknown,
}

/// How a VM has ended.
pub enum End {
    Status(u8),
    /// Only with `--restart`: the caller is to start it again.
    Reboot,
}

/// Runs the VM to its end, and says on standard error what went wrong in it.
///
/// This takes over the process's standard streams and termination signals. The emulator dies with
/// the calling thread.
pub fn run(options: &RunOptions, boot: &Boot, watcher: Option<Watcher>) -> anyhow::Result<End> {
    let platform = prepare(options, boot)?;
    if let Some(watcher) = &watcher {
        watcher.check(platform == accel::Platform::Emulator)?;
    }
    supervisor::supervise(options, boot, platform, watcher)
}

/// The command that [`run`] would start, for a shell. Where that has connections to the launcher,
/// this has the console on standard streams, and sockets in `folder`.
pub fn shell_command(options: &RunOptions, boot: &Boot, folder: &Path) -> anyhow::Result<Vec<u8>> {
    let platform = prepare(options, boot)?;
    if let Some(guard) = hiding::Guard::new(options, &boot.private)? {
        guard.check_needless(options)?;
    }
    say(format_args!("this command runs {}", platform.describe()));
    Ok(command_line::for_shell(options, boot, platform, folder))
}

fn prepare(options: &RunOptions, boot: &Boot) -> anyhow::Result<accel::Platform> {
    let (platform, remark) = accel::choose(options, boot, &Host::this())?;
    options.check(boot)?;
    remark.into_iter().for_each(say);
    Ok(platform)
}

/// Standard error may be closed, and that must not change how the VM ends.
fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("veilctl: {message}\n").as_bytes());
}
