//! The deliveries that `run` makes to its own VM.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use anyhow::Result;
use veil_log_owner::watch::{Kind, Sentry};
use veil_verifier::{Connection, Expectations, Target};

use crate::commands::say;
use crate::delivery::{Courier, Plan, Round};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A guest whose relay does not answer gets its command after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// A boot may fill the log before its agent speaks, so the log's watch then connects by itself.
const SHARING_WAIT: Duration = Duration::from_secs(10);

pub struct Deliveries {
    plan: Plan,
    /// The guest is Veil's own, so its network is up and its relay near once its agent has spoken.
    is_default_guest: bool,
    flags: Mutex<Flags>,
    changed: Condvar,
}

#[derive(Default)]
struct Flags {
    agent_has_spoken: bool,
    is_delivered: bool,
    /// The latest connection, until the log's watch has taken it too.
    spare: Option<Connection>,
    /// The log's watch has waited for one.
    has_waited: bool,
    linux_has_ended: bool,
    /// The log's end is archived.
    is_late: bool,
    vm_is_gone: bool,
}

impl Deliveries {
    pub fn new(plan: Plan, is_default_guest: bool) -> Self {
        Self {
            plan,
            is_default_guest,
            flags: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    fn set(&self, change: impl FnOnce(&mut Flags)) {
        change(&mut self.flags.lock().unwrap());
        self.changed.notify_all();
    }

    fn wait(&self, limit: Duration, is_over: impl Fn(&Flags) -> bool) -> bool {
        let flags = self.flags.lock().unwrap();
        let waited = self
            .changed
            .wait_timeout_while(flags, limit, |it| !is_over(it));
        is_over(&waited.unwrap().0)
    }

    /// Returns when the boot has ended and its states are saved, or if it gets no deliveries.
    pub fn attend(&self, target: &dyn Target) {
        if self.is_default_guest {
            // A connection that comes before the guest's network does stalls for seconds.
            self.wait(LONGEST_WAIT, |it| {
                it.agent_has_spoken || it.linux_has_ended || it.is_late || it.vm_is_gone
            });
        }
        let mut courier = Courier::new(self.plan.clone());
        let mut sentry = Sentry::new(|kind, message| match kind {
            Kind::Clone => say(format_args!("ALARM: clone: {message}")),
            _ => say(format_args!("warning: {message}")),
        });
        let is_over =
            |it: &Flags, is_attending: bool| it.vm_is_gone || (it.is_late && !is_attending);
        let mut pause = Duration::ZERO;
        let (target, mut knows_of_end) = (&Sharing(target, self), false);
        loop {
            let is_attending = courier.is_attending();
            self.wait(pause, |it| {
                is_over(it, is_attending) || it.linux_has_ended != knows_of_end
            });
            let flags = self.flags.lock().unwrap();
            if is_over(&flags, is_attending) {
                break;
            }
            (knows_of_end, pause) = (flags.linux_has_ended, POLL_INTERVAL);
            drop(flags);
            match courier.round(target, &mut |kind, text| sentry.remind(kind, text)) {
                Round::Attended => self.set(|it| it.is_delivered = true),
                Round::Away => {}
                // Later it may be root in the relay's place, who must not be able to end this.
                Round::Refused if courier.is_attending() => pause *= 10,
                Round::Refused | Round::Ended => break,
            }
        }
        self.set(|it| it.is_delivered = true);
    }

    /// Spares the log's watch a handshake: a VM that may get deliveries will do for the log too.
    /// The first call may wait, since a connection before the guest's network would stall anyway.
    pub fn share_connection(&self) -> Option<Connection> {
        self.wait(SHARING_WAIT, |it| {
            let is_coming = self.is_default_guest && !it.has_waited && !it.is_delivered;
            it.spare.is_some() || !is_coming || it.vm_is_gone
        });
        let mut flags = self.flags.lock().unwrap();
        flags.has_waited = true;
        flags.spare.take()
    }

    /// Holds the guest's command back until the VM has what that may need.
    pub fn before_command(&self) {
        self.set(|it| it.agent_has_spoken = true);
        if self.is_default_guest || self.plan.has_recipients() {
            self.wait(LONGEST_WAIT, |it| it.is_delivered);
        }
    }

    pub fn linux_has_ended(&self) {
        self.set(|it| it.linux_has_ended = true);
    }

    pub fn log_has_ended(&self) {
        self.set(|it| it.is_late = true);
    }

    pub fn stop(&self) {
        self.set(|it| it.vm_is_gone = true);
    }
}

/// Keeps a clone of each connection for [`Deliveries::share_connection`].
struct Sharing<'a>(&'a dyn Target, &'a Deliveries);

impl Target for Sharing<'_> {
    fn expectations(&self) -> Result<Expectations> {
        self.0.expectations()
    }

    fn connect(&self, timeout: Duration) -> Result<Connection> {
        let connection = self.0.connect(timeout)?;
        self.1.set(|it| it.spare = Some(connection.clone()));
        Ok(connection)
    }
}
