//! The one loop that decides when a VM ends, and with what status. It never waits for the guest.

mod held;

use std::fs::File;
use std::io;
use std::mem;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use veil_abi::log::{LOG_END_CRASH, LOG_END_STOPPED};
use veil_agent_protocol::{Control, VERSION};

use crate::accel::Platform;
use crate::emulator::Emulator;
use crate::ending::{Ending, Report, Stop};
use crate::hold::{Hold, Ports};
use crate::session::Session;
use crate::{Boot, End, HostAccess, RunOptions, Watcher, process, say};

/// How long a guest that may have no agent gets to start one, unless `--timeout` says otherwise.
const AGENT_PATIENCE: Duration = Duration::from_secs(60);
/// How long the guest gets to stop its command, the emulator to quit, or a reader to catch up.
const GRACE: Duration = Duration::from_secs(5);
/// A Linux that is stopped before it has powered off leaves an unclean end in the log.
const POWER_OFF_GRACE: Duration = Duration::from_secs(15);
/// For either of them when the guest has a disk to flush, and for the hypervisor to stop Linux.
const LONG_GRACE: Duration = Duration::from_secs(30);

pub enum Event {
    Agent(Control),
    AgentLost(io::Error),
    /// Standard output and error are both done with, because of this error if there is one.
    OutputEnded(Option<io::Error>),
    Emulator(Report),
    EmulatorGone,
    LinuxHalted,
    RescueWanted,
    /// There is no VMPL1 to serve the channel, or it does not answer.
    CannotHold,
    /// The owner has the log's end, and other clients have had time to fetch it.
    Acknowledged,
    WatcherEnded(Result<()>),
    Signal(i32),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Booting,
    /// The agent has answered.
    Running,
    /// The agent has been asked to end the command.
    Stopping,
    /// The command has ended, and our watcher is fetching through the relay.
    Fetching,
    /// In a VM that is to be held: Linux has been asked to end.
    Parking,
    /// The hypervisor has been asked to stop Linux.
    Halting,
    Held,
    Quitting,
    Gone,
}

struct Supervisor<'a> {
    options: &'a RunOptions,
    platform: Platform,
    emulator: Emulator,
    session: Option<Session>,
    hold: Hold,
    /// What we claim in the log about the end of Linux.
    end_of_log: u32,
    phase: Phase,
    /// When to stop waiting for the next phase.
    phase_deadline: Option<Instant>,
    timeout: Option<Instant>,
    /// A signal or the time-out has come, so nothing is waited for without a limit.
    interrupted: bool,
    /// The guest has reset the machine, as it does for a reboot and after a panic.
    was_reset: bool,
    awaits_output: bool,
    output_error: Option<io::Error>,
    /// What the user has not been told yet.
    ending: Option<Ending>,
    status: Option<u8>,
}

pub fn supervise(
    options: &RunOptions,
    boot: &Boot,
    platform: Platform,
    watcher: Option<Watcher>,
) -> Result<End> {
    let (sender, events) = mpsc::sync_channel(64);
    forward_signals(sender.clone())?;
    let mut supervisor = Supervisor::start(options, boot, platform, watcher, &sender)?;
    supervisor.follow(&events)?;
    let end = supervisor.finish()?;
    // Flushing the disks can take a while, and a signal that came meanwhile must not be lost.
    let mut late = events.try_iter().filter_map(|event| match event {
        Event::Signal(signal) if signal != SIGWINCH => Some(End::Status(128 + signal as u8)),
        _ => None,
    });
    Ok(match end {
        End::Reboot => late.next().unwrap_or(end),
        end => end,
    })
}

fn forward_signals(events: SyncSender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGWINCH])?;
    if !process::is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP)?;
    }
    thread::spawn(move || {
        signals
            .forever()
            .all(|it| events.send(Event::Signal(it)).is_ok())
    });
    Ok(())
}

fn after(delay: Duration) -> Option<Instant> {
    Instant::now().checked_add(delay)
}

impl<'a> Supervisor<'a> {
    fn start(
        options: &'a RunOptions,
        boot: &Boot,
        platform: Platform,
        watcher: Option<Watcher>,
        events: &SyncSender<Event>,
    ) -> Result<Self> {
        let ports = Ports::open(options, boot, watcher.is_some())?;
        say(format_args!("running {}", platform.describe()));
        let mut emulator =
            Emulator::start(options, boot, platform, ports.relay, ports.holds, events)?;
        let offer = |port| Session::offer(port, options, watcher.clone(), events);
        let session = emulator.agent_port.take().map(offer).transpose()?;
        let hold = ports.serve(emulator.rescue_line.take(), watcher, boot, platform, events)?;

        let may_wait_in_vain = boot.host_access == HostAccess::Unknown
            && options.needs_agent().is_some()
            && options.timeout.is_none()
            && options.gdb.is_none();
        let spent = options.earlier_boots.unwrap_or_default();
        Ok(Self {
            options,
            platform,
            emulator,
            awaits_output: session.is_some(),
            session,
            hold,
            end_of_log: LOG_END_STOPPED,
            phase: Phase::Booting,
            phase_deadline: after(AGENT_PATIENCE).filter(|_| may_wait_in_vain),
            timeout: (options.timeout).and_then(|it| after(it.saturating_sub(spent))),
            was_reset: false,
            interrupted: false,
            output_error: None,
            ending: None,
            status: None,
        })
    }

