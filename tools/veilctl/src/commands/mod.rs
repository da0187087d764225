//! One module for each command.

pub mod attest;
pub mod build;
pub mod bundle;
pub mod call;
pub mod disk;
pub mod doctor;
pub mod enclave;
pub mod files;
pub mod image;
pub mod init;
pub mod kernel;
pub mod key;
pub mod known_hosts;
pub mod measure;
pub mod module;
pub mod run;
pub mod sandbox;
pub mod tour;
pub mod watch;

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use veil_manifest::source::excerpt;

/// Writes a line of a command's result.
fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").context("cannot write the result")
}

/// Writes progress, a warning or an error. If nobody listens, the command goes on.
pub fn say(message: impl Display) {
    // Any message may quote a name or a value from a file.
    let lines = Vec::from_iter(message.to_string().split('\n').map(excerpt));
    let _ = writeln!(io::stderr(), "veilctl: {}", lines.join("\n"));
}
