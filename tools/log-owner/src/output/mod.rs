//! Prints records. Their text comes from Linux, so none of it is written as it is.

mod audit;
mod fields;
mod json;
mod types;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::time::{Duration, Instant};
use std::{fmt, slice};

use anyhow::Result;
use clap::ValueEnum;
use veil_abi::log::{LOG_FLAG_EVENT, LOG_ORIGIN_SERVICES};

use crate::record::{Record, Stamp};

/// How many bytes of the log may pass while an event waits for its end. This bounds the memory
/// that unfinished events take, and is room for the largest exec.
const WINDOW: u64 = 12 << 20;

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum Format {
    /// As in auditd's raw log, one record a line
    #[default]
    Audit,
    /// JSON Lines, one event a line
    Jsonl,
}

/// The program that read the output has ended.
#[derive(Debug)]
pub struct ReaderGone;

impl fmt::Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for ReaderGone {}

struct OpenEvent {
    stamp: Stamp,
    records: Vec<Record>,
    since: Instant,
    since_byte: u64,
}

pub struct Printer<W> {
    format: Format,
    out: W,
    epoch: String,
    bytes_seen: u64,
    /// Events whose last record has not come, by the sequence number of their first.
    open: BTreeMap<u64, OpenEvent>,
    first_of: HashMap<Stamp, u64>,
}

impl<W: Write> Printer<W> {
    pub fn new(format: Format, out: W) -> Self {
        Self {
            format,
            out,
            epoch: String::new(),
            bytes_seen: 0,
            open: BTreeMap::new(),
            first_of: HashMap::new(),
        }
    }

    /// Names the boot of the records that follow.
    pub fn set_epoch(&mut self, epoch: [u8; 16]) -> Result<()> {
        let epoch = hex::encode(epoch);
        if epoch != self.epoch {
            self.flush(Duration::ZERO)?;
            self.epoch = epoch;
        }
        Ok(())
    }

    pub fn print(&mut self, record: &Record) -> Result<()> {
        explain(match self.format {
            // auditd does not write these either.
            Format::Audit if record.header.kind == types::END_OF_EVENT => Ok(()),
            Format::Audit => writeln!(self.out, "{}", audit::line(record)),
            Format::Jsonl => self.gather(record),
        })
    }

    /// Writes everything out, but for unfinished events that are younger than `patience`.
    pub fn flush(&mut self, patience: Duration) -> Result<()> {
        explain(self.give_up_while(|event| event.since.elapsed() >= patience))?;
        explain(self.out.flush())
    }

    pub fn first_unprinted(&self) -> Option<u64> {
        self.open.keys().next().copied()
    }

    fn gather(&mut self, record: &Record) -> io::Result<()> {
        self.bytes_seen += record.size() as u64;
        let horizon = self.bytes_seen.saturating_sub(WINDOW);
        self.give_up_while(|event| event.since_byte < horizon)?;

        let header = record.header;
        let stands_alone = header.origin == LOG_ORIGIN_SERVICES
            || (header.flags & LOG_FLAG_EVENT != 0 && header.kind != types::SYSCALL);
        let (Some(stamp), body) = record.split() else {
            return self.write_alone(record);
        };
        if stands_alone {
            return self.write_alone(record);
        }
        // A rule can exclude either of an event's last two records, so either one ends it.
        if header.kind == types::END_OF_EVENT && body.is_empty() {
            return self.write_open(stamp, true);
        }
        let first = *self.first_of.entry(stamp).or_insert(header.sequence);
        let event = self.open.entry(first).or_insert_with(|| OpenEvent {
            stamp,
            records: Vec::new(),
            since: Instant::now(),
            since_byte: self.bytes_seen,
        });
        event.records.push(record.clone());
        match header.kind {
            types::PROCTITLE => self.write_open(stamp, true),
            _ => Ok(()),
        }
    }

    fn give_up_while(&mut self, is_too_old: impl Fn(&OpenEvent) -> bool) -> io::Result<()> {
        while let Some(oldest) = self.open.values().next().filter(|event| is_too_old(event)) {
            self.write_open(oldest.stamp, false)?;
        }
        Ok(())
    }

    fn write_alone(&mut self, record: &Record) -> io::Result<()> {
        json::write_event(&mut self.out, &self.epoch, slice::from_ref(record), true)
    }

    fn write_open(&mut self, stamp: Stamp, complete: bool) -> io::Result<()> {
        let first = self.first_of.remove(&stamp);
        match first.and_then(|first| self.open.remove(&first)) {
            Some(event) => json::write_event(&mut self.out, &self.epoch, &event.records, complete),
            None => Ok(()),
        }
    }
}

fn explain(result: io::Result<()>) -> Result<()> {
    result.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ReaderGone.into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    })
}
