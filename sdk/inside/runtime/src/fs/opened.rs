//! An open node. The family keeps its offset and flags, so Linux has no say in them.

use alloc::vec::Vec;

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIONBIO, FIONREAD};
use veil_calls::Call;
use veil_family::{Id, Opening, Target};
use zerocopy::IntoBytes;

use crate::descriptors::file::File;
use crate::descriptors::forward;
use crate::descriptors::handle::Handle;
use crate::fs::action::Action;
use crate::fs::locks::{self, Lock};
use crate::fs::node::{Access, Entry, Node, Ref, Step};
use crate::fs::transfer::{RWF_NOAPPEND, Transfer};
use crate::memory::mapping::Order;
use crate::memory::user::View;
use crate::sys::errno::*;
use crate::sys::family;
use crate::sys::sync::Mutex;

pub struct Opened {
    pub node: Ref,
    opening: Id,
    /// It is a memfd whose descriptor in Linux is one too, and can take its place.
    pub can_leave: bool,
    /// A directory's names as they were when its listing began.
    listing: Mutex<Vec<Entry>>,
}

/// The flags of `open` that `F_GETFL` returns.
pub fn lasting(flags: u32) -> u32 {
    match flags & O_PATH {
        0 => flags & !(O_CREAT | O_EXCL | O_NOCTTY | O_TRUNC | O_CLOEXEC) | O_LARGEFILE,
        _ => flags & (O_PATH | O_DIRECTORY | O_NOFOLLOW),
    }
}

/// Gives the program the descriptor that `open` returns, as one of `node`. The family holds the node
/// meanwhile, so that no other process can free it.
pub fn serve(node: Ref, flags: u32, open: impl FnOnce(&dyn Node) -> Result<Handle>) -> Result {
    let target = node.target();
    let opening = family::with(|family| family.open(family::member(), target, lasting(flags)))?;
    let opened = Opened::new(node, opening, false);
    Ok(open(&*opened.node)
        .inspect_err(|_| opened.closed(true))?
        .serve(opened))
}

pub fn open(node: Ref, flags: u32) -> Result {
    serve(node, flags, |node| node.open(flags))
}

impl File for Opened {
    fn answer(&self, call: &Call, view: View) -> Result {
        if self.has_left() {
            return forward::to_linux(call, view);
        }
        let (number, [descriptor, a, b, c, ..]) = (call.number as u32, call.args);
        let (descriptor, flags) = (descriptor as u32, self.with(|it| it.flags)?);
        if flags & O_PATH != 0
            && !matches!(
                (number, a as u32),
                (__NR_fstat | __NR_fstatfs, _) | (__NR_fcntl, F_GETFL)
            )
        {
            return Err(EBADF);
        }
        if let Some(transfer) = Transfer::of(call, view) {
            return self.transfer(descriptor, transfer?, flags);
        }
        let (access, is_writable) = (
            Access {
                descriptor,
                opening: self.opening,
            },
            may_write(flags),
        );
        match number {
            __NR_lseek => self.seek(a as i64, b as u32),
            __NR_getdents | __NR_getdents64 => {
                self.list(view, a, b as u32, number == __NR_getdents)
            }
            __NR_fsync | __NR_fdatasync | __NR_syncfs | __NR_sync_file_range => {
                self.node.sync().map(|()| 0)
            }
            __NR_fallocate => {
                require(b as i64 >= 0 && c as i64 > 0, EINVAL)?;
                require(is_writable, EBADF)?;
                require((b + c) as i64 >= 0, EFBIG)?;
                self.node.allocate(a as u32, b..b + c).map(|()| 0)
            }
            __NR_ftruncate if !is_writable => Err(EINVAL),
            __NR_fadvise64 => {
                require(c as u32 <= POSIX_FADV_NOREUSE && b as i64 >= 0, EINVAL).map(|()| 0)
            }
            __NR_readahead => Ok(0),
            __NR_flock => {
                let kind = match a as u32 & !LOCK_NB {
                    LOCK_SH => F_RDLCK,
                    LOCK_EX => F_WRLCK,
                    LOCK_UN => F_UNLCK,
                    _ => return Err(EINVAL),
                };
                self.node
                    .lock_whole(access, kind, a as u32 & LOCK_NB == 0)
                    .map(|()| 0)
            }
            __NR_fcntl => self.control(access, flags, call, view),
            __NR_ioctl if a as u32 == FIONBIO => {
                let blocks = view.get::<u32>(b)? == 0;
                self.set_flags(O_NONBLOCK, if blocks { 0 } else { O_NONBLOCK })
            }
            __NR_ioctl if a as u32 == FIONREAD && self.node.format() == S_IFREG => {
                let left = self.size()?.wrapping_sub(self.with(|it| it.offset)?);
                view.put(b, &(left as u32)).map(|()| 0)
            }
            // Those of the random devices are about Linux's own pool.
            __NR_ioctl if self.node.format() == S_IFCHR && (a >> 8) as u8 == b'R' => {
                forward::to_linux(call, view)
            }
            __NR_ioctl => Err(ENOTTY),
            __NR_connect..=__NR_getsockopt | __NR_accept4 | __NR_sendmmsg | __NR_recvmmsg => {
                Err(ENOTSOCK)
            }
            _ => {
                let (action, _) = Action::of(call, 1).ok_or(EINVAL)?;
                self.node.refresh()?;
                action.on(&*self.node, view)
            }
        }
    }

