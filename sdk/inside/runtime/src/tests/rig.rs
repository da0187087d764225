//! Runs a test as the program of an enclave, in a process of its own.

#![allow(unsafe_code, reason = "forks, and is the tests' allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::*;
use veil_calls::Call;
use veil_image::layout::{Boot, KIND_MANIFEST};
use veil_manifest::Manifest;
use zerocopy::FromZeros;

use crate::fs::{mounts, paths};
use crate::memory::user;
use crate::process::{ending, start};
use crate::profiles::inputs;
use crate::sys::errno::{NOT_STARTED, Result};
use crate::sys::frame::Frame;
use crate::sys::layout::FAMILY_HEAP;
use crate::sys::{family, machine, outside};
use crate::tests::linux::{self, Linux};

const PANICKED: i32 = 101;

static IS_ENCLAVE: AtomicBool = AtomicBool::new(false);

/// The test harness has allocated long before the runtime starts, so the private heap is the system's.
struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

fn heap() -> &'static dyn GlobalAlloc {
    match IS_ENCLAVE.load(Relaxed).then(family::heap).flatten() {
        Some(heap) => heap,
        None => &System,
    }
}

// SAFETY: each block goes back to the allocator that it came from.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { heap().alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if IS_ENCLAVE.load(Relaxed)
            && FAMILY_HEAP.contains(&(block as u64)) != family::heap().is_some()
        {
            std::process::abort();
        }
        // SAFETY: the caller's promise.
        unsafe { heap().dealloc(block, layout) }
    }
}

/// The harness would keep a child's message to itself.
fn or_exit(test: impl FnOnce()) -> ! {
    panic::set_hook(Box::new(|info| {
        let text = format!("{info}\n{}", linux::PRINTED.lock().unwrap());
        // SAFETY: Linux only reads.
        unsafe { libc::write(2, text.as_ptr().cast(), text.len()) };
    }));
    match panic::catch_unwind(AssertUnwindSafe(test)) {
        Ok(()) => ending::exit(0),
        // SAFETY: it ends the process.
        Err(_) => unsafe { libc::_exit(PANICKED) },
    }
}

/// Returns the status with which the enclave's process ended.
pub fn status_of(manifest: &Manifest, trees: &[u8], test: impl FnOnce()) -> i32 {
    let (mut boot, mut status) = (Boot::new_zeroed(), 0);
    (boot.kind, boot.settings.max_threads) = (KIND_MANIFEST, 1);
    // SAFETY: the child uses only the allocator, which glibc keeps sound, and locks that no test takes.
    let child = unsafe { libc::fork() };
    if child == 0 {
        or_exit(|| {
            // SAFETY: they take no pointer.
            unsafe { (libc::alarm(120), libc::close_range(3, u32::MAX, 0)) };
            machine::IMAGE.get_or_init(|| (boot, manifest.to_bytes()));
            linux::TREES.lock().unwrap().extend(trees);
            IS_ENCLAVE.store(true, Relaxed);
            outside::replace(&Linux);
            start::begin(&mut Frame::new_zeroed());
            mounts::start().unwrap();
            if manifest.pins() {
                inputs::inherit()
                    .and_then(|()| paths::start_in(b"/"))
                    .unwrap();
            }
            test();
        });
    }
    // SAFETY: Linux writes only to `status`.
    unsafe { libc::waitpid(child, &mut status, 0) };
    if libc::WIFEXITED(status) {
        libc::WEXITSTATUS(status)
    } else {
        -libc::WTERMSIG(status)
    }
}

pub fn under(manifest: &Manifest, test: impl FnOnce()) {
    assert_eq!(status_of(manifest, &[], test), 0);
}

pub fn unpinned(test: impl FnOnce()) {
    under(&Manifest::default(), test);
}

pub fn call(number: u32, args: &[u64]) -> Result {
    loop {
        match crate::dispatch::answer(&Call::new(number, args), &mut Frame::new_zeroed()) {
            Err(NOT_STARTED) => {}
            result => return result,
        }
    }
}

pub fn map(size: u64, flags: u32, descriptor: u64) -> Result {
    call(
        __NR_mmap,
        &[
            0,
            size,
            (PROT_READ | PROT_WRITE).into(),
            flags.into(),
            descriptor,
        ],
    )
}

/// Copies bytes to the program's memory, with zeros after them, and returns their address.
pub fn lent(bytes: impl AsRef<[u8]>) -> u64 {
    let address = map(
        bytes.as_ref().len() as u64 + 4096,
        MAP_PRIVATE | MAP_ANONYMOUS,
        0,
    )
    .unwrap();
    user::write(address, bytes.as_ref()).unwrap();
    address
}

pub fn peek(address: u64, size: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; size as usize];
    user::read(address, &mut bytes).map(|()| bytes)
}

pub fn open(path: &str, flags: u32) -> Result {
    call(__NR_open, &[lent(path), flags.into(), 0o644])
}

pub fn write(descriptor: u64, bytes: impl AsRef<[u8]>) -> Result {
    call(
        __NR_write,
        &[descriptor, lent(&bytes), bytes.as_ref().len() as u64],
    )
}

pub fn read(descriptor: u64, room: usize) -> Result<Vec<u8>> {
    let buffer = lent(vec![0; room]);
    peek(buffer, call(__NR_read, &[descriptor, buffer, room as u64])?)
}

pub fn close(descriptor: u64) {
    call(__NR_close, &[descriptor]).unwrap();
}

/// Runs `child` in a fork, and returns its ID.
pub fn fork(child: impl FnOnce()) -> u64 {
    match call(__NR_fork, &[]).unwrap() {
        0 => or_exit(child),
        id => id,
    }
}

pub fn wait(child: u64) -> u32 {
    let status = lent([]);
    call(__NR_wait4, &[child, status]).unwrap();
    user::get(status).unwrap()
}

/// As `kill -9` would end the process, with no chance to tidy up.
pub fn die() {
    // SAFETY: it ends the process.
    unsafe { libc::raise(libc::SIGKILL) };
}

pub fn linux_has_seen(secret: &str) -> bool {
    linux::SEEN
        .lock()
        .unwrap()
        .windows(secret.len())
        .any(|it| it == secret.as_bytes())
}

pub fn lie(lie: linux::Lie) {
    *linux::LIE.lock().unwrap() = Some(lie);
}

pub fn printed() -> String {
    std::mem::take(&mut linux::PRINTED.lock().unwrap())
}
