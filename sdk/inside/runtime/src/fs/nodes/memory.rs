//! The files of the family's file systems in memory, and memfds.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::*;
use spin::Once;
use veil_family::{Attribute, CHUNK, Family, Id, New, Owner, Renaming, Target};
use veil_manifest::path::normalize;

use crate::descriptors::forward;
use crate::descriptors::handle::{self, Handle};
use crate::fs::locks::{self, Lock};
use crate::fs::node::{Access, Entry, Node, Ref, Step, join};
use crate::fs::opened::{self, Opened};
use crate::fs::status::{self, Device, Stat};
use crate::memory::mapping::{self, Order};
use crate::memory::source::{Held, Home, Label};
use crate::memory::spans::Spans;
use crate::memory::user;
use crate::process::credentials::{caller, reader};
use crate::sys::errno::*;
use crate::sys::layout::PAGE;
use crate::sys::sleep::Patience;
use crate::sys::{boot, family, sync, waiting};

/// The most that is copied under one hold of the family's lock.
const PIECE: u64 = 4 * CHUNK;

/// Each file system's path and root.
static ROOTS: Once<Vec<(&'static [u8], Id)>> = Once::new();

#[derive(Clone)]
pub struct Memory {
    pub id: Id,
    format: u32,
    /// What /proc shows for a memfd.
    alias: Option<Vec<u8>>,
}

pub fn set_roots(roots: Vec<(&'static [u8], Id)>) {
    ROOTS.call_once(|| roots);
}

pub fn roots() -> &'static [(&'static [u8], Id)] {
    ROOTS.get().map_or(&[], Vec::as_slice)
}

pub fn node(id: Id, mode: u32) -> Ref {
    Arc::new(Memory {
        id,
        format: mode & S_IFMT,
        alias: None,
    })
}

/// Copies bytes of the family's to a buffer that has room, which allocates nothing.
fn copy_into(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    require(
        bytes.len() <= buffer.capacity() - buffer.len(),
        ENAMETOOLONG,
    )?;
    buffer.extend(bytes);
    Ok(())
}

fn link_target(id: Id) -> Result<Vec<u8>> {
    let mut target = Vec::with_capacity(PATH_MAX as usize);
    family::with(|family| copy_into(&mut target, family.link_target(id)?)).map(|()| target)
}

pub fn memfd_create(name: u64, flags: u32) -> Result {
    const MAX_NAME: usize = 250;
    let kinds = MFD_EXEC | MFD_NOEXEC_SEAL;
    require(
        flags & !(MFD_CLOEXEC | MFD_ALLOW_SEALING | kinds) == 0 && flags & kinds != kinds,
        EINVAL,
    )?;
    let name =
        user::string(name, MAX_NAME).map_err(|it| if it == ENAMETOOLONG { EINVAL } else { it })?;
    let seals = match flags {
        _ if flags & MFD_NOEXEC_SEAL != 0 => F_SEAL_EXEC,
        _ if flags & MFD_ALLOW_SEALING != 0 => 0,
        _ => F_SEAL_SEAL,
    };
    let (can_leave, caller) = (boot::may_hand_out(), caller());
    let handle = match can_leave {
        true => {
            let flags = (flags & MFD_CLOEXEC | MFD_ALLOW_SEALING).into();
            Handle::of(handle::on_path(__NR_memfd_create, b"veil", [flags, 0])?)
        }
        false => Handle::placeholder(if flags & MFD_CLOEXEC != 0 {
            O_CLOEXEC
        } else {
            0
        })?,
    };
    sync::without_fork(|| {
        let (id, opening) = family::with(|family| {
            let id = family.make_nameless(0, seals, caller);
            if seals == F_SEAL_EXEC {
                family.set(id, Attribute::Permissions(0o666), caller)?;
            }
            Ok((
                id,
                family.open(family::member(), Target::Node(id), opened::lasting(O_RDWR))?,
            ))
        })?;
        let alias = Some([b"/memfd:", &name[..], b" (deleted)"].concat());
        let node = Arc::new(Memory {
            id,
            format: S_IFREG,
            alias,
        });
        Ok(handle.serve(Opened::new(node, opening, can_leave)))
    })
}

/// Whether Linux says that a descriptor is a memfd that can take the place of one here.
pub fn can_leave(descriptor: u32) -> bool {
    boot::may_hand_out()
        && forward::plain(__NR_fcntl, [descriptor.into(), F_GET_SEALS.into()]).is_ok()
}

impl Memory {
    /// Repeats `step`, which moves bytes under the family's lock, for up to `size` bytes or until the end.
    fn in_pieces(
        size: u64,
        spans: &mut Spans,
        fills_spans: bool,
        mut step: impl FnMut(&mut Family, u64, u64, &mut Spans) -> Result,
    ) -> Result {
        let mut done = 0;
        while done < size {
            match family::with(|family| step(family, done, PIECE.min(size - done), spans)) {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(EFAULT) if spans.touch(fills_spans).is_ok() => {}
                Err(error) => return unless_moved(done, error),
            }
        }
        Ok(done)
    }