    fn map(&self, descriptor: u32, order: &Order) -> Result {
        let flags = self.with(|it| it.flags)?;
        require(flags & O_PATH == 0, EBADF)?;
        require(may_read(flags), EACCES)?;
        self.node.refresh()?;
        self.node.map(descriptor, order, may_write(flags))
    }

    fn opening(&self) -> Option<Id> {
        (!self.has_left()).then_some(self.opening)
    }

    fn closed(&self, was_last: bool) {
        family::with(|family| {
            family.unlock_for_close(family::member(), self.opening);
            if was_last {
                family.close(family::member(), self.opening);
            }
        });
    }
}

fn may_read(flags: u32) -> bool {
    matches!(flags & O_ACCMODE, O_RDONLY | O_RDWR)
}

fn may_write(flags: u32) -> bool {
    matches!(flags & O_ACCMODE, O_WRONLY | O_RDWR)
}

impl Opened {
    /// Takes over a hold that this process has on `opening`.
    pub fn new(node: Ref, opening: Id, can_leave: bool) -> Self {
        let listing = Mutex::default();
        Self {
            node,
            opening,
            can_leave,
            listing,
        }
    }

    pub fn with<T: Copy>(&self, action: impl FnOnce(&mut Opening) -> T) -> Result<T> {
        family::with(|family| family.opening(self.opening).map(action))
    }

    /// Whether it has been handed out, and so is Linux's.
    fn has_left(&self) -> bool {
        self.can_leave
            && matches!(self.node.target(), Target::Node(node)
                if family::with(|family| family.status(node).is_ok_and(|it| it.is_handed_out)))
    }

    fn size(&self) -> Result {
        self.node.refresh()?;
        self.node.size()
    }

    fn set_flags(&self, changed: u32, flags: u32) -> Result {
        self.with(|it| it.flags = it.flags & !changed | flags & changed)
            .map(|()| 0)
    }

    /// Has `action` move bytes at the file's offset, of which it gets as many as `count` says. They are
    /// claimed first, so that no other process gets the same.
    fn at_offset(
        &self,
        count: impl Fn(u64) -> u64,
        action: impl FnOnce(u64, u64) -> Result,
    ) -> Result {
        let (offset, claimed) = self.with(|it| {
            let (offset, claimed) = (it.offset, count(it.offset));
            it.offset = offset.saturating_add(claimed);
            (offset, claimed)
        })?;
        let result = action(offset, claimed);
        if let unused @ 1.. = claimed - result.unwrap_or(0) {
            let _ = self.with(|it| it.offset = it.offset.saturating_sub(unused));
        }
        result
    }

    fn transfer(&self, descriptor: u32, transfer: Transfer, flags: u32) -> Result {
        let Transfer {
            writes,
            mut spans,
            offset,
            flags: more,
        } = transfer;
        require(
            if writes {
                may_write(flags)
            } else {
                may_read(flags)
            },
            EBADF,
        )?;
        let (node, wanted) = (&self.node, spans.left());
        match (node.format(), writes) {
            (S_IFDIR, _) => return Err(EISDIR),
            _ if wanted == 0 => return Ok(0),
            (S_IFREG, _) => {}
            (_, false) => return node.read(descriptor, 0, wanted, &mut spans),
            (_, true) => return node.write(None, &mut spans).map(|it| it.1),
        }
        if !writes {
            let size = self.size()?;
            let count = |offset| wanted.min(size.saturating_sub(offset));
            let mut read = |offset, count| {
                if count == 0 {
                    Ok(0)
                } else {
                    node.read(descriptor, offset, count, &mut spans)
                }
            };
            return match offset {
                Some(offset) => read(offset, count(offset)),
                None => self.at_offset(count, read),
            };
        }
        let count = match offset {
            _ if more & RWF_APPEND != 0 || flags & O_APPEND != 0 && more & RWF_NOAPPEND == 0 => {
                let (end, count) = node.write(None, &mut spans)?;
                if offset.is_none() {
                    let _ = self.with(|it| it.offset = end);
                }
                count
            }
            Some(_) => node.write(offset, &mut spans)?.1,
            None => self.at_offset(
                |_| wanted,
                |offset, _| Ok(node.write(Some(offset), &mut spans)?.1),
            )?,
        };
        if flags & O_DSYNC != 0 || more & (RWF_DSYNC | RWF_SYNC) != 0 {
            node.sync()?;
        }
        Ok(count)
    }

