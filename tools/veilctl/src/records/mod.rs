//! The owner's records in a project's veil.state/: what was approved, and how far each VM has come.
//!
//! Deliveries trust these alone. A manifest or its signature may lie where a guest can change it.

mod approvals;
mod boots;
mod cache;
mod disks;
mod products;

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use veil_files::{State, StateBytes};
use veil_log_owner::watch::Node;

use self::approvals::approval_of;
pub use self::approvals::{
    Approval, Approvals, Directory, Signer, check_unchanged, name_in_project, require_approval,
};
pub use self::boots::{Boots, Tenure};
pub use self::cache::Cache;
pub use self::disks::Disks;
pub use self::products::Products;
use crate::files::{self, Limit, Output};
use crate::git;
use crate::project::{Project, STATE_FOLDER};
use crate::sealing_root::Machine;

const VERSION: u32 = 1;
/// The VM of a `veilctl run` that was given no name.
pub const DEFAULT_NAME: &str = "default";

#[derive(clap::Args)]
pub struct MachineOptions {
    /// The VM runs in the emulator; the default if all the project's VMs so far have
    #[arg(long)]
    emulator: bool,

    /// The VM runs on hardware; the default if all the project's VMs so far have
    #[arg(long, conflicts_with = "emulator")]
    hardware: bool,
}

#[derive(Clone)]
pub struct Records {
    project: PathBuf,
    folder: PathBuf,
}

impl Records {
    pub fn of(project: &Project) -> Self {
        Self::in_project(project.path(""))
    }

    pub fn in_project(project: PathBuf) -> Self {
        let folder = project.join(STATE_FOLDER);
        Self { project, folder }
    }

    /// Makes the folder if need be. A checkout must never take the records back, so git ignores it.
    pub fn create(&self) -> Result<()> {
        create_folder(&self.folder)?;
        git::ignore(&self.folder, &[b"*"]).map(drop)
    }

    fn of_machine(&self, machine: Machine) -> PathBuf {
        self.folder.join(match machine {
            Machine::Hardware => "hardware",
            Machine::Emulator => "emulator",
        })
    }

    pub fn folder_of_vm(&self, machine: Machine, name: &Node) -> PathBuf {
        self.of_machine(machine).join(name.as_ref())
    }

    /// Returns the folder of one VM's records, which is made if need be.
    pub fn of_vm(&self, machine: Machine, name: &Node) -> Result<PathBuf> {
        let folder = self.folder_of_vm(machine, name);
        self.create()?;
        create_folder(&folder).map(|()| folder)
    }

    /// The names of the VMs that have records, in order.
    pub fn names(&self, machine: Machine) -> Vec<Node> {
        let entries = fs::read_dir(self.of_machine(machine)).into_iter().flatten();
        let names = entries.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        let mut names = Vec::from_iter(names);
        names.sort();
        names
    }

    pub fn choose_machine(&self, options: &MachineOptions) -> Result<Machine> {
        if options.emulator || options.hardware {
            return Ok(Machine::new(options.emulator));
        }
        let has_run = |machine| !self.names(machine).is_empty();
        let [emulator, hardware] = [Machine::Emulator, Machine::Hardware].map(has_run);
        let known = (emulator != hardware).then_some(Machine::new(emulator));
        known.context("say where the VM runs, with --emulator or --hardware")
    }

    pub fn choose_vm(&self, machine: Machine, name: Option<&Node>) -> Result<PathBuf> {
        self.of_vm(machine, &self.choose_name(machine, name)?)
    }

    /// The VM that `--vm` names, or else the only one.
    pub fn choose_name(&self, machine: Machine, name: Option<&Node>) -> Result<Node> {
        let mut names = name.map_or_else(|| self.names(machine), |it| vec![it.clone()]);
        let listed = Vec::from_iter(names.iter().map(Node::as_ref)).join(", ");
        ensure!(
            names.len() <= 1,
            "the project has several VMs ({listed}): choose with --vm"
        );
        let default = || DEFAULT_NAME.parse().expect("it is a valid name");
        Ok(names.pop().unwrap_or_else(default))
    }
}

/// The file of a directory's saved state in one VM, or nothing if the manifest is not approved or
/// needs no state.
pub fn find_state(
    project: &Project,
    manifest: &Path,
    directory: &str,
    vm: Option<&Node>,
    machine: Machine,
) -> Result<Option<PathBuf>> {
    let records = Records::of(project);
    let approval = approval_of(project, manifest)?;
    let Some(directory) = approval.and_then(|mut it| it.directories.remove(directory)) else {
        return Ok(None);
    };
    let file = records.choose_vm(machine, vm)?.join(directory.file);
    read_or_begin_state(&file).map(|_| Some(file))
}

/// A new directory begins at a state of its own, so that no other VM's copy can pass for it.
pub fn read_or_begin_state(file: &Path) -> Result<State> {
    if file.symlink_metadata().is_err() {
        let mut line = [0; 16];
        getrandom::fill(&mut line).context("cannot get random numbers")?;
        files::create(file, &state_text(State::first(line)), files::PUBLIC)?;
        sync_name(file)?;
    }
    read_state(file)
}

fn parse_state(text: &str) -> Option<State> {
    let mut bytes: StateBytes = [0; _];
    hex::decode_to_slice(text.trim(), &mut bytes).ok()?;
    State::from_bytes(&bytes)
}

fn state_text(state: State) -> Vec<u8> {
    (hex::encode(state.to_bytes()) + "\n").into()
}

pub fn read_state(file: &Path) -> Result<State> {
    parse_state(&Limit::KEY.read_text(file)?)
        .with_context(|| format!("{} is not a directory's state", file.display()))
}

pub fn claim_state(file: &Path, force: bool) -> Result<Output> {
    Output::claim(file, force, Limit::KEY, "a directory's state", |old| {
        files::to_text(file, old).is_ok_and(|text| parse_state(&text).is_some())
    })
}

pub fn write_state(output: Output, state: State) -> Result<()> {
    output.write(&state_text(state))
}

/// Replaces a state in the records, and returns once that is on the disk.
pub fn save_state(file: &Path, state: State) -> Result<()> {
    write_state(claim_state(file, true)?, state)?;
    sync_name(file)
}

fn create_folder(folder: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot make {}", folder.display()))
}

fn sync_name(file: &Path) -> Result<()> {
    let synced = std::path::absolute(file)
        .and_then(|file| File::open(file.with_file_name("")))
        .and_then(|folder| folder.sync_all());
    synced.with_context(|| format!("cannot write {}", file.display()))
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

/// Returns nothing if there is no such file.
pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    if (file.symlink_metadata()).is_err_and(|it| it.kind() == ErrorKind::NotFound) {
        return Ok(None);
    }
    let text = Limit::TEXT.read_text(file)?;
    let parse = || {
        let Versioned { version, body } = serde_json::from_str::<Versioned<_>>(&text)?;
        ensure!(
            version == VERSION,
            "it has version {version}, of another release"
        );
        Ok(serde_json::from_value(body)?)
    };
    parse().with_context(|| format!("cannot read {}", file.display()))
}

pub fn write_json(file: &Path, body: &impl Serialize) -> Result<()> {
    let version = VERSION;
    let text = serde_json::to_string_pretty(&Versioned { version, body })? + "\n";
    Output::claim(file, true, Limit::TEXT, "a record", |_| true)?.write(text.as_bytes())?;
    sync_name(file)
}

fn open_lock(file: &Path) -> Result<File> {
    let opened = File::options().append(true).create(true).open(file);
    opened.with_context(|| format!("cannot open {}", file.display()))
}