    fn lock(&self, owner: Owner, asked: &Lock) -> veil_family::Lock {
        veil_family::Lock {
            owner,
            process: if let Owner::Member(_) = owner {
                reader().process
            } else {
                u32::MAX
            },
            start: asked.start as u64,
            end: if asked.size == 0 {
                u64::MAX
            } else {
                asked.start as u64 + asked.size as u64
            },
            is_exclusive: asked.is(F_WRLCK),
        }
    }

    fn set_lock(&self, owner: Owner, asked: &Lock, waits: bool) -> Result<()> {
        let lock = self.lock(owner, asked);
        let taken = waiting::until(self.id, Patience::UNTIL_SIGNAL, |family| {
            match asked.is(F_UNLCK) {
                true => family.unlock(self.id, &lock).map(Some),
                false if family.lock(self.id, lock)? => Ok(Some(())),
                false => require(waits, EAGAIN).map(|()| None),
            }
        });
        taken.map_err(|error| if error == EINTR { INTERRUPTED } else { error })
    }
}

impl Node for Memory {
    fn format(&self) -> u32 {
        self.format
    }

    fn status(&self) -> Result<Stat> {
        let it = family::with(|family| family.status(self.id))?;
        let mut status = Stat::new(Device::Memory(it.volume), self.id, it.mode, it.size);
        (status.links, status.owner) = (it.links.into(), it.owner);
        (status.times, status.blocks) = (it.times.map(status::timespec), it.pages * (PAGE / 512));
        Ok(status)
    }

    fn path(&self) -> Result<Vec<u8>> {
        if let Some(alias) = &self.alias {
            return Ok(alias.clone());
        }
        // It is built from the last name up, and so backwards.
        let mut reversed = Vec::with_capacity(PATH_MAX as usize);
        let root = family::with(|family| {
            let mut node = self.id;
            loop {
                let (parent, name, is_there) = family.place(node)?;
                require(is_there, ENOENT)?;
                if parent == node {
                    return Ok(node);
                }
                let start = reversed.len();
                copy_into(&mut reversed, name)?;
                reversed[start..].reverse();
                copy_into(&mut reversed, b"/")?;
                node = parent;
            }
        })?;
        reversed.pop();
        reversed.reverse();
        Ok(join(
            roots().iter().find(|it| it.1 == root).ok_or(ENOENT)?.0,
            &reversed,
        ))
    }

    fn target(&self) -> Target {
        Target::Node(self.id)
    }

    fn file_system(&self) -> Result<[u64; 15]> {
        let (room, volume) =
            family::with(|it| Ok((it.room(self.id)?, it.status(self.id)?.volume)))?;
        Ok(status::file_system(
            if volume == 0 { [0; 3] } else { room },
            Device::Memory(volume),
        ))
    }

    fn check(&self, wanted: u32) -> Result<()> {
        let status = family::with(|family| family.status(self.id))?;
        reader().check(status.mode, status.owner, wanted)
    }

    fn set(&self, attribute: Attribute) -> Result<()> {
        let caller = caller();
        family::with(|family| family.set(self.id, attribute, caller))
    }

    fn link_target(&self) -> Result<Vec<u8>> {
        link_target(self.id)
    }

    fn child(&self, name: &[u8]) -> Result<Option<Step>> {
        let child = family::with(|family| family.child(self.id, name, reader()))?;
        let step = |(id, mode)| match mode & S_IFMT {
            0 => link_target(id).map(Step::Mount),
            _ => Ok(Step::Node(node(id, mode))),
        };
        child.map(step).transpose()
    }

    fn parent(&self) -> Result<Step> {
        require(self.format == S_IFDIR, ENOTDIR)?;
        Ok(match family::with(|family| Ok(family.place(self.id)?.0))? {
            parent if parent == self.id => Step::Path(normalize(&self.path()?, b"..")),
            parent => Step::Node(node(parent, S_IFDIR)),
        })
    }

    fn list(&self) -> Result<Vec<Entry>> {
        require(self.format == S_IFDIR, ENOTDIR)?;
        let mut entries = Vec::<Entry>::new();
        loop {
            let (last, mut name) = (
                entries.last().map_or(&[][..], |it| &it.name),
                [0; NAME_MAX as usize],
            );
            let Some((size, number, mode)) = family::with(|family| {
                let (next, number, mode) = family.next_entry(self.id, last)?;
                name[..next.len()].copy_from_slice(next);
                Some((next.len(), number, mode))
            }) else {
                return Ok(entries);
            };
            entries.push(Entry {
                name: name[..size].into(),
                number,
                format: mode & S_IFMT,
            });
        }
    }

