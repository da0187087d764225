//! The guest's first process, once /init has mounted its file systems. With a root disk, systemd is
//! the first process, and only the agent is left to do.
//!
//! Children are started and reaped on one thread, so that no status is taken from under another.

use std::convert::Infallible;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, kill_process_group, wait,
};
use rustix::system::{RebootCommand, reboot};
use signal_hook::consts::{SIGCHLD, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use veil_agent_protocol::{Control, Request};

use crate::agent::{self, Session, Streams};
use crate::complain;

/// The measured `guest.run`.
const RUN_SCRIPT: &str = "/etc/veil/run";
/// As /etc/veil/switch-root.sh names it.
const AGENT_UNIT: &str = "veil-agent.service";
/// How long a command may take over a signal from the host.
const SIGNAL_GRACE: Duration = Duration::from_secs(2);
/// A process that is stuck in the kernel must not keep the disks from being flushed.
const KILL_GRACE: Duration = Duration::from_secs(10);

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
}

pub fn run(with_agent: bool) -> Result<()> {
    // It kills every other process when it is done.
    ensure!(
        getpid().is_init(),
        "`veil init` runs only as the first process"
    );
    let (sender, events) = mpsc::channel();
    let signals = Signals::new([SIGCHLD])?;
    let shutdown_asked = Arc::new(AtomicBool::new(false));
    // BusyBox's reboot, halt and poweroff send these.
    for signal in [SIGTERM, SIGUSR1, SIGUSR2] {
        signal_hook::flag::register(signal, shutdown_asked.clone())?;
        signals.add_signal(signal)?;
    }
    forward(signals, sender.clone());
    if with_agent {
        let sender = sender.clone();
        thread::spawn(move || {
            agent::listen(&sender)
                .context("agent")
                .map_err(|it| complain(&it))
        });
    }

    let _ = start_relay()
        .context("cannot start the relay")
        .map_err(|it| complain(&it));
    let run_script = start_run_script().context("cannot start guest.run");
    let mut init = Init {
        events: sender,
        run_script: run_script.map_err(|it| complain(&it)).ok().flatten(),
        session: None,
        shutdown_asked,
    };
    events.iter().try_for_each(|event| init.handle(event))
}

pub fn run_as_service() -> Result<()> {
    ensure!(
        fellows().is_some(),
        "`veil agent` runs only as {AGENT_UNIT}"
    );
    let (sender, events) = mpsc::channel();
    forward(Signals::new([SIGCHLD])?, sender.clone());
    let mut init = Init {
        events: sender.clone(),
        run_script: None,
        session: None,
        shutdown_asked: Arc::default(),
    };
    thread::spawn(move || agent::listen(&sender).map_err(|it| complain(&it)));
    events.iter().try_for_each(|event| init.handle(event))
}

fn forward(mut signals: Signals, events: Sender<Event>) {
    thread::spawn(move || {
        let mut signals = signals.forever();
        signals.all(|it| events.send(Event::Signal(it)).is_ok())
    });
}

/// The other processes of the agent's unit, if this one is in it.
fn fellows() -> Option<Vec<Pid>> {
    let path = format!("/sys/fs/cgroup/system.slice/{AGENT_UNIT}/cgroup.procs");
    let list = fs::read_to_string(path).ok()?;
    let all = list
        .lines()
        .filter_map(|it| Pid::from_raw(it.parse().ok()?));
    let (own, others): (Vec<_>, _) = all.partition(|&it| it == getpid());
    (!own.is_empty()).then_some(others)
}

/// Returns once the relay listens, so that the owner's channel is up before any command runs.
fn start_relay() -> Result<()> {
    if Path::new(veil_abi::device::PATH).exists() {
        let mut relay = Command::new("veil");
        let mut relay = relay
            .arg("relay")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        let announcement = relay.stdout.take().context("it has no output")?;
        BufReader::new(announcement).skip_until(b'\n')?;
    }
    Ok(())
}

/// The host can type on the console, so the script gets no input.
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
            Event::Signal(SIGTERM) => match shut_down(RebootCommand::Restart)? {},
            Event::Signal(_) | Event::Host(Control::PowerOff) => {
                match shut_down(RebootCommand::PowerOff)? {}
            }
            Event::Start(session, request, streams) => {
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

    /// The VM ends with its command, and the host may cut the power as soon as it has the status.
    fn finish(&mut self, status: u8) {
        if let Some(session) = self.session.take() {
            wind_down();
            // The end of `poweroff` itself may be seen before its signal.
            if !self.shutdown_asked.load(Ordering::SeqCst) {
                session.finish(status);
            }
        }
    }
}

fn shell_status(status: WaitStatus) -> u8 {
    let killed = status.terminating_signal().map(|signal| 128 + signal);
    status.exit_status().or(killed).unwrap_or(255) as u8
}

fn shut_down(how: RebootCommand) -> Result<Infallible> {
    wind_down();
    reboot(how)?;
    Err(anyhow!("the kernel did not shut down"))
}

/// Kills every other process, and leaves the disks clean.
fn wind_down() {
    if !getpid().is_init() {
        return wind_down_service();
    }
    // The group of process 1 is how kill(2) says "everyone else".
    let _ = kill_process_group(Pid::INIT, Signal::KILL);
    let started = Instant::now();
    while let Ok(reaped) = wait(WaitOptions::NOHANG)
        && started.elapsed() < KILL_GRACE
    {
        if reaped.is_none() {
            thread::sleep(Duration::from_millis(2));
        }
    }
    let mounts = fs::read("/proc/mounts").unwrap_or_default();
    if mounts
        .split(|&it| it == b'\n')
        .any(|mount| mount.starts_with(b"/dev/"))
    {
        let mut umount = Command::new("umount");
        let _ = umount.args(["-a", "-r"]).stderr(Stdio::null()).status();
    }
    rustix::fs::sync();
}

/// The disk stays mounted under systemd's services, but a frozen file system is a clean one.
fn wind_down_service() {
    let started = Instant::now();
    while let Some(others) = fellows().filter(|it| !it.is_empty())
        && started.elapsed() < KILL_GRACE
    {
        for other in others {
            let _ = kill_process(other, Signal::KILL);
        }
        thread::sleep(Duration::from_millis(2));
    }
    rustix::fs::sync();
    let mut freeze = Command::new("fsfreeze");
    let _ = freeze.args(["-f", "/"]).stderr(Stdio::null()).status();
}
