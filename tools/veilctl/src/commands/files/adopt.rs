//! `veilctl files adopt`: the owner's word that a VM may use a directory that it would refuse.

use std::path::PathBuf;

use anyhow::{Context, Result};
use veil_files::State;
use veil_log_owner::watch::Node;
use veil_manifest::source::Launch;

use super::holder::choose_directory;
use crate::commands::say;
use crate::project::{Project, ProjectOptions};
use crate::records::{self, MachineOptions, Records};

#[derive(clap::Args)]
pub struct Options {
    /// An approved manifest
    #[arg(long, value_name = "FILE")]
    manifest: PathBuf,

    /// The directory's name in the manifest, if that has several
    #[arg(long)]
    name: Option<String>,

    /// Accept only a copy that is at this state, or descends from it
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,

    /// The VM's name, if the project has several
    #[arg(long, value_name = "NAME")]
    vm: Option<Node>,

    #[command(flatten)]
    machine: MachineOptions,
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let project = Project::open(project)?;
    let launch = Launch::new(Some(&options.manifest), None)?;
    let name = choose_directory(&options.manifest, &launch, options.name.as_deref())?.name;
    let state = options
        .state
        .as_deref()
        .map(records::read_state)
        .transpose()?;
    let machine = Records::of(&project).choose_machine(&options.machine)?;
    let file = records::find_state(
        &project,
        &options.manifest,
        name,
        options.vm.as_ref(),
        machine,
    )?;
    let file = file.with_context(|| {
        format!(
            "{name:?} has needs-state = false, or the manifest is not approved: \
             run `veilctl enclave approve --manifest {}`",
            options.manifest.display()
        )
    })?;
    records::save_state(&file, state.unwrap_or(State::origin()))?;
    say(match state {
        Some(state) => format!(
            "{name:?} must now be at change {}, or later",
            state.sequence()
        ),
        None => format!("the VM will take the next copy of {name:?} that it opens, however old"),
    });
    Ok(())
}
