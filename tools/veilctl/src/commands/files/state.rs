//! A directory's state, between VMPL1 and a file of the owner's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use veil_abi::call::SERVICE_ENC;
use veil_abi::enc::owner::{Addressee, OWNER_READ_STATE, OWNER_SET_STATE};
use veil_files::{State, StateBytes};
use veil_manifest::Profile;
use veil_manifest::source::Launch;
use veil_verifier::{Connection, Target};
use zerocopy::IntoBytes;

use super::holder::choose_directory;
use crate::commands::enclave::Prediction;
use crate::commands::say;
use crate::files;
use crate::project::ProjectOptions;
use crate::target::{Patience, TargetOptions, Vm};

#[derive(clap::Args)]
pub struct Options {
    /// The file that holds the state
    file: PathBuf,

    /// The program's manifest
    #[arg(long, value_name = "FILE")]
    manifest: PathBuf,

    /// As given to `veil run`
    #[arg(long, value_name = "NAME")]
    profile: Option<Profile>,

    /// The directory's name in the manifest, if that has several
    #[arg(long)]
    name: Option<String>,

    #[command(flatten)]
    patience: Patience,

    #[command(flatten)]
    target: TargetOptions,
}

impl Options {
    fn addressee(&self) -> Result<Addressee> {
        let launch = Launch::new(Some(&self.manifest), self.profile)?;
        let name = choose_directory(&self.manifest, &launch, self.name.as_deref())?.padded_name();
        let measurement = Prediction::of_manifest(Some(&self.manifest), self.profile)?.measurement;
        Ok(Addressee { measurement, name })
    }

    fn connect(&self, project: &ProjectOptions) -> Result<Connection> {
        Vm::new(project, &self.target)?.connect(self.patience.timeout())
    }
}

fn fetch(connection: &mut Connection, addressee: &Addressee) -> Result<Option<State>> {
    let reply = connection.call(SERVICE_ENC, OWNER_READ_STATE, addressee.as_bytes())?;
    let bytes = reply.as_slice().try_into();
    Ok(State::from_bytes(bytes.context("the VM gave no state")?))
}

pub fn read(file: &Path) -> Result<State> {
    let mut bytes: StateBytes = [0; _];
    let decoded = hex::decode_to_slice(files::read_text(file)?.trim(), &mut bytes);
    let state = decoded.ok().and_then(|()| State::from_bytes(&bytes));
    state.with_context(|| format!("{} is not a directory's state", file.display()))
}

pub fn write(file: &Path, state: State) -> Result<()> {
    files::replace(file, (hex::encode(state.to_bytes()) + "\n").as_bytes())
}

pub fn save(project: &ProjectOptions, options: &Options) -> Result<()> {
    let (addressee, file) = (options.addressee()?, &options.file);
    let state = fetch(&mut options.connect(project)?, &addressee)?;
    let state = state.context("no enclave of this manifest has opened the directory in this VM")?;
    ensure!(
        !file.exists() || read(file)?.sequence() <= state.sequence(),
        "the VM's directory is older than {}: it was rolled back before the VM had a state",
        file.display()
    );
    write(file, state)?;
    say(format_args!(
        "saved the state at change {}",
        state.sequence()
    ));
    Ok(())
}

pub fn restore(project: &ProjectOptions, options: &Options) -> Result<()> {
    let (addressee, state) = (options.addressee()?, read(&options.file)?.to_bytes());
    let mut connection = options.connect(project)?;
    match fetch(&mut connection, &addressee)? {
        Some(present) if present.to_bytes() == state => Ok(()),
        Some(_) => bail!("the VM has a state for this directory already, and keeps it"),
        None => {
            let request = [addressee.as_bytes(), &state].concat();
            connection.call(SERVICE_ENC, OWNER_SET_STATE, &request)?;
            Ok(())
        }
    }
}
