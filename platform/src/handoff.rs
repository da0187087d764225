//! The page through which the monitor starts the service host and tells it of new blocks. The
//! monitor reads nothing from it but two flags and the gate's root.

#![allow(unsafe_code, reason = "the page lies at a fixed address")]

use core::ops::Range;
use core::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use veil_abi::call::BLOCK_SIZE;
use veil_abi::enc::gate::CPU_STRIDE;
use veil_abi::layout::{HANDOFF_PAGE, MAX_CPUS, PAGE_SIZE};

use crate::arena::STACK_SIZE;
use crate::rmp::Access;

/// What the service host needs for itself: a stack, and private copies of a request and a reply.
pub const HOST_MEMORY_PER_CPU: usize = STACK_SIZE + 2 * BLOCK_SIZE;

/// What it needs for the gate: two bytes for each frame, a stack for each vCPU, and page tables.
pub fn gate_memory(frames: u64, cpus: u64) -> u64 {
    2 * frames + cpus * CPU_STRIDE + 10 * PAGE_SIZE
}

#[repr(C)]
pub struct Handoff {
    /// One [`State`](crate::frames::State) for each frame, from address 0.
    pub frame_table: SharedRange,
    /// Zeroed RAM for the service host and its services.
    pub memory: SharedRange,
    /// VMPL1's key for the secure processor, until the service host takes it.
    pub vmpck: [AtomicU8; 32],
    /// Where each vCPU's block ends, or 0 if Linux has not lent it yet.
    pub block_ends: [AtomicU64; MAX_CPUS],
    /// The gate's top page table, if a service has asked for the gate.
    pub gate_root: AtomicU64,
    /// Set by the service host when Linux may start.
    pub ready: AtomicU8,
    /// Set by the service host, for good, when ring 0 may no longer execute Linux's own frames.
    pub execution_locked: AtomicU8,
}

impl Handoff {
    /// What Linux may do with a frame that is plainly its own. Ask while holding the frame.
    pub fn linux_rights(&self) -> Access {
        match self.execution_locked.load(Ordering::SeqCst) {
            0 => Access::all(),
            _ => Access::all().difference(Access::SUPERVISOR_EXECUTE),
        }
    }
}

const _: () = assert!(size_of::<Handoff>() as u64 <= PAGE_SIZE);

#[repr(C)]
pub struct SharedRange([AtomicU64; 2]);

impl SharedRange {
    pub fn set(&self, range: Range<u64>) {
        self.0[0].store(range.start, Ordering::Release);
        self.0[1].store(range.end, Ordering::Release);
    }

    pub fn get(&self) -> Range<u64> {
        self.0[0].load(Ordering::Acquire)..self.0[1].load(Ordering::Acquire)
    }
}

pub fn handoff() -> &'static Handoff {
    // SAFETY: every image with a monitor has this page, and any bytes are valid atomic integers.
    unsafe { &*(HANDOFF_PAGE as *const Handoff) }
}
