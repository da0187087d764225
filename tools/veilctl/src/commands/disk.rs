use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use veil_disk::Grant;
use veil_disk::label::{Claim, Verdict};
use veil_log_owner::watch::Node;

use super::say;
use crate::delivery::disks::passphrase;
use crate::project::{DISK_KEY_FILE, Project, ProjectOptions};
use crate::records::{Disks, MachineOptions, Records};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a disk's header, and print its passphrase for `cryptsetup open --key-file -`
    Key {
        #[command(flatten)]
        which: Which,

        /// The disk
        #[arg(required_unless_present = "unchecked")]
        file: Option<PathBuf>,

        /// Check nothing, to salvage a damaged disk
        #[arg(long, conflicts_with = "file")]
        unchecked: bool,
    },
    /// Call a lost or removed disk new again, so that the next boot that has it formats a blank one
    Renew(Which),
}

#[derive(clap::Args)]
pub struct Which {
    /// The name of a [[disk]]
    name: String,

    /// The name of the disk's VM, unless the project has had only one
    #[arg(long, value_name = "NAME")]
    vm: Option<Node>,

    #[command(flatten)]
    machine: MachineOptions,
}

pub fn run(project: &ProjectOptions, command: &Command) -> Result<()> {
    let project = Project::open(project)?;
    let (Command::Key { which, .. } | Command::Renew(which)) = command;
    let (name, records) = (&which.name, Records::of(&project));
    let machine = records.choose_machine(&which.machine)?;
    ensure!(
        which.vm.is_some() || !records.names(machine).is_empty(),
        "the project has no record of a VM on that kind of machine, so name it with --vm"
    );
    let vm = records.choose_name(machine, which.vm.as_ref())?;
    let folder = records.folder_of_vm(machine, &vm);
    let is_used = Disks::read(&folder)?.used.contains(name);
    if let Command::Renew(_) = command {
        ensure!(is_used, "the VM {vm} has not used a disk named {name:?}");
        Disks::set_used(&folder, name, false)?;
        say(format_args!(
            "{name:?} is new again: a boot of {vm} that has it formats it, if it is blank"
        ));
        return Ok(());
    }
    ensure!(
        is_used || project.config.disk.0.iter().any(|it| it.name == *name),
        "veil.toml has no [[disk]] named {name:?}"
    );
    let key = passphrase(&project.path(DISK_KEY_FILE), machine, &vm, name)?;
    if let Command::Key {
        file: Some(file), ..
    } = command
    {
        let grant = &Grant {
            is_new: true,
            vm: vm.to_string(),
            passphrase: key.clone(),
        };
        let judge = |device: File| {
            Claim {
                device: &device,
                name,
                grant,
            }
            .judge()
        };
        let judged = File::open(file).map_err(Into::into).and_then(judge);
        let verdict = judged.with_context(|| file.display().to_string())?;
        ensure!(verdict != Verdict::Format, "{} is blank", file.display());
    }
    // cryptsetup would take a line's end for a part of the key.
    let mut output = io::stdout();
    Ok(output
        .write_all(key.as_bytes())
        .and_then(|()| output.flush())?)
}
