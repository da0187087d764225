//! The program's registers while the runtime runs.

use veil_abi::enc::inside::Upcall;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PAGE_FAULT: u64 = 14;

/// In the order of Linux's `sigcontext`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Registers {
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub rdi: u64,
    pub rsi: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub rdx: u64,
    pub rax: u64,
    pub rcx: u64,
}

/// What the thread goes on with when it leaves the runtime. The runtime does no arithmetic in floating
/// point, so the x87 registers and MXCSR stay as they are.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Frame {
    /// The two halves of each AVX register.
    pub vectors: [[[u8; 16]; 2]; 16],
    pub registers: Registers,
    pub upcall: Upcall,
}
