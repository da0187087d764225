//! The measured stub that starts Linux: at VMPL3 under the monitor, or at VMPL0 without one.
//!
//! It validates RAM, checks the kernel and initrd that the host offers against their measured
//! hashes, and describes the machine with ACPI tables of its own, so that Linux runs no AML that
//! the host wrote. In an image with OVMF, it leaves the first two jobs to that.

#![no_std]

extern crate alloc;

mod acpi;
mod boot_params;
mod fw_cfg;
mod handover;
mod kernel;
mod ovmf;
mod validate;

use core::convert::Infallible;
use core::ops::Range;

use sha2::{Digest, Sha384};
use veil_abi::config::BootFile;
use veil_abi::layout::{self, PAGE_SIZE};
use veil_abi::stop::Reason;
use veil_platform::machine::LEGACY_HOLE;
use veil_platform::stop::Fatal;
use veil_platform::{ghcb, launch};

use crate::boot_params::{BootParams, Tables};
use crate::kernel::Kernel;

/// The ACPI tables and Linux's parameters, at the start of the RAM above 1 MiB.
const TABLES: Range<u64> = LEGACY_HOLE.end..LEGACY_HOLE.end + 0x1_0000;
const NO_ROOM: Fatal = Fatal(Reason::TooLittleMemory, "The kernel and initrd do not fit");

pub fn main() -> Result<Infallible, Fatal> {
    let config = launch::config()?;
    let machine = launch::machine()?;
    let cpus = launch::linux_cpus(config, &machine)?;
    if config.ovmf.size != 0 {
        return ovmf::start(&config.ovmf, cpus);
    }
    let (ram, mut low_ram) = validate::validate_ram(&machine)?;

    let initrd = take_top(&mut low_ram, config.initrd.size)?;
    let kernel = take_top(&mut low_ram, config.kernel.size)?;
    load(
        layout::KERNEL_FILE,
        &config.kernel,
        kernel,
        Reason::WrongKernel,
    )?;
    load(
        layout::INITRD_FILE,
        &config.initrd,
        initrd,
        Reason::WrongInitrd,
    )?;
    let kernel = Kernel::parse(kernel)?;

    let tables = low_ram.split_off_mut(..(TABLES.end - TABLES.start) as usize);
    let mut tables = Tables::new(tables.ok_or(NO_ROOM)?);
    let entry = kernel.place(low_ram).ok_or(NO_ROOM)?;

    ghcb::with(acpi::enable_power_management)?;
    let mut params = BootParams::new(&kernel);
    params.set_rsdp(acpi::write_tables(&mut tables, cpus));
    params.set_initrd(initrd);
    params.set_command_line(tables.push(&config.command_line));
    params.set_cc_blob(&mut tables, handover::write_cc_blob());
    params.set_memory_map(&ram, TABLES);

    log::info!("loader: the kernel and initrd are the measured ones; starting Linux");
    handover::enter(entry, tables.push(params.bytes()))
}

/// Takes `size` bytes, starting on a page, from the end of `ram`.
fn take_top(ram: &mut &'static mut [u8], size: u64) -> Result<&'static mut [u8], Fatal> {
    let pages = size.next_multiple_of(PAGE_SIZE) as usize;
    let start = ram.len().checked_sub(pages).ok_or(NO_ROOM)?;
    let taken = ram.split_off_mut(start..).ok_or(NO_ROOM)?;
    Ok(&mut taken[..size as usize])
}

/// Copies a file into private memory, and only then checks it.
fn load(name: &str, measured: &BootFile, copy: &mut [u8], wrong: Reason) -> Result<(), Fatal> {
    if measured.size == 0 {
        return Ok(());
    }
    ghcb::with(|ghcb| {
        let file = fw_cfg::find(ghcb, name)?.ok_or(Reason::MissingBootFile)?;
        if file.size != measured.size {
            return Err(Fatal(wrong, "Its size differs"));
        }
        Ok(file.read(ghcb, copy)?)
    })?;
    if Sha384::digest(copy)[..] != measured.sha384 {
        return Err(Fatal(wrong, "Its hash differs"));
    }
    Ok(())
}
