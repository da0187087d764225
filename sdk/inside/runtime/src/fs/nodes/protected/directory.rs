//! This process's view of each protected directory.

use alloc::collections::BTreeMap;

use veil_files::{Change, Error, NodeId, Status, Volume};
use veil_manifest::Protected;

use crate::descriptors::report;
use crate::fs::node::join;
use crate::fs::nodes::protected::owner;
use crate::fs::nodes::protected::refusal::Refusal;
use crate::fs::nodes::protected::storage::Folder;
use crate::process::thread::PROCESS;
use crate::sys::errno::{EKEYREJECTED, EKEYREVOKED, Errno, Result};
use crate::sys::sync::Mutex;
use crate::sys::{boot, clock};

/// By their index in the manifest, once they have their key and state.
static VOLUMES: Mutex<BTreeMap<usize, Mounted>> = Mutex::new(BTreeMap::new());

struct Mounted {
    volume: Volume,
    /// The process that last changed it. A fork does not inherit the duty to tidy up.
    writer: Option<u64>,
}

/// A file or directory in one of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stored {
    pub index: usize,
    pub node: NodeId,
}

impl Stored {
    pub fn described(self) -> &'static Protected<'static> {
        &boot::manifest().protected[self.index]
    }

    pub fn folder(self) -> Folder {
        Folder::new(self.described())
    }

    fn mounted<T>(
        self,
        work: impl FnOnce(&mut Mounted, &mut Folder) -> core::result::Result<T, Error>,
    ) -> Result<T> {
        let mut volumes = VOLUMES.lock();
        if !volumes.contains_key(&self.index) {
            drop(volumes);
            let keys = owner::await_keys(self.described())?.map_err(|it| self.refuse(it, &[]))?;
            volumes = VOLUMES.lock();
            volumes.entry(self.index).or_insert_with(|| Mounted {
                volume: Volume::stored(keys, self.described().needs_state),
                writer: None,
            });
        }
        let mounted = volumes.get_mut(&self.index).expect("none is ever removed");
        let result = work(mounted, &mut self.folder());
        // Linux can cause a refusal at will, so the line must not show it a protected name.
        let name = (result.is_err() && boot::is_debug()).then(|| mounted.volume.path_of(self.node));
        drop(volumes);
        let refuse =
            |refusal| self.refuse(refusal, &name.and_then(|it| it.ok()).unwrap_or_default());
        result.map_err(|error| match error {
            Error::Errno(errno) if errno == EKEYREVOKED.0 => refuse(Refusal::Retired),
            Error::Errno(errno) if errno == EKEYREJECTED.0 => refuse(Refusal::NoChipKey),
            Error::Errno(errno) => Errno(errno),
            error => refuse(Refusal::Stored(error)),
        })
    }

    fn refuse(self, refusal: Refusal, name: &[u8]) -> Errno {
        report::complain(&join(self.described().path.as_bytes(), name), refusal);
        refusal.errno()
    }

    /// `work` must not touch the program's memory.
    pub fn with<T>(
        self,
        work: impl FnOnce(&mut Volume, &mut Folder) -> core::result::Result<T, Error>,
    ) -> Result<T> {
        self.mounted(|it, folder| work(&mut it.volume, folder))
    }

    /// The change's first path starts at this node, and its second at `other`.
    pub fn change_with(self, other: NodeId, change: Change, time: i64) -> Result<Status> {
        self.mounted(|it, folder| {
            it.writer = Some(PROCESS.get());
            it.volume
                .change_in(folder, [self.node, other], change, time)
        })
    }

    pub fn change(self, change: Change) -> Result<Status> {
        self.change_with(self.node, change, clock::date())
    }
}

/// Leaves no records in the journal, whose end could be cut unnoticed by a VM that has no state.
pub fn checkpoint_all() {
    for (&index, mounted) in VOLUMES.lock().iter_mut() {
        if mounted.writer == Some(PROCESS.get()) {
            let mut folder = Folder::new(&boot::manifest().protected[index]);
            // The journal still has everything.
            let _ = mounted.volume.checkpoint(&mut folder);
        }
    }
}
