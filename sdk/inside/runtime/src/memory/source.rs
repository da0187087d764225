//! What a mapping gets its pages from, when they are first touched.

use alloc::vec::Vec;
use core::any::Any;
use core::ops::Range;

use veil_family::{Family, Id, Target};

use crate::sys::errno::{EIO, Result};
use crate::sys::family;

/// Where the family keeps a source's pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    /// In its cache of blocks, under this name.
    Cache(Id),
    /// In a file in memory.
    Node(Id),
    /// In a file in memory that is filled from the source as it is needed.
    Mirror(Id),
}

/// What /proc/self/maps shows.
#[derive(Clone, Default)]
pub struct Label {
    pub device: u64,
    pub number: u64,
    pub path: Vec<u8>,
}

pub trait Source: Any + Send + Sync {
    fn home(&self) -> Home;

    fn label(&self) -> Label;

    /// Fills `into`, which is a chunk long, and returns less only at the file's end.
    fn read_block(&self, _number: u64, _into: &mut [u8]) -> Result<usize> {
        Err(EIO)
    }

    /// Brings a block into its mirror.
    fn mirror_block(&self, _number: u64) -> Result<()> {
        Err(EIO)
    }

    /// Writes back what was changed in these bytes of a shared mapping.
    fn store(&self, _bytes: Range<u64>, _is_durable: bool) -> Result<()> {
        Ok(())
    }
}

/// A mapping's hold on a file in memory.
pub struct Held {
    pub node: Id,
    opening: Id,
    /// Its ID, if it is a System V segment.
    pub segment: Option<u32>,
    label: Label,
}

impl Held {
    /// `find` returns the node, and runs under the same lock as the hold is taken.
    pub fn new(
        may_write: bool,
        label: Label,
        find: impl FnOnce(&mut Family) -> Result<Id>,
    ) -> Result<Self> {
        let (node, opening) = family::with(|family| {
            let node = find(family)?;
            let target = Target::Mapping { node, may_write };
            Ok((node, family.open(family::member(), target, 0)?))
        })?;
        Ok(Self {
            node,
            opening,
            segment: None,
            label,
        })
    }
}

impl Source for Held {
    fn home(&self) -> Home {
        Home::Node(self.node)
    }

    fn label(&self) -> Label {
        Label {
            number: self.node,
            ..self.label.clone()
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        family::with(|family| family.close(family::member(), self.opening));
    }
}