    fn follow(&mut self, events: &Receiver<Event>) -> Result<()> {
        while self.phase != Phase::Gone || self.awaits_output {
            let now = Instant::now();
            if self.timeout.take_if(|at| *at <= now).is_some() {
                self.time_out();
            } else if self.phase_deadline.take_if(|at| *at <= now).is_some() {
                self.lose_patience();
            } else {
                let next = self.timeout.into_iter().chain(self.phase_deadline).min();
                if let Ok(event) = events.recv_timeout(next.map_or(Duration::MAX, |at| at - now)) {
                    self.handle(event)?;
                }
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Agent(control) => self.hear_agent(control)?,
            Event::AgentLost(error) if error.kind() == io::ErrorKind::InvalidData => {
                self.end_linux(Ending::BadAgent(error.to_string()));
            }
            // The port closes only with the emulator.
            Event::AgentLost(_) => {}
            Event::OutputEnded(error) => (self.awaits_output, self.output_error) = (false, error),
            Event::Emulator(Report::Stop(stop)) => {
                self.end_of_log = stop.end_of_log(self.phase == Phase::Parking);
                self.was_reset |= matches!(stop, Stop::Reset) && self.ending.is_none();
                self.was_reset &= !matches!(stop, Stop::Breach { .. });
                self.conclude(Ending::Stopped(stop));
            }
            Event::Emulator(Report::LinuxStopped) => self.begin_hold(),
            Event::EmulatorGone => {
                let status = self.emulator.wait()?;
                if self.phase < Phase::Quitting && self.ending.is_none() {
                    self.conclude(Ending::EmulatorDied(self.platform.program(), status));
                }
                self.enter(Phase::Gone, self.interrupted.then_some(GRACE));
            }
            Event::LinuxHalted => {
                self.end_of_log = LOG_END_CRASH;
                match self.phase {
                    Phase::Stopping | Phase::Fetching | Phase::Parking => self.stop_linux(),
                    _ => self.end_linux(Ending::Halted),
                }
            }
            Event::CannotHold if self.phase == Phase::Held && self.holds_for_good() => {}
            Event::CannotHold => self.quit(),
            Event::Acknowledged => {
                self.hold.awaits_others = false;
                self.review_hold();
            }
            Event::WatcherEnded(result) => {
                self.hold.was_fetched = result.is_ok();
                if let Err(error) = result {
                    say(format_args!(
                        "warning: the log is no longer archived or trimmed: {error:#}"
                    ));
                }
                self.hold.awaits_watcher = false;
                self.review_hold();
            }
            Event::RescueWanted => self.end_linux(Ending::Rescued),
            Event::Signal(SIGWINCH) => self.session.iter().for_each(Session::resize),
            Event::Signal(signal) => {
                // This is how a held VM is meant to end, so Linux's status stands.
                if self.phase != Phase::Held && self.status.is_none() {
                    self.conclude(Ending::Signalled(signal as u8));
                }
                self.interrupt(Some(signal));
            }
        }
        Ok(())
    }

    fn hear_agent(&mut self, control: Control) -> io::Result<()> {
        match (control, self.phase) {
            (Control::Hello { version: VERSION }, Phase::Booting) => {
                self.enter(Phase::Running, None);
                self.session
                    .iter_mut()
                    .try_for_each(Session::attach_input)?;
            }
            (Control::Hello { version }, Phase::Booting) => {
                let why = format!("it speaks version {version}, and veilctl version {VERSION}");
                self.end_linux(Ending::BadAgent(why));
            }
            (Control::Exit { status }, Phase::Running | Phase::Stopping) => {
                self.conclude(Ending::Command(status));
                match self.hold.board {
                    Some(_) => self.power_off(),
                    None => self.quit(),
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Linux hands over its last records as it powers off.
    fn power_off(&mut self) {
        if self.hold.hurry_watcher(self.options.hold_limit) {
            return self.enter(Phase::Fetching, Some(Duration::from_millis(20)));
        }
        self.tell_agent(Control::PowerOff);
        self.enter(Phase::Parking, self.grace(POWER_OFF_GRACE));
    }

    fn time_out(&mut self) {
        // A hold that nobody asked for must not cost a command its status.
        let has_ended = self.phase >= Phase::Fetching && self.hold.board.is_some();
        if self.options.hold || !has_ended || self.phase == Phase::Gone {
            self.conclude(Ending::TimedOut(self.options.timeout.unwrap_or_default()));
        }
        self.interrupt(self.has_disk().then_some(SIGKILL));
    }

    /// Ends the VM; with a `signal` for the command, only after the guest has flushed its disk.
    /// The first interruption leaves time to fetch the log, and the second does not.
    fn interrupt(&mut self, signal: Option<i32>) {
        let is_first = !mem::replace(&mut self.interrupted, true);
        match (self.phase, signal) {
            (Phase::Quitting | Phase::Gone, _) => self.lose_patience(),
            _ if !is_first => self.quit(),
            (Phase::Running, Some(signal)) => {
                let signal = signal as u8;
                self.tell_agent(Control::Stop { signal });
                self.enter(Phase::Stopping, self.grace(GRACE));
            }
            (Phase::Fetching | Phase::Parking | Phase::Halting, _) => {}
            (Phase::Held, _) => self.interrupt_hold(),
            _ => self.stop_linux(),
        }
    }

    fn has_disk(&self) -> bool {
        !self.options.disk.is_empty()
    }

    fn grace(&self, without_disk: Duration) -> Option<Duration> {
        Some(if self.has_disk() {
            LONG_GRACE
        } else {
            without_disk
        })
    }

    fn restarts(&self) -> bool {
        let is_reboot = self.was_reset && self.emulator.console.panic().is_none();
        self.options.restart && is_reboot && !self.interrupted
    }

    fn lose_patience(&mut self) {
        match self.phase {
            Phase::Booting => self.end_linux(Ending::NoAgent(AGENT_PATIENCE)),
            // The guest may be waiting for room in its log.
            Phase::Stopping | Phase::Parking
                if self.hold.hurry_watcher(self.options.hold_limit) =>
            {
                self.phase_deadline = after(GRACE);
            }
            Phase::Running | Phase::Stopping | Phase::Parking => self.stop_linux(),
            Phase::Fetching => self.power_off(),
            Phase::Halting => self.quit(),
            Phase::Held => self.check_hold_limit(),
            Phase::Quitting => self.emulator.kill(),
            Phase::Gone => self.awaits_output = false,
        }
    }

    fn end_linux(&mut self, ending: Ending) {
        if self.phase <= Phase::Running {
            self.conclude(ending);
            self.stop_linux();
        }
    }

    fn stop_linux(&mut self) {
        if self.hold.board.is_none() {
            return self.quit();
        }
        self.emulator.rescue();
        self.enter(Phase::Halting, Some(LONG_GRACE));
    }

    fn quit(&mut self) {
        if self.phase < Phase::Quitting {
            self.emulator.quit();
            self.enter(Phase::Quitting, Some(GRACE));
        }
    }

    fn enter(&mut self, phase: Phase, patience: Option<Duration>) {
        self.phase = phase;
        self.phase_deadline = patience.and_then(after);
    }

    fn tell_agent(&self, control: Control) {
        if let Some(session) = &self.session {
            session.send(control);
        }
    }

    /// The first cause counts, but a command's status hides no trouble that comes after it, and
    /// nothing hides a breach.
    fn conclude(&mut self, ending: Ending) {
        match (&self.ending, &ending) {
            (Some(Ending::Command(_)), Ending::Stopped(Stop::PowerOff)) => {}
            (None | Some(Ending::Command(_)), _) | (_, Ending::Stopped(Stop::Breach { .. })) => {
                self.ending = Some(ending)
            }
            _ => {}
        }
    }

    fn announce(&mut self) {
        self.session.iter_mut().for_each(Session::release_terminal);
        let restarts = self.restarts();
        let Some(ending) = self.ending.take_if(|_| !restarts) else {
            return;
        };
        let ending = match (ending, self.emulator.console.boot_failure()) {
            (Ending::Halted | Ending::Stopped(Stop::PowerOff), Some(why)) => {
                Ending::BootFailed(why)
            }
            (ending, _) => ending,
        };
        let has_command = !self.options.command.is_empty();
        let (status, failure) = ending.explain(has_command, self.emulator.console.panic());
        let console_is_news = self.status.replace(status).is_none();
        let Some(failure) = failure else { return };
        let console = self.emulator.console.text();
        if console_is_news && self.options.console.is_none() && !console.is_empty() {
            say(format_args!("the console ends with:{console}"));
        }
        let messages = self.emulator.messages.text();
        if !messages.is_empty() {
            say(format_args!("{} said:{messages}", self.platform.program()));
        }
        say(failure);
    }

    fn finish(mut self) -> Result<End> {
        self.announce();
        for disk in &self.options.disk {
            let flushed = File::open(disk).and_then(|file| file.sync_all());
            flushed.with_context(|| format!("--disk: cannot flush {}", disk.display()))?;
        }
        match self.output_error {
            Some(error) => Err(error).context("cannot write the command's output"),
            None if self.restarts() => Ok(End::Reboot),
            None => Ok(End::Status(self.status.unwrap_or(crate::STATUS_FAILED))),
        }
    }
}