    fn create(&self, name: &[u8], new: New) -> Result<Ref> {
        let caller = caller();
        let (id, mode) = family::with(|family| {
            let id = family.create(self.id, name, new, caller)?;
            Ok((id, family.status(id)?.mode))
        })?;
        Ok(node(id, mode))
    }

    fn link(&self, name: &[u8], node: &dyn Node) -> Result<()> {
        let (node, caller) = (node.as_a::<Self>().ok_or(EXDEV)?, caller());
        family::with(|family| family.link(node.id, self.id, name, caller))
    }

    fn remove(&self, name: &[u8], is_directory: bool) -> Result<()> {
        let caller = caller();
        family::with(|family| family.remove(self.id, name, is_directory, caller))
    }

    fn rename(&self, name: &[u8], (to, new): (&dyn Node, &[u8]), how: Renaming) -> Result<()> {
        let (to, caller) = (to.as_a::<Self>().ok_or(EXDEV)?, caller());
        family::with(|family| family.rename([(self.id, name), (to.id, new)], how, caller))
    }

    fn read(&self, _: u32, offset: u64, size: u64, into: &mut Spans) -> Result {
        Self::in_pieces(size, into, true, |family, done, size, into| {
            family.read(
                self.id,
                offset + done,
                size,
                |address, size| match address {
                    Some(address) => into.scatter_from(address, size),
                    None => into.fill(size, |_| {}),
                },
            )
        })
    }

    fn write(&self, offset: Option<u64>, from: &mut Spans) -> Result<(u64, u64)> {
        let (now, mut end) = (caller().now, 0);
        let count = Self::in_pieces(from.left(), from, false, |family, done, size, from| {
            let copy = |address, size| from.gather_to_family(address, size);
            let (start, count) =
                family.write(self.id, offset.map(|it| it + done), size, now, copy)?;
            end = start + count;
            Ok(count)
        })?;
        Ok((end, count))
    }

    fn resize(&self, size: u64) -> Result<()> {
        let now = caller().now;
        let old = family::with(|family| {
            let old = family.status(self.id)?;
            family.resize(self.id, size, now).map(|()| old)
        })?;
        if old.mappings > 0 && size < old.size {
            mapping::forget_pages(Home::Node(self.id), size);
        }
        Ok(())
    }

    fn allocate(&self, mode: u32, bytes: Range<u64>) -> Result<()> {
        if mode == FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE {
            return family::with(|family| family.punch_hole(self.id, bytes));
        }
        require(mode & !FALLOC_FL_KEEP_SIZE == 0, EOPNOTSUPP)?;
        let now = caller().now;
        family::with(|family| {
            family.reserve(self.id, bytes.clone())?;
            if mode == 0 && family.status(self.id)?.size < bytes.end {
                family.resize(self.id, bytes.end, now)?;
            }
            Ok(())
        })
    }

    fn find(&self, offset: u64, data: bool) -> Result {
        family::with(|family| family.find(self.id, offset, data))?.ok_or(ENXIO)
    }

    fn map(&self, _: u32, order: &Order, may_write: bool) -> Result {
        require(self.format == S_IFREG, ENODEV)?;
        let status = family::with(|family| family.status(self.id))?;
        let is_sealed = status.seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE) != 0;
        require(
            !is_sealed || !may_write || !order.is_shared || !order.writes(),
            EPERM,
        )?;
        let may_write = may_write && !is_sealed;
        let label = Label {
            device: Device::Memory(status.volume).number(),
            number: self.id,
            path: self.path().unwrap_or_default(),
        };
        order.map(
            Arc::new(Held::new(may_write && order.is_shared, label, |_| {
                Ok(self.id)
            })?),
            may_write,
        )
    }

    fn lock_range(&self, access: Access, command: u32, lock: &mut Lock) -> Result<()> {
        let owner = match locks::is_by_opening(command) {
            true => Owner::Opening(access.opening),
            false => Owner::Member(family::member()),
        };
        if !locks::is_query(command) {
            return self.set_lock(owner, lock, matches!(command, F_SETLKW | F_OFD_SETLKW));
        }
        let wanted = self.lock(owner, lock);
        *lock = Lock::new(F_UNLCK, 0, 0);
        if let Some(it) = family::with(|family| family.obstacle(self.id, &wanted))? {
            let size = if it.end == u64::MAX {
                0
            } else {
                it.end - it.start
            };
            *lock = Lock::new(
                if it.is_exclusive { F_WRLCK } else { F_RDLCK },
                it.start as i64,
                size as i64,
            );
            lock.process = it.process;
        }
        Ok(())
    }

    fn lock_whole(&self, access: Access, kind: u32, waits: bool) -> Result<()> {
        self.set_lock(Owner::Whole(access.opening), &Lock::new(kind, 0, 0), waits)
    }
}
