//! Moves records from the VM to the output and the archive.
//!
//! A record is printed, then committed to the archive or the cursor, and only then trimmed. So
//! wherever this is killed, the next run finds in the VM all that the archive lacks.

use std::collections::VecDeque;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use veil_abi::call::Role;
use veil_abi::log::{LogPosition, LogStatus};
use veil_verifier::Error;

use crate::archive::Writer;
use crate::cursor::Cursor;
use crate::output::Printer;
use crate::record::Record;
use crate::vm::Vm;

/// How much is read between commits, each of which costs a signature and two syncs.
const COMMIT_SIZE: usize = 1 << 20;

/// What remembers the place from one run to the next.
pub enum Keeper {
    Nobody,
    Cursor(Cursor),
    Archive { archive: Writer, trim: bool },
}

pub struct Fetcher<W> {
    printer: Printer<W>,
    keeper: Keeper,
    /// The boot, and the place up to which its records are committed.
    committed: Option<([u8; 16], LogPosition)>,
    /// The records read since then.
    waiting: VecDeque<Record>,
    losses_reported: u64,
}

impl<W: Write> Fetcher<W> {
    pub fn new(printer: Printer<W>, keeper: Keeper) -> Self {
        let committed = match &keeper {
            Keeper::Nobody => None,
            Keeper::Cursor(cursor) => cursor.start,
            Keeper::Archive { archive, .. } => archive
                .last_checkpoint()
                .map(|checkpoint| (checkpoint.epoch, checkpoint.position)),
        };
        Self {
            printer,
            keeper,
            committed,
            waiting: VecDeque::new(),
            losses_reported: 0,
        }
    }

    /// Must come first on each connection. Says whether the VM is another boot than the last.
    pub fn attach(&mut self, vm: &mut dyn Vm) -> Result<bool> {
        ensure!(
            vm.role() == Role::Owner || !matches!(self.keeper, Keeper::Archive { trim: true, .. }),
            "a reader's key may fetch the log, but only the owner's may trim it"
        );
        let epoch = vm.boot().epoch();
        self.printer.set_epoch(epoch)?;
        let previous = self.committed.filter(|(known, _)| *known != epoch);
        if self.committed.is_none() || previous.is_some() {
            self.start_at_oldest(vm)?;
            self.losses_reported = 0;
        }
        if let Some((old_epoch, position)) = previous {
            eprintln!(
                "warning: the epoch has changed from {} to {}: the VM has restarted, \
                 and any records of the old boot from {} on are gone",
                hex::encode(old_epoch),
                hex::encode(epoch),
                position.sequence
            );
        }
        Ok(previous.is_some())
    }

    /// Fetches what the store holds now, and says whether any of it was new. The output may keep
    /// back an unfinished event until it is `patience` old.
    pub fn fetch(&mut self, vm: &mut dyn Vm, patience: Duration) -> Result<bool> {
        let mut status = vm.status()?;
        let has_news = self.read_position().sequence < status.next;
        while let Err(error) = self.fetch_until(vm, &status, patience) {
            if !matches!(error.downcast_ref(), Some(Error::Refused(_))) {
                return Err(error);
            }
            // A refusal is no fault if another client has trimmed meanwhile.
            let earlier = std::mem::replace(&mut status, vm.status()?);
            if status.first == earlier.first {
                return Err(error);
            }
        }
        self.report_losses(&status);
        Ok(has_news)
    }

    /// Prints whatever is still kept back.
    pub fn flush(&mut self) -> Result<()> {
        self.printer.flush(Duration::ZERO)
    }

    pub fn close(mut self) -> Result<()> {
        self.flush()?;
        match self.keeper {
            Keeper::Archive { archive, .. } => archive.close(),
            _ => Ok(()),
        }
    }

