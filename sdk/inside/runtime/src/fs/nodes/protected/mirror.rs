//! Mappings of protected files.
//!
//! While a family shares a mapping of a file, a file in its memory *mirrors* the chunks that have been
//! touched. Reads and writes go through that too. A page is stored when its hash has changed.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use veil_family::{CHUNK, Family, Id, Target};
use veil_files::{Change, Status};
use veil_manifest::tree::leaf;

use crate::descriptors::report;
use crate::fs::nodes::protected::directory::Stored;
use crate::fs::nodes::protected::locks;
use crate::memory::arena::FileView;
use crate::memory::mapping::{self, Order};
use crate::memory::paging;
use crate::memory::source::{Held, Home, Label, Source};
use crate::sys::errno::{EBADF, EBUSY, EIO, Result, opaque, require};
use crate::sys::layout::PAGE;
use crate::sys::sleep::Patience;
use crate::sys::{family, sync, waiting};

const PAGES: usize = (CHUNK / PAGE) as usize;
const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Before the first fork.
pub fn start() {
    locks::pick_own_byte();
}

struct Pin {
    node: Id,
    opening: Id,
}

impl Drop for Pin {
    fn drop(&mut self) {
        family::with(|family| family.close(family::member(), self.opening));
    }
}

impl Stored {
    fn key(self) -> [u64; 2] {
        [self.index as u64 + 1, self.node]
    }

    /// Keeps the mirror, if there is one, from being freed.
    fn pin(self) -> Option<Pin> {
        let (node, opening) = family::with(|family| {
            let node = family.mirror(self.key())?;
            Some((
                node,
                family.open(family::member(), Target::Node(node), 0).ok()?,
            ))
        })?;
        Some(Pin { node, opening })
    }

    /// Runs `action` on the mirror, if there is one, while no other thread stores, loads or writes it.
    fn exclusively<T>(self, action: impl FnOnce(Option<Id>) -> Result<T>) -> Result<T> {
        sync::without_fork(|| {
            while let Some(Pin { node, .. }) = &self.pin() {
                let is_kept = waiting::until(*node, Patience::ENDLESS, |family| {
                    match family.mirror(self.key()) {
                        current if current != Some(*node) => Ok(Some(false)),
                        _ => Ok(family.keep(family::member(), *node)?.then_some(true)),
                    }
                })?;
                if is_kept {
                    let result = action(Some(*node));
                    family::with(|family| family.stop_keeping(*node));
                    return result;
                }
            }
            action(None)
        })
    }

    /// Reads the file as the family sees it, and returns less only at its end.
    pub fn read(self, offset: u64, into: &mut [u8]) -> Result<usize> {
        // First, since what a mirror has stored before it goes must be in the bytes below.
        let mirror = self.pin();
        let count = self.with(|volume, folder| {
            if mirror.is_some() {
                volume.refresh(folder)?;
            }
            volume.read_known(folder, self.node, offset, into)
        })?;
        if let Some(Pin { node, .. }) = mirror {
            for number in chunks(node, offset..offset + count as u64) {
                let start = offset.max(number * CHUNK);
                let end = (offset + count as u64).min((number + 1) * CHUNK);
                paging::read_node(
                    node,
                    start,
                    &mut into[(start - offset) as usize..(end - offset) as usize],
                )?;
            }
        }
        Ok(count)
    }

    /// Makes a change to the file's bytes, and has `show` repeat it in the mirror.
    fn change_both(
        self,
        change: Change,
        show: impl Fn(&mut Family, Id, &Status) -> Result<()>,
    ) -> Result<Status> {
        let show = |mirror: Option<Id>, status: &Status| {
            mirror.map_or(Ok(()), |node| {
                family::with(|family| show(family, node, status))
            })
        };
        let (status, had_mirror) = self.exclusively(|mirror| {
            let status = self.change(change)?;
            show(mirror, &status).map(|()| (status, mirror.is_some()))
        })?;
        // A mirror that has been made meanwhile can have the old bytes.
        if !had_mirror {
            self.exclusively(|mirror| show(mirror, &status))?;
        }
        Ok(status)
    }

    /// Writes at `offset`, or else at the end. Returns the offset after the bytes.
    pub fn write(self, offset: Option<u64>, bytes: &[u8]) -> Result {
        let start = |status: &Status| offset.unwrap_or_else(|| status.size - bytes.len() as u64);
        let change = offset.map_or(Change::Append(self.node, bytes), |it| {
            Change::Write(self.node, it, bytes)
        });
        let status = self.change_both(change, |family, node, status| {
            family.patch(node, start(status), bytes)
        })?;
        Ok(start(&status) + bytes.len() as u64)
    }

    /// `change` is one that sets the size.
    pub fn resize(self, change: Change) -> Result<()> {
        let status = self.change_both(change, |family, node, status| {
            family.resize(node, status.size, 0)
        })?;
        if let Some(pin) = self.pin() {
            mapping::forget_pages(Home::Mirror(pin.node), status.size);
        }
        Ok(())
    }

