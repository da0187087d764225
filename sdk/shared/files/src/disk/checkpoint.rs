//! Moving the journal's contents into data files and a new index.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use super::Disk;
use super::journal::RESERVE;
use crate::blocks::stored_length;
use crate::change::Record;
use crate::tree::Tree;
use crate::{Error, Keys, NodeId, Part, Storage, index};

/// Past either, a checkpoint is due. Each process holds the patches in memory. Direct writes fill
/// the journal after about 500 MiB.
const MAX_JOURNAL: u64 = 4 << 20;
const MAX_PATCHES: usize = 512;

impl Disk {
    pub fn is_checkpoint_due(&self, tree: &Tree) -> bool {
        let size = self.journal.as_ref().map_or(0, |it| it.size);
        // Until then, even what is written from now on would need the old TCB version's key.
        let is_outdated = self.keys.are_by_tcb() && self.history.version() < self.keys.version();
        is_outdated || size > MAX_JOURNAL || tree.patches > MAX_PATCHES
    }

    pub fn checkpoint(&mut self, tree: &mut Tree, storage: &mut dyn Storage) -> Result<(), Error> {
        self.commit(tree, &Record::Checkpoint, storage)?;
        let state = self.seen.take();
        if tree.nodes.values().any(|it| !it.content.fresh.is_empty()) {
            self.sync_records(tree, storage)?;
        }
        for id in self.free_orphans(tree, storage)? {
            tree.nodes.remove(&id);
        }
        let mut cut = Vec::new();
        for (&id, node) in &mut tree.nodes {
            let content = &mut node.content;
            let was_cut = content.was_cut;
            if !content.is_stored() {
                self.data_file(id, storage).store(content)?;
            }
            cut.extend(was_cut.then(|| (id, stored_length(content))));
        }
        tree.patches = 0;
        let salt = index::store(&mut self.keys, &self.history, tree, storage)?;
        self.begin_journal(salt)?;
        self.seen = state;
        state.map_or(Ok(()), |it| storage.settle_state(&it))?;
        storage.resize(Part::Journal, RESERVE)?;
        storage.write(Part::Journal, 0, &vec![0; RESERVE as usize])?;
        for (id, length) in cut {
            storage.resize(Part::Data(id), length)?;
        }
        Ok(())
    }

    /// Copies each file to a new node under `keys`, and then replaces the index. That one rename
    /// decides which key opens the directory. The old nodes are left as orphans.
    pub fn rekey(
        &mut self,
        tree: &mut Tree,
        mut keys: Keys,
        storage: &mut dyn Storage,
    ) -> Result<(), Error> {
        self.checkpoint(tree, storage)?;
        let state = self.seen.take();
        let files = tree
            .nodes
            .iter()
            .filter(|(_, it)| !it.content.tables.is_empty());
        let mut copies = BTreeMap::new();
        for (new, (&old, node)) in (tree.next_node..).zip(files) {
            match self
                .data_file(old, storage)
                .copy(&node.content, &mut keys, new)
            {
                Ok(content) => copies.insert(old, (new, content)),
                Err(error) => {
                    (tree.next_node..=new).try_for_each(|it| storage.remove(Part::Data(it)))?;
                    return Err(error);
                }
            };
        }
        tree.renumber(copies);
        self.history.versions = vec![keys.version()];
        let salt = index::store(&mut keys, &self.history, tree, storage)?;
        (self.keys, self.is_line_exposed) = (keys, true);
        self.begin_journal(salt)?;
        self.seen = state;
        Ok(())
    }

    /// Removes the parts of the files that have no name and are not open, and returns their nodes.
    pub fn free_orphans(
        &mut self,
        tree: &Tree,
        storage: &mut dyn Storage,
    ) -> Result<Vec<NodeId>, Error> {
        let orphans = tree.orphans().map(|(id, _)| id);
        let closed = Vec::from_iter(orphans.filter(|&id| !storage.is_open(id)));
        if !closed.is_empty() {
            // No crash may bring their names back.
            self.sync_records(tree, storage)?;
        }
        for &id in &closed {
            storage.remove(Part::Data(id))?;
            storage.remove(Part::Handle(id))?;
        }
        Ok(closed)
    }
}
