//! Builds, runs and tests Veil from a checkout.

mod apt;
mod archive;
mod cache;
mod files;
mod headers;
mod initrd;
mod linux;
mod overlay;
mod parts;
mod process;
mod progress;
mod project;
mod qemu { pub const PACKAGES: &[&str] = &[]; pub fn build(_: &crate::project::Project) -> anyhow::Result<()> { anyhow::bail!("no emulator yet") } }
mod rust;
mod setup;
mod work_tree;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use parts::{PRODUCT, Part};
use project::{Project, Sources};
use rust::Company;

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
    /// Fill the install tree, target/veil/, and build the scratch project's image
    Build {
        /// Only these parts
        parts: Vec<Part>,
    },
}

fn main() -> ExitCode {
    match perform(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(arguments: Arguments) -> Result<()> {
    let project = &Project::locate(arguments.sources)?;
    match arguments.task {
        Task::Build { parts } if parts.is_empty() => {
            parts::build(project, &PRODUCT, Company::Alone)
        }
        Task::Build { parts } => parts::build(project, &parts, Company::Alone),
    }
}
