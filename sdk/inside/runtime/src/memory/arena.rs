//! The places in the Linux process at which it maps files for the enclave.

use core::ops::Range;

use spin::Once;
use veil_window::{FILES, Request, VIEWS};

use crate::memory::gaps::Gaps;
use crate::sys::errno::{EIO, ENOMEM, Result, require};
use crate::sys::layout::PAGE;
use crate::sys::outside;
use crate::sys::sync::Mutex;
use crate::sys::window::Data;

static FREE_FILES: Mutex<Gaps> = Mutex::new(Gaps::new());
static FREE_VIEWS: Mutex<Gaps> = Mutex::new(Gaps::new());
static TREES: Once<FileView> = Once::new();

pub fn start(trees_size: u64) {
    let size = trees_size
        .min((VIEWS.end - VIEWS.start) / 2)
        .next_multiple_of(PAGE);
    FREE_FILES.lock().free(FILES);
    FREE_VIEWS.lock().free(VIEWS.start + size..VIEWS.end);
    if size > 0 {
        TREES.call_once(|| FileView {
            offset: VIEWS.start,
            bytes: 0..size,
        });
    }
}

/// The manifest's hash trees, as Linux has them.
pub fn trees() -> Option<&'static FileView> {
    TREES.get()
}

/// Has Linux map something of `size` bytes at the offset that `request` is given, and returns that.
fn place(free: &Mutex<Gaps>, size: u64, request: impl FnOnce(u64) -> Request) -> Result {
    let mut gaps = free.lock();
    // With a page on each side, no two mappings can be taken for one.
    let offset = gaps.find(size + 2 * PAGE).ok_or(ENOMEM)? + PAGE;
    gaps.occupy(offset..offset + size);
    drop(gaps);
    let result = outside::request(request(offset));
    result
        .map(|_| offset)
        .inspect_err(|_| free.lock().free(offset..offset + size))
}

pub fn map_shared(size: u64, request: impl FnOnce(u64) -> Request) -> Result {
    place(&FREE_FILES, size, request)
}

pub fn unmap_shared(offset: u64, size: u64) {
    let _ = outside::request(Request::Unmap { offset, size });
    FREE_FILES.lock().free(offset..offset + size);
}

/// A part of a file of Linux's that can be read with no descriptor. It keeps the file open.
pub struct FileView {
    offset: u64,
    bytes: Range<u64>,
}

impl FileView {
    /// `bytes` are whole pages.
    pub fn new(descriptor: u32, bytes: Range<u64>) -> Result<Self> {
        let size = bytes.end - bytes.start;
        let offset = place(&FREE_VIEWS, size, |offset| Request::View {
            offset,
            size,
            descriptor: descriptor.into(),
            position: bytes.start,
        })?;
        Ok(Self { offset, bytes })
    }

    /// Returns fewer bytes only at the end of the view, or of the file's last page.
    pub fn read(&self, position: u64, into: &mut [u8]) -> Result<usize> {
        let lead = position % PAGE;
        let end = (position + into.len() as u64)
            .next_multiple_of(PAGE)
            .min(self.bytes.end);
        if !self.bytes.contains(&position) {
            return Ok(0);
        }
        let offset = self.offset + (position - lead - self.bytes.start);
        let size = end - (position - lead);
        let count = outside::request(Request::Fetch { offset, size }).map_err(|_| EIO)?;
        require(count <= size, EIO)?;
        let count = (count.saturating_sub(lead) as usize).min(into.len());
        Data::spare().get(lead as usize, &mut into[..count]);
        Ok(count)
    }
}

impl Drop for FileView {
    fn drop(&mut self) {
        let (offset, size) = (self.offset, self.bytes.end - self.bytes.start);
        let _ = outside::request(Request::DropView { offset, size });
        FREE_VIEWS.lock().free(offset..offset + size);
    }
}
