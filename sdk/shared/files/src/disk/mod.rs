//! Keeps a tree in step with the storage and the trusted state. Whatever here reads the index or
//! the journal, or writes, needs the storage's lock.

mod checkpoint;
mod direct;
mod journal;
mod replay;

use alloc::collections::BTreeSet;
use alloc::vec;

use linux_raw_sys::errno::{EDQUOT, ENOSPC, EROFS};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use crate::blocks::{Cache, DataFile, MAX_VERSIONS};
use crate::change::Record;
use crate::cipher::{Cipher, Nonces};
use crate::history::History;
use crate::index::{self, Header, Salt};
use crate::state::Line;
use crate::tree::Tree;
use crate::{Change, Error, Keys, NodeId, Part, State, StateBytes, Storage};
use journal::{Journal, RESERVE, RecordHeader};

pub struct Disk {
    keys: Keys,
    needs_state: bool,
    /// The trusted state as of the tree. Absent if the tree must be loaded anew.
    seen: Option<StateBytes>,
    history: History,
    /// Absent while there is no index.
    journal: Option<Journal>,
    cache: Cache,
    /// The files that have had direct writes since this process last synced.
    unsynced: BTreeSet<NodeId>,
    /// Whoever has an old key and knows the line's name could forge a descendant of any state in it.
    is_line_exposed: bool,
}

impl Disk {
    pub fn new(keys: Keys, needs_state: bool) -> Self {
        Self {
            needs_state,
            seen: None,
            history: History::new(&State::origin(), keys.version()),
            keys,
            journal: None,
            cache: Cache::default(),
            unsynced: BTreeSet::new(),
            is_line_exposed: false,
        }
    }

    pub fn data_file<'a>(&'a mut self, node: NodeId, storage: &'a mut dyn Storage) -> DataFile<'a> {
        let versions = &self.history.versions;
        DataFile::new(&mut self.keys, versions, node, &mut self.cache, storage)
    }

    /// Whether the tree matches what is stored, as it may not after a failure.
    pub fn is_loaded(&self) -> bool {
        self.seen.is_some()
    }

    /// Until a directory's first record, the state does not tell whether it has got an index.
    pub fn is_current(&self, state: &StateBytes) -> bool {
        self.seen.as_ref() == Some(state) && self.history.head.sequence() > 0
    }

    pub fn catch_up(&mut self, tree: &mut Tree, storage: &mut dyn Storage) -> Result<(), Error> {
        let bytes = storage.state()?;
        if self.is_current(&bytes) {
            return Ok(());
        }
        if self.seen.take().is_none() {
            self.journal = None;
        }
        let trusted = match State::from_bytes(&bytes) {
            Some(state) => state,
            None if self.needs_state || bytes != [0; 64] => return Err(Error::NeedsState),
            None => State::origin(),
        };
        self.load_index(tree, &trusted, storage)?;
        self.replay(tree, &trusted, storage)?;
        if !self.history.includes(&trusted) {
            return Err(Error::RolledBack);
        }
        // What anyone has seen must last, even a record whose writer died before it set the state.
        let head = self.history.head;
        let new = head.to_kept_bytes(trusted.keeps_line_of(&head));
        if new != bytes {
            storage.swap_state(&bytes, &new)?;
        }
        self.seen = Some(new);
        Ok(())
    }

    fn load_index(
        &mut self,
        tree: &mut Tree,
        trusted: &State,
        storage: &mut dyn Storage,
    ) -> Result<(), Error> {
        match Header::read(storage)? {
            Some(header) if self.journal.as_ref().map(|it| it.salt) == Some(header.salt) => {}
            Some(header) => {
                (self.history, *tree) = header.load(&mut self.keys, storage)?;
                self.begin_journal(header.salt)?;
            }
            None if storage.has_parts()? => {
                return Err(Error::Damaged(Part::Index));
            }
            None => {
                self.history = History::new(trusted, self.keys.version());
                (*tree, self.journal) = (Tree::new(), None);
            }
        }
        Ok(())
    }

    fn begin_journal(&mut self, salt: Salt) -> Result<(), Error> {
        self.cache.clear();
        self.unsynced.clear();
        self.journal = Some(Journal {
            salt,
            cipher: Cipher::of_index(self.keys.get(self.history.version())?, &salt),
            size: 0,
            length: 0,
            has_durable_name: false,
        });
        Ok(())
    }

    fn journal(&mut self) -> &mut Journal {
        self.journal.as_mut().expect("there is an index")
    }

    fn advance(&mut self, record: &Record, frame: &RecordHeader) -> Result<(), Error> {
        let journal = self.journal.as_mut().expect("a record needs one");
        let mut new_line = None;
        match *record {
            Record::NewLine(line) => {
                self.history.end_line();
                (new_line, self.is_line_exposed) = (Some(line), false);
            }
            Record::Raise(version) => {
                journal.cipher = Cipher::of_index(self.keys.get(version)?, &journal.salt);
                self.history.versions.push(version);
                self.is_line_exposed = true;
            }
            Record::Direct(write, _) => _ = self.unsynced.insert(write.node),
            Record::Change(..) | Record::Checkpoint => {}
        }
        self.history.head = self.history.head.next(frame.seal.as_bytes(), new_line);
        journal.size += size_of::<RecordHeader>() as u64 + u64::from(frame.size.get());
        Ok(())
    }

