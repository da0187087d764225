//! One process's view of a directory. A method that takes the storage sees all that any process has
//! changed before. The others see the directory as of the last of those.

use alloc::vec::Vec;
use core::mem;

use linux_raw_sys::errno::{EINVAL, ESTALE};

use crate::change::Record;
use crate::disk::Disk;
use crate::tree::Tree;
use crate::{Change, Entry, Error, Keys, NodeId, ROOT, Status, Storage};

/// The most bytes that one change writes.
pub const MAX_WRITE: usize = 1 << 20;

pub struct Volume {
    tree: Tree,
    disk: Disk,
    was_opened: bool,
    /// How the last attempt to catch up ended. After a failure the tree may be a stale one.
    caught_up: Result<(), Error>,
}

impl Volume {
    pub const ROOT: NodeId = ROOT;

    /// Nothing is read until it is needed, and an empty folder is an empty directory. With
    /// `needs_state`, everything fails while the trusted state is zeros.
    pub fn stored(keys: impl Into<Keys>, needs_state: bool) -> Self {
        Self {
            tree: Tree::new(),
            disk: Disk::new(keys.into(), needs_state),
            was_opened: false,
            caught_up: Err(ESTALE.into()),
        }
    }

    /// Catches up with other processes. If they have changed nothing, it only reads the state.
    pub fn refresh(&mut self, storage: &mut dyn Storage) -> Result<(), Error> {
        if self.caught_up.is_ok() && self.disk.is_current(&storage.state()?) {
            return Ok(());
        }
        self.locked(storage, |_, _| Ok(()))
    }

    fn known(&self) -> Result<&Tree, Error> {
        self.caught_up.map(|()| &self.tree)
    }

    /// What has this one name, which is neither `.` nor `..`.
    pub fn child(&self, directory: NodeId, name: &[u8]) -> Result<Status, Error> {
        if name.is_empty() || name.contains(&b'/') {
            return Err(EINVAL.into());
        }
        Ok(self.known()?.find(directory, name)?)
    }

    /// A node that was removed has no links, and gives `ESTALE` once nobody has it open.
    pub fn known_status(&self, node: NodeId) -> Result<Status, Error> {
        Ok(self.known()?.status(node)?)
    }

    /// The root is its own parent. A directory that was removed gives `ENOENT`.
    pub fn parent(&self, directory: NodeId) -> Result<NodeId, Error> {
        Ok(self.known()?.parent(directory)?)
    }

    /// One of its paths from the root, whose own is empty. With none it gives `ENOENT`.
    pub fn path_of(&self, node: NodeId) -> Result<Vec<u8>, Error> {
        Ok(self.known()?.path_of(node)?)
    }

    /// Gives `EINVAL` for what is no symbolic link.
    pub fn link_target(&self, node: NodeId) -> Result<&[u8], Error> {
        Ok(self.known()?.link_target(node)?)
    }

    /// In the order of their names.
    pub fn known_list(&self, directory: NodeId) -> Result<Vec<Entry>, Error> {
        Ok(self.known()?.list(directory)?)
    }

    /// The empty path is the directory itself.
    pub fn find(&mut self, storage: &mut dyn Storage, path: &[u8]) -> Result<Status, Error> {
        self.refresh(storage)?;
        Ok(self.tree.find(ROOT, path)?)
    }

    pub fn status(&mut self, storage: &mut dyn Storage, node: NodeId) -> Result<Status, Error> {
        self.refresh(storage)?;
        self.known_status(node)
    }

    /// In the order of their names.
    pub fn list(&mut self, storage: &mut dyn Storage, node: NodeId) -> Result<Vec<Entry>, Error> {
        self.refresh(storage)?;
        self.known_list(node)
    }

    /// Gives fewer bytes only at the file's end.
    pub fn read(
        &mut self,
        storage: &mut dyn Storage,
        node: NodeId,
        offset: u64,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        self.refresh(storage)?;
        self.read_known(storage, node, offset, into)
    }

    /// As [`read`](Self::read), for a caller that has just [refreshed](Self::refresh).
    pub fn read_known(
        &mut self,
        storage: &mut dyn Storage,
        node: NodeId,
        offset: u64,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        if self.caught_up.is_err() || !self.disk.is_loaded() {
            self.refresh(storage)?;
        }
        match self.read_as_known(storage, node, offset, into) {
            // Another process's checkpoint may have reused the blocks meanwhile.
            Err(Error::Damaged(_)) => self.locked(storage, |volume, storage| {
                volume.read_as_known(storage, node, offset, into)
            }),
            result => result,
        }
    }

