//! The watch that `veilctl run` keeps on its own VM, so that a trial neither hangs nor loses its end.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use veil_abi::call::Role;
use veil_abi::log::{LOG_END_NONE, LOG_OWNER_CALLS, LogStatus};
use veil_verifier::Error;

use crate::alarm::{Sentry, say};
use crate::fetch::Fetcher;
use crate::folder::{Folder, Rotation};
use crate::follower::is_refusal;
use crate::keeper::Keeper;
use crate::vm::{Boot, Source, TIMEOUT, Vm, is_filling, is_link_failure};

/// The longest that another owner may make no call and still count as connected. It is also how
/// long a program may wait for room while such an owner trims nothing.
const OTHERS_TIME: Duration = Duration::from_secs(10);
/// The shortest such time, which is for an owner who has only just come.
const NEWCOMERS_TIME: Duration = Duration::from_secs(1);
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);
/// The same after the end, when a VM that is let go still lingers for those who are reading.
const LAST_TIME: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// As much as the serial line of an ended VM carries in a moment.
const LITTLE: u64 = 128 << 10;

/// What the watch and the thread that runs the VM tell each other.
#[derive(Default)]
pub struct Signals {
    /// Makes the watch return.
    pub stop: AtomicBool,
    /// Linux is about to be powered off, so the watch archives now, while the relay still serves.
    pub hurry: AtomicBool,
    /// Set by the watch while it has more than a little to archive, and is able to.
    pub is_behind: AtomicBool,
    is_woken: Mutex<bool>,
    woken: Condvar,
}

impl Signals {
    /// Cuts the watch's present or next pause short.
    pub fn wake(&self) {
        *self.is_woken.lock().unwrap() = true;
        self.woken.notify_all();
    }

    fn pause(&self, time: Duration) {
        let is_woken = self.is_woken.lock().unwrap();
        let waited = self.woken.wait_timeout_while(is_woken, time, |it| !*it);
        *waited.unwrap().0 = false;
    }
}

pub fn watch(source: &dyn Source, folder: &Path, signals: &Signals) -> Result<()> {
    let mut watch = Watch {
        folder,
        signals,
        fetcher: None,
        others: Others::default(),
        archived: 0,
        has_ended: false,
    };
    let (mut timeout, mut has_warned) = (FIRST_TIMEOUT, false);
    let mut connection = None;
    while !signals.stop.load(Ordering::Relaxed) {
        let (started, mut pause) = (Instant::now(), POLL_INTERVAL);
        match &mut connection {
            None => match source.connect(timeout) {
                Ok(mut vm) => {
                    vm.set_timeout(TIMEOUT);
                    (connection, pause) = (Some(Counted { vm, calls: 0 }), Duration::ZERO);
                }
                // Later it may be root in the relay's place, who must not be able to end this watch.
                Err(error) if is_refusal(&error) && watch.others.latest_count.is_none() => {
                    return Err(error);
                }
                // A try that Linux was too early for is soon given up, but a slow VM gets its time.
                Err(_) if started.elapsed() >= timeout => timeout = TIMEOUT.min(2 * timeout),
                Err(_) => pause = RETRY_INTERVAL,
            },
            Some(vm) => match watch.round(vm).inspect_err(|_| watch.set_behind(false)) {
                Ok(true) => break,
                Ok(false) => {}
                Err(error) if is_link_failure(&error) => {
                    watch.others.own_calls += vm.calls;
                    (connection, pause) = (None, Duration::ZERO);
                }
                Err(error) if watch.has_ended || watch.others.latest_count.is_none() => {
                    return Err(error);
                }
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    say(format_args!(
                        "veilctl: warning: the VM's log is not being trimmed: {error:#}"
                    ));
                }
                Err(_) => {}
            },
        }
        signals.pause(pause);
    }
    watch.fetcher.map_or(Ok(()), Fetcher::close)
}

