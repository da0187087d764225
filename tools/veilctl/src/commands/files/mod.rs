//! Protected directories, from the owner's side.

mod adopt;
mod directory;
mod folder;
mod get;
mod holder;
mod opening;
mod put;
mod rekey;
mod state;

use std::path::PathBuf;

use anyhow::Result;
use veil_files::Key;
use zeroize::Zeroizing;

use super::say;
use crate::files;
use crate::project::ProjectOptions;
use opening::{ChangeOptions, FolderOptions};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a new key, for these commands and for `veilctl enclave provision`
    NewKey { file: PathBuf },
    /// Encrypt a file, or a whole directory, into a protected directory
    Put {
        #[command(flatten)]
        folder: ChangeOptions,
        /// What to encrypt; - for standard input
        source: PathBuf,
        /// Its path in the protected directory; by default its own name
        name: Option<PathBuf>,
    },
    /// Decrypt a file, or a whole directory
    Get {
        #[command(flatten)]
        folder: FolderOptions,
        /// Its path in the protected directory; . for everything
        name: PathBuf,
        /// Where to write it; by default standard output
        destination: Option<PathBuf>,
        /// Replace files that are there
        #[arg(long)]
        force: bool,
    },
    /// List all files, with their sizes
    List {
        #[command(flatten)]
        folder: FolderOptions,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a file, a symbolic link or an empty directory
    Remove {
        #[command(flatten)]
        folder: ChangeOptions,
        name: PathBuf,
    },
    /// Move a protected directory, or sealed data, to another key, as after an upgrade
    Rekey(rekey::Options),
    /// Let a VM use a directory that it would refuse: an older copy, an emptied one, or another's
    Adopt(adopt::Options),
    /// Fetch a directory's state from a VM, to detect rollback after that VM has ended
    SaveState {
        #[command(flatten)]
        options: state::Options,
        /// Replace the file even if the VM's state is not known to descend from it
        #[arg(long)]
        force: bool,
    },
    /// Give a VM a directory's state, before its program starts
    RestoreState {
        #[command(flatten)]
        options: state::Options,
        /// The directory is new: make the file if it is missing
        #[arg(long)]
        new_state: bool,
    },
}

pub fn run(project: &ProjectOptions, command: &Command) -> Result<()> {
    match command {
        Command::NewKey { file } => {
            let mut key = Zeroizing::new(Key::default());
            getrandom::fill(&mut *key)?;
            files::create_key(file, &*key)?;
            say(format_args!("wrote {}", file.display()));
            Ok(())
        }
        Command::Put {
            folder,
            source,
            name,
        } => put::run(project, folder, source, name.as_deref()),
        Command::Get {
            folder,
            name,
            destination,
            force,
        } => get::run(project, folder, name, destination.as_deref(), *force),
        Command::List { folder, json } => directory::list(project, folder, *json),
        Command::Remove { folder, name } => directory::remove(project, folder, name),
        Command::Rekey(options) => rekey::run(project, options),
        Command::SaveState { options, force } => state::save(project, options, *force),
        Command::RestoreState { options, new_state } => {
            state::restore(project, options, *new_state)
        }
        Command::Adopt(options) => adopt::run(project, options),
    }
}
