//! The last steps into Linux.

#![allow(unsafe_code, reason = "writes a fixed page, and jumps")]

use core::arch::asm;

use veil_abi::layout::{CC_BLOB_PAGE, CPUID_PAGE, LINUX_SECRETS_PAGE, PAGE_SIZE};

/// Tells Linux where its secrets and CPUID pages are (AMD 56421, 2.7).
#[repr(C)]
struct CcBlob {
    magic: [u8; 4],
    version: u32,
    secrets: [u64; 2],
    cpuid: [u64; 2],
}

/// Gives the blob's address.
pub fn write_cc_blob() -> u64 {
    let blob = CcBlob {
        magic: *b"AMDE",
        version: 1,
        secrets: [LINUX_SECRETS_PAGE, PAGE_SIZE],
        cpuid: [CPUID_PAGE, PAGE_SIZE],
    };
    // SAFETY: the layout keeps this page for the blob.
    unsafe { (CC_BLOB_PAGE as *mut CcBlob).write_volatile(blob) };
    CC_BLOB_PAGE
}

pub fn enter(entry: u64, boot_params: u64) -> ! {
    // SAFETY: no Rust code runs after this.
    unsafe { asm!("jmp {}", in(reg) entry, in("rsi") boot_params, options(noreturn)) }
}
