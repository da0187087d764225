//! From the end of Linux to the end of a VM that is held.

use std::time::{Duration, Instant};
use std::{mem, thread};

use super::{GRACE, Phase, Supervisor, after};
use crate::ending::Ending;
use crate::hold::Hold;
use crate::say;
use crate::session::Session;

/// How long our own watcher may take over the log's end before the user is told of it.
const QUIET_HOLD: Duration = Duration::from_secs(15);
/// The console travels apart from the emulator's events, and may lag behind them.
const CONSOLE_LAG: Duration = Duration::from_millis(100);
/// How many times the limit a fetch may take. A reader could go on for ever.
const LIMITS_FOR_A_FETCH: u32 = 30;

impl Supervisor<'_> {
    pub(super) fn holds_for_good(&self) -> bool {
        self.options.hold && !self.interrupted && !self.restarts()
    }

    pub(super) fn begin_hold(&mut self) {
        let board = self.hold.board.as_ref();
        let Some(board) = board.filter(|_| self.phase < Phase::Held) else {
            return;
        };
        board.linux_stopped(self.end_of_log);
        self.hold.tell_watcher_of_end();
        self.session.iter_mut().for_each(Session::release_terminal);
        self.enter(Phase::Held, None);
        if !self.holds_for_good() {
            self.limit_hold();
        }
        self.review_hold();
    }

    pub(super) fn interrupt_hold(&mut self) {
        self.hold.awaits_others = false;
        // The user who was told of our watcher's work was also told that this ends it.
        self.hold.awaits_watcher &= self.options.hold || !self.hold.is_explained;
        self.limit_hold();
        self.review_hold();
    }

    pub(super) fn check_hold_limit(&mut self) {
        let is_over = |deadline: Option<Instant>| deadline.is_some_and(|it| it <= Instant::now());
        let is_fetching = self.hold.board.as_ref().is_some_and(|board| {
            // On a slow host, our watcher can need longer than the limit to attest the VM.
            let is_watched = board.has_answered_watcher(self.options.hold_limit);
            board.is_sending_records() || (self.hold.awaits_watcher && is_watched)
        });
        if is_fetching && !is_over(self.hold.last_deadline) {
            // A large store takes long over the serial line, and no newer records can come.
            self.explain_hold();
            self.phase_deadline = self.hold.deadline.max(after(Duration::from_secs(1)));
        } else if is_over(self.hold.deadline) {
            say("warning: the hold's time is over; records that nobody has fetched are lost");
            self.quit();
        } else {
            self.explain_hold();
        }
    }

    fn limit_hold(&mut self) {
        let mut limit = self.options.hold_limit;
        if matches!(self.ending, Some(Ending::TimedOut(_))) && !self.hold.awaits_watcher {
            limit = limit.min(GRACE);
        }
        self.hold.deadline = self.hold.deadline.or(after(limit));
        let longest = limit.saturating_mul(LIMITS_FOR_A_FETCH);
        self.hold.last_deadline = self.hold.last_deadline.or(after(longest));
        let notice = after(QUIET_HOLD).filter(|_| !self.hold.is_explained);
        self.phase_deadline = self.hold.deadline.into_iter().chain(notice).min();
    }

    /// Ends a held VM that waits for nobody. Waiting for our own watcher is not worth a message.
    pub(super) fn review_hold(&mut self) {
        if self.phase != Phase::Held {
            return;
        }
        let Hold {
            awaits_watcher,
            awaits_others,
            ..
        } = self.hold;
        if !self.holds_for_good() && !awaits_watcher && !awaits_others {
            self.quit();
        } else if self.holds_for_good() || (!awaits_watcher && !self.hold.was_fetched) {
            self.explain_hold();
        }
    }

    fn explain_hold(&mut self) {
        self.phase_deadline = self.hold.deadline;
        if mem::replace(&mut self.hold.is_explained, true) {
            return;
        }
        let address = self.options.listen;
        let way_in = match (self.options.port, self.options.rescue_port) {
            (Some(port), _) => format!("--connect {address}:{port}"),
            (None, Some(port)) => format!("--connect {address}:{port} --rescue"),
            (None, None) => "no port was given".into(),
        };
        let left = |it: Instant| {
            it.saturating_duration_since(Instant::now())
                .as_secs_f64()
                .ceil()
        };
        let why = match (
            self.hold.deadline.map(left),
            self.hold.last_deadline.map(left),
        ) {
            (Some(_), Some(longest)) if self.hold.awaits_watcher => {
                format!("while its log is being archived, for {longest} s at most")
            }
            (Some(limit), Some(longest)) => format!(
                "until the owner ({way_in}) has the end of its log: for {limit} s at most, or \
                 {longest} s while records are being fetched"
            ),
            _ => format!("for the owner ({way_in})"),
        };
        thread::sleep(CONSOLE_LAG);
        self.announce();
        say(format_args!(
            "Linux has ended; the VM is held {why}. Ctrl-C ends it"
        ));
    }
}
