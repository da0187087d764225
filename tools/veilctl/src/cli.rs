//! The command line.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{io, iter};

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand, value_parser};

use crate::commands::{self, attest, build, call, doctor, init, key, measure, module, run, watch};
use crate::config::Override;
use crate::project::ProjectOptions;
use crate::target::{TargetOptions, Vm};

/// Builds, boots and verifies Veil VMs
#[derive(Parser)]
#[command(name = "veilctl", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    project: ProjectOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Make a project: veil.toml and keys. Files that exist are kept
    Init(init::Options),
    /// Write veil.igvm from veil.toml, and print its launch digest
    Build(build::Options),
    /// Make the Debian root of veil.toml's [image] anew, and then build
    Image(build::Options),
    /// Build a guest kernel with Veil's patches and a configuration of your own
    Kernel(commands::kernel::Options),
    /// Write a folder with all that a host needs to run the VM, and with no key
    Bundle(commands::bundle::Options),
    /// Print the launch digest of an SEV-SNP IGVM file
    Measure(measure::Options),
    /// Boot the project's VM, and run a command or a shell in it
    Run(run::Options),
    /// Boot a throwaway VM in the emulator, and try an attack on each of its protections
    Tour,
    /// Check whether this host can run Veil on SEV-SNP hardware, and say what it lacks
    Doctor(doctor::Options),
    /// Verify a running VM, and print its state
    Attest(attest::Options),
    /// Verify a running VM, and print its ssh host key, as OpenSSH's KnownHostsCommand
    KnownHosts(commands::known_hosts::Options),
    /// Call a service as the owner: standard input is the request, standard output the reply
    Call(call::Options),
    /// Fetch, follow and verify the protected audit log
    Log {
        #[command(subcommand)]
        command: veil_log_owner::Command,

        #[command(flatten)]
        target: TargetOptions,
    },
    /// Archive the audit logs of many VMs, deliver them to files and syslog, and raise alarms
    Watch(watch::Options),
    /// Encrypt and read protected directories, and keep their states
    #[command(subcommand)]
    Files(commands::files::Command),
    /// Get the passphrase of an encrypted data disk, or call a lost or removed one new
    #[command(subcommand)]
    Disk(commands::disk::Command),
    /// Sign kernel modules, and check them as the VM will
    #[command(subcommand)]
    Module(module::Command),
    /// Measure, sign, provision and verify enclaves
    #[command(subcommand)]
    Enclave(commands::enclave::Command),
    /// Be the client of a vault
    #[command(subcommand)]
    Sandbox(commands::sandbox::Command),
    /// Make keys for readers of the log, and for signers of enclaves
    #[command(subcommand)]
    Key(key::Command),
    /// Print the script with which a shell completes veilctl's commands
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// Of a global option clap keeps only the values at the deepest level, so each level gets its own.
fn with_set_option(command: clap::Command) -> clap::Command {
    let set = Arg::new("set")
        .long("set")
        .value_name("KEY=VALUE")
        .action(ArgAction::Append)
        .value_parser(value_parser!(Override))
        .help_heading("Project")
        .help("Override a key of veil.toml, such as log.mode=polled; may be repeated");
    command.arg(set).mut_subcommands(with_set_option)
}

impl Cli {
    /// Ends the process if its arguments are wrong, or ask for help.
    pub fn from_arguments() -> Self {
        let matches = with_set_option(Self::command()).get_matches();
        let mut cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let levels = iter::successors(Some(&matches), |level| Some(level.subcommand()?.1));
        let overrides = levels.filter_map(|level| level.get_many("set")).flatten();
        cli.project.overrides = overrides.cloned().collect();
        cli
    }

    pub fn run(self) -> ExitCode {
        self.dispatch().unwrap_or_else(|error| {
            // Whoever reads our output has had enough, as `head` does.
            let cause = error.downcast_ref::<io::Error>();
            if cause.is_none_or(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
                commands::say(format_args!("{error:#}"));
            }
            ExitCode::FAILURE
        })
    }

    fn dispatch(self) -> Result<ExitCode> {
        let project = &self.project;
        match self.command {
            Command::Init(options) => init::run(project, &options)?,
            Command::Build(options) => build::run(project, &options)?,
            Command::Image(options) => commands::image::run(project, &options)?,
            Command::Kernel(options) => commands::kernel::run(project, &options)?,
            Command::Disk(command) => commands::disk::run(project, &command)?,
            Command::Bundle(options) => commands::bundle::run(project, &options)?,
            Command::Measure(options) => measure::run(project, &options)?,
            Command::Attest(options) => attest::run(project, &options)?,
            Command::KnownHosts(options) => commands::known_hosts::run(project, &options)?,
            Command::Call(options) => call::run(project, &options)?,
            Command::Watch(options) => watch::run(project, &options)?,
            Command::Files(command) => commands::files::run(project, &command)?,
            Command::Enclave(command) => commands::enclave::run(project, &command)?,
            Command::Sandbox(command) => return commands::sandbox::run(project, &command),
            Command::Key(command) => key::run(&command)?,
            Command::Tour => commands::tour::run()?,
            Command::Doctor(options) => return doctor::run(&options),
            Command::Completions { shell } => {
                // Written to a stream directly, a closed pipe would be a panic.
                let (mut script, mut command) = (Vec::new(), with_set_option(Self::command()));
                clap_complete::generate(shell, &mut command, "veilctl", &mut script);
                io::stdout().write_all(&script)?;
            }
            Command::Manual { folder } => {
                clap_mangen::generate_to(with_set_option(Self::command()), &folder)
                    .with_context(|| format!("cannot write to {}", folder.display()))?;
            }
            Command::Module(command) => return module::run(project, &command),
            Command::Run(options) => return run::run(project, options).map(ExitCode::from),
            Command::Log { command, target } => {
                return veil_log_owner::run(
                    command,
                    &Vm::new(project, &target)?.only_for_the_log(),
                );
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_clash() {
        with_set_option(Cli::command()).debug_assert();
    }
}
