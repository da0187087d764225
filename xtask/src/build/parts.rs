//! Fills the install tree, part by part.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::jobs::{self, Job, Record};
use crate::process::{CommandExt, cores};
use crate::project::Project;
use crate::rust::Company;
use crate::workloads::posix::{self, Extent};
use crate::{
    bench, cache, conformance, debian, fixtures, host, initrd, kvm, linux, ovmf, package, programs,
    progress, qemu, rust, sdk, setup, workloads,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Part {
    /// The monitor, the services, the gate and the loader
    Firmware,
    /// veilctl
    Tools,
    /// veil-cc, with musl and the enclave runtime
    Sdk,
    /// The default guest's root file system, with `veil`
    Initrd,
    /// QEMU with SEV-SNP
    Emulator,
    /// The guest kernel, and the tree for building its modules
    Linux,
    /// That kernel's other modules, for projects with a root disk or guest.all_modules
    Modules,
    /// The kernel module with which `veilctl tour` plays an intruder
    Tour,
    /// The Debian package of `veil` and the relay's unit, for a guest's own root disk
    GuestTools,
    /// The scratch project and its IGVM image, from the parts as they are installed
    Image,
    /// What the tests need, in target/veil-test/, from the parts as they are installed
    Fixtures,
    /// Outside programs for the tests, built natively and by the installed veil-cc
    Workloads,
    /// A sample of the POSIX test suite, built in both ways
    PosixSample,
    /// All of the POSIX test suite, built in both ways
    PosixAll,
    /// A disk with CPython's tests, stress-ng and the kernel's selftests
    Conformance,
    /// Debian's PostgreSQL, for a test of --full and a benchmark
    Postgres,
    /// The benchmarks' programs, built in both ways
    Bench,
    /// The emulated host's kernel: Linux with kvm-patches/ and their KUnit tests
    #[value(alias = "kunit")]
    HostLinux,
    /// The emulated SEV-SNP host, in target/veil-test/, from the parts as they are installed
    Host,
    /// The same with a kernel that has lockdep and KASAN
    DebugHost,
    /// The packages and an installation, in target/veil-test/, from the parts as they are installed
    Packages,
    /// OVMF, for projects that set guest.ovmf. It is built only when asked for
    Ovmf,
    /// What only the tests of --full need: a Debian root disk, Debian's own OVMF, and a second kernel
    Debian,
}

/// Each build uses every core when it can. The others fill the time in which it cannot.
pub const BUILDS_AT_ONCE: usize = 3;

pub const INSTALL_TREE: [Part; 7] = [
    Part::Firmware,
    Part::Tools,
    Part::Sdk,
    Part::Initrd,
    Part::Emulator,
    Part::Linux,
    Part::Tour,
];

impl Part {
    pub fn job_name(self) -> String {
        format!("build {}", jobs::name_of(self))
    }

    /// The parts that it is made from. They come first, if they are built in the same run.
    fn inputs(self) -> Vec<Self> {
        match self {
            Self::Initrd | Self::Workloads | Self::PosixSample | Self::PosixAll => vec![Self::Sdk],
            Self::GuestTools => vec![Self::Sdk, Self::Initrd],
            Self::Tour | Self::Modules | Self::Conformance => vec![Self::Linux],
            Self::Debian => vec![Self::Modules],
            Self::Fixtures => vec![Self::Initrd, Self::Linux, Self::Tour],
            Self::Host => vec![Self::HostLinux, Self::Tools, Self::Initrd, Self::Emulator],
            Self::DebugHost => vec![Self::Tools, Self::Initrd, Self::Emulator],
            Self::Image => [&INSTALL_TREE[..], &[Self::Modules]].concat(),
            Self::Bench => INSTALL_TREE.into(),
            Self::Packages => [
                &INSTALL_TREE[..],
                &[Self::Modules, Self::GuestTools, Self::Ovmf],
            ]
            .concat(),
            _ => Vec::new(),
        }
    }

    fn packages(self) -> Vec<&'static str> {
        let packages = match self {
            Self::Sdk => sdk::PACKAGES,
            Self::Emulator => qemu::PACKAGES,
            Self::Linux | Self::Modules => linux::PACKAGES,
            Self::GuestTools | Self::Packages => package::PACKAGES,
            Self::HostLinux | Self::Host | Self::DebugHost => kvm::PACKAGES,
            Self::Fixtures => &[fixtures::PACKAGES, programs::PACKAGES].concat(),
            Self::Workloads | Self::PosixSample | Self::PosixAll | Self::Bench => {
                workloads::PACKAGES
            }
            Self::Conformance => conformance::PACKAGES,
            Self::Ovmf => ovmf::PACKAGES,
            Self::Debian => debian::PACKAGES,
            _ => &[],
        };
        packages.into()
    }

    fn rust_target(self) -> Option<&'static str> {
        match self {
            Self::Firmware | Self::Sdk => Some(rust::FIRMWARE_TARGET),
            Self::Initrd | Self::GuestTools => Some(rust::GUEST_TARGET),
            _ => None,
        }
    }

    /// The processor time that this part will take, if it has never been built.
    fn cold_minutes(self, project: &Project) -> usize {
        let cached = |kind| cache::has_results(project, kind);
        let installed = |path| project.installed(path).exists();
        let (minutes, built) = match self {
            Self::Firmware => (3, installed("share/veil/firmware")),
            Self::Tools => (4, installed("bin/veilctl")),
            Self::Sdk => (1, cached("musl")),
            Self::Initrd => (1, installed("share/veil/guest/initrd.img")),
            Self::Emulator => (7, cached("qemu")),
            Self::Linux => (20, cached("linux")),
            Self::Modules => (10, cached("linux-modules")),
            Self::Workloads => (5, cached("workload-memcached")),
            Self::PosixAll => (4, cached("posix-all")),
            Self::Bench => (6, cached("optimised-memcached")),
            Self::HostLinux => (20, cached("kvm-host")),
            Self::DebugHost => (25, cached("kvm-host-debug")),
            Self::Ovmf => (3, cached("ovmf")),
            Self::Debian => (2, cached("debian-root")),
            _ => (0, true),
        };
        if built { 0 } else { minutes }
    }
}

