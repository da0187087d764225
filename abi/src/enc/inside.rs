//! What an enclave's code, in ring 3, sees of the gate and the service.
//!
//! A thread starts with cleared registers. It may use x87, SSE, AVX, RDRAND, RDTSC, protection keys
//! and the instructions that set the FS and GS bases. Linux decides when each thread runs.
//!
//! # Upcalls
//! The gate reports a thread's start, its faults, and Linux's signals at the enclave's one entry
//! point. It changes only RIP, RSP and RFLAGS, and leaves an [`Upcall`] at the new RSP. That lies
//! at the top of the thread's own stack for upcalls or, if RSP was within that stack, below RSP and
//! a red zone of 128 bytes. `add rsp, 24; iretq` goes back.
//!
//! `syscall` arrives as an invalid opcode, and CPUID as vector 29 with [`ERROR_CPUID`]. A page
//! fault arrives only if the enclave's own mapping forbids the access, or Linux declined a loan.
//!
//! # Operations
//! `int 32`, with an `OP_` value in RAX and arguments in RDI, RSI, RDX and R10. The result is in
//! RAX, and is one of the `ERROR_` values if negative. RDI, RSI and R10 may change. An operation
//! that needs memory waits until Linux gives some.

use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Upcall {
    /// The processor's vector, [`VECTOR_START`], [`VECTOR_SIGNAL`] or [`VECTOR_NO_LOAN`].
    pub vector: u64,
    pub error_code: u64,
    /// The address of a page fault.
    pub address: u64,
    pub rip: u64,
    pub cs: u64,
    pub rflags: u64,
    pub rsp: u64,
    pub ss: u64,
}

pub const USER_DATA_SELECTOR: u64 = 0x1b;
pub const USER_CODE_SELECTOR: u64 = 0x23;

pub const VECTOR_OP: u64 = 32;
/// The thread's first upcall, from which there is no way back.
pub const VECTOR_START: u64 = 0x100;
/// Linux has something for the thread. It waits while RSP is within the stack for upcalls.
pub const VECTOR_SIGNAL: u64 = 0x101;
/// Linux has no page for the access at `address` to [`MAP_OUTSIDE`] memory: SIGBUS, in its terms.
pub const VECTOR_NO_LOAN: u64 = 0x102;
pub const ERROR_CPUID: u64 = 0x72;

/// The CPUID page, as the secure processor checked it. Every enclave can read it.
pub const CPUID_PAGE: u64 = 0xffff_ffff_ff10_0000;

/// Replaces whatever is in RSI pages at RDI. RDX is a `MAP_` value plus `PROT_` bits. Pages get a
/// frame when first touched, and a large range costs nothing until then.
pub const OP_MAP: u64 = 0;
/// Gives RSI pages at RDI the `PROT_` bits in RDX, and passes over those that are not mapped.
pub const OP_PROTECT: u64 = 1;
/// Leaves for Linux with the value in RDI, and gives Linux's argument, whatever its sign. Linux can
/// resume the thread at any time.
pub const OP_YIELD: u64 = 2;
/// Makes a thread whose stack for upcalls runs from RDI to RSI, and gives its handle. Threads last
/// as long as their enclave: one that has finished yields, and can be used again.
pub const OP_NEW_THREAD: u64 = 3;
/// Ends all threads for good, with the reason in RDI: at least [`END_FIRST_OWN`](super::END_FIRST_OWN).
pub const OP_END: u64 = 4;
/// Makes a copy of the enclave as it is at one instant, with a copy of this thread alone. Gives 0
/// in the original and 1 in the copy. Linux learns of it before either goes on.
pub const OP_FORK: u64 = 5;
/// Moves the entries of RSI pages from RDI to RDX, and leaves the old place unmapped. The two ranges
/// must not overlap. It copies no page, and whatever was at the new place is unmapped. A closed
/// vault can move only private memory.
pub const OP_MOVE: u64 = 6;
/// Returns how many [`MAP_ALIAS`] entries, in all the family, show the page of [`FAMILY`] at RDI. The
/// entries of an enclave that Linux has destroyed do not count. Unwritten [`MAP_COPY`] entries do.
pub const OP_HOLDERS: u64 = 7;
/// What the gate leaves in RAX between the steps of an [`OP_MOVE`], with its progress in R10.
pub const OP_MOVING: u64 = 0x80 | OP_MOVE;

/// Where [`MAP_FAMILY`] goes. An enclave and all its forks are a *family*.
pub const FAMILY: Range<u64> = 0x7f80_0000_0000..super::ADDRESS_END;

