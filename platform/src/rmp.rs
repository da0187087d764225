//! The reverse map table: which pages are validated, and what each level may do with them.

#![allow(unsafe_code, reason = "the SNP instructions")]

use core::arch::asm;
use core::ops::Range;

use veil_abi::Level;
use veil_abi::stop::Reason;

use crate::page::{Page, Size};
use crate::stop::stop;

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub struct Access: u8 {
        const READ = 1;
        const WRITE = 2;
        const USER_EXECUTE = 4;
        const SUPERVISOR_EXECUTE = 8;
        const DATA = Self::READ.bits() | Self::WRITE.bits();
        /// RMPADJUST may refuse supervisor-execute without user-execute (AMD 24593, table 15-37).
        const TEXT = Self::READ.bits() | Self::USER_EXECUTE.bits() | Self::SUPERVISOR_EXECUTE.bits();
    }
}

const FAIL_SIZE_MISMATCH: u32 = 6;
const VMSA_BIT: u64 = 1 << 16;
/// TLB_ID and PCPU_ID in a VMSA (AMD 24593, 15.36.15).
const TLB_TAGS: Range<u64> = 0x3d0..0x3e0;

/// The host backs this large page with small ones.
#[derive(Debug)]
pub struct SizeMismatch;

fn tampered(instruction: &str, page: Page, result: u32) -> ! {
    let address = page.address();
    stop(
        Reason::MemoryTampered,
        format_args!("{instruction} at {address:#x} gave {result}, against the record"),
    )
}

/// # Safety
/// No Rust object lies in the page.
unsafe fn pvalidate(page: Page, validate: bool) -> Result<(), SizeMismatch> {
    let result: u64;
    let unchanged: u8;
    // SAFETY: it affects this page alone, which the caller vouches for.
    unsafe {
        asm!(
            ".byte 0xf2, 0x0f, 0x01, 0xff",
            "setc {unchanged}",
            unchanged = out(reg_byte) unchanged,
            inout("rax") page.address() => result,
            in("rcx") page.size() as u64,
            in("rdx") u64::from(validate),
            options(nostack),
        );
    }
    match result as u32 {
        0 if unchanged == 0 => Ok(()),
        FAIL_SIZE_MISMATCH if page.size() == Size::Large => Err(SizeMismatch),
        result => tampered("PVALIDATE", page, result),
    }
}

/// Validates a page, and stops the VM if it was validated already.
///
/// # Safety
/// The caller's records show that the address is not validated. Otherwise the host would have two
/// pages to swap behind it.
pub unsafe fn validate(page: Page) -> Result<(), SizeMismatch> {
    // SAFETY: no object can lie in a page that is not validated.
    unsafe { pvalidate(page, true) }?;
    // Reading both ends evicts cache lines from the page's earlier life (CVE-2024-36331).
    for small in page.small_pages() {
        // SAFETY: it reads the page that was just validated, and discards the bytes.
        unsafe {
            asm!(
                "cmp byte ptr [{0}], 0",
                "cmp byte ptr [{0} + 0xfff], 0",
                in(reg) small.address(),
                options(nostack, readonly),
            );
        }
    }
    Ok(())
}

/// Validates a range, in large pages where the host allows.
///
/// # Safety
/// As for [`validate`].
pub unsafe fn validate_range(range: Range<u64>) {
    for page in Page::cover(range) {
        // SAFETY: passed on from the caller; a mismatch has validated nothing.
        unsafe {
            if validate(page).is_err() {
                page.small_pages().for_each(|small| _ = validate(small));
            }
        }
    }
}

/// # Safety
/// No Rust object lies in the page.
pub unsafe fn rescind(page: Page) -> Result<(), SizeMismatch> {
    // SAFETY: passed on from the caller.
    unsafe { pvalidate(page, false) }
}

/// # Safety
/// The range is whole words, in which no Rust object lies.
pub unsafe fn zero(range: Range<u64>) {
    // SAFETY: passed on from the caller.
    unsafe {
        asm!(
            "rep stosq",
            inout("rdi") range.start => _,
            inout("rcx") (range.end - range.start) / 8 => _,
            in("rax") 0_u64,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
/// As for [`permit`].
unsafe fn rmpadjust(page: Page, level: Level, access: Access, vmsa: u64) -> u32 {
    let result: u64;
    // SAFETY: it changes no memory, only who else may; the caller vouches for that.
    unsafe {
        asm!(
            ".byte 0xf3, 0x0f, 0x01, 0xfe",
            inout("rax") page.address() => result,
            in("rcx") page.size() as u64,
            in("rdx") level as u64 | u64::from(access.bits()) << 8 | vmsa,
            options(nostack),
        );
    }
    result as u32
}

fn insist(page: Page, result: u32) {
    if result != 0 {
        tampered("RMPADJUST", page, result);
    }
}

/// Sets what a lower level may do with a range. Taking away counts only after [`flush_all`].
///
/// # Safety
/// If `access` allows writing, no Rust object but atomics lies in the range.
pub unsafe fn permit(range: Range<u64>, level: Level, access: Access) {
    // SAFETY: passed on from the caller.
    let adjust = |page| unsafe { rmpadjust(page, level, access, 0) };
    for page in Page::cover(range) {
        match adjust(page) {
            // The host can split a large entry at any time, and Linux can ask it to.
            FAIL_SIZE_MISMATCH => page
                .small_pages()
                .for_each(|small| insist(small, adjust(small))),
            result => insist(page, result),
        }
    }
}

/// Makes a page a VMSA, which Linux may read if `linux_reads`.
///
/// # Safety
/// No Rust object lies in the page. It holds a state that the host may run at any time, and no lower
/// level can write it.
pub unsafe fn make_vmsa(page: Page, linux_reads: bool) {
    let mut access = Access::empty();
    access.set(Access::READ, linux_reads);
    // SAFETY: the caller vouches for the page, and this grants no writing.
    unsafe {
        // VMRUN skips its flush if these match the core's. With a copy of another VMSA's, Linux
        // could run on a higher level's translations.
        zero(page.address() + TLB_TAGS.start..page.address() + TLB_TAGS.end);
        insist(page, rmpadjust(page, Level::Linux, access, VMSA_BIT));
    }
}

/// Makes a VMSA an ordinary page, which Linux may read. The caller has made sure that it is not
/// running and cannot start: RMPADJUST would not say so.
pub fn unmake_vmsa(page: Page) {
    // SAFETY: it grants no writing.
    let result = unsafe { rmpadjust(page, Level::Linux, Access::READ, 0) };
    insist(page, result);
}

/// Makes every vCPU forget every translation, and waits until they have. A flush by address would
/// miss a lower level's own mappings of the page, and one asked of the host would prove nothing.
///
/// TLBSYNC waits only for its own core's INVLPGB, and the host can move this level to another core between
/// the two. With a second pair, one move is not enough.
pub fn flush_all() {
    const THIS_ASID: u64 = 1 << 2;
    const GLOBALS_TOO: u64 = 1 << 3;
    // SAFETY: INVLPGB and TLBSYNC only drop cached translations.
    unsafe {
        asm!(
            ".rept 2",
            ".byte 0x0f, 0x01, 0xfe",
            ".byte 0x0f, 0x01, 0xff",
            ".endr",
            in("rax") THIS_ASID | GLOBALS_TOO,
            in("ecx") 0,
            in("edx") 0,
            options(nostack, preserves_flags),
        );
    }
}
