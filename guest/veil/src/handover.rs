//! `veil take` and `veil publish`: secrets from the owner, and values for the owner.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use veil_abi::call::{Error, SERVICE_HANDOVER};
use veil_abi::handover::*;

use crate::console;
use crate::device::Device;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// An owner who is watching has usually delivered by then.
const QUIET_WAIT: Duration = Duration::from_secs(3);
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct TakeOptions {
    /// The name of a [[secret]] in the owner's veil.toml
    name: String,

    /// Write it to this new file, which only root can read, and not to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn take(options: &TakeOptions) -> Result<()> {
    let name = &options.name;
    let take = || take_or_wait(name, false);
    let taken = match &options.output {
        Some(path) => write_new(path, take),
        None => take().and_then(|secret| {
            let mut output = io::stdout();
            Ok(output.write_all(&secret).and_then(|()| output.flush())?)
        }),
    };
    taken.with_context(|| format!("cannot take the secret {name:?}"))
}

/// For a secret that the owner may give later than the others.
pub fn await_secret(name: &str) -> Result<Vec<u8>> {
    take_or_wait(name, true)
}

fn take_or_wait(name: &str, may_be_late: bool) -> Result<Vec<u8>> {
    match call(TAKE, name, &[], may_be_late)? {
        Err(Error::DENIED) => bail!("it is gone: a secret is taken once in each boot"),
        Err(Error::NOT_FOUND) => {
            bail!("the owner's veil.toml has no such [[secret]] with `linux = true`")
        }
        outcome => Ok(outcome?),
    }
}

/// Opens a file first, since a secret that cannot be written cannot be taken again. That file has
/// another name until it is whole, since the wait may be long.
fn write_new(path: &Path, take: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
    let context = || format!("cannot write {}", path.display());
    let is_free = path.symlink_metadata().is_err();
    ensure!(is_free, "{} exists already", path.display());
    let partial = path.with_added_extension(format!("{}.partial", process::id()));
    let mut options = File::options();
    let options = options.write(true).create_new(true).mode(0o400);
    let mut file = options.open(&partial).with_context(context)?;
    let written = take().and_then(|secret| file.write_all(&secret).with_context(context));
    written.inspect_err(|_| drop(fs::remove_file(&partial)))?;
    fs::rename(partial, path).with_context(context)
}

pub fn publish(name: &str) -> Result<()> {
    let mut value = Vec::new();
    let mut input = io::stdin().take(MAX_PUBLISHED_SIZE as u64 + 1);
    input.read_to_end(&mut value)?;
    publish_value(name, &value)
}

pub fn publish_value(name: &str, value: &[u8]) -> Result<()> {
    let publish = || match call(PUBLISH, name, value, false)? {
        Err(Error::DENIED) => bail!("this boot has published another value under that name"),
        Err(Error::TOO_LARGE) => bail!("a value has at most {MAX_PUBLISHED_SIZE} bytes"),
        Err(Error::FULL) => bail!("a boot publishes at most {MAX_ITEMS} values"),
        outcome => Ok(outcome.map(drop)?),
    };
    publish().with_context(|| format!("cannot publish {name:?}"))
}

/// Waits for as long as only the owner can help. The inner error is the service's refusal.
fn call(call: u32, name: &str, value: &[u8], may_be_late: bool) -> Result<Result<Vec<u8>, Error>> {
    let request = [&parse_name(name).map_err(anyhow::Error::msg)?[..], value].concat();
    let (device, mut reply) = (Device::open()?, vec![0; MAX_SECRET_SIZE]);
    let mut reminder = Instant::now() + QUIET_WAIT;
    loop {
        let awaited = match device.try_call(SERVICE_HANDOVER, call, &request, &mut reply) {
            Err(Errno::PERM) => bail!("only root may"),
            Ok(Err(Error::NO_SERVICE)) => bail!("handover.enabled is false in this image"),
            Ok(Err(Error::BUSY)) => "deliver",
            Ok(Err(Error::NOT_FOUND)) if may_be_late => "deliver",
            Ok(Err(Error::LOG_FULL)) => "trim the log, which must record",
            outcome => return Ok(outcome?.map(|size| reply[..size].into())),
        };
        if Instant::now() >= reminder {
            reminder += REMINDER_INTERVAL;
            console::announce(&format!(
                "veil: waiting for the owner's `veilctl watch` to {awaited} {name:?}\n"
            ));
        }
        thread::sleep(POLL_INTERVAL);
    }
}
