//! `veilctl sandbox`: the client of a vault. It needs no project and no key.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use veil_abi::enc::END_UNSPECIFIED;
use veil_verifier::{Target, Vault, VaultOutput};
use veil_window::Ending;

use super::enclave::Expected;
use super::say;
use crate::files::Limit;
use crate::project::ProjectOptions;
use crate::target::{Patience, TargetOptions, Vm};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Attest a vault, give it standard input, and print its output. The exit status is its program's
    Call(Options),
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    patience: Patience,

    #[command(flatten)]
    enclave: Expected,

    #[command(flatten)]
    target: TargetOptions,
}

pub fn run(project: &ProjectOptions, Command::Call(options): &Command) -> Result<ExitCode> {
    let measurement = options.enclave.predict()?.measurement;
    let expected = Vm::new(project, &options.target)?.expectations()?;
    let address = options.target.address()?;
    let input = Limit::new("a vault's input", 4 << 30).read_from(io::stdin());
    let input = input.context("cannot read the input")?;

    let vault = Vault::open(address, &expected, &measurement, options.patience.timeout())?;
    let VaultOutput { reason, bytes } = vault.call(&input)?;
    let mut stdout = io::stdout();
    stdout
        .write_all(unpad(&bytes))
        .and_then(|()| stdout.flush())
        .context("cannot write the output")?;
    match Ending::of_reason(reason) {
        Ending::Exited(status) => Ok(status.into()),
        ending @ Ending::Killed(signal) => {
            say(format_args!("the sandbox ended: {ending}"));
            Ok((128 | signal).into())
        }
        Ending::Other(END_UNSPECIFIED) => {
            bail!(
                "the sandbox was ended: its program needed Linux, or more memory than its manifest gives it"
            )
        }
        ending => bail!("the sandbox was ended: {ending}"),
    }
}

/// The runtime puts the size of what the program wrote first. The program could have changed it.
fn unpad(padded: &[u8]) -> &[u8] {
    let (size, bytes) = padded.split_first_chunk().unwrap_or((&[0; 8], &[]));
    &bytes[..bytes.len().min(usize::from_le_bytes(*size))]
}
