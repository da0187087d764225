//! Applying the journal's records that a process has not seen.

use alloc::collections::BTreeSet;

use zerocopy::FromBytes;

use super::Disk;
use super::journal::{Reader, RecordHeader};
use crate::change::Record;
use crate::tree::Tree;
use crate::{Error, MAX_WRITE, Part, State, Storage};

const MAX_RECORD: usize = MAX_WRITE + 4096;
const DAMAGED: Error = Error::Damaged(Part::Journal);

impl Disk {
    /// Applies records up to the first that a crash may have torn.
    pub(super) fn replay(
        &mut self,
        tree: &mut Tree,
        trusted: &State,
        storage: &mut dyn Storage,
    ) -> Result<(), Error> {
        let Some(end) = self.replay_to(u64::MAX, tree, trusted, storage)? else {
            return Ok(());
        };
        self.journal = None;
        self.load_index(tree, trusted, storage)?;
        match self.replay_to(end, tree, trusted, storage)? {
            None => Ok(()),
            Some(_) => Err(DAMAGED),
        }
    }

    /// Stops at `limit`, or at the first record that does not open. If it went too far, because some
    /// record reached the disk without its blocks, it returns where it should have stopped.
    fn replay_to(
        &mut self,
        limit: u64,
        tree: &mut Tree,
        trusted: &State,
        storage: &mut dyn Storage,
    ) -> Result<Option<u64>, Error> {
        let (mut reader, mut torn, mut sound) = (Reader::default(), BTreeSet::new(), 0);
        while let Some(journal) = &self.journal {
            if torn.is_empty() {
                sound = journal.size;
            }
            let header = match journal.size < limit {
                true => reader.get(journal.size, size_of::<RecordHeader>(), storage)?,
                false => None,
            };
            let frame = header.and_then(|it| RecordHeader::read_from_bytes(it).ok());
            let Some(frame) = frame.filter(|it| it.size.get() as usize <= MAX_RECORD) else {
                break;
            };
            let start = journal.size + size_of::<RecordHeader>() as u64;
            let Some(body) = reader.get(start, frame.size.get() as usize, storage)? else {
                break;
            };
            let context = self.history.head.to_bytes();
            if !journal.cipher.open(&frame.seal, &context, body.into()) {
                break;
            }
            let record = Record::parse(body).ok_or(DAMAGED)?;
            match record {
                Record::Change(change, time, bases) => {
                    tree.apply(tree.plan(bases, change).map_err(|_| DAMAGED)?, time);
                }
                Record::Direct(write, time) => {
                    tree.apply(tree.plan_direct(write).map_err(|_| DAMAGED)?, time);
                    // Up to the trusted state, blocks were either synced or written in this boot.
                    let is_in_doubt = !torn.contains(&write.node) && self.history.includes(trusted);
                    if is_in_doubt && !self.data_file(write.node, storage).has(&write)? {
                        torn.insert(write.node);
                    }
                }
                Record::NewLine(_) | Record::Checkpoint | Record::Raise(_) => {}
            }
            // Nobody needs the blocks of a removed file, and they may have been freed.
            torn.retain(|node| tree.nodes[node].links > 0);
            self.advance(&record, &frame)?;
        }
        Ok((!torn.is_empty()).then_some(sound))
    }
}