    fn fetch_until(
        &mut self,
        vm: &mut dyn Vm,
        status: &LogStatus,
        patience: Duration,
    ) -> Result<()> {
        if self.read_position().sequence < status.first {
            self.skip_trimmed(vm, status.first)?;
        }
        let mut size = 0;
        while self.read_position().sequence < status.next {
            for record in vm.read(self.read_position().sequence)? {
                record.check_follows(&self.read_position()).context(
                    "the VM's log does not go on from the place where the last fetch ended",
                )?;
                self.printer.print(&record)?;
                size += record.size();
                self.waiting.push_back(record);
            }
            if size >= COMMIT_SIZE {
                self.commit(vm, Duration::MAX)?;
                size = 0;
            }
        }
        self.commit(vm, patience)
    }

    fn committed(&self) -> ([u8; 16], LogPosition) {
        self.committed.expect("attach comes first")
    }

    fn read_position(&self) -> LogPosition {
        let last_read = self.waiting.back().map(Record::end);
        last_read.unwrap_or_else(|| self.committed().1)
    }

    fn start_at_oldest(&mut self, vm: &mut dyn Vm) -> Result<()> {
        let start = loop {
            let first = vm.status()?.first;
            match vm.checkpoint(first) {
                Err(_) if vm.status()?.first != first => {}
                start => break start?,
            }
        };
        let (epoch, position) = (start.checkpoint.epoch, start.checkpoint.position);
        match &mut self.keeper {
            Keeper::Nobody => {}
            Keeper::Cursor(cursor) => cursor.save(epoch, &position)?,
            Keeper::Archive { archive, .. } => archive.begin_boot(vm, &start)?,
        }
        self.waiting.clear();
        self.committed = Some((epoch, position));
        Ok(())
    }

    fn skip_trimmed(&mut self, vm: &mut dyn Vm, first: u64) -> Result<()> {
        let missed = format!("records {} to {}", self.read_position().sequence, first - 1);
        if let Keeper::Archive { archive, .. } = &self.keeper {
            bail!(
                "{missed} were trimmed before they reached {}, so it cannot be continued; \
                 they are in the archive that they were trimmed to",
                archive.path().display()
            );
        }
        eprintln!("warning: the owner trimmed {missed} before they were read here");
        self.flush()?;
        self.start_at_oldest(vm)
    }

    /// Commits every record before the first that the output still keeps back.
    fn commit(&mut self, vm: &mut dyn Vm, patience: Duration) -> Result<()> {
        self.printer.flush(patience)?;
        let unprinted = self.printer.first_unprinted().unwrap_or(u64::MAX);
        let count = (self.waiting).partition_point(|record| record.header.sequence < unprinted);
        if let Some(last) = count.checked_sub(1) {
            let (epoch, end) = (self.committed().0, self.waiting[last].end());
            match &mut self.keeper {
                Keeper::Nobody => {}
                Keeper::Cursor(cursor) => cursor.save(epoch, &end)?,
                Keeper::Archive { archive, .. } => {
                    let signed = vm.checkpoint(end.sequence)?;
                    ensure!(
                        signed.checkpoint.position == end,
                        "the VM signed other records than it sent"
                    );
                    archive.add(self.waiting.range(..count), &signed)?;
                }
            }
            self.waiting.drain(..count);
            self.committed = Some((epoch, end));
        }
        // Even with nothing new: the last run may have been killed just before its trim.
        if let Keeper::Archive { trim: true, .. } = self.keeper {
            vm.trim(&self.committed().1)?;
        }
        Ok(())
    }

    /// Gap records tell of losses in the output. This also covers those with no record yet.
    fn report_losses(&mut self, status: &LogStatus) {
        let lost = veil_log::total_loss(status);
        // A store that stays full would otherwise repeat this at every poll.
        if lost.records > self.losses_reported.saturating_mul(2) {
            eprintln!(
                "warning: this boot has lost {} records, of {} events; see `veilctl log status`",
                lost.records, lost.events
            );
            self.losses_reported = lost.records;
        }
    }
}