    /// Stores the changed pages among these bytes. A mirror that nobody maps is then dropped.
    pub fn store(self, bytes: Range<u64>) -> Result<()> {
        self.exclusively(|mirror| {
            let Some(node) = mirror else {
                return Ok(());
            };
            let state = || {
                family::with(|family| Ok((family.status(node)?.mappings, family.version(node)?)))
            };
            let (before, mut block): (Result<_>, _) = (state(), vec![0; CHUNK as usize]);
            for number in chunks(node, bytes.clone()) {
                let size = paging::read_node(node, number * CHUNK, &mut block)?;
                self.store_chunk(node, number, &block[..size])?;
            }
            family::with(|family| match before {
                Ok((0, version)) if bytes == EVERYTHING && family.version(node) == Ok(version) => {
                    family.drop_mirror(self.key())
                }
                _ => Ok(()),
            })
        })
    }

    pub fn store_all(self) -> Result<()> {
        self.store(EVERYTHING)
    }

    fn store_chunk(self, node: Id, number: u64, block: &[u8]) -> Result<()> {
        let (first, hashes) = (number * PAGES as u64, hashes(block));
        let stored: [_; PAGES] =
            family::with(|it| core::array::from_fn(|page| it.leaf(node, first + page as u64)));
        let pages =
            Vec::from_iter((0..hashes.len()).filter(|page| stored[*page] != Some(hashes[*page])));
        for run in pages.chunk_by(|page, next| page + 1 == *next) {
            let part =
                run[0] * PAGE as usize..block.len().min((run[run.len() - 1] + 1) * PAGE as usize);
            self.change(Change::Write(
                self.node,
                number * CHUNK + part.start as u64,
                &block[part],
            ))?;
        }
        if !pages.is_empty() {
            family::with(|family| family.note_leaves(node, first, &hashes));
        }
        Ok(())
    }
}

fn hashes(block: &[u8]) -> Vec<veil_family::Hash> {
    block.chunks(PAGE as usize).map(leaf).collect()
}

/// The numbers of a mirror's chunks that are in memory, and hold any of `bytes`.
fn chunks(node: Id, bytes: Range<u64>) -> impl Iterator<Item = u64> {
    let next = move |number| family::with(|family| family.next_chunk(node, number));
    let numbers = core::iter::successors(next(bytes.start / CHUNK), move |number| next(number + 1));
    numbers.take_while(move |number| !bytes.is_empty() && number * CHUNK < bytes.end)
}

/// Stores what the family has changed through any mapping, one of a process that was killed too.
pub fn store_every_file() {
    let mut key = [0; 2];
    while let Some(next @ [index, node]) = family::with(|family| family.next_mirrored(key)) {
        let _ = Stored {
            index: index as usize - 1,
            node,
        }
        .store_all();
        key = next;
    }
}

struct Mapped {
    file: Stored,
    home: Home,
    label: Label,
    held: Option<Held>,
    /// Keeps the file's handle open, and so the file from being freed.
    _handle: Option<FileView>,
}

pub fn map(file: Stored, descriptor: u32, label: Label, order: &Order, may_write: bool) -> Result {
    let (home, held) = if order.is_shared {
        // On storage that can only be read there is no handle to lock, and nobody can write.
        if !locks::claim_mapping(descriptor).or_else(|it| {
            if it == EBADF {
                Ok(true)
            } else {
                Err(opaque(it))
            }
        })? {
            let cause = "another run of the manifest has a shared mapping of this file";
            report::complain(file.described().path.as_bytes(), cause);
            return Err(EBUSY);
        }
        let size = file.with(|volume, _| volume.known_status(file.node))?.size;
        let held = Held::new(may_write, Label::default(), |it| {
            it.make_mirror(file.key(), size)
        })?;
        (Home::Mirror(held.node), Some(held))
    } else {
        (Home::Cache(family::with(|family| family.new_id())), None)
    };
    let _handle = FileView::new(descriptor, 0..PAGE).ok();
    order.map(
        Arc::new(Mapped {
            file,
            home,
            label,
            held,
            _handle,
        }),
        may_write,
    )
}

impl Source for Mapped {
    fn home(&self) -> Home {
        self.home
    }

    fn label(&self) -> Label {
        self.label.clone()
    }

    fn read_block(&self, number: u64, into: &mut [u8]) -> Result<usize> {
        self.file.with(|volume, folder| volume.refresh(folder))?;
        self.file.read(number * CHUNK, into)
    }

    fn mirror_block(&self, number: u64) -> Result<()> {
        self.file.exclusively(|mirror| {
            let (file, node) = (self.file, mirror.ok_or(EIO)?);
            if family::with(|family| family.next_chunk(node, number)) == Some(number) {
                return Ok(());
            }
            let mut block = vec![0; CHUNK as usize];
            let size = file.with(|volume, folder| {
                volume.read(folder, file.node, number * CHUNK, &mut block)
            })?;
            require(size > 0, EIO)?;
            let hashes = hashes(&block[..size]);
            family::with(|family| {
                family.note_leaves(node, number * PAGES as u64, &hashes);
                family.load(node, number, &block[..size])
            })
        })
    }

    fn store(&self, bytes: Range<u64>, is_durable: bool) -> Result<()> {
        self.file.store(bytes)?;
        match is_durable {
            true => self.file.with(|volume, folder| volume.sync(folder)),
            false => Ok(()),
        }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // If this fails the mirror stays, and a later `fsync` tries again.
        if self.held.take().is_some() {
            let _ = self.file.store_all();
        }
    }
}
