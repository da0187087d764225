mod audit;
mod boot;
mod calls;
mod crypto;
mod enclaves;
mod forks;
mod levels;
mod modules;
mod profiles;
mod runtime;
mod scaling;
mod servers;
mod unused;

use clap::ValueEnum;

use crate::report::Section;
use crate::{Bench, machine};

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// From the launch to init
    Boot,
    /// Empty calls to VMPL0, 1 and 2
    Levels,
    /// Programs that use no service
    Unused,
    /// System calls from an enclave
    Calls,
    /// Programs in enclaves
    Enclaves,
    /// Forks of an enclave
    Forks,
    /// Audited programs
    Audit,
    /// Loading and unloading a module
    Modules,
    /// The profiles confined, two-way and vault
    Profiles,
    /// Forks, pinned files and protected files
    Runtime,
    /// Hashing and encryption at VMPL1
    Crypto,
    /// Ten times the usual sizes
    Scaling,
}

impl Suite {
    pub fn chosen(named: &[Self]) -> &[Self] {
        if named.is_empty() {
            Self::value_variants()
        } else {
            named
        }
    }

    pub fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    pub fn run(self, bench: &Bench) -> Section {
        let mut section = Section::default();
        let run = match self {
            Self::Boot => boot::run,
            Self::Levels => levels::run,
            Self::Unused => unused::run,
            Self::Calls => calls::run,
            Self::Enclaves => enclaves::run,
            Self::Forks => forks::run,
            Self::Audit => audit::run,
            Self::Modules => modules::run,
            Self::Profiles => profiles::run,
            Self::Runtime => runtime::run,
            Self::Crypto => crypto::run,
            Self::Scaling => scaling::run,
        };
        section.stolen = machine::stolen_during(|| run(bench, &mut section));
        section
    }
}