    fn read_as_known(
        &mut self,
        storage: &mut dyn Storage,
        node: NodeId,
        offset: u64,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        let rest = self.tree.size(node)?.saturating_sub(offset);
        let count = rest.min(into.len() as u64) as usize;
        let content = &self.tree.nodes[&node].content;
        (self.disk.data_file(node, storage)).read(content, offset, &mut into[..count])?;
        Ok(count)
    }

    /// Happens wholly or not at all. `time` is in nanoseconds since 1970. Gives the new status of
    /// the file that was changed, made, moved or removed.
    pub fn change(
        &mut self,
        storage: &mut dyn Storage,
        change: Change,
        time: i64,
    ) -> Result<Status, Error> {
        self.change_in(storage, [ROOT; 2], change, time)
    }

    /// As [`change`](Self::change), with the first and the second path starting at `directories`.
    /// One that is needed and was removed gives `ENOENT`.
    pub fn change_in(
        &mut self,
        storage: &mut dyn Storage,
        directories: [NodeId; 2],
        change: Change,
        time: i64,
    ) -> Result<Status, Error> {
        self.locked(
            storage,
            |Self {
                 tree,
                 disk,
                 caught_up,
                 ..
             },
             storage| {
                if disk.is_checkpoint_due(tree)
                    && let Err(error) = disk.checkpoint(tree, storage)
                {
                    // It must stay possible to remove a damaged file, or to make room.
                    if matches!(change, Change::Write(..) | Change::Append(..)) {
                        return Err(error);
                    }
                    *caught_up = disk.catch_up(tree, storage);
                    (*caught_up)?;
                }
                let plan = tree.plan(directories, change)?;
                if let Some(write) = plan.as_write()
                    && disk.write_directly(tree, write, time, storage)?
                {
                    return Ok(tree.status(write.0)?);
                }
                disk.commit(tree, &Record::Change(change, time, directories), storage)?;
                let node = tree.apply(plan, time);
                if disk.has_used_reserve() {
                    // The change has happened, and the next checkpoint tries this again.
                    let _ = disk.free_orphans(tree, storage);
                }
                Ok(tree.status(node)?)
            },
        )
    }

    /// Makes every change so far outlast a loss of power.
    pub fn sync(&mut self, storage: &mut dyn Storage) -> Result<(), Error> {
        self.locked(storage, |volume, storage| {
            volume.disk.sync(&volume.tree, storage)
        })
    }

    /// Empties the journal, and frees the room of removed files.
    pub fn checkpoint(&mut self, storage: &mut dyn Storage) -> Result<(), Error> {
        self.locked(storage, |Self { tree, disk, .. }, storage| {
            match disk.has_records() || tree.orphans().next().is_some() {
                true => disk.checkpoint(tree, storage),
                false => disk.sync(tree, storage),
            }
        })
    }

    /// Encrypts the directory anew under the highest of `keys`, while no other process uses it. It
    /// keeps its history, so it descends from the same states. After a crash one of the two keys opens
    /// all of it; if that is the new one, a checkpoint removes what the old one left.
    pub fn rekey(&mut self, storage: &mut dyn Storage, keys: impl Into<Keys>) -> Result<(), Error> {
        self.locked(storage, |Self { tree, disk, .. }, storage| {
            disk.rekey(tree, keys.into(), storage)?;
            disk.checkpoint(tree, storage)
        })
    }

    /// Whether the keys of lower security versions may open some of what is stored.
    pub fn has_older_data(&mut self, storage: &mut dyn Storage) -> Result<bool, Error> {
        self.refresh(storage)?;
        Ok(self.disk.has_older_data())
    }

    fn locked<T>(
        &mut self,
        storage: &mut dyn Storage,
        work: impl FnOnce(&mut Self, &mut dyn Storage) -> Result<T, Error>,
    ) -> Result<T, Error> {
        storage.lock()?;
        let result = self.disk.catch_up(&mut self.tree, storage);
        self.caught_up = result;
        if result.is_ok() && !mem::replace(&mut self.was_opened, true) {
            // The last writer may have died before it synced. If this fails the owner keeps an
            // earlier state, which is no reason to refuse a read or a removal.
            let _ = self.disk.sync(&self.tree, storage);
        }
        let result = result.and_then(|()| work(self, storage));
        storage.unlock();
        result
    }
}
