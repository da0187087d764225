//! The gate's operations, made of the system calls of the machine that runs the tests.

#![allow(unsafe_code, reason = "stands in for the gate")]

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use veil_abi::enc::inside::*;
use veil_abi::enc::{ADDRESS_END, PROT_ALL};
use veil_family::CHUNK;
use veil_image::layout::Boot;
use veil_window::Ending;

use crate::memory::paging;
use crate::sys::layout::{CHILD_TOKEN, FAMILY, FAMILY_PAGES, PAGE, PROGRAM, WINDOW};
use crate::sys::slot;

pub const REACH: u64 = ADDRESS_END;
/// The status of a process whose enclave has ended for a lie, or for a failure.
pub const LIED: i32 = 200;
pub const FAILED: i32 = 201;

pub static IMAGE: OnceLock<(Boot, Vec<u8>)> = OnceLock::new();
/// The child of the last fork.
pub static CHILD: AtomicI32 = AtomicI32::new(0);
/// The memfd that holds the family's area.
static AREA: AtomicI32 = AtomicI32::new(-1);
static NEWEST_TOKEN: AtomicU64 = AtomicU64::new(0);

/// The process that has a token mapped. It lies in the area, after the token itself.
fn holder(token: u64) -> &'static AtomicI32 {
    // SAFETY: a token has a chunk of its own, of which the runtime uses nothing.
    unsafe { &*((token + CHUNK - 4) as *const AtomicI32) }
}

fn is_alive(process: i32) -> bool {
    // SAFETY: these calls only write to `polled`.
    unsafe {
        let fd = libc::syscall(libc::SYS_pidfd_open, process, 0) as i32;
        let mut polled = libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        let has_ended = fd < 0 || libc::poll(&mut polled, 1, 0) > 0;
        libc::close(fd);
        !has_ended
    }
}

unsafe fn map(address: u64, size: u64, how: u64, source: u64) {
    let mmap = |address: u64, size: u64, flags: i32, file: i32, offset: u64| {
        let (protection, flags) = ((how & PROT_ALL) as i32, flags | libc::MAP_NORESERVE);
        // SAFETY: the caller's promise.
        unsafe {
            libc::mmap(
                address as _,
                size as _,
                protection,
                flags,
                file,
                offset as _,
            )
        };
    };
    let zeros = |size, kind| {
        mmap(
            address,
            size,
            kind | libc::MAP_ANONYMOUS | libc::MAP_FIXED,
            -1,
            0,
        )
    };
    // SAFETY: the caller's promise.
    unsafe {
        match how & !PROT_ALL {
            MAP_NONE if FAMILY_PAGES.contains(&address) => {
                _ = libc::madvise(address as _, size as _, libc::MADV_REMOVE)
            }
            MAP_NONE => _ = libc::munmap(address as _, size as _),
            MAP_PRIVATE => zeros(size, libc::MAP_PRIVATE),
            MAP_SHARED => zeros(size, libc::MAP_SHARED),
            MAP_OUTSIDE => {
                assert_eq!(address, WINDOW);
                zeros(size, libc::MAP_PRIVATE);
                zeros(PAGE, libc::MAP_SHARED);
                crate::tests::linux::greet();
            }
            MAP_FAMILY => {
                let area = libc::memfd_create(c"area".as_ptr(), 0);
                libc::ftruncate(area, size as _);
                AREA.store(area, Relaxed);
                mmap(address, size, libc::MAP_SHARED | libc::MAP_FIXED, area, 0);
            }
            _ if address == CHILD_TOKEN => {
                NEWEST_TOKEN.store(source, Relaxed);
                holder(source).store(libc::getpid(), SeqCst);
            }
            kind => {
                let flags = if kind == MAP_ALIAS {
                    libc::MAP_SHARED
                } else {
                    libc::MAP_PRIVATE
                };
                for done in (0..size).step_by(PAGE as usize) {
                    let offset = source - FAMILY.start + done;
                    mmap(
                        address + done,
                        PAGE,
                        flags | libc::MAP_FIXED_NOREPLACE,
                        AREA.load(Relaxed),
                        offset,
                    );
                }
            }
        }
    }
}

