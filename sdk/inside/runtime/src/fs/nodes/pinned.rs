//! Files that the manifest pins. No byte is used before its block has been checked inside.
//!
//! With a hash tree, a block is read when it is first needed. With none, the file is hashed whole when
//! the family first opens it, which also gives the hashes of its blocks.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use sha2::{Digest, Sha256};
use spin::Once;
use veil_family::{CHUNK, Checked, Target};
use veil_manifest::Hash;
use veil_manifest::tree::{self, GROUP, Tree};

use crate::descriptors::handle::{self, Handle};
use crate::descriptors::report;
use crate::fs::node::{Node, PINNED};
use crate::fs::status::{Device, Stat};
use crate::memory::arena::{self, FileView};
use crate::memory::mapping::Order;
use crate::memory::regions::Backing;
use crate::memory::source::{Home, Label, Source};
use crate::memory::space::{self, Wish};
use crate::memory::spans::Spans;
use crate::memory::user;
use crate::sys::errno::*;
use crate::sys::gate::READ_WRITE;
use crate::sys::layout::PAGE;
use crate::sys::sync::Mutex;
use crate::sys::{area, boot, family};

const _: () = assert!(tree::BLOCK as u64 == CHUNK);

/// A file up to this size stays in the family's cache after it has been hashed whole.
const MAX_KEPT: u64 = 4 << 20;

/// In a vault: where each file lies in the program's memory, which all sandboxes share.
static RESIDENT: Mutex<BTreeMap<Hash, u64>> = Mutex::new(BTreeMap::new());

pub struct Pinned {
    /// Its place in the manifest.
    index: usize,
    /// Where Linux has it.
    path: Vec<u8>,
    pages: Once<Arc<Pages>>,
}

/// The file, for mappings.
struct Pages {
    file: Pinned,
    checked: Checked,
    /// A vault needs none.
    view: Option<FileView>,
}

impl Pinned {
    pub fn new(index: usize) -> Self {
        Self::at(index, boot::manifest().pinned[index].0.as_bytes())
    }

    /// It may be anywhere, since its hash decides.
    pub fn at(index: usize, path: &[u8]) -> Self {
        Self {
            index,
            path: path.into(),
            pages: Once::new(),
        }
    }

    pub fn index_of(path: &[u8]) -> Option<usize> {
        boot::manifest()
            .pinned
            .binary_search_by_key(&path, |it| it.0.as_bytes())
            .ok()
    }

