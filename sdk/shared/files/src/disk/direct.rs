//! Large writes, whose blocks go straight to the data file. Only their seals go to the journal, so
//! each byte is encrypted and written once, and nothing is synced until someone asks.
//!
//! A block goes to the side that the index does not use, and only once between two checkpoints. So
//! whichever records outlast a crash, no later write has spoilt their blocks.

use alloc::vec::Vec;

use linux_raw_sys::errno::{EDQUOT, ENOENT, ENOSPC};

use super::Disk;
use crate::blocks::Pointer;
use crate::change::{Direct, Record};
use crate::content::{BLOCK, BLOCK_SIZE};
use crate::tree::Tree;
use crate::{Errno, Error, NodeId, Part, Storage};

/// For fewer blocks, a second call to the storage costs more than it saves.
const MIN_BLOCKS: usize = 7;

impl Disk {
    /// Makes a write that has passed its checks, or returns false if that is for the journal.
    pub fn write_directly(
        &mut self,
        tree: &mut Tree,
        (node, offset, data): (NodeId, u64, &[u8]),
        time: i64,
        storage: &mut dyn Storage,
    ) -> Result<bool, Error> {
        let (head, rest) = data.split_at(Direct::head_size(offset).min(data.len()));
        let (blocks, tail) = rest.as_chunks::<BLOCK_SIZE>();
        let first = offset.div_ceil(BLOCK);
        let content = &tree.nodes[&node].content;
        let numbers = first..first + blocks.len() as u64;
        if blocks.len() < MIN_BLOCKS || content.fresh.range(numbers).next().is_some() {
            return Ok(false);
        }
        self.prepare(tree, false, storage)?;
        let write = |disk: &mut Self, storage: &mut dyn Storage| -> Result<Vec<Pointer>, Error> {
            (disk.data_file(node, storage)).write(content, first, blocks.as_flattened())
        };
        let pointers = match write(self, storage) {
            Err(Error::Errno(ENOSPC | EDQUOT)) => {
                self.free_orphans(tree, storage)?;
                write(self, storage)?
            }
            // Without its table it is not known which side is free.
            Err(Error::Damaged(_)) => return Ok(false),
            result => result?,
        };
        let write = Direct {
            node,
            offset,
            pointers: &pointers,
            edges: &[head, tail].concat(),
        };
        let plan = tree.plan_direct(write)?;
        self.commit(tree, &Record::Direct(write, time), storage)?;
        tree.apply(plan, time);
        Ok(true)
    }

    /// Makes the journal durable, with all the blocks that it refers to.
    pub(super) fn sync_records(
        &mut self,
        tree: &Tree,
        storage: &mut dyn Storage,
    ) -> Result<(), Errno> {
        let mut has_new_files = false;
        for &id in &self.unsynced {
            let Some(node) = tree.nodes.get(&id).filter(|it| it.links > 0) else {
                continue;
            };
            has_new_files |= node.content.tables.is_empty();
            match storage.sync(Part::Data(id)) {
                // Reading it will show the damage, which must not hold up the other files.
                Ok(()) | Err(ENOENT) => {}
                Err(error) => return Err(error),
            }
        }
        if has_new_files {
            storage.sync_folder()?;
        }
        self.unsynced.clear();
        storage.sync(Part::Journal)
    }
}
