//! Builds, runs and tests Veil from a checkout.

mod build;
mod cache;
mod check;
mod dist;
mod files;
mod jobs;
mod outside;
mod process;
mod progress;
mod project;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt as _;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

// Modules name each other as `crate::NAME`. Some are part of a cache key, so a longer path in one
// of them would make every checkout build Linux or QEMU again.
use {build::*, check::*, dist::*, outside::*};

use lint::Linter;
use parts::{INSTALL_TREE, Part};
use project::{Project, Sources};
use rust::Company;
use workshop::Workshop;

/// Builds, runs and tests Veil. Each command first installs and builds what it lacks.
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
struct Arguments {
    #[command(subcommand)]
    task: Task,
    #[command(flatten)]
    sources: Sources,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Boot a VM and tour its protections; or, with arguments, `veilctl run` in the scratch project
    #[command(override_usage = "cargo xtask run [SOURCES] [RUN OPTIONS] [-- CMD...]")]
    Run {
        /// See `target/veil/bin/veilctl run --help`
        #[arg(allow_hyphen_values = true, value_name = "RUN OPTIONS")]
        options: Vec<OsString>,
    },
    /// Boot an emulated SEV-SNP host with Veil's KVM, and run a command or a shell there
    #[command(override_usage = "cargo xtask host [OPTIONS] [-- CMD...]")]
    #[command(disable_help_flag = true)]
    Host {
        /// See `cargo xtask host --help`
        #[arg(allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
    /// Fill the install tree, target/veil/, and build the scratch project's image
    Build {
        /// Only these parts
        parts: Vec<Part>,
    },
    /// Run the linters and the tests, as CI does
    Test(tiers::Options),
    /// Run the benchmarks, each beside its baseline
    #[command(disable_help_flag = true)]
    Bench {
        /// See `cargo xtask bench --help`
        #[arg(allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
    /// Run the guard tests, each with its control
    Attacks {
        /// Write each one's name, invariant and verdict here
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
    },
    /// Build a package of your own services as DIR/NAME.elf; see docs/services.md
    Service { dir: PathBuf },
    /// Plant bugs in a copy of the firmware, and check that the tests catch each
    Plant,
    /// Weaken each check of the firmware in turn, and check that the tests notice
    Mutants(mutants::Options),
    /// Fuzz the parsers, going on from the inputs in target/fuzz/
    Fuzz(fuzz::Options),
    /// Count each level's lines, unsafe blocks and crates, and bound its stack
    Census,
    /// Give the tour with the install tree as it stands, building only the tour's module
    Tour,
    /// Run the linters
    Lint {
        /// Only these
        linters: Vec<Linter>,
    },
    /// Write Veil's changes to DIR/guest-linux/, DIR/kvm/ and DIR/qemu/, each a series for `git am`
    Patches { dir: PathBuf },
    /// Try both series for Linux on two releases: `git am`, checkpatch, and a build with W=1
    CheckPatches,
    /// Build the patched kernel for an SEV-SNP host, as Debian packages in target/dist/
    HostKernel(kvm::HostKernel),
    /// Make a tarball and Debian packages of the install tree, in target/dist/
    Dist(package::Contents),
    /// Copy the install tree, with manual pages and shell completions, to a folder
    Install {
        /// Such as /usr/local or ~/.local
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
        #[command(flatten)]
        contents: package::Contents,
    },
}

fn main() -> ExitCode {
    let mut words: Vec<_> = env::args_os().collect();
    // Clap would swallow the `--`, which the program that gets the command needs to see.
    let separator = words.iter().position(|word| word == "--");
    let takes_command = |word: &OsString| word == "run" || word == "host";
    let separator = separator.filter(|&at| words[..at].iter().any(takes_command));
    let guest_command = words.split_off(separator.unwrap_or(words.len()));
    match perform(Arguments::parse_from(words), guest_command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(arguments: Arguments, guest_command: Vec<OsString>) -> Result<()> {
    setup::pinned_rust()?;
    let project = &Project::locate(arguments.sources)?;
    progress::keep_logs_in(project.target("veil-logs"));
    match arguments.task {
        Task::Run { options } => run(project, [options, guest_command].concat()),
        Task::Host { options } => boot_host(project, options, guest_command),
        Task::Build { parts } if parts.is_empty() => {
            let all = [&INSTALL_TREE[..], &[Part::Modules, Part::Image]].concat();
            parts::build(project, &all, Company::Alone)
        }
        Task::Build { parts } => parts::build(project, &parts, Company::Alone),
        Task::Test(options) => tiers::test(project, &options),
        Task::Bench { options } => {
            if !options.iter().any(|it| it == "--help" || it == "-h") {
                let all = [&INSTALL_TREE[..], &[Part::Bench]].concat();
                parts::build(project, &all, Company::Alone)?;
            }
            bench::run(project, options)
        }
        Task::Attacks { json } => tiers::attack(project, json.as_deref()),
        Task::Service { dir } => service::build(project, &dir),
        Task::Plant => {
            tiers::build_for_guards(project)?;
            planted::try_all(&Workshop::open(project, &|| cargo_test(project))?)
        }
        Task::Mutants(options) => {
            let cargo_test = || cargo_test(project);
            let workshop = Workshop::open(project, &cargo_test)?;
            mutants::try_all(project, &workshop, &options, || {
                tiers::build_for_guards(project)
            })
        }
        Task::Fuzz(options) => fuzz::run(project, &options),
        Task::Census => {
            parts::build(project, &[Part::Firmware], Company::Alone)?;
            census::print(project)
        }
        Task::Tour => {
            parts::build(project, &[Part::Tour], Company::Alone)?;
            tour(project)
        }
        Task::Lint { linters } if linters.is_empty() => {
            lint::run(project, Linter::value_variants())
        }
        Task::Lint { linters } => lint::run(project, &linters),
        Task::Patches { dir } => series::export(project, &dir)?.iter().try_for_each(|out| {
            println!("{}: {} patches", out.display(), series::patches(out)?.len());
            Ok(())
        }),
        Task::CheckPatches => series_check::run(project),
        Task::HostKernel(options) => kvm::build_host_kernel(project, &options),
        Task::Dist(contents) => package::dist(project, &contents),
        Task::Install { prefix, contents } => package::install(project, &contents, &prefix),
    }
}

fn run(project: &Project, arguments: Vec<OsString>) -> Result<()> {
    parts::build(project, &INSTALL_TREE, Company::Alone)?;
    if arguments.is_empty() {
        return tour(project);
    }
    parts::create_scratch(project)?;
    if parts::asks_for_all_modules(project, &arguments) {
        parts::build(project, &[Part::Modules], Company::Alone)?;
    }
    become_program(parts::veilctl(project).arg("run").args(arguments))
}

fn boot_host(project: &Project, options: Vec<OsString>, command: Vec<OsString>) -> Result<()> {
    let has = |option: &str| options.iter().any(|it| it == option);
    if has("--help") || has("-h") {
        host::build_launcher(project, Company::Alone)?;
    } else {
        let host = match has("--debug-kernel") {
            true => &[Part::DebugHost][..],
            false => &[Part::HostLinux, Part::Host],
        };
        parts::build(project, &[&INSTALL_TREE, host].concat(), Company::Alone)?;
    }
    become_program(host::launcher(project).args(options).args(command))
}

fn tour(project: &Project) -> Result<()> {
    become_program(Command::new(project.installed("bin/veilctl")).arg("tour"))
}

/// Replaces this process, so that the program has the terminal, the signals and the exit status.
fn become_program(program: &mut Command) -> Result<()> {
    let error = program.exec();
    Err(error).with_context(|| process::cannot_start(program))
}

fn cargo_test(project: &Project) -> Command {
    let mut cargo = rust::cargo(project);
    cargo.args(["test", "--workspace", "--no-fail-fast"]);
    suite::prepare(project, false, &mut cargo);
    cargo
}
