//! The files, directories and links in a protected directory.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::*;
use veil_family::{Attribute, New, Renaming, Target};
use veil_files::{Change, MAX_WRITE, NodeId, Part, ROOT, Status, Storage};
use veil_manifest::path::normalize;
use zerocopy::IntoBytes;

use crate::descriptors::forward;
use crate::descriptors::handle::{self, Handle};
use crate::fs::locks::Lock;
use crate::fs::node::{Access, Entry, Node, PROTECTED, Ref, Step, join};
use crate::fs::nodes::protected::directory::Stored;
use crate::fs::nodes::protected::{locks, mirror};
use crate::fs::status::{Device, Stat, timespec};
use crate::memory::mapping::Order;
use crate::memory::source::Label;
use crate::memory::spans::Spans;
use crate::memory::user::Arg;
use crate::process::credentials;
use crate::sys::clock;
use crate::sys::errno::*;

pub struct Protected {
    stored: Stored,
    format: u32,
}

/// The last word of its target has the directory's index and the node's format.
pub fn node(index: usize, node: NodeId, mode: u32) -> Ref {
    Arc::new(Protected {
        stored: Stored { index, node },
        format: mode & S_IFMT,
    })
}

pub fn from_target(node: NodeId, word: u64) -> Ref {
    self::node((word >> 32) as usize, node, word as u32)
}

pub fn root(index: usize) -> Ref {
    node(index, ROOT, S_IFDIR)
}

impl Protected {
    fn known(&self) -> Result<Status> {
        self.stored
            .with(|volume, _| volume.known_status(self.stored.node))
    }

    fn sibling(&self, status: Status) -> Ref {
        node(self.stored.index, status.node, status.mode)
    }

    /// The other node, if it is in the same protected directory.
    fn kin(&self, other: &dyn Node) -> Result<Stored> {
        let other = other.as_a::<Self>().map(|it| it.stored);
        other
            .filter(|it| it.index == self.stored.index)
            .ok_or(EXDEV)
    }
}

impl Node for Protected {
    fn format(&self) -> u32 {
        self.format
    }

    /// Whoever runs the program owns all files.
    fn status(&self) -> Result<Stat> {
        let (it, caller) = (self.known()?, credentials::reader());
        let mut status = Stat::new(
            Device::Protected(self.stored.index),
            it.node,
            it.mode,
            it.size,
        );
        (status.times, status.links) = ([timespec(it.modified); 3], it.links.into());
        status.owner = [caller.user, caller.group];
        Ok(status)
    }

    fn path(&self) -> Result<Vec<u8>> {
        let path = self
            .stored
            .with(|volume, _| volume.path_of(self.stored.node))?;
        Ok(join(self.stored.described().path.as_bytes(), &path))
    }

    fn target(&self) -> Target {
        Target::Other([
            PROTECTED,
            self.stored.node,
            (self.stored.index as u64) << 32 | u64::from(self.format),
        ])
    }

    fn refresh(&self) -> Result<()> {
        self.stored.with(|volume, folder| volume.refresh(folder))
    }

    fn file_system(&self) -> Result<[u64; 15]> {
        let (path, mut words) = (
            handle::terminated(self.stored.described().path.as_bytes()),
            [0_u64; 15],
        );
        forward::own(
            __NR_statfs,
            &mut [Arg::In(&path), Arg::Out(words.as_mut_bytes())],
        )
        .map(|_| words)
    }

    fn set(&self, attribute: Attribute) -> Result<()> {
        let (stored, node) = (self.stored, self.stored.node);
        match attribute {
            Attribute::Permissions(mode) => stored.change(Change::SetPermissions(node, mode)),
            Attribute::Touched => stored.change(Change::Touch(node)),
            Attribute::Times([_, Some(time)]) => {
                stored.change_with(node, Change::Touch(node), time)
            }
            Attribute::Times(_) | Attribute::Owner(_) => self.known(),
        }
        .map(drop)
    }

    fn link_target(&self) -> Result<Vec<u8>> {
        self.stored
            .with(|volume, _| volume.link_target(self.stored.node).map(Vec::from))
    }

    fn child(&self, name: &[u8]) -> Result<Option<Step>> {
        match self
            .stored
            .with(|volume, _| volume.child(self.stored.node, name))
        {
            Err(ENOENT) => Ok(None),
            found => Ok(Some(Step::Node(self.sibling(found?)))),
        }
    }

    fn parent(&self) -> Result<Step> {
        if self.stored.node == ROOT {
            return Ok(Step::Path(normalize(
                self.stored.described().path.as_bytes(),
                b"..",
            )));
        }
        let parent = self
            .stored
            .with(|volume, _| volume.parent(self.stored.node))?;
        Ok(Step::Node(node(self.stored.index, parent, S_IFDIR)))
    }