    fn hash(&self) -> &'static Hash {
        boot::manifest().pinned[self.index].1
    }

    fn withheld(&self, error: Errno) -> Errno {
        report::complain(&self.path, "the manifest pins it, but it cannot be read");
        opaque(error)
    }

    fn differs(&self, error: Errno) -> Errno {
        report::complain(&self.path, "it is not the file that the manifest pins");
        error
    }

    fn open_in_linux(&self, flags: u32) -> Result<Handle> {
        Handle::open(&self.path, O_RDONLY | O_NONBLOCK | flags & O_CLOEXEC)
            .map_err(|it| self.withheld(it))
    }

    fn known(&self) -> Option<Checked> {
        let hash = self.hash();
        family::with(|family| family.checked(hash))
    }

    fn note(&self, file: Checked) -> Checked {
        let hash = self.hash();
        family::with(|family| family.note_checked(hash, file))
    }

    /// A program may read as many bytes as this says, so the size must be the true one.
    fn checked(&self) -> Result<Checked> {
        self.known()
            .map_or_else(|| self.examine(&self.open_in_linux(O_CLOEXEC)?), Ok)
    }

    fn claimed(&self, file: &Handle) -> Result<Checked> {
        let status = Stat::of_linuxs(file.descriptor()).map_err(|it| self.withheld(it))?;
        let is_possible = status.is(S_IFREG) && status.size <= tree::MAX_SIZE;
        require(is_possible, EPERM).map_err(|it| self.differs(it))?;
        Ok(Checked {
            id: family::with(|family| family.new_id()),
            size: status.size,
            permissions: status.mode & 0o777,
            times: status.times,
        })
    }

    fn examine(&self, handle: &Handle) -> Result<Checked> {
        let file = self.claimed(handle)?;
        let read = |offset, into: &mut [u8]| handle::read_at(handle.descriptor(), offset, into);
        if let Some(tree) = boot::manifest().tree(self.hash())
            && tree.size == file.size
            && load_leaves(&tree, &file, 0).is_ok()
        {
            // So that a file which was replaced is nearly always refused now, and not in the middle of its use.
            let mut block = vec![0; CHUNK as usize];
            let size = self
                .read_checked(&file, 0, &mut block, read)
                .map_err(|_| EPERM)?;
            family::with(|family| family.keep_block(file.id, 0, &block[..size]))?;
            return Ok(self.note(file));
        }
        let (mut leaves, mut kept) = (Vec::new(), Vec::new());
        self.hash_whole(handle, file.size, |_, block| {
            leaves.push(if file.size > CHUNK {
                tree::leaf(block)
            } else {
                *self.hash()
            });
            kept.extend((file.size <= MAX_KEPT).then(|| block.to_vec()));
            Ok(())
        })?;
        family::with(|family| family.note_leaves(file.id, 0, &leaves));
        for (number, block) in (0..).zip(kept) {
            family::with(|family| family.keep_block(file.id, number, &block))?;
        }
        Ok(self.note(file))
    }

    /// Shows `each` the blocks with their offsets, which count only if it succeeds.
    fn hash_whole(
        &self,
        handle: &Handle,
        size: u64,
        mut each: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        const PIECE: u64 = 4 * CHUNK;
        let (mut hash, mut piece) = (Sha256::new(), vec![0; size.min(PIECE) as usize]);
        for offset in (0..size).step_by(PIECE as usize) {
            let piece = &mut piece[..PIECE.min(size - offset) as usize];
            let count = handle::read_at(handle.descriptor(), offset, piece)
                .map_err(|it| self.withheld(it))?;
            require(count == piece.len(), EPERM).map_err(|it| self.differs(it))?;
            hash.update(&piece);
            let mut blocks = (offset..)
                .step_by(CHUNK as usize)
                .zip(piece.chunks(CHUNK as usize));
            blocks.try_for_each(|(offset, block)| each(offset, block))?;
        }
        require(hash.finalize() == *self.hash(), EPERM).map_err(|it| self.differs(it))
    }

    /// Has `read` fill `into` with a block, and checks that. Returns its size.
    fn read_checked(
        &self,
        file: &Checked,
        number: u64,
        into: &mut [u8],
        read: impl FnOnce(u64, &mut [u8]) -> Result<usize>,
    ) -> Result<usize> {
        let into = &mut into[..file.size.saturating_sub(number * CHUNK).min(CHUNK) as usize];
        if into.is_empty() {
            return Ok(0);
        }
        let known = || family::with(|family| family.leaf(file.id, number)).ok_or(EIO);
        let leaf = known().or_else(|error| {
            let tree = boot::manifest().tree(self.hash()).ok_or(error)?;
            let changed = |_: &Errno| {
                _ = report::complain(&self.path, "the manifest's file of hash trees has changed")
            };
            load_leaves(&tree, file, number)
                .inspect_err(changed)
                .and_then(|()| known())
        })?;
        let count = read(number * CHUNK, into).map_err(|it| self.withheld(it))?;
        require(count == into.len() && tree::leaf(into) == leaf, EIO)
            .map_err(|it| self.differs(it))?;
        Ok(count)
    }

    fn resident(&self) -> Option<u64> {
        RESIDENT.lock().get(self.hash()).copied()
    }

    /// For a vault's template, while there still is Linux.
    pub fn make_resident(&self) -> Result<()> {
        if self.resident().is_some() {
            return Ok(());
        }
        let handle = self.open_in_linux(O_CLOEXEC)?;
        let file = self.claimed(&handle)?;
        let size = file.size.max(1).next_multiple_of(PAGE);
        let start = space::with(|it| {
            it.map(
                it.choose(Wish::anywhere(size))?,
                READ_WRITE,
                Backing::Resident,
            )
        })?;
        self.hash_whole(&handle, file.size, |offset, block| {
            user::write(start + offset, block)
        })?;
        space::with(|space| space.protect(start..start + size, PROT_READ.into()))?;
        self.note(file);
        RESIDENT.lock().insert(*self.hash(), start);
        Ok(())
    }

    pub fn pages(&self, descriptor: u32) -> Result<Arc<dyn Source>> {
        if let Some(pages) = self.pages.get() {
            return Ok(pages.clone());
        }
        let checked = self.checked()?;
        let view = (!boot::is_vault())
            .then(|| FileView::new(descriptor, 0..checked.size.max(1).next_multiple_of(PAGE)));
        let view = view.transpose().map_err(|it| self.withheld(it))?;
        let pages = Arc::new(Pages {
            file: Self::at(self.index, &self.path),
            checked,
            view,
        });
        Ok(self.pages.call_once(|| pages).clone())
    }
}

