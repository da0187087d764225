//! How Linux has the gate run a thread, and where the gate lies in its address space.
//!
//! Linux lends one page of [`GateSlot`]s, indexed by APIC ID. To run a thread, with interrupts off,
//! it fills in its slot, stores `STATE_PENDING` last, and asks the host for VMPL2 until the slot
//! says `STATE_DONE`.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::layout::{self, PAGE_SIZE};

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct GateSlot {
    pub state: u64,
    pub thread: u64,
    /// If not zero, the thread gets [`VECTOR_SIGNAL`](super::inside::VECTOR_SIGNAL). The gate has
    /// taken note of it unless the exit is [`EXIT_BUSY`].
    pub signal: u64,
    /// The result of the thread's [`OP_YIELD`](super::inside::OP_YIELD), if it stopped at one.
    pub argument: u64,
    /// Written by the gate: one of the `EXIT_` values, and its details. In a request, the first
    /// detail is the enclave that the thread must belong to.
    pub exit: u64,
    pub details: [u64; 3],
}

const _: () = assert!(size_of::<GateSlot>() * layout::MAX_CPUS == PAGE_SIZE as usize);

/// An interrupt waits for Linux. Run the thread again.
pub const EXIT_INTERRUPTED: u64 = 0;
/// The thread yielded, with the first detail as its value.
pub const EXIT_YIELDED: u64 = 1;
/// The enclave has ended, and the first detail is one of the `END_` values.
pub const EXIT_ENDED: u64 = 2;
/// The handle is not that of an idle thread of the enclave, or the enclave is being forked.
pub const EXIT_BUSY: u64 = 3;
/// The pool is empty: `ENC_DONATE`.
pub const EXIT_NEEDS_FRAMES: u64 = 4;
/// The page at the first detail is evicted: `ENC_RESTORE`.
pub const EXIT_NEEDS_PAGE: u64 = 5;
/// The page at the first detail shows the process's own page at the second: `ENC_LEND`. The third
/// is 1 if the thread writes. The second is 0 if the page is lent already, but only for reading.
pub const EXIT_NEEDS_LOAN: u64 = 6;
/// The thread has a request for the service: `ENC_SERVE`.
pub const EXIT_NEEDS_SERVICE: u64 = 7;
/// The thread asks to fork: `ENC_FORK`, or `ENC_DECLINE`. The copy will need as many page tables as
/// the first detail says, and the second is the size of the original's pool.
pub const EXIT_NEEDS_FORK: u64 = 8;
/// The thread is moving pages that are lent, from the first detail up to the second: `ENC_RECALL`.
pub const EXIT_NEEDS_RECALL: u64 = 9;
/// The pool has gained as many frames as the first detail says, which other members of the family
/// may have paid for: `ENC_SHRINK`.
pub const EXIT_HAS_SPARES: u64 = 10;

/// All of RAM, at this offset.
pub const DIRECT_MAP: u64 = 0xffff_8000_0000_0000;
/// The gate is linked this far above its place in [`layout::GATE`].
pub const IMAGE_OFFSET: u64 = 0xffff_ffff_0000_0000;
/// The gate's text starts with its entry point, and has its descriptor tables at fixed places.
pub const ENTRY: u64 = IMAGE_OFFSET + layout::GATE.start;
pub const GDT: u64 = ENTRY + 0x40;
pub const GDT_SIZE: u64 = 5 * 8;
pub const IDT: u64 = ENTRY + 0x80;
pub const IDT_SIZE: u64 = (super::inside::VECTOR_OP + 1) * 16;
pub const KERNEL_CODE_SELECTOR: u16 = 0x08;

/// Each vCPU has an area of [`CPU_STRIDE`] bytes from here: a guard page, a stack, and at the top
/// [`CPU_DATA_SIZE`] bytes of data that begin with its TSS.
pub const CPU_AREAS: u64 = IMAGE_OFFSET + layout::FIRMWARE.start;
pub const CPU_STRIDE: u64 = 4 * PAGE_SIZE;
pub const CPU_DATA_SIZE: u64 = 0x100;
pub const TSS_SIZE: u64 = 0x68;

/// A read-only page of words that the dispatcher fills in for the gate.
pub const NOTICE: u64 = super::inside::CPUID_PAGE + PAGE_SIZE;
/// The physical address and the length of the table of what each frame is used for.
pub const NOTICE_USES: usize = 0;
pub const NOTICE_FRAMES: usize = 1;
/// The physical address of the slots, or 0 until Linux has lent them.
pub const NOTICE_SLOTS: usize = 2;

/// Where a vCPU's stack ends and its data begins.
pub const fn cpu_data(cpu: usize) -> u64 {
    CPU_AREAS + (cpu as u64 + 1) * CPU_STRIDE - CPU_DATA_SIZE
}
