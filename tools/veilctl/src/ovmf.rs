//! The OVMF of a project that boots through it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use veil_abi::layout::SPARE_RAM;
use veil_formats::settings::CHECKED_BOOT;
use veil_igvm::{Checks, Ovmf};

use crate::config::{Config, OvmfChoice};
use crate::linux::Linux;
use crate::project::{Project, installed};

/// What the services may take of the firmware's RAM. The rest is for the stacks of all vCPUs, and
/// for the frame tables of a guest of 16 GiB.
const MAX_SERVICE_MEMORY: u64 = SPARE_RAM.end - SPARE_RAM.start - (44 << 20);

pub fn path(project: &Project) -> Result<Option<PathBuf>> {
    Ok(match &project.config.guest.ovmf {
        OvmfChoice::None => None,
        OvmfChoice::File(path) => Some(project.path(path)),
        OvmfChoice::Veils => Some(
            installed("share/veil/firmware/OVMF.fd")
                .context("guest.ovmf: in a checkout, `cargo xtask build ovmf` builds OVMF")?,
        ),
    })
}

/// Parses the file, and tells it the hashes of what it is to start.
pub fn prepare(file: &[u8], config: &Config, linux: &Linux) -> Result<Ovmf> {
    let mut ovmf = Ovmf::parse(file)?;
    ensure!(
        linux.kernel.bytes.starts_with(b"MZ"),
        "it cannot start {}, which has no EFI stub (CONFIG_EFI_STUB)",
        linux.kernel.source.display()
    );
    ensure!(
        config.service_memory() <= MAX_SERVICE_MEMORY,
        "under OVMF the services can have {}M, and these need {}M: lower log.size, or boot directly",
        MAX_SERVICE_MEMORY >> 20,
        config.service_memory().div_ceil(1 << 20)
    );
    ensure!(
        config.service_cpus() == 0 || ovmf.checks() == Checks::Everything,
        "this OVMF starts every vCPU, and log.mode = polled keeps one from it"
    );
    let command_line = &linux.command_line;
    ensure!(
        command_line.is_ascii(),
        "OVMF passes on only a command line that is all ASCII"
    );
    ovmf.expect(&linux.kernel.bytes, &linux.initrd.bytes, command_line);
    Ok(ovmf)
}

/// The value of the measured setting by which a VM tells its owner how it was started.
pub fn setting(ovmf: &Ovmf) -> &'static str {
    match ovmf.checks() {
        Checks::Everything => CHECKED_BOOT,
        Checks::Hashes => "ovmf-amdsev",
        Checks::Nothing => "ovmf-unchecked",
    }
}

/// What the launch digest leaves open, for a VM that gives this as its `host.boot`.
pub fn warnings(boot: Option<&str>) -> &'static [&'static str] {
    const ACPI: &str = "this OVMF takes ACPI tables from the host, and Linux runs the code in them";
    const OTHER_FILES: &str = "this OVMF checks the kernel's hash, but may first run another boot \
                               file that the host offers";
    const NO_HASHES: &str = "this OVMF checks no hashes, so the host chooses the kernel, the \
                             initrd and the command line";
    match boot {
        None | Some("direct" | "ovmf") => &[],
        Some("ovmf-amdsev") => &[OTHER_FILES, ACPI],
        Some(_) => &[NO_HASHES, ACPI],
    }
}
