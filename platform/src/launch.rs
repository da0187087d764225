//! The pages that the launch leaves for every level to read.

#![allow(unsafe_code, reason = "the pages lie at fixed addresses")]

use veil_abi::config::{self, BootConfig};
use veil_abi::layout::{CONFIG, CPU_COUNT_PAGE, MEMORY_MAP_PAGE, PAGE_SIZE};
use veil_abi::stop::Reason;
use zerocopy::{FromBytes, Immutable};

use crate::machine::{Machine, MapEntry};
use crate::stop::Fatal;

/// # Safety
/// The launch validated a `T` there, and nothing writes it.
unsafe fn at<T: FromBytes + Immutable>(address: u64) -> &'static T {
    // SAFETY: passed on from the caller; any bytes are a valid `T`.
    unsafe { &*(address as *const T) }
}

pub fn config() -> Result<&'static BootConfig, Reason> {
    // SAFETY: every image has these pages, and the monitor lets no level write them.
    let found: &BootConfig = unsafe { at(CONFIG) };
    let known = found.magic == config::MAGIC && found.version == config::VERSION;
    known.then_some(found).ok_or(Reason::BadConfig)
}

/// Once launched, the host's parameters are private: all levels find the same machine.
pub fn machine() -> Result<Machine, Fatal> {
    type Map = [MapEntry; PAGE_SIZE as usize / size_of::<MapEntry>()];
    // SAFETY: as for the config.
    let (cpus, map) = unsafe { (at::<u32>(CPU_COUNT_PAGE), at::<Map>(MEMORY_MAP_PAGE)) };
    Machine::check(*cpus, map)
}

/// How many vCPUs, counted from the first, are Linux's.
pub fn linux_cpus(config: &BootConfig, machine: &Machine) -> Result<usize, Reason> {
    match machine.cpus.saturating_sub(config.service_cpus as usize) {
        0 => Err(Reason::TooFewCpus),
        cpus => Ok(cpus),
    }
}