/// Gives the family the hashes of the group that a block is in.
fn load_leaves(tree: &Tree, file: &Checked, block: u64) -> Result<()> {
    let (trees, group) = (arena::trees().ok_or(EIO)?, block / GROUP as u64);
    let leaves = tree
        .leaves(group, |position, into| trees.read(position, into).map(drop))
        .map_err(|_| EIO)?;
    family::with(|family| family.note_leaves(file.id, group * GROUP as u64, &leaves));
    Ok(())
}

/// The loader takes two files with one number for the same library.
fn number_of(hash: &Hash) -> u64 {
    u64::from_le_bytes(*hash.first_chunk().expect("it has 32 bytes"))
}

impl Node for Pinned {
    fn format(&self) -> u32 {
        S_IFREG
    }

    fn status(&self) -> Result<Stat> {
        let file = self.checked()?;
        let mut status = Stat::new(
            Device::Fixed,
            number_of(self.hash()),
            S_IFREG | file.permissions,
            file.size,
        );
        status.times = file.times;
        Ok(status)
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok(boot::manifest().pinned[self.index].0.into())
    }

    fn target(&self) -> Target {
        Target::Other([PINNED, self.index as u64, 0])
    }

    fn open(&self, flags: u32) -> Result<Handle> {
        if boot::is_vault() {
            return Handle::placeholder(flags);
        }
        let handle = self.open_in_linux(flags)?;
        self.known()
            .map_or_else(|| self.examine(&handle), Ok)
            .map(|_| handle)
    }

    fn read(&self, descriptor: u32, offset: u64, size: u64, into: &mut Spans) -> Result {
        if let Some(start) = self.resident() {
            return unless_moved(into.scatter_from(start + offset, size), EFAULT);
        }
        let (file, mut block, mut done) = (self.checked()?, Vec::new(), 0);
        while done < size {
            let (number, skipped) = ((offset + done) / CHUNK, (offset + done) % CHUNK);
            let wanted = (size - done).min(CHUNK - skipped) as usize;
            block.resize(wanted, 0);
            let is_kept = family::with(|family| {
                let kept = family.block(file.id, number);
                kept.map(|(address, _)| area::read(address + skipped, &mut block))
                    .is_some()
            });
            let part = match is_kept {
                true => 0..wanted,
                false => {
                    block.resize(CHUNK as usize, 0);
                    let read = |offset, into: &mut [u8]| handle::read_at(descriptor, offset, into);
                    let count = match self.read_checked(&file, number, &mut block, read) {
                        Ok(count) => count,
                        Err(error) => return unless_moved(done, error),
                    };
                    // A block that is read whole is unlikely to be needed again soon.
                    if wanted < count {
                        family::with(|family| family.keep_block(file.id, number, &block[..count]))?;
                    }
                    skipped as usize..skipped as usize + wanted
                }
            };
            let copied = into.scatter(&block[part]);
            done += copied as u64;
            if copied < wanted {
                return unless_moved(done, EFAULT);
            }
        }
        Ok(done)
    }

    fn map(&self, descriptor: u32, order: &Order, _: bool) -> Result {
        // A sandbox that only reads gets the shared pages themselves. The loader maps the parts of a
        // library over its first mapping, so that gets a copy.
        if let Some(start) = self.resident()
            && order.protection == PROT_READ.into()
            && order.wish.flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == 0
            && order.position + order.wish.size <= self.size()?.next_multiple_of(PAGE)
            && user::get(start) != Ok(*b"\x7fELF")
        {
            return Ok(start + order.position);
        }
        require(!order.is_shared || !order.writes(), EACCES)?;
        order.map(self.pages(descriptor)?, false)
    }
}

impl Source for Pages {
    fn home(&self) -> Home {
        Home::Cache(self.checked.id)
    }

    fn label(&self) -> Label {
        let (manifest, path) = (boot::manifest(), self.file.path().unwrap_or_default());
        Label {
            device: Device::Fixed.number(),
            number: number_of(self.file.hash()),
            path: manifest.real_path(&path).map_or(path, Vec::from),
        }
    }

    fn read_block(&self, number: u64, into: &mut [u8]) -> Result<usize> {
        let Some(view) = &self.view else {
            let size = self.checked.size.saturating_sub(number * CHUNK).min(CHUNK) as usize;
            let start = self.file.resident().ok_or(EIO)?;
            return user::read(start + number * CHUNK, &mut into[..size]).map(|()| size);
        };
        self.file
            .read_checked(&self.checked, number, into, |offset, into| {
                view.read(offset, into)
            })
    }
}