    fn list(&self) -> Result<Vec<Entry>> {
        let listed = self
            .stored
            .with(|volume, _| volume.known_list(self.stored.node))?
            .into_iter();
        Ok(listed
            .map(|(name, it)| Entry {
                name,
                number: it.node,
                format: it.mode & S_IFMT,
            })
            .collect())
    }

    fn create(&self, name: &[u8], new: New) -> Result<Ref> {
        let change = match new {
            _ if name.is_empty() => return Err(EOPNOTSUPP),
            New::File(mode) => Change::Create(name, S_IFREG | mode),
            New::Directory(mode) => Change::Create(name, S_IFDIR | mode),
            New::SymbolicLink(target) => Change::Symlink(name, target),
            New::MountPoint(_) => return Err(EPERM),
        };
        Ok(self.sibling(self.stored.change(change)?))
    }

    fn link(&self, name: &[u8], node: &dyn Node) -> Result<()> {
        self.kin(node)?
            .change_with(self.stored.node, Change::Link(b"", name), clock::date())
            .map(drop)
    }

    fn remove(&self, name: &[u8], is_directory: bool) -> Result<()> {
        if !is_directory {
            return self.stored.change(Change::RemoveFile(name)).map(drop);
        }
        let removed = self.stored.change(Change::RemoveDirectory(name))?;
        let _ = self.stored.folder().remove(Part::Handle(removed.node));
        Ok(())
    }

    fn rename(&self, name: &[u8], (to, new): (&dyn Node, &[u8]), how: Renaming) -> Result<()> {
        let change = match how {
            Renaming::Replace => Change::Rename(name, new),
            Renaming::KeepExisting => Change::RenameWithoutReplacing(name, new),
            Renaming::Exchange => Change::Exchange(name, new),
        };
        self.stored
            .change_with(self.kin(to)?.node, change, clock::date())
            .map(drop)
    }

    fn open(&self, flags: u32) -> Result<Handle> {
        self.stored
            .folder()
            .open_handle(self.stored.node, flags)
            .map_err(opaque)
    }

    fn read(&self, _: u32, offset: u64, size: u64, into: &mut Spans) -> Result {
        let (mut piece, mut done) = (vec![0; MAX_WRITE.min(size as usize)], 0);
        while done < size {
            let piece = &mut piece[..MAX_WRITE.min((size - done) as usize)];
            let count = match self.stored.read(offset + done, piece) {
                Ok(count) => count,
                Err(error) => return unless_moved(done, error),
            };
            let copied = into.scatter(&piece[..count]);
            done += copied as u64;
            match copied {
                _ if copied < count => return unless_moved(done, EFAULT),
                _ if count < piece.len() => break,
                _ => {}
            }
        }
        Ok(done)
    }

    fn write(&self, offset: Option<u64>, from: &mut Spans) -> Result<(u64, u64)> {
        let (mut piece, mut end, mut done) = (vec![0; MAX_WRITE.min(from.left() as usize)], 0, 0);
        while from.left() > 0 {
            let count = from.gather(&mut piece);
            let written = require(count > 0, EFAULT).and_then(|()| {
                self.stored
                    .write(offset.map(|it| it + done), &piece[..count])
            });
            match written {
                Ok(next) => (end, done) = (next, done + count as u64),
                Err(error) => return unless_moved(done, error).map(|done| (end, done)),
            }
        }
        Ok((end, done))
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.stored.resize(Change::Resize(self.stored.node, size))
    }

    fn allocate(&self, mode: u32, bytes: Range<u64>) -> Result<()> {
        require(mode & !FALLOC_FL_KEEP_SIZE == 0, EOPNOTSUPP)?;
        let size = if mode == 0 { bytes.end } else { 0 };
        self.stored.resize(Change::Grow(self.stored.node, size))
    }

    fn sync(&self) -> Result<()> {
        self.stored.store_all()?;
        self.stored.with(|volume, folder| volume.sync(folder))
    }

    fn map(&self, descriptor: u32, order: &Order, may_write: bool) -> Result {
        require(self.format == S_IFREG, ENODEV)?;
        let label = Label {
            device: Device::Protected(self.stored.index).number(),
            number: self.stored.node,
            path: self.path().unwrap_or_default(),
        };
        mirror::map(self.stored, descriptor, label, order, may_write)
    }

    fn lock_range(&self, access: Access, command: u32, lock: &mut Lock) -> Result<()> {
        locks::lock_range(access.descriptor, command, lock)
    }

    fn lock_whole(&self, access: Access, kind: u32, waits: bool) -> Result<()> {
        locks::lock_whole(access.descriptor, kind, waits)
    }
}
