//! A protected directory's folder in Linux, and its state in VMPL1.

use alloc::format;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_abi::enc::inside::{OP_READ_STATE, OP_SETTLE_STATE, OP_SWAP_STATE, StateRequest};
use veil_files::{NodeId, Part, StateBytes, Storage};
use veil_manifest::Protected;
use zerocopy::IntoBytes;

use crate::descriptors::forward;
use crate::descriptors::handle::{self, Handle};
use crate::fs::nodes::protected::locks;
use crate::memory::user::Arg;
use crate::sys::cpu;
use crate::sys::errno::{EACCES, EINVAL, EKEYREVOKED, ENOENT, EROFS, Result, opaque};
use crate::sys::gate::ask;

type Stored<T> = core::result::Result<T, veil_files::Errno>;

/// It lasts for one call of the program's, who must never find a descriptor that it did not open.
pub struct Folder {
    directory: &'static Protected<'static>,
    locked: Option<Handle>,
    /// The part last used, and whether it is open for writing.
    recent: Option<(Part, bool, Handle)>,
}

impl Folder {
    pub fn new(directory: &'static Protected<'static>) -> Self {
        Self {
            directory,
            locked: None,
            recent: None,
        }
    }

    fn path(&self, part: Part) -> Vec<u8> {
        format!("{}/{part}", self.directory.path).into()
    }

    /// Makes the folder if there is none.
    pub fn open_itself(&self, flags: u32) -> Result<Handle> {
        let path = self.directory.path.as_bytes();
        let open = || Handle::open(path, O_DIRECTORY | flags & O_CLOEXEC);
        open().or_else(|_| {
            let _ = handle::on_path(__NR_mkdir, path, [0o700, 0]);
            open()
        })
    }

    /// What Linux has open in the place of a file: it takes the file's locks, and shows other
    /// processes that the file is in use.
    pub fn open_handle(&self, node: NodeId, flags: u32) -> Result<Handle> {
        let path = self.path(Part::Handle(node));
        let open = || Handle::open(&path, O_RDWR | O_CREAT | O_NOFOLLOW | flags & O_CLOEXEC);
        let make_folder = |error| {
            if error == ENOENT {
                self.open_itself(O_CLOEXEC).map(drop)
            } else {
                Err(error)
            }
        };
        match open().or_else(|error| make_folder(error).and_then(|()| open())) {
            Ok(handle) => locks::mark(handle.descriptor(), F_RDLCK).map(|()| handle),
            Err(EROFS | EACCES) if flags & O_ACCMODE == O_RDONLY => self.open_itself(flags),
            Err(error) => Err(error),
        }
    }

    fn open(&mut self, part: Part, to_write: bool) -> Result<&Handle> {
        let fits = |it: &(Part, bool, Handle)| it.0 == part && (it.1 || !to_write);
        let file = match self.recent.take().filter(fits) {
            Some(recent) => recent,
            None => {
                let access = if to_write { O_RDWR | O_CREAT } else { O_RDONLY };
                let flags = access | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
                (part, to_write, Handle::open(&self.path(part), flags)?)
            }
        };
        Ok(&self.recent.insert(file).2)
    }

    fn ask_of_state(&self, op: u64, old: &StateBytes, new: &StateBytes) -> Stored<StateBytes> {
        let request = StateRequest {
            name: self.directory.padded_name(),
            old: *old,
            new: *new,
            binding: self.directory.key.binding(),
        };
        match ask(op, request.as_bytes()) {
            Ok((state, _)) => Ok(state),
            Err(EKEYREVOKED) => Err(EKEYREVOKED.0),
            Err(error) => stored(Err(error)),
        }
    }
}

/// A file system that can only be read, such as SquashFS, has no way to sync.
fn synced(result: Result) -> Stored<()> {
    stored(result.map_err(|it| if it == EINVAL { EROFS } else { it })).map(drop)
}

fn stored<T>(result: Result<T>) -> Stored<T> {
    result.map_err(|errno| opaque(errno).0)
}

impl Storage for Folder {
    fn read(&mut self, part: Part, offset: u64, into: &mut [u8]) -> Stored<usize> {
        match self.open(part, false) {
            Err(ENOENT) => Ok(0),
            file => stored(file.and_then(|file| handle::read_at(file.descriptor(), offset, into))),
        }
    }

    fn write(&mut self, part: Part, offset: u64, from: &[u8]) -> Stored<()> {
        stored(handle::write_at(
            stored(self.open(part, true))?.descriptor(),
            offset,
            from,
        ))
    }

    fn resize(&mut self, part: Part, size: u64) -> Stored<()> {
        stored(stored(self.open(part, true))?.call(__NR_ftruncate, size)).map(drop)
    }

    fn remove(&mut self, part: Part) -> Stored<()> {
        self.recent = None;
        match handle::on_path(__NR_unlink, &self.path(part), [0; 2]) {
            Ok(_) | Err(ENOENT) => Ok(()),
            Err(error) => stored(Err(error)),
        }
    }

    fn has_parts(&mut self) -> Stored<bool> {
        self.recent = None;
        let folder = stored(self.open_itself(O_CLOEXEC))?;
        stored(handle::find_name(folder.descriptor(), Part::is_lasting))
    }

    fn replace_index(&mut self) -> Stored<()> {
        self.recent = None;
        let [old, new] = [Part::NewIndex, Part::Index].map(|it| handle::terminated(&self.path(it)));
        stored(forward::own(
            __NR_rename,
            &mut [Arg::In(&old), Arg::In(&new)],
        ))
        .map(drop)
    }

    fn sync(&mut self, part: Part) -> Stored<()> {
        synced(stored(self.open(part, false))?.call(__NR_fdatasync, 0))
    }

    fn sync_folder(&mut self) -> Stored<()> {
        let folder = self.locked.as_ref().expect("only the lock's holder syncs");
        synced(folder.call(__NR_fsync, 0))
    }

    fn lock(&mut self) -> Stored<()> {
        self.recent = None;
        let folder = stored(self.open_itself(O_CLOEXEC))?;
        stored(folder.call(__NR_flock, LOCK_EX.into()))?;
        self.locked = Some(folder);
        Ok(())
    }

    fn unlock(&mut self) {
        self.locked = None;
    }

    fn is_open(&mut self, node: NodeId) -> bool {
        let handle = Handle::open(&self.path(Part::Handle(node)), O_RDWR | O_CLOEXEC);
        let taken = handle.and_then(|it| locks::mark(it.descriptor(), F_WRLCK));
        !matches!(taken, Ok(_) | Err(ENOENT))
    }

    fn state(&mut self) -> Stored<StateBytes> {
        self.ask_of_state(OP_READ_STATE, &[0; _], &[0; _])
    }

    fn swap_state(&mut self, old: &StateBytes, new: &StateBytes) -> Stored<()> {
        self.ask_of_state(OP_SWAP_STATE, old, new).map(drop)
    }

    fn settle_state(&mut self, state: &StateBytes) -> Stored<()> {
        self.ask_of_state(OP_SETTLE_STATE, state, state).map(drop)
    }

    fn random(&mut self, into: &mut [u8]) {
        cpu::fill_randomly(into);
    }
}
