use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{print, say};
use crate::{files, keys};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a new private key to FILE, and its public half beside it, ending in .pub
    New {
        /// Such as keys/siem.key
        file: PathBuf,
    },
    /// Print the public half of a key
    Public { file: PathBuf },
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::New { file } => {
            let public = file.with_extension("pub");
            ensure!(
                public != *file,
                "name the private key's file, such as keys/siem.key"
            );
            for path in [file, &public] {
                ensure!(
                    path.symlink_metadata().is_err(),
                    "{} already exists",
                    path.display()
                );
            }
            let key = keys::create_private(file)?;
            files::create(
                &public,
                keys::to_pem(&key.public_key())?.as_bytes(),
                files::PUBLIC,
            )?;
            say(format_args!(
                "wrote {} and {}",
                file.display(),
                public.display()
            ));
            Ok(())
        }
        Command::Public { file } => print(keys::to_pem(&keys::read_public(file)?)?.trim_end()),
    }
}