    /// Makes `record` part of the history. The caller then changes the tree to match.
    pub fn commit(
        &mut self,
        tree: &Tree,
        record: &Record,
        storage: &mut dyn Storage,
    ) -> Result<(), Error> {
        let makes_room = match *record {
            Record::Change(Change::RemoveFile(_) | Change::RemoveDirectory(_), ..) => true,
            Record::Change(Change::Resize(node, size), ..) => size < tree.size(node)?,
            _ => false,
        };
        self.prepare(tree, makes_room, storage)?;
        let state = self.seen.take().expect("it was just set");
        self.seen = Some(self.append(tree, record, makes_room, &state, storage)?);
        Ok(())
    }

    /// Does what must come before this process writes a record or a block.
    fn prepare(
        &mut self,
        tree: &Tree,
        makes_room: bool,
        storage: &mut dyn Storage,
    ) -> Result<(), Error> {
        // After a failure it is not known what the storage holds.
        let mut state = self.seen.take().expect("the caller has caught up");
        if self.journal.is_none() {
            let salt = index::store(&mut self.keys, &self.history, tree, storage)?;
            self.begin_journal(salt)?;
        }
        let journal = self.journal.as_mut().expect("there is an index");
        if !journal.has_durable_name {
            if self.history.head.sequence() == 0 {
                // A journal must never outlast a loss of power that takes the first index.
                storage.sync_folder()?;
            }
            // The index's writer may have died just after the rename, and until that is durable
            // the records and blocks that are about to be overwritten may still be needed.
            storage.write(Part::Journal, 0, &[])?;
            storage.sync_folder()?;
            journal.has_durable_name = true;
        }
        if !State::from_bytes(&state).is_some_and(|it| it.keeps_line_of(&self.history.head)) {
            state = self.append(tree, &new_line(storage), makes_room, &state, storage)?;
        }
        if self.history.version() < self.keys.version() {
            if self.history.versions.len() == MAX_VERSIONS {
                return Err(ENOSPC.into());
            }
            // This takes no checkpoint, which a full disk or a damaged file could prevent.
            let raise = Record::Raise(self.keys.version());
            state = self.append(tree, &raise, makes_room, &state, storage)?;
        }
        if self.is_line_exposed {
            state = self.append(tree, &new_line(storage), makes_room, &state, storage)?;
        }
        self.seen = Some(state);
        Ok(())
    }

    fn append(
        &mut self,
        tree: &Tree,
        record: &Record,
        may_use_reserve: bool,
        old: &StateBytes,
        storage: &mut dyn Storage,
    ) -> Result<StateBytes, Error> {
        let mut bytes = vec![0; size_of::<RecordHeader>()];
        record.append_to(&mut bytes);
        let (start, body) = bytes.split_at_mut(size_of::<RecordHeader>());
        let context = self.history.head.to_bytes();
        let frame = RecordHeader {
            size: U32::new(body.len() as u32),
            seal: self
                .journal()
                .cipher
                .seal(&mut Nonces::new(storage), &context, body.into()),
        };
        start.copy_from_slice(frame.as_bytes());
        let mut written = self.journal().write(&bytes, storage);
        if let Err(ENOSPC | EDQUOT) = written {
            self.free_orphans(tree, storage)?;
            written = self.journal().write(&bytes, storage);
        }
        if let (Err(ENOSPC | EDQUOT), true) = (written, may_use_reserve) {
            written = storage.write(Part::Journal, self.journal().size, &bytes);
        }
        written?;
        self.advance(record, &frame)?;
        let new = self.history.head.to_kept_bytes(true);
        storage.swap_state(old, &new)?;
        Ok(new)
    }

    /// Makes the trusted state durable, and tells its keeper so.
    pub fn sync(&mut self, tree: &Tree, storage: &mut dyn Storage) -> Result<(), Error> {
        let state = &self.seen.expect("the caller has caught up");
        let synced = match &self.journal {
            Some(journal) if journal.size > 0 => self.sync_records(tree, storage),
            Some(_) => storage.sync_folder(),
            None => Ok(()),
        };
        // A disk that took records in this boot may have become read-only because it lost them.
        let was_written = State::from_bytes(state).is_some_and(|it| it.is_kept_line());
        if synced != Err(EROFS) || was_written {
            synced?;
        }
        Ok(storage.settle_state(state)?)
    }

    /// Whether the keys of lower security versions may open some of what is stored.
    pub fn has_older_data(&self) -> bool {
        self.history.versions != [self.keys.version()]
    }

    pub fn has_records(&self) -> bool {
        self.journal.as_ref().is_some_and(|it| it.size > 0)
    }

    /// Whether the last record, which this process wrote, found the disk full.
    pub fn has_used_reserve(&self) -> bool {
        self.journal
            .as_ref()
            .is_some_and(|it| it.length < it.size + RESERVE)
    }
}

fn new_line(storage: &mut dyn Storage) -> Record<'static> {
    let mut line = Line::default();
    storage.random(&mut line);
    Record::NewLine(line)
}
