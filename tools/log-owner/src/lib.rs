//! The owner's side of the protected log: the `veilctl log` commands.

#![forbid(unsafe_code)]

mod archive;
mod cursor;
mod fetch;
mod follow;
mod output;
mod record;
mod report;
#[cfg(test)]
mod tests;
mod vm;

use std::io::{self, BufWriter, StdoutLock};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use syscalls::x86_64::Sysno;
use veil_verifier::{Evidence, Expectations, Target};

use crate::archive::{BootSummary, Writer};
use crate::cursor::Cursor;
use crate::fetch::{Fetcher, Keeper};
pub use crate::output::type_number;
use crate::output::{Format, Printer};
use crate::record::Record;
use crate::vm::Vm;

/// How long the VM may take over one answer.
const TIMEOUT: Duration = Duration::from_secs(60);
/// What a shell reports for a program that SIGPIPE ended.
const EXIT_BROKEN_PIPE: u8 = 141;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print the stored records
    Fetch(FetchOptions),
    /// Print records as they arrive; exit with status 3 if the VM goes silent or restarts
    Follow {
        #[command(flatten)]
        fetch: FetchOptions,
        #[command(flatten)]
        alarms: follow::Alarms,
    },
    /// Report the store's use, and what has been lost
    Status {
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Check an archive, without the VM
    Verify {
        /// An archive that fetch or follow wrote
        file: PathBuf,
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Check an archive, then print its records
    Show {
        /// An archive that fetch or follow wrote
        file: PathBuf,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
}

#[derive(Debug, Args)]
pub struct FetchOptions {
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Add the records to this archive, going on from where it ends
    #[arg(long, value_name = "FILE")]
    archive: Option<PathBuf>,
    /// Go on from the place kept in this file, and keep the new place there
    #[arg(long, value_name = "FILE", conflicts_with = "archive")]
    cursor: Option<PathBuf>,
    /// Free the VM's copy of each record once it is synced to the archive
    #[arg(long, requires = "archive")]
    trim: bool,
}

pub fn run(command: Command, target: &dyn Target) -> Result<ExitCode> {
    match dispatch(command, target) {
        Err(error) if error.is::<output::ReaderGone>() => Ok(EXIT_BROKEN_PIPE.into()),
        result => result,
    }
}

/// The number of an x86-64 system call, from its name or its number.
pub fn syscall_number(name: &str) -> Option<u32> {
    let by_name = name.parse::<Sysno>().ok().map(|call| call.id() as u32);
    by_name.or_else(|| name.parse().ok().filter(|number| *number < 1024))
}

fn dispatch(command: Command, target: &dyn Target) -> Result<ExitCode> {
    match command {
        Command::Fetch(options) => {
            let mut vm = target.connect(TIMEOUT)?;
            let mut fetcher = options.open()?;
            fetcher.attach(&mut vm)?;
            fetcher.fetch(&mut vm, Duration::ZERO)?;
            fetcher.close()?;
        }
        Command::Follow { fetch, alarms } => return follow::run(fetch.open()?, &alarms, target),
        Command::Status { json } => {
            let mut vm = target.connect(TIMEOUT)?;
            let status = vm.status()?;
            report::status(&vm.attested().epoch(), &status, json)?;
        }
        Command::Verify { file, json } => {
            let boots = check(&file, &target.expectations()?, |_| Ok(()))?;
            report::archive(&boots, json)?;
        }
        Command::Show { file, format } => {
            // A record is proved only by a later checkpoint, so nothing is shown on the first pass.
            let expected = target.expectations()?;
            check(&file, &expected, |_| Ok(()))?;
            let mut printer = stdout_printer(format);
            check(&file, &expected, |(epoch, record)| {
                printer.set_epoch(epoch)?;
                printer.print(&record)
            })?;
            printer.flush(Duration::ZERO)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn check(
    file: &Path,
    expected: &Expectations,
    visit: impl FnMut(([u8; 16], Record)) -> Result<()>,
) -> Result<Vec<BootSummary>> {
    let attest = |evidence: &[u8]| Ok(Evidence::from_bytes(evidence)?.verify(expected)?);
    archive::check(file, attest, visit)
}

fn stdout_printer(format: Format) -> Printer<BufWriter<StdoutLock<'static>>> {
    Printer::new(
        format,
        BufWriter::with_capacity(1 << 16, io::stdout().lock()),
    )
}

impl FetchOptions {
    fn open(self) -> Result<Fetcher<impl io::Write>> {
        let keeper = match (self.archive, self.cursor) {
            (Some(path), _) => Keeper::Archive {
                archive: Writer::open(&path)?,
                trim: self.trim,
            },
            (None, Some(path)) => Keeper::Cursor(Cursor::open(path)?),
            (None, None) => Keeper::Nobody,
        };
        Ok(Fetcher::new(stdout_printer(self.format), keeper))
    }
}