/// Nothing: the pages are unmapped.
pub const MAP_NONE: u64 = 0;
/// Zeroed, protected memory.
pub const MAP_PRIVATE: u64 = 1 << 8;
/// Likewise, but a fork shares it and does not copy it. It is never evicted.
pub const MAP_SHARED: u64 = 2 << 8;
/// The Linux process's own memory, from the address in R10 on. Linux can read and change it at any
/// time. It is never executable.
pub const MAP_OUTSIDE: u64 = 3 << 8;
/// Makes all of [`FAMILY`], which must be unmapped, one zeroed and writable area for this enclave and
/// its later forks. They share its page tables, so all see a page whoever touches it first. It is
/// never evicted. [`MAP_NONE`] within it zeroes those pages for all, and frees them. Any other
/// change that reaches into it is refused. RDI and RSI must name all of it. A vault has none.
pub const MAP_FAMILY: u64 = 4 << 8;
/// The pages of [`FAMILY`] from the address in R10 on. They get frames at once. Only unmapped entries
/// are filled. An entry keeps its frame if the area lets go of it. Fails with [`ERROR_FULL`] at a page
/// that some 65,000 entries show already.
pub const MAP_ALIAS: u64 = 5 << 8;
/// Like [`MAP_ALIAS`], but the first write makes the page a private copy.
pub const MAP_COPY: u64 = 6 << 8;

/// From here on the service answers. RDI is the address of a private, writable page, which holds
/// the request at its start and gets the reply there. The result is the size of the reply.
pub const OP_FIRST_OF_SERVICE: u64 = 0x100;
/// Gives the enclave's [`Identity`](super::identity::Identity).
pub const OP_IDENTITY: u64 = 0x100;
/// Takes 64 bytes, and gives a [`Quote`](super::identity::Quote).
pub const OP_QUOTE: u64 = 0x101;
/// Gives up to a page of the VM's own evidence, from the offset in RSI: the attested key, the report
/// that binds it, and the host's certificate table. An enclave's evidence is a quote and then this.
pub const OP_VM_EVIDENCE: u64 = 0x102;
/// Takes a [`KeyRequest`](super::identity::KeyRequest), and gives 32 bytes.
pub const OP_KEY: u64 = 0x103;
/// Takes a [`Name`], and gives up to a page of the secret that the owner has provisioned under that
/// name for this measurement, from the offset in RSI.
pub const OP_SECRET: u64 = 0x104;
/// Takes 32 bytes, and sets the enclave's register to the SHA-256 of its old value and them.
pub const OP_EXTEND: u64 = 0x105;
/// Takes a [`StateRequest`], and returns the 64 bytes of that state, which VMPL1 keeps until the VM
/// ends. They start as zeros.
pub const OP_READ_STATE: u64 = 0x106;
/// Takes a [`StateRequest`], and sets the state to `new`. Fails with [`ERROR_CHANGED`] unless it is `old`.
pub const OP_SWAP_STATE: u64 = 0x107;
/// For [`FLAG_VAULT`](super::FLAG_VAULT). Takes an [`Exchange`], and closes the enclave: from then on
/// it has no [`MAP_OUTSIDE`] page, cannot write a [`MAP_SHARED`] one, and can make no thread and no
/// fork. Once a client has opened its channel the enclave is sealed: whatever would need Linux, a
/// yield too, ends it.
pub const OP_RECEIVE: u64 = 0x108;
/// Takes a [`StateRequest`], and notes that the disk has reached the state `old`. The owner is told
/// only of such states. Fails with [`ERROR_CHANGED`] unless the state is `old`.
pub const OP_SETTLE_STATE: u64 = 0x109;
/// Returns one byte: 1 once the owner has delivered all that it has for this boot, and 0 before.
pub const OP_IS_DELIVERED: u64 = 0x10a;
/// Returns the [`Tcb`](crate::tcb::Tcb) at which new data is to be sealed in this boot.
pub const OP_SEALING_TCB: u64 = 0x10b;

pub const ERROR_BAD_REQUEST: u64 = -22_i64 as u64;
/// Linux declined.
pub const ERROR_DECLINED: u64 = -12_i64 as u64;
/// There is no such secret, the owner has provisioned no root, or the enclave has no signer or is unpinned.
pub const ERROR_NO_KEY: u64 = -126_i64 as u64;
/// The owner has approved another in its place, or a higher security version has changed this state.
pub const ERROR_RETIRED: u64 = -128_i64 as u64;
/// The secure processor gave no key.
pub const ERROR_NO_CHIP_KEY: u64 = -129_i64 as u64;
/// The key is that of a TCB version which this boot does not reach.
pub const ERROR_NEWER_TCB: u64 = -127_i64 as u64;
pub const ERROR_CHANGED: u64 = -116_i64 as u64;
pub const ERROR_FULL: u64 = -28_i64 as u64;

/// Padded with NULs.
pub type Name = [u8; 32];

/// Names a state, and the values that an operation on it needs.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct StateRequest {
    pub name: Name,
    pub old: [u8; 64],
    pub new: [u8; 64],
    /// Whose state it is: the measurement's, or with [`BIND_SIGNER`](super::identity::BIND_SIGNER)
    /// that of all enclaves of this signer and product.
    pub binding: u8,
}

/// Two page-aligned ranges of private, writable memory, and the memory to have in hand.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Exchange {
    /// Its first 8 bytes stay as they are until all the input has arrived behind them. Then they
    /// become its size plus one.
    pub input: u64,
    pub input_capacity: u64,
    /// Once the enclave has ended, in whatever way, the client gets all of these bytes.
    pub output: u64,
    pub output_size: u64,
    /// How many frames the pool must hold before the enclave is sealed.
    pub frames: u64,
}
