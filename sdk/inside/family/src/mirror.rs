//! Files in memory that stand in for protected files, while those have shared mappings.

use crate::chunks::CHUNK;
use crate::contents::pieces;
use crate::errno::Result;
use crate::{Caller, Family, Id};

impl Family {
    /// `file` is a directory and a file in it.
    pub fn mirror(&self, file: [u64; 2]) -> Option<Id> {
        self.mirrors.get(&file).copied()
    }

    /// The first file after `file` that has a mirror.
    pub fn next_mirrored(&self, file: [u64; 2]) -> Option<[u64; 2]> {
        self.mirrors
            .range(file..)
            .map(|it| *it.0)
            .find(|it| *it != file)
    }

    pub fn make_mirror(&mut self, file: [u64; 2], size: u64) -> Result<Id> {
        if let Some(node) = self.mirror(file) {
            return Ok(node);
        }
        let node = self.make_nameless(size, 0, Caller::default());
        self.node(node)?.links = 1;
        self.contents(node)?.keeper = Some(0);
        self.mirrors.insert(file, node);
        Ok(node)
    }

    /// Returns whether the caller now has the mirror to itself. If not, it can wait on `node`.
    pub fn keep(&mut self, member: Id, node: Id) -> Result<bool> {
        let is_free = self
            .contents(node)?
            .keeper
            .is_none_or(|it| !self.is_alive(it));
        if is_free {
            self.contents(node)?.keeper = Some(member);
        }
        Ok(is_free)
    }

    pub fn stop_keeping(&mut self, node: Id) {
        if let Ok(contents) = self.contents(node) {
            contents.keeper = Some(0);
        }
        self.wake(node);
    }

    /// For its keeper, who has stored all its pages.
    pub fn drop_mirror(&mut self, file: [u64; 2]) -> Result<()> {
        if let Some(node) = self.mirrors.remove(&file) {
            self.node(node)?.links = 0;
            self.forget_leaves(node);
            self.free_if_unused(node);
            self.wake(node);
        }
        Ok(())
    }

    /// For its keeper: brings a chunk in.
    pub fn load(&mut self, node: Id, number: u64, bytes: &[u8]) -> Result<()> {
        let (address, _) = self.claim(node, number, &(0..CHUNK))?;
        self.chunks.area.write(address, bytes);
        let contents = self.contents(node)?;
        contents.size = contents.size.max(number * CHUNK + bytes.len() as u64);
        Ok(())
    }

    /// For its keeper: shows a write to the file in the chunks that are in memory.
    pub fn patch(&mut self, node: Id, offset: u64, bytes: &[u8]) -> Result<()> {
        let (area, end) = (self.chunks.area, offset + bytes.len() as u64);
        self.spoil_leaves(node, &(offset..end));
        let contents = self.contents(node)?;
        contents.size = contents.size.max(end);
        for (number, part) in pieces(offset..end) {
            if let Some((address, _)) = contents.chunks.get(&number) {
                let from = &bytes[(number * CHUNK + part.start - offset) as usize..];
                area.write(
                    address + part.start,
                    &from[..(part.end - part.start) as usize],
                );
            }
        }
        Ok(())
    }
}