    fn origin(&self, whence: u32) -> Result {
        match whence {
            SEEK_SET => Ok(0),
            SEEK_CUR => self.with(|it| it.offset),
            SEEK_END => self.size(),
            _ => Err(EINVAL),
        }
    }

    fn seek(&self, distance: i64, whence: u32) -> Result {
        let offset = match (self.node.format(), whence) {
            (S_IFCHR, _) => return Ok(0),
            (S_IFIFO, _) => return Err(ESPIPE),
            (_, SEEK_CUR) if distance == 0 => return self.origin(whence),
            (_, SEEK_DATA | SEEK_HOLE) if distance as u64 >= self.size()? => return Err(ENXIO),
            (_, SEEK_DATA | SEEK_HOLE) => self.node.find(distance as u64, whence == SEEK_DATA)?,
            _ => {
                let offset = (self.origin(whence)? as i64).checked_add(distance);
                offset.filter(|it| *it >= 0).ok_or(EINVAL)? as u64
            }
        };
        self.with(|it| it.offset = offset).map(|()| offset)
    }

    fn control(&self, access: Access, flags: u32, call: &Call, view: View) -> Result {
        let (command, argument) = (call.args[1] as u32, call.args[2]);
        match (command, self.node.target()) {
            (F_GETFL, _) => Ok(flags.into()),
            (F_SETFL, _) => self.set_flags(
                O_APPEND | O_NONBLOCK | O_DIRECT | O_NOATIME,
                argument as u32,
            ),
            (F_GET_SEALS, Target::Node(node)) => {
                family::with(|it| Ok(it.status(node)?.seals.into()))
            }
            (F_ADD_SEALS, Target::Node(node)) => {
                require(may_write(flags), EPERM)?;
                family::with(|it| it.add_seals(node, argument as u32)).map(|()| 0)
            }
            (F_GETLK..=F_SETLKW | F_OFD_GETLK..=F_OFD_SETLKW, _) => {
                let mut asked: Lock = view.get(argument)?;
                let mut lock = asked.absolute(self.origin(asked.whence.into())?)?;
                require(asked.process == 0 || !locks::is_by_opening(command), EINVAL)?;
                let is_allowed = if lock.is(F_WRLCK) {
                    may_write(flags)
                } else {
                    lock.is(F_UNLCK) || may_read(flags)
                };
                require(is_allowed || locks::is_query(command), EBADF)?;
                self.node.lock_range(access, command, &mut lock)?;
                if locks::is_query(command) {
                    asked.kind = lock.kind;
                    view.put(argument, if lock.is(F_UNLCK) { &asked } else { &lock })?;
                }
                Ok(0)
            }
            (F_GET_SEALS | F_ADD_SEALS, _) => Err(EINVAL),
            _ => forward::to_linux(call, view),
        }
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        self.node.refresh()?;
        let (names, own) = (self.node.list()?, self.node.status()?.number);
        let above = match self.node.parent() {
            Ok(Step::Node(parent)) => parent.status()?.number,
            _ => own,
        };
        let dots = [(".", own), ("..", above)];
        let dots = dots.map(|(name, number)| Entry {
            name: name.into(),
            number,
            format: S_IFDIR,
        });
        Ok(dots.into_iter().chain(names).collect())
    }

    /// The older `getdents` has each entry's type after its name.
    fn list(&self, view: View, address: u64, room: u32, is_older: bool) -> Result {
        let mut next = self.with(|it| it.offset)?;
        // Listing can wait for the directory's owner, so it happens before the lock is taken.
        let is_stale = next == 0 || self.listing.lock().is_empty();
        let fresh = is_stale.then(|| self.entries()).transpose()?;
        let mut listing = self.listing.lock();
        if let Some(fresh) = fresh {
            *listing = fresh;
        }
        let mut bytes = Vec::new();
        for entry in listing.iter().skip(next as usize) {
            let size = (19 + entry.name.len() + 1).next_multiple_of(8);
            let (end, kind) = (bytes.len() + size, (entry.format >> 12) as u8);
            if end > room as usize {
                require(!bytes.is_empty(), EINVAL)?;
                break;
            }
            next += 1;
            bytes.extend([entry.number, next].as_bytes());
            bytes.extend((size as u16).to_le_bytes());
            bytes.extend((!is_older).then_some(kind));
            bytes.extend(&entry.name);
            bytes.resize(end - 1, 0);
            bytes.push(if is_older { kind } else { 0 });
        }
        drop(listing);
        view.write(address, &bytes)?;
        self.with(|it| it.offset = next)
            .map(|()| bytes.len() as u64)
    }
}
