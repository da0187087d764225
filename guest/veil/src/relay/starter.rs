//! How `veil init` starts the relay, and starts it again if both of its processes die.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use rustix::process::Pid;

use crate::complain;

/// The wait after a relay that ran, and after one that could not start and might flood the log.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(10)];

#[derive(Clone, Default)]
pub struct Starter {
    /// The relay's session ID, or zero while there is no relay.
    session: Arc<AtomicI32>,
}

impl Starter {
    /// Returns once the relay has made its claim, so that the owner's channel is up before any
    /// command runs.
    pub fn start(&self) -> Result<()> {
        if !Path::new(veil_abi::device::PATH).exists() {
            return Ok(());
        }
        let (listener, starter) = (super::listen()?, self.clone());
        let (ready, until_ready) = mpsc::channel::<()>();
        // An exec can wait for room in the log, and init must go on meanwhile.
        thread::spawn(move || {
            let mut ready = Some(ready);
            loop {
                let outcome = starter.run_relay(&listener, || drop(ready.take()));
                starter.session.store(0, Ordering::SeqCst);
                ready = None;
                let outcome = outcome.context("cannot start the relay");
                let has_run = outcome.map_err(|it| complain(&it)) == Ok(true);
                thread::sleep(PAUSES[usize::from(!has_run)]);
            }
        });
        let _ = until_ready.recv();
        Ok(())
    }

    /// The ID of the relay's session, and of its process group.
    pub fn session(&self) -> Option<Pid> {
        Pid::from_raw(self.session.load(Ordering::SeqCst))
    }

    /// Runs the relay until its last process has ended, and returns whether it got as far as
    /// listening.
    fn run_relay(&self, listener: &TcpListener, on_ready: impl FnOnce()) -> io::Result<bool> {
        let (mut output, output_end) = io::pipe()?;
        let (mut errors, errors_end) = io::pipe()?;
        // A search would leave a record in the log for each place.
        let relay = Command::new(env::current_exe().unwrap_or("veil".into()))
            .arg0("veil")
            .arg("relay")
            .stdin(Stdio::from(OwnedFd::from(listener.try_clone()?)))
            .stdout(output_end)
            .stderr(errors_end)
            .spawn()?;
        self.session.store(relay.id() as i32, Ordering::SeqCst);
        let announced = io::copy(&mut output, &mut io::sink())?;
        on_ready();
        let mut complaints = Vec::new();
        errors.read_to_end(&mut complaints)?;
        let _ = io::stderr().write_all(&complaints);
        Ok(announced > 0)
    }
}
