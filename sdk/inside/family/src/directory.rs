//! The names in the file systems in memory.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Bound;

use linux_raw_sys::general::*;

use crate::contents::Contents;
use crate::errno::*;
use crate::node::{Caller, Kind, Node};
use crate::{Family, Id};

#[derive(Clone, Copy, Debug)]
pub enum New<'a> {
    /// With its permissions, as for a directory.
    File(u32),
    Directory(u32),
    SymbolicLink(&'a [u8]),
    /// With the path of what is mounted there.
    MountPoint(&'a [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renaming {
    Replace,
    KeepExisting,
    Exchange,
}

impl Family {
    fn entries(&mut self, directory: Id) -> Result<&mut BTreeMap<Vec<u8>, Id>> {
        match &mut self.node(directory)?.kind {
            Kind::Directory(entries) => Ok(entries),
            _ => Err(ENOTDIR),
        }
    }

    fn is_directory(&mut self, node: Id) -> bool {
        self.entries(node).is_ok()
    }

    /// Returns the node that has this name, and its mode.
    pub fn child(
        &mut self,
        directory: Id,
        name: &[u8],
        caller: Caller,
    ) -> Result<Option<(Id, u32)>> {
        let child = self.entries(directory)?.get(name).copied();
        let it = self.node(directory)?;
        caller.check(it.mode, it.owner, X_OK)?;
        require(name.len() <= NAME_MAX as usize, ENAMETOOLONG)?;
        child.map(|it| Ok((it, self.node(it)?.mode))).transpose()
    }

    /// Returns the directory in which a node last got a name, that name, and whether it still has it.
    pub fn place(&self, node: Id) -> Result<(Id, &[u8], bool)> {
        let it = self.nodes.get(&node).ok_or(ENOENT)?;
        let is_there = match self.nodes.get(&it.parent).map(|parent| &parent.kind) {
            Some(Kind::Directory(entries)) => entries.get(&it.name) == Some(&node),
            _ => false,
        };
        Ok((it.parent, &it.name, is_there || it.parent == node))
    }

    pub fn link_target(&mut self, node: Id) -> Result<&[u8]> {
        match &self.node(node)?.kind {
            Kind::Link(target) => Ok(target),
            _ => Err(EINVAL),
        }
    }

    /// The first name after `name`, with its node and that one's mode.
    pub fn next_entry(&self, directory: Id, name: &[u8]) -> Option<(&[u8], Id, u32)> {
        let Kind::Directory(entries) = &self.nodes.get(&directory)?.kind else {
            return None;
        };
        let later = (Bound::Excluded(name), Bound::Unbounded);
        let (name, node) = entries.range::<[u8], _>(later).next()?;
        Some((name, *node, self.nodes.get(node)?.mode))
    }

    fn check_change(&mut self, directory: Id, caller: Caller) -> Result<()> {
        let it = self.node(directory)?;
        require(it.links > 0, ENOENT)?;
        caller.check(it.mode, it.owner, W_OK | X_OK)
    }

    fn check_new(&mut self, directory: Id, name: &[u8], caller: Caller) -> Result<()> {
        require(self.child(directory, name, caller)?.is_none(), EEXIST)?;
        self.check_change(directory, caller)?;
        require(self.room(directory)?[2] > 0, ENOSPC)
    }

    fn check_removal(&mut self, directory: Id, node: Id, caller: Caller) -> Result<()> {
        self.check_change(directory, caller)?;
        let it = self.node(directory)?;
        let is_free = it.mode & S_ISVTX == 0 || caller.owns(it.owner);
        let it = self.node(node)?;
        require(is_free || caller.owns(it.owner), EPERM)?;
        require(it.mode & S_IFMT != 0, EBUSY)
    }

    fn attach(&mut self, directory: Id, name: &[u8], node: Id, now: i64) -> Result<()> {
        let is_directory = u32::from(self.is_directory(node));
        self.entries(directory)?.insert(name.into(), node);
        let it = self.node(node)?;
        (it.parent, it.name, it.times[2]) = (directory, name.into(), now);
        it.links += 1;
        let it = self.node(directory)?;
        it.links += is_directory;
        it.modified(now);
        let volume = it.volume;
        self.volumes[volume].free_names -= 1;
        Ok(())
    }

    fn detach(&mut self, directory: Id, name: &[u8], now: i64) -> Result<Id> {
        let node = self.entries(directory)?.remove(name).ok_or(ENOENT)?;
        let is_directory = u32::from(self.is_directory(node));
        let it = self.node(node)?;
        (it.links, it.times[2]) = (it.links - 1, now);
        let it = self.node(directory)?;
        it.links -= is_directory;
        it.modified(now);
        let volume = it.volume;
        self.volumes[volume].free_names += 1;
        Ok(node)
    }

    /// With no name it makes a file as `O_TMPFILE` does, which the caller must open at once.
    pub fn create(&mut self, directory: Id, name: &[u8], new: New, caller: Caller) -> Result<Id> {
        self.check_new(directory, name, caller)?;
        let unsealable = Contents {
            seals: F_SEAL_SEAL,
            ..Contents::default()
        };
        let (kind, mode) = match new {
            New::File(mode) => (Kind::File(unsealable), S_IFREG | mode),
            New::Directory(mode) => (Kind::Directory(BTreeMap::new()), S_IFDIR | mode),
            New::SymbolicLink(target) => (Kind::Link(target.into()), S_IFLNK | 0o777),
            New::MountPoint(path) => (Kind::Link(path.into()), 0),
        };
        let mut node = Node::new(kind, self.node(directory)?.volume, mode, caller);
        (node.links, node.parent) = (matches!(new, New::Directory(_)).into(), directory);
        let node = self.add_node(node);
        if !name.is_empty() {
            self.attach(directory, name, node, caller.now)?;
        }
        Ok(node)
    }

    pub fn link(&mut self, node: Id, directory: Id, name: &[u8], caller: Caller) -> Result<()> {
        self.check_new(directory, name, caller)?;
        require(
            self.node(node)?.volume == self.node(directory)?.volume,
            EXDEV,
        )?;
        require(!self.is_directory(node), EPERM)?;
        let it = self.node(node)?;
        require(it.links > 0 || it.name.is_empty(), ENOENT)?;
        self.attach(directory, name, node, caller.now)
    }

    fn check_kind(&mut self, node: Id, is_directory: bool) -> Result<()> {
        match (self.entries(node), is_directory) {
            (Ok(entries), true) => require(entries.is_empty(), ENOTEMPTY),
            (Ok(_), false) => Err(EISDIR),
            (Err(_), _) => require(!is_directory, ENOTDIR),
        }
    }

    pub fn remove(
        &mut self,
        directory: Id,
        name: &[u8],
        is_directory: bool,
        caller: Caller,
    ) -> Result<()> {
        let (node, _) = self.child(directory, name, caller)?.ok_or(ENOENT)?;
        self.check_removal(directory, node, caller)?;
        self.check_kind(node, is_directory)?;
        self.detach(directory, name, caller.now)?;
        self.node(node)?.links -= u32::from(is_directory);
        self.free_if_unused(node);
        Ok(())
    }

    fn is_within(&mut self, mut directory: Id, ancestor: Id) -> bool {
        while directory != ancestor {
            match self.node(directory) {
                Ok(it) if it.parent != directory => directory = it.parent,
                _ => return false,
            }
        }
        true
    }

    pub fn rename(
        &mut self,
        [(from, old), (to, new)]: [(Id, &[u8]); 2],
        how: Renaming,
        caller: Caller,
    ) -> Result<()> {
        require(self.node(from)?.volume == self.node(to)?.volume, EXDEV)?;
        let (node, _) = self.child(from, old, caller)?.ok_or(ENOENT)?;
        let other = self.child(to, new, caller)?.map(|it| it.0);
        match (other, how) {
            (Some(_), Renaming::KeepExisting) => return Err(EEXIST),
            (None, Renaming::Exchange) => return Err(ENOENT),
            (Some(other), _) if other == node => return Ok(()),
            _ => require(!self.is_within(to, node), EINVAL)?,
        }
        self.check_removal(from, node, caller)?;
        self.check_change(to, caller)?;
        match (other, how) {
            (Some(other), Renaming::Exchange) => {
                require(!self.is_within(from, other), EINVAL)?;
                self.check_removal(to, other, caller)?;
                self.detach(to, new, caller.now)?;
            }
            (Some(_), _) => {
                let is_directory = self.is_directory(node);
                self.remove(to, new, is_directory, caller)?;
            }
            (None, _) => {}
        }
        self.detach(from, old, caller.now)?;
        self.attach(to, new, node, caller.now)?;
        match (other, how) {
            (Some(other), Renaming::Exchange) => self.attach(from, old, other, caller.now),
            _ => Ok(()),
        }
    }
}
