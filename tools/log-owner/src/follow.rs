//! Fetches without end, and tells when that stops being possible.

use std::io::Write;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, value_parser};
use veil_verifier::{Connection, Error, Target};

use crate::fetch::Fetcher;

const EXIT_ALARM: u8 = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a call's result may take and still share a line of JSON with its entry.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Args)]
pub struct Alarms {
    /// Raise the alarm when the VM has not answered for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = value_parser!(u32).range(1..))]
    silence: u32,
    /// After an alarm, go on instead of exiting
    #[arg(long)]
    keep_going: bool,
}

pub fn run<W: Write>(
    mut fetcher: Fetcher<W>,
    alarms: &Alarms,
    target: &dyn Target,
) -> Result<ExitCode> {
    let silence = Duration::from_secs(alarms.silence.into());
    // A wrong address or key is an error at the start, and silence only later.
    let mut connection = Ok(target.connect(silence)?);
    // When the VM last answered, unless that silence has had its alarm.
    let mut last_heard = Some(Instant::now());
    loop {
        let error = match connection.map(|vm| stream(&mut fetcher, vm, alarms, &mut last_heard)) {
            Ok(Ok(())) => break,
            Ok(Err(error)) if error.downcast_ref().is_some_and(Error::is_link_failure) => error,
            Ok(Err(error)) => return Err(error),
            // An answer that fails attestation is not the VM's.
            Err(error) => error,
        };
        fetcher.flush()?;
        if let Some(heard) = last_heard.take_if(|heard| heard.elapsed() >= silence) {
            let seconds = heard.elapsed().as_secs();
            eprintln!("ALARM: the VM has been silent for {seconds} s: {error:#}");
            if !alarms.keep_going {
                break;
            }
        }
        thread::sleep(POLL_INTERVAL);
        connection = target.connect(silence);
    }
    fetcher.close()?;
    Ok(EXIT_ALARM.into())
}

/// Returns without an error only to exit after an alarm.
fn stream<W: Write>(
    fetcher: &mut Fetcher<W>,
    mut vm: Connection,
    alarms: &Alarms,
    last_heard: &mut Option<Instant>,
) -> Result<()> {
    if fetcher.attach(&mut vm)? {
        eprintln!("ALARM: the VM's epoch has changed");
        if !alarms.keep_going {
            if let Err(error) = fetcher.fetch(&mut vm, Duration::ZERO) {
                eprintln!("warning: the new boot's records were not all fetched: {error:#}");
            }
            return Ok(());
        }
    }
    loop {
        let had_news = fetcher.fetch(&mut vm, PATIENCE)?;
        if last_heard.replace(Instant::now()).is_none() {
            eprintln!("The VM answers again.");
        }
        if !had_news {
            thread::sleep(POLL_INTERVAL);
        }
    }
}
