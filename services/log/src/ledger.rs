//! Who gets the store's room, and the count of what got none.

use core::fmt::{self, Write};

use veil_abi::log::{
    LOG_FLAG_CUT, LOG_FLAG_EVENT, LOG_FULL_BLOCK, LOG_FULL_DROP, LOG_ORIGIN_LINUX,
    LOG_ORIGIN_SERVICES, LOG_TYPE_CONFIG, LOG_TYPE_EVENT, LOG_TYPE_GAP, LogEntry, LogLoss,
    LogPolicy, LogPosition, LogStatus,
};
use veil_service::{Error, Event, Reply};

use crate::batch::Batch;
use crate::store::Store;

const MAX_RESERVE: usize = 1 << 20;
const MAX_OWN_TEXT: usize = 1024;

#[derive(Clone, Copy)]
enum Cause {
    Full,
    Linux,
}

#[derive(Clone, Copy, Default)]
struct Losses {
    total: LogLoss,
    /// Not in a gap record yet.
    unwritten: LogLoss,
    /// How many of those asked to change what is audited.
    changes: u64,
}

pub struct Ledger {
    pub store: Store,
    /// Room that Linux's ordinary records cannot take. Gaps that readers ask for may use its first
    /// quarter, changes to the rules its first half, and VMPL1's events all of it.
    reserve: usize,
    /// Stays set until a trim, so that short records do not slip in among lost ones.
    full: bool,
    losses: [Losses; 2],
    time_ms: u64,
}

impl Ledger {
    pub fn new(store: Store) -> Self {
        Self {
            reserve: MAX_RESERVE.min(store.size() / 16),
            store,
            full: false,
            losses: Default::default(),
            time_ms: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.full
    }

    /// How many more bytes Linux's records may take.
    pub fn room(&self) -> usize {
        match self.full {
            true => 0,
            false => (self.store.size() - self.reserve).saturating_sub(self.store.used()),
        }
    }

    /// Returns how many of the entries' bytes were stored or counted as lost.
    pub fn append(&mut self, batch: Batch<'_>, when_full: u32) -> usize {
        self.time_ms = batch.header.time_ms;
        self.lose(Cause::Linux, batch.header.lost);
        self.full = self.full || !self.write_gaps(self.reserve);
        let mut taken = 0;
        for (entry, text) in batch {
            self.full = self.full || !self.store_entry(entry, text, self.reserve);
            match when_full {
                _ if !self.full => {}
                LOG_FULL_BLOCK => break,
                LOG_FULL_DROP if entry.kind == LOG_TYPE_CONFIG => self.keep_change(entry, text),
                _ => self.lose_record(entry.flags),
            }
            taken += size_of::<LogEntry>() + text.len();
        }
        taken
    }

    /// The margin is for what other vCPUs record before the asker does.
    pub fn has_room_for_events(&self) -> bool {
        self.store.size() - self.store.used() >= self.reserve / 4
    }

    pub fn record(&mut self, event: &Event<'_>) {
        let fields = format_args!("veil=event source={} {}", event.source, event.fields);
        if !(self.write_gaps(0) && self.write_own(LOG_TYPE_EVENT, LOG_FLAG_EVENT, fields, 0)) {
            self.lose_record(LOG_FLAG_EVENT);
        }
    }

    /// Lets a reader see losses that no later record has closed.
    pub fn close_gaps(&mut self) {
        self.write_gaps(self.reserve * 3 / 4);
    }

    pub fn trim(&mut self, position: &LogPosition) -> Result<(), Error> {
        if self.store.trim(position)? {
            self.full = !self.write_gaps(self.reserve);
        }
        Ok(())
    }

    pub fn status(&self, policy: &LogPolicy) -> LogStatus {
        let [full, linux] = self.losses;
        LogStatus {
            first: self.store.first(),
            next: self.store.next(),
            used: self.store.used() as u64,
            capacity: (self.store.size() - self.reserve) as u64,
            dropped: full.total,
            lost_in_linux: linux.total,
            unwritten: sum(full.unwritten, linux.unwritten),
            mode: policy.mode,
            when_full: policy.when_full,
            pressure: self.full.into(),
            end: 0,
        }
    }

    fn store_entry(&mut self, entry: LogEntry, text: &[u8], spare: usize) -> bool {
        let LogEntry { kind, flags, .. } = entry;
        self.store
            .append(LOG_ORIGIN_LINUX, kind, flags, text, spare)
    }

    /// Otherwise root could fill the store, delete the rules, and stay hidden after the gap.
    fn keep_change(&mut self, entry: LogEntry, text: &[u8]) {
        let spare = self.reserve / 2;
        if !(self.write_gaps(spare) && self.store_entry(entry, text, spare)) {
            self.lose_record(entry.flags);
            self.losses[Cause::Full as usize].changes += 1;
        }
    }

    fn lose_record(&mut self, flags: u8) {
        let events = u64::from(flags & LOG_FLAG_EVENT != 0);
        self.lose(Cause::Full, LogLoss { records: 1, events });
    }

    fn lose(&mut self, cause: Cause, loss: LogLoss) {
        let losses = &mut self.losses[cause as usize];
        losses.total = sum(losses.total, loss);
        losses.unwritten = sum(losses.unwritten, loss);
    }

    /// Says whether every loss is now in a gap record.
    fn write_gaps(&mut self, spare: usize) -> bool {
        for (cause, name) in [(Cause::Full, "full"), (Cause::Linux, "linux")] {
            let LogLoss { records, events } = self.losses[cause as usize].unwritten;
            if (records, events) == (0, 0) {
                continue;
            }
            let changes = self.losses[cause as usize].changes;
            let fields = format_args!(
                "veil=gap cause={name} changes={changes} records={records} events={events}"
            );
            if !self.write_own(LOG_TYPE_GAP, 0, fields, spare) {
                return false;
            }
            let losses = &mut self.losses[cause as usize];
            (losses.unwritten, losses.changes) = (LogLoss::default(), 0);
        }
        true
    }

    fn write_own(&mut self, kind: u16, flags: u8, fields: fmt::Arguments, spare: usize) -> bool {
        let mut buffer = [0; MAX_OWN_TEXT];
        let mut text = Reply::new(&mut buffer);
        let (seconds, millis) = (self.time_ms / 1000, self.time_ms % 1000);
        let flags = match write!(text, "audit({seconds}.{millis:03}:0): {fields}") {
            Ok(()) => flags,
            Err(_) => flags | LOG_FLAG_CUT,
        };
        self.store
            .append(LOG_ORIGIN_SERVICES, kind, flags, text.bytes(), spare)
    }
}

/// Linux may claim any count.
pub fn sum(a: LogLoss, b: LogLoss) -> LogLoss {
    LogLoss {
        records: a.records.saturating_add(b.records),
        events: a.events.saturating_add(b.events),
    }
}
