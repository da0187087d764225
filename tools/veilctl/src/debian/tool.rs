//! Runs Debian's programs for making a root disk.

use std::io::ErrorKind;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use veil_deb::EPOCH;

/// An outside program, and the Debian package that has it.
pub struct Tool(pub &'static str, pub &'static str);

impl Tool {
    /// Its output does not depend on the time or on the user's settings.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.0);
        let mut path = env::var_os("PATH").unwrap_or_default();
        path.push(":/usr/sbin:/sbin");
        command.env("PATH", path).env("LC_ALL", "C.UTF-8");
        command.env("SOURCE_DATE_EPOCH", EPOCH);
        command.env_remove("TAR_OPTIONS");
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    pub fn start(&self, command: &mut Command) -> Result<(&'static str, Child)> {
        let Self(name, package) = *self;
        match command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(anyhow!("there is no {name}: install the package {package}"))
            }
            child => Ok((name, child.with_context(|| format!("cannot start {name}"))?)),
        }
    }
}

pub fn finish((name, mut child): (&str, Child)) -> Result<()> {
    let status = child.wait()?;
    ensure!(
        status.success(),
        "{name} failed ({status}), as it says above"
    );
    Ok(())
}

/// Passes a signal on to the program's whole group, and waits while it removes its files.
pub fn finish_or_stop(program: (&str, Child)) -> Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let (group, handle) = (Pid::from_child(&program.1), signals.handle());
    let stop = move || {
        signals
            .forever()
            .inspect(|_| _ = kill_process_group(group, Signal::TERM))
            .count()
    };
    let stopper = thread::spawn(stop);
    let finished = finish(program);
    handle.close();
    ensure!(
        stopper.join().is_ok_and(|it| it == 0),
        "stopped by a signal"
    );
    finished
}
