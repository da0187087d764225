//! Protected directories, from the owner's side.

mod folder;
mod holder;
mod rekey;
mod state;
mod transfer;

use std::path::PathBuf;

use anyhow::Result;
use veil_files::Key;
use zeroize::Zeroizing;

use super::say;
use crate::files;
use crate::project::ProjectOptions;
use folder::FolderOptions;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a new key, for these commands and for `veilctl enclave provision`
    NewKey { file: PathBuf },
    /// Encrypt a file, or a whole directory, into a protected directory
    Put {
        #[command(flatten)]
        folder: FolderOptions,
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
    },
    /// List all files, with their sizes
    List {
        #[command(flatten)]
        folder: FolderOptions,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a file, or an empty directory
    Remove {
        #[command(flatten)]
        folder: FolderOptions,
        name: PathBuf,
    },
    /// Move a protected directory, or sealed data, to another key, as after an upgrade
    Rekey(rekey::Options),
    /// Fetch a directory's state from a VM, to detect rollback after that VM has ended
    SaveState(state::Options),
    /// Give a VM a directory's state, before its program starts
    RestoreState(state::Options),
}

pub fn run(project: &ProjectOptions, command: &Command) -> Result<()> {
    match command {
        Command::NewKey { file } => {
            let mut key = Zeroizing::new(Key::default());
            getrandom::fill(&mut *key)?;
            files::create(file, &*key, files::PRIVATE)?;
            say(format_args!("wrote {}", file.display()));
            Ok(())
        }
        Command::Put {
            folder,
            source,
            name,
        } => transfer::put(folder, source, name.as_deref()),
        Command::Get {
            folder,
            name,
            destination,
        } => transfer::get(folder, name, destination.as_deref()),
        Command::List { folder, json } => transfer::list(folder, *json),
        Command::Remove { folder, name } => transfer::remove(folder, name),
        Command::Rekey(options) => rekey::run(project, options),
        Command::SaveState(options) => state::save(project, options),
        Command::RestoreState(options) => state::restore(project, options),
    }
}