pub unsafe fn op(number: u64, [a, b, c, d]: [u64; 4]) -> i64 {
    let pages = || (0..b).map(|page| page * PAGE);
    // SAFETY: the caller's promise.
    unsafe {
        match number {
            // All that lies below the program's part of a test's address space is the test's own.
            OP_MAP if a == PROGRAM.start => {}
            OP_MAP => map(a, b * PAGE, c, d),
            OP_PROTECT => {
                pages().for_each(|at| _ = libc::mprotect((a + at) as _, PAGE as _, c as i32))
            }
            OP_MOVE => pages().for_each(|at| {
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                libc::munmap((c + at) as _, PAGE as _);
                libc::mremap(
                    (a + at) as _,
                    PAGE as _,
                    PAGE as _,
                    flags,
                    (c + at) as *mut c_void,
                );
            }),
            OP_HOLDERS => return is_alive(holder(a).load(SeqCst)).into(),
            OP_YIELD => return WINDOW as i64,
            OP_FORK => {
                let child = libc::fork();
                CHILD.store(if child == 0 { libc::getpid() } else { child }, Relaxed);
                holder(NEWEST_TOKEN.load(Relaxed)).store(CHILD.load(Relaxed), SeqCst);
                return (child == 0).into();
            }
            OP_END => libc::_exit(match Ending::of_reason(a) {
                Ending::Exited(status) => status.into(),
                Ending::Lied(_) => LIED,
                _ => FAILED,
            }),
            _ => unreachable!("operation {number}"),
        }
    }
    0
}

pub fn boot() -> &'static Boot {
    &IMAGE.wait().0
}

pub fn manifest() -> &'static [u8] {
    &IMAGE.wait().1
}

pub fn cpuid_page() -> &'static [u32; 1024] {
    &[0; 1024]
}

// The test's own thread-local storage must stay where it is.
pub fn fs_base() -> u64 {
    0
}

pub fn gs_base() -> u64 {
    0
}

pub fn set_fs_base(_: u64) {}

pub fn set_gs_base(_: u64) {}

pub fn restart(_: u64) -> ! {
    unreachable!("a test has one thread")
}

/// Linux makes the copy, and stops at a bad page as the processor would.
pub unsafe extern "C" fn guarded_copy(to: u64, from: u64, size: usize) -> usize {
    const BY_WRITE: u64 = 2;
    let mut done = 0;
    while done < size as u64 {
        let (to, from) = (to + done, from + done);
        let piece = (size as u64 - done)
            .min(PAGE - to % PAGE)
            .min(PAGE - from % PAGE);
        let part = |address: u64| libc::iovec {
            iov_base: address as _,
            iov_len: piece as _,
        };
        // SAFETY: the caller's promise.
        let copy = || unsafe { libc::process_vm_writev(libc::getpid(), &part(from), 1, &part(to), 1, 0) } > 0;
        let mend = |address, cause| {
            !slot::current().is_in_family.load(Relaxed) && paging::mend(address, cause) == Ok(true)
        };
        if !(copy() || (mend(from, 0) | mend(to, BY_WRITE)) && copy()) {
            break;
        }
        done += piece;
    }
    size - done as usize
}

pub unsafe extern "C" fn guarded_load(address: u64) -> i64 {
    let mut word = 0_u32;
    // SAFETY: the destination is `word`.
    match unsafe { guarded_copy(&raw mut word as u64, address, 4) } {
        0 => word.into(),
        _ => -1,
    }
}

pub unsafe extern "C" fn guarded_swap(address: u64, old: u32, new: u32) -> i64 {
    // SAFETY: the word has just been read, and no test swaps one that is read-only.
    let word = unsafe { &*(address as *const AtomicU32) };
    word.compare_exchange(old, new, SeqCst, SeqCst)
        .unwrap_or_else(|seen| seen)
        .into()
}

pub unsafe extern "C" fn guarded_restore(_: *const u8, _: u32) -> i64 {
    0
}

pub fn recovery(_: u64) -> Option<u64> {
    None
}
