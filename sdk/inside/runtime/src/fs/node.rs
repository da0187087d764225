//! The interface of the files, directories and links that the runtime serves under a path.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::ops::Range;

use linux_raw_sys::general::*;
use veil_family::{Attribute, Id, New, Renaming, Target};

use crate::descriptors::forward;
use crate::descriptors::handle::Handle;
use crate::fs::locks::{self, Lock};
use crate::fs::status::{self, Device, Stat};
use crate::memory::mapping::Order;
use crate::memory::spans::Spans;
use crate::memory::user::Arg;
use crate::sys::errno::*;

pub type Ref = Arc<dyn Node>;

/// The first word of a [`Target::Other`], by which another process finds the node again.
pub const NOT_PASSABLE: u64 = 0;
pub const PINNED: u64 = 1;
pub const PROTECTED: u64 = 2;
pub const DEVICE: u64 = 3;

/// Where one name of a path leads.
pub enum Step {
    Node(Ref),
    /// To whatever is mounted at this normal path.
    Mount(Vec<u8>),
    /// Out of a mount, to this absolute path.
    Path(Vec<u8>),
}

/// A name in a directory.
pub struct Entry {
    pub name: Vec<u8>,
    pub number: u64,
    /// The `S_IF` bits, or 0 if they are not known.
    pub format: u32,
}

/// One descriptor of a node.
#[derive(Clone, Copy)]
pub struct Access {
    pub descriptor: u32,
    pub opening: Id,
}

/// By default a node is a file that cannot be changed.
pub trait Node: Any + Send + Sync {
    /// Its `S_IF` bits.
    fn format(&self) -> u32;

    fn status(&self) -> Result<Stat>;

    /// Where it is now. `ENOENT` means that it has been removed.
    fn path(&self) -> Result<Vec<u8>>;

    fn target(&self) -> Target {
        Target::Other([NOT_PASSABLE, 0, 0])
    }

    /// Catches up with what other processes have stored. Each call does so once, before all else.
    fn refresh(&self) -> Result<()> {
        Ok(())
    }

    fn size(&self) -> Result {
        Ok(self.status()?.size)
    }

    fn file_system(&self) -> Result<[u64; 15]> {
        Ok(status::file_system([0; 3], Device::Fixed))
    }

    /// Fails unless the caller has all of the `R_OK`, `W_OK` and `X_OK` in `wanted`.
    fn check(&self, wanted: u32) -> Result<()> {
        require(
            wanted & X_OK == 0 || self.status()?.mode & 0o111 != 0,
            EACCES,
        )
    }

    fn set(&self, _attribute: Attribute) -> Result<()> {
        Err(EPERM)
    }

    fn link_target(&self) -> Result<Vec<u8>> {
        Err(EINVAL)
    }

    fn child(&self, _name: &[u8]) -> Result<Option<Step>> {
        Err(ENOTDIR)
    }

    fn parent(&self) -> Result<Step> {
        Err(ENOTDIR)
    }

    /// All names but `.` and `..`.
    fn list(&self) -> Result<Vec<Entry>> {
        Err(ENOTDIR)
    }

    /// With no name, the file is one of `O_TMPFILE`.
    fn create(&self, _name: &[u8], _new: New) -> Result<Ref> {
        Err(EPERM)
    }

    fn link(&self, _name: &[u8], _node: &dyn Node) -> Result<()> {
        Err(EXDEV)
    }

    fn remove(&self, _name: &[u8], _is_directory: bool) -> Result<()> {
        Err(EPERM)
    }

    fn rename(&self, _name: &[u8], _to: (&dyn Node, &[u8]), _how: Renaming) -> Result<()> {
        Err(EXDEV)
    }

    /// Returns what Linux has open in its place.
    fn open(&self, flags: u32) -> Result<Handle> {
        Handle::placeholder(flags)
    }

    /// Reads `size` bytes, which the file had a moment ago.
    fn read(&self, _descriptor: u32, _offset: u64, _size: u64, _into: &mut Spans) -> Result {
        Err(EINVAL)
    }

    /// Writes at `offset`, or else at the end. Returns the offset after the bytes, and their number.
    fn write(&self, _offset: Option<u64>, _from: &mut Spans) -> Result<(u64, u64)> {
        Err(EINVAL)
    }

    fn resize(&self, _size: u64) -> Result<()> {
        Err(EINVAL)
    }

    /// `fallocate`.
    fn allocate(&self, _mode: u32, _bytes: Range<u64>) -> Result<()> {
        Err(ENODEV)
    }

    /// The first offset from `offset` on, which is in the file, that is in data or else in a hole.
    fn find(&self, offset: u64, data: bool) -> Result {
        if data { Ok(offset) } else { self.size() }
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// `may_write` says whether the descriptor is open for writing.
    fn map(&self, _descriptor: u32, _order: &Order, _may_write: bool) -> Result {
        Err(ENODEV)
    }

    /// `fcntl`, for a command on locks. The lock counts from the file's start.
    fn lock_range(&self, access: Access, command: u32, lock: &mut Lock) -> Result<()> {
        locks::in_linux(access.descriptor, command, lock)
    }

    /// `flock`. `kind` is one of those of `fcntl`.
    fn lock_whole(&self, access: Access, kind: u32, waits: bool) -> Result<()> {
        let operation = match kind {
            F_RDLCK => LOCK_SH,
            F_WRLCK => LOCK_EX,
            _ => LOCK_UN,
        } | if waits { 0 } else { LOCK_NB };
        forward::pass(
            __NR_flock,
            &mut [access.descriptor, operation].map(|it| Arg::Value(it.into())),
        )
        .map(drop)
    }
}

impl dyn Node {
    pub fn as_a<T: Node>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}

/// Joins a normal path and a name.
pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    let slash: &[u8] = if directory.ends_with(b"/") || name.is_empty() {
        b""
    } else {
        b"/"
    };
    [directory, slash, name].concat()
}
