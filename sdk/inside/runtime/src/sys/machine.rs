//! All that works only in an enclave. The unit tests put a file of their own in its place.

#![allow(
    unsafe_code,
    reason = "calls the gate, and copies through pointers that may be bad"
)]

use core::arch::{asm, global_asm};
use core::slice;

use veil_abi::enc::inside::{CPUID_PAGE, VECTOR_OP, VECTOR_START};
use veil_image::layout::{BOOT_PAGE, Boot, MANIFEST, PROGRAM};

/// The program's pointers are below this.
pub const REACH: u64 = PROGRAM.end;

/// # Safety
/// The operation must change no memory that the runtime relies on, but for what it is lent.
pub unsafe fn op(number: u64, [a, b, c, d]: [u64; 4]) -> i64 {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("int {vector}", vector = const VECTOR_OP, inlateout("rax") number => result,
            inlateout("rdi") a => _, inlateout("rsi") b => _, in("rdx") c, inlateout("r10") d => _);
    }
    result
}

pub fn boot() -> &'static Boot {
    // SAFETY: the page is measured and read-only.
    unsafe { &*(BOOT_PAGE as *const Boot) }
}

pub fn manifest() -> &'static [u8] {
    // SAFETY: the image has that many bytes there, read-only.
    unsafe { slice::from_raw_parts(MANIFEST.start as *const u8, boot().manifest_size as usize) }
}

pub fn cpuid_page() -> &'static [u32; 1024] {
    // SAFETY: every enclave has this page, and it never changes.
    unsafe { &*(CPUID_PAGE as *const [u32; 1024]) }
}

macro_rules! base_register {
    ($get:ident, $set:ident, $read:literal, $write:literal) => {
        pub fn $get() -> u64 {
            let value;
            // SAFETY: the gate allows it.
            unsafe { asm!(concat!($read, " {}"), out(reg) value, options(nomem, nostack)) };
            value
        }

        /// The address must be canonical.
        pub fn $set(value: u64) {
            // SAFETY: the runtime has no thread-local storage.
            unsafe { asm!(concat!($write, " {}"), in(reg) value, options(nomem, nostack)) };
        }
    };
}

base_register!(fs_base, set_fs_base, "rdfsbase", "wrfsbase");
base_register!(gs_base, set_gs_base, "rdgsbase", "wrgsbase");

/// Drops all that is on the stack that ends at `top`, and goes on as a new thread would.
pub fn restart(top: u64) -> ! {
    // SAFETY: the caller holds no lock, and nothing refers to its stack.
    unsafe {
        asm!("lea rsp, [{top} - 64]", "mov qword ptr [rsp], {start}", "jmp upcall",
            top = in(reg) top, start = const VECTOR_START, options(noreturn));
    }
}

global_asm!(
    ".globl guarded_copy, copy_words, copy_words_failed, copy_bytes, copy_done",
    ".globl guarded_load, load_word, guarded_swap, swap_word, guarded_restore, restore_state",
    ".globl guard_failed",
    "guarded_copy:",
    "mov rcx, rdx",
    "shr rcx, 3",
    "and edx, 7",
    "copy_words: rep movsq",
    "copy_words_failed: lea rcx, [rdx + 8 * rcx]",
    "copy_bytes: rep movsb",
    "copy_done: mov rax, rcx",
    "ret",
    "guarded_load:",
    "load_word: mov eax, [rdi]",
    "ret",
    "guarded_swap: mov eax, esi",
    "swap_word: lock cmpxchg [rdi], edx",
    "mov eax, eax",
    "ret",
    "guarded_restore: mov eax, esi",
    "xor edx, edx",
    "restore_state: xrstor64 [rdi]",
    "ret",
    "guard_failed: mov rax, -1",
    "ret",
);

unsafe extern "C" {
    /// Gives the number of bytes that were not copied.
    pub fn guarded_copy(to: u64, from: u64, size: usize) -> usize;
    /// These three give a negative number after a fault.
    pub fn guarded_load(address: u64) -> i64;
    pub fn guarded_swap(address: u64, old: u32, new: u32) -> i64;
    pub fn guarded_restore(state: *const u8, components: u32) -> i64;
}

/// The address of a global label in the runtime's assembly.
macro_rules! label {
    ($name:ident) => {{
        unsafe extern "C" {
            static $name: u8;
        }
        &raw const $name as u64
    }};
}

/// Where to go on after a fault at `rip`, if that is guarded.
pub fn recovery(rip: u64) -> Option<u64> {
    let table = [
        (label!(copy_words), label!(copy_words_failed)),
        (label!(copy_bytes), label!(copy_done)),
        (label!(load_word), label!(guard_failed)),
        (label!(swap_word), label!(guard_failed)),
        (label!(restore_state), label!(guard_failed)),
    ];
    table.iter().find(|row| row.0 == rip).map(|row| row.1)
}
