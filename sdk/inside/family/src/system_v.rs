//! The keys, IDs and permissions of System V objects, and shared memory segments.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::errno::*;
use crate::node::Caller;
use crate::semaphores::{MAX_SEMAPHORES, Set};
use crate::{Family, Id};

const IPC_PRIVATE: u32 = 0;
const IPC_CREAT: u32 = 0o1000;
const IPC_EXCL: u32 = 0o2000;
/// The segment has been removed, and lasts while it is attached.
const SHM_DEST: u32 = 0o1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Segments,
    Semaphores,
}

/// What `IPC_STAT` tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub key: u32,
    pub owner: [u32; 2],
    pub creator: [u32; 2],
    pub mode: u32,
    /// Of bytes, or of semaphores.
    pub size: u64,
    /// In seconds: of the last attachment or operation, the last detachment, and the last change.
    pub times: [i64; 3],
    /// The process that made a segment, and the last to attach or detach it.
    pub processes: [u32; 2],
    /// A segment's file. Those who wait for a semaphore wait on this too.
    pub node: Id,
}

pub struct Object {
    pub header: Header,
    pub set: Set,
}

#[derive(Default)]
pub struct Objects {
    pub by_id: BTreeMap<u32, Object>,
    last_id: u32,
}

impl Table {
    /// Linux's defaults.
    pub fn limit(self) -> usize {
        match self {
            Self::Segments => 4096,
            Self::Semaphores => 32_000,
        }
    }
}

pub(crate) fn seconds(caller: Caller) -> i64 {
    caller.now / 1_000_000_000
}

impl Header {
    pub fn check(&self, caller: Caller, wanted: u32) -> Result<()> {
        let as_creator = |_| caller.check(self.mode, self.creator, wanted);
        match caller.user {
            0 => Ok(()),
            _ => caller
                .check(self.mode, self.owner, wanted)
                .or_else(as_creator),
        }
    }
}

impl Family {
    pub(crate) fn object(&mut self, table: Table, id: u32) -> Result<&mut Object> {
        // A removed segment goes with its file.
        let nodes = &self.nodes;
        let objects = &mut self.system_v[table as usize].by_id;
        let is_gone =
            |it: &Object| table == Table::Segments && !nodes.contains_key(&it.header.node);
        if objects.get(&id).is_some_and(is_gone) {
            objects.remove(&id);
        }
        objects.get_mut(&id).ok_or(EINVAL)
    }

    pub fn header(&mut self, table: Table, id: u32) -> Result<&mut Header> {
        Ok(&mut self.object(table, id)?.header)
    }

    /// The ID of the object at this place in a table, and how many it has.
    pub fn nth_object(&mut self, table: Table, index: usize) -> (Option<u32>, usize) {
        for id in Vec::from_iter(self.system_v[table as usize].by_id.keys().copied()) {
            let _ = self.object(table, id);
        }
        let objects = &self.system_v[table as usize].by_id;
        (objects.keys().nth(index).copied(), objects.len())
    }

    pub fn object_sizes(&self, table: Table) -> impl Iterator<Item = u64> {
        let objects = self.system_v[table as usize].by_id.values();
        objects.map(|it| it.header.size)
    }

    /// `shmget` and `semget`.
    pub fn get_object(
        &mut self,
        table: Table,
        key: u32,
        size: u64,
        flags: u32,
        caller: Caller,
    ) -> Result<u32> {
        let largest = match table {
            Table::Segments => i64::MAX as u64,
            Table::Semaphores => MAX_SEMAPHORES as u64,
        };
        require(size <= largest, EINVAL)?;
        let objects = &self.system_v[table as usize].by_id;
        if key != IPC_PRIVATE {
            if let Some((id, it)) = objects.iter().find(|(_, it)| it.header.key == key) {
                require(
                    flags & (IPC_CREAT | IPC_EXCL) != IPC_CREAT | IPC_EXCL,
                    EEXIST,
                )?;
                require(size <= it.header.size, EINVAL)?;
                it.header.check(caller, flags >> 6 | flags >> 3 | flags)?;
                return Ok(*id);
            }
            require(flags & IPC_CREAT != 0, ENOENT)?;
        }
        require(size > 0, EINVAL)?;
        let is_full = objects.len() >= table.limit();
        require(
            !is_full || self.nth_object(table, 0).1 < table.limit(),
            ENOSPC,
        )?;
        let (node, set) = match table {
            Table::Segments => {
                let node = self.make_nameless(size, 0, caller);
                self.node(node)?.links = 1;
                (node, Set::new(0))
            }
            Table::Semaphores => (self.new_id(), Set::new(size as usize)),
        };
        let header = Header {
            key,
            owner: [caller.user, caller.group],
            creator: [caller.user, caller.group],
            mode: flags & 0o777,
            size,
            times: [0, 0, seconds(caller)],
            processes: [caller.process, 0],
            node,
        };
        let Objects { by_id, last_id } = &mut self.system_v[table as usize];
        while {
            *last_id = *last_id % i32::MAX as u32 + 1;
            by_id.contains_key(last_id)
        } {}
        by_id.insert(*last_id, Object { header, set });
        Ok(*last_id)
    }

    fn owned(&mut self, table: Table, id: u32, caller: Caller) -> Result<&mut Header> {
        let header = self.header(table, id)?;
        require(
            caller.owns(header.owner) || caller.owns(header.creator),
            EPERM,
        )?;
        Ok(header)
    }

    /// `IPC_SET`.
    pub fn set_object(
        &mut self,
        table: Table,
        id: u32,
        owner: [u32; 2],
        mode: u32,
        caller: Caller,
    ) -> Result<()> {
        let header = self.owned(table, id, caller)?;
        (header.owner, header.times[2]) = (owner, seconds(caller));
        header.mode = header.mode & !0o777 | mode & 0o777;
        Ok(())
    }

    /// `IPC_RMID`.
    pub fn remove_object(&mut self, table: Table, id: u32, caller: Caller) -> Result<()> {
        let header = self.owned(table, id, caller)?;
        (header.key, header.mode) = (IPC_PRIVATE, header.mode | SHM_DEST);
        let node = header.node;
        match table {
            Table::Segments => self.node(node)?.links = 0,
            Table::Semaphores => _ = self.system_v[table as usize].by_id.remove(&id),
        }
        self.free_if_unused(node);
        self.wake(node);
        let _ = self.object(table, id);
        Ok(())
    }
}