struct Watch<'a> {
    folder: &'a Path,
    signals: &'a Signals,
    /// Made when it is first needed.
    fetcher: Option<Fetcher<'static>>,
    others: Others,
    /// The bytes of the store that are archived but not trimmed.
    archived: u64,
    has_ended: bool,
}

impl Watch<'_> {
    fn set_behind(&self, is_behind: bool) {
        self.signals.is_behind.store(is_behind, Ordering::Relaxed);
    }

    /// Says whether the boot's end is archived.
    fn round(&mut self, vm: &mut Counted) -> Result<bool> {
        let status = vm.status()?;
        self.has_ended = status.end != LOG_END_NONE;
        let count = vm.owner_calls()?;
        self.others.own_calls += std::mem::take(&mut vm.calls);
        self.others.see(count, &status);
        let is_mine = !self.others.will_do_it(self.has_ended);
        let is_behind = is_mine && status.used.saturating_sub(self.archived) > LITTLE;
        self.set_behind(is_behind);
        let trims = is_mine && (self.has_ended || is_filling(&status));
        if !(trims || (is_behind && self.signals.hurry.load(Ordering::Relaxed))) {
            return Ok(false);
        }
        let fetcher = match &mut self.fetcher {
            Some(fetcher) => fetcher,
            none => {
                let keeper = Keeper::Folder(Folder::open(self.folder, Rotation::default())?);
                none.insert(Fetcher::new(None, keeper, true, Sentry::new(|_, _| {})))
            }
        };
        fetcher.trims = trims;
        fetcher.attach(vm)?;
        fetcher.fetch(vm, Duration::ZERO)?;
        self.archived = if trims { 0 } else { status.used };
        Ok(self.has_ended)
    }
}

/// What can be told of other owners from the count of all owners' calls.
#[derive(Default)]
struct Others {
    latest_count: Option<u64>,
    /// Made here since that count.
    own_calls: u64,
    /// When their present run of calls began, and when the last of them was seen.
    active: Option<(Instant, Instant)>,
    /// Since when somebody has been short of room with no trim, and the store's use then.
    stuck: Option<(Instant, u64)>,
}

impl Others {
    fn see(&mut self, count: u64, status: &LogStatus) {
        let now = Instant::now();
        if count > self.latest_count.unwrap_or(0) + self.own_calls {
            let since = self
                .active
                .filter(|_| self.is_connected())
                .map_or(now, |it| it.0);
            self.active = Some((since, now));
        }
        (self.latest_count, self.own_calls) = (Some(count), 0);
        let is_short = status.pressure != 0 || status.end != LOG_END_NONE;
        let since = self
            .stuck
            .filter(|(_, used)| status.used >= *used)
            .map_or(now, |it| it.0);
        self.stuck = is_short.then_some((since, status.used));
    }

    /// One command is soon over. An owner who has stayed gets time to reconnect.
    fn is_connected(&self) -> bool {
        self.active.is_some_and(|(since, last)| {
            last.elapsed() < OTHERS_TIME.min(NEWCOMERS_TIME + (last - since))
        })
    }

    /// An owner who only reads, as `log follow` does by default, must not hang the VM.
    fn will_do_it(&self, has_ended: bool) -> bool {
        let limit = if has_ended { LAST_TIME } else { OTHERS_TIME };
        self.is_connected() && self.stuck.is_none_or(|(since, _)| since.elapsed() < limit)
    }
}

/// A connection that counts its calls as the VM does.
struct Counted {
    vm: Box<dyn Vm>,
    calls: u64,
}

impl Vm for Counted {
    fn boot(&self) -> &dyn Boot {
        self.vm.boot()
    }

    fn evidence(&self) -> Vec<u8> {
        self.vm.evidence()
    }

    fn role(&self) -> Role {
        self.vm.role()
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.vm.set_timeout(timeout);
    }

    fn call(&mut self, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        self.calls += u64::from(call != LOG_OWNER_CALLS);
        self.vm.call(call, request)
    }
}
