//! The guest's first process, once /init has mounted its file systems. With a root disk, systemd is
//! the first process, and only the agent is left to do.
//!
//! Children whose status matters are started and reaped on one thread, so that none is taken from
//! under another.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, WaitStatus, getpid, setsid, wait, waitpid};
use rustix::system::{RebootCommand, reboot};
use signal_hook::consts::{SIGCHLD, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use veil_agent_protocol::{Control, Request};

use crate::agent::{self, Session, Streams};
use crate::relay::Starter;
use crate::shutdown::{self, AGENT_UNIT};
use crate::{complain, systemd};

/// The measured `guest.run`.
const RUN_SCRIPT: &str = "/etc/veil/run";
/// How long a command has to exit after a signal from the host.
const SIGNAL_GRACE: Duration = Duration::from_secs(2);

pub enum Event {
    Signal(i32),
    Start(Session, Request, Streams),
    Host(Control),
    /// The command has had its time to act on this signal.
    Overdue(u8),
}

struct Init {
    events: Sender<Event>,
    run_script: Option<Pid>,
    session: Option<Session>,
    shutdown_asked: Arc<AtomicBool>,
    relay: Starter,
}

pub fn run(with_agent: bool, after: Option<i32>) -> Result<()> {
    // It kills every other process when it is done.
    ensure!(
        getpid().is_init(),
        "`veil init` runs only as the first process"
    );
    // This sets its children apart from the kernel's threads, even while they exit.
    let _ = setsid();
    let (sender, events) = mpsc::channel();
    let signals = Signals::new([SIGCHLD])?;
    let shutdown_asked = Arc::new(AtomicBool::new(false));
    // BusyBox's reboot, halt and poweroff send these.
    for signal in [SIGTERM, SIGUSR1, SIGUSR2] {
        signal_hook::flag::register(signal, shutdown_asked.clone())?;
        signals.add_signal(signal)?;
    }
    forward(signals, sender.clone());
    let (ready, until_ready) = mpsc::channel::<()>();
    if with_agent {
        let sender = sender.clone();
        thread::spawn(move || {
            agent::listen(&sender, || _ = until_ready.recv())
                .context("agent")
                .map_err(|it| complain(&it))
        });
    }

    let relay = Starter::default();
    let _ = relay
        .start()
        .context("cannot start the relay")
        .map_err(|it| complain(&it));
    if let Some(child) = after.and_then(Pid::from_raw) {
        // The shell may have reaped it already.
        let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    }
    drop(ready);
    let run_script = start_run_script().context("cannot start guest.run");
    let mut init = Init {
        events: sender,
        run_script: run_script.map_err(|it| complain(&it)).ok().flatten(),
        session: None,
        shutdown_asked,
        relay,
    };
    events.iter().try_for_each(|event| init.handle(event))
}

pub fn run_as_service() -> Result<()> {
    ensure!(
        shutdown::fellows().is_some(),
        "`veil agent` runs only as {AGENT_UNIT}"
    );
    let (sender, events) = mpsc::channel();
    forward(Signals::new([SIGCHLD])?, sender.clone());
    let mut init = Init {
        events: sender.clone(),
        run_script: None,
        session: None,
        shutdown_asked: Arc::default(),
        relay: Starter::default(),
    };
    thread::spawn(move || agent::listen(&sender, || ()).map_err(|it| complain(&it)));
    events.iter().try_for_each(|event| init.handle(event))
}

fn forward(mut signals: Signals, events: Sender<Event>) {
    thread::spawn(move || {
        let mut signals = signals.forever();
        signals.all(|it| events.send(Event::Signal(it)).is_ok())
    });
}

/// Starts `guest.run`. The host can type on the console, so the script gets no input.
fn start_run_script() -> Result<Option<Pid>> {
    if !Path::new(RUN_SCRIPT).exists() {
        return Ok(None);
    }
    let mut shell = Command::new("sh");
    let child = shell
        .arg(RUN_SCRIPT)
        .stdin(Stdio::null())
        .process_group(0)
        .spawn()?;
    Ok(Some(Pid::from_child(&child)))
}

impl Init {
    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Signal(SIGCHLD) => self.reap(),
            Event::Signal(SIGTERM) => self.shut_down(RebootCommand::Restart)?,
            Event::Signal(_) | Event::Host(Control::PowerOff) => {
                self.shut_down(RebootCommand::PowerOff)?
            }
            Event::Start(session, request, streams) => {
                if !getpid().is_init() {
                    systemd::await_boot(File::from(streams[2].try_clone()?));
                }
                if let Err(status) = self.session.insert(session).start(&request, streams) {
                    self.finish(status);
                }
            }
            Event::Host(Control::Resize(size)) => {
                self.session.iter().for_each(|it| it.resize(size))
            }
            Event::Host(Control::Stop { signal }) => {
                self.session.iter().for_each(|it| it.signal(signal));
                let events = self.events.clone();
                thread::spawn(move || {
                    thread::sleep(SIGNAL_GRACE);
                    let _ = events.send(Event::Overdue(signal));
                });
            }
            Event::Host(_) => {}
            Event::Overdue(signal) => self.finish(signal.saturating_add(128)),
        }
        Ok(())
    }

    fn reap(&mut self) {
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG) {
            let status = shell_status(status);
            if self
                .session
                .as_ref()
                .is_some_and(|it| it.command == Some(child))
            {
                self.finish(status);
            } else if self.run_script.take_if(|it| *it == child).is_some() && status != 0 {
                complain(&anyhow!("guest.run ended with status {status}"));
            }
        }
    }

    /// Ends the VM after its command. The host may cut the power as soon as it has the status.
    fn finish(&mut self, status: u8) {
        if let Some(session) = self.session.take() {
            self.wind_down();
            // The exit of `poweroff` itself may be seen before its signal.
            if !self.shutdown_asked.load(Ordering::SeqCst) {
                session.finish(status);
            }
        }
    }

    fn wind_down(&self) {
        match getpid().is_init() {
            true => shutdown::wind_down(|| self.relay.session()),
            false => shutdown::wind_down_service(),
        }
    }

    fn shut_down(&self, how: RebootCommand) -> Result<()> {
        self.wind_down();
        if !getpid().is_init() {
            return Ok(shutdown::ask_systemd_to_power_off()?);
        }
        reboot(how)?;
        Err(anyhow!("the kernel did not shut down"))
    }
}

fn shell_status(status: WaitStatus) -> u8 {
    let killed = status.terminating_signal().map(|signal| 128 + signal);
    status.exit_status().or(killed).unwrap_or(255) as u8
}