pub fn build(project: &Project, parts: &[Part], company: Company) -> Result<()> {
    set_up(project, parts)?;
    let mut record = Record::default();
    record.run(jobs(project, parts, company), BUILDS_AT_ONCE);
    record.check()
}

/// Installs what the machine lacks to build these parts.
pub fn set_up(project: &Project, parts: &[Part]) -> Result<()> {
    announce(project, parts);
    let packages = parts.iter().flat_map(|part| part.packages());
    let packages = packages.chain(setup::BASE_PACKAGES.iter().copied());
    setup::packages(&Vec::from_iter(packages))?;
    let targets = parts.iter().filter_map(|part| part.rust_target());
    setup::rust_targets(&Vec::from_iter(targets))
}

pub fn jobs<'a>(project: &'a Project, parts: &[Part], company: Company) -> Vec<Job<'a>> {
    let mut parts = parts.to_vec();
    // The kernels take longest and need nothing, so they start first.
    parts.sort_by_key(|part| (![Part::Linux, Part::HostLinux].contains(part), *part));
    parts.dedup();
    let job = |part: Part| {
        let job = Job::new(part.job_name(), move || build_one(project, part, company));
        job.after(part.inputs().into_iter().map(Part::job_name))
    };
    parts.into_iter().map(job).collect()
}

fn build_one(project: &Project, part: Part, company: Company) -> Result<()> {
    match part {
        Part::Firmware => rust::build_firmware(project),
        Part::Tools => rust::build_tools(project, company),
        Part::Sdk => sdk::build(project),
        Part::Initrd => initrd::build(project),
        Part::Emulator => qemu::build(project),
        Part::Linux => linux::build(project),
        Part::Modules => linux::build_all_modules(project),
        Part::Tour => fixtures::install_for_tour(project),
        Part::GuestTools => package::guest_tools::build(project),
        Part::HostLinux => kvm::build_emulated_host(project, false).map(drop),
        Part::Host => host::build(project, false, company),
        Part::DebugHost => host::build(project, true, company),
        Part::Packages => package::build_fixtures(project),
        Part::Image => build_image(project),
        Part::Fixtures => fixtures::build(project),
        Part::Workloads => workloads::build(project),
        Part::PosixSample => posix::build(project, Extent::Sample),
        Part::PosixAll => posix::build(project, Extent::All),
        Part::Conformance => conformance::build(project),
        Part::Postgres => programs::postgres(project),
        Part::Bench => bench::build(project),
        Part::Ovmf => ovmf::build(project),
        Part::Debian => debian::build(project),
    }
}

fn announce(project: &Project, parts: &[Part]) {
    let minutes: usize = parts.iter().map(|part| part.cold_minutes(project)).sum();
    if minutes > 0 {
        progress::say(format!(
            "This first build will take about {} min on {} cores. You may interrupt it: the next \
             run resumes.\nLinux and QEMU are kept in {}, for all checkouts. Each step's output is \
             in target/veil-logs/.",
            minutes.div_ceil(cores()) + 1,
            cores(),
            project.cache.display()
        ));
    }
}

/// The installed veilctl, in the scratch project.
pub fn veilctl(project: &Project) -> Command {
    let mut veilctl = Command::new(project.installed("bin/veilctl"));
    veilctl.arg("-C").arg(project.scratch());
    veilctl
}

pub fn create_scratch(project: &Project) -> Result<()> {
    let _lock = cache::lock(project, "scratch")?;
    if !project.scratch().join("veil.toml").exists() {
        let mut veilctl = Command::new(project.installed("bin/veilctl"));
        veilctl.arg("init").arg(project.scratch()).read()?;
    }
    Ok(())
}

/// Whether a run with these options would ask for [`Part::Modules`]. If this misses a way to ask,
/// veilctl names the part.
pub fn asks_for_all_modules(project: &Project, options: &[OsString]) -> bool {
    let config = fs::read_to_string(project.scratch().join("veil.toml")).unwrap_or_default();
    let options = options.iter().take_while(|it| *it != "--");
    let lines = config.lines().filter(|it| !it.starts_with('#'));
    let mut texts = lines.chain(options.filter_map(|it| it.to_str()));
    texts.any(|text| {
        ["all_modules", "root=", "[image]"]
            .iter()
            .any(|it| text.contains(it))
    })
}

fn build_image(project: &Project) -> Result<()> {
    create_scratch(project)?;
    progress::step(
        "Building the scratch project's image",
        veilctl(project).arg("build"),
    )
}
