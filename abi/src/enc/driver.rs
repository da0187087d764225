//! How any process creates and runs an enclave. Each open file of [`PATH`](crate::device::PATH) can
//! hold one, which ends when that file is released, or with the address space that runs it.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const fn ioctl<T>(number: u32) -> u32 {
    3 << 30 | (size_of::<T>() as u32) << 16 | 0xb9 << 8 | number
}

/// Its argument is the `FLAG_` bits themselves. Fails with `ENODEV` if the enc service is off.
pub const IOCTL_ENC_CREATE: u32 = 0xb9 << 8 | 0x10;
pub const IOCTL_ENC_ADD: u32 = ioctl::<EncAdd>(0x11);
/// Fails with `EKEYREJECTED` if the signature does not verify.
pub const IOCTL_ENC_START: u32 = ioctl::<EncStart>(0x12);
/// Runs a thread until it needs its process. Fails with `EINTR` for a signal, and with `EBUSY` for a
/// thread that is running or is not this enclave's. An enclave belongs to the address space that
/// first runs it; others get `EPERM`.
pub const IOCTL_ENC_RUN: u32 = ioctl::<EncRun>(0x13);
/// The same, for an [`EncRun`] that ends before `busy`.
pub const IOCTL_ENC_RUN_SHORT: u32 = ioctl::<[u64; 6]>(0x13);
/// Relays a message of a vault's client. Fails with `EAGAIN` while there is no answer.
pub const IOCTL_ENC_CLIENT: u32 = ioctl::<EncClient>(0x14);
/// Holds the enclave and its later forks to limits. A second one fails with `EEXIST`, and one after
/// the first run with `EBUSY`.
pub const IOCTL_ENC_LIMIT: u32 = ioctl::<EncLimit>(0x15);
/// Tells the audit log of an exec inside the enclave, before it happens. Its argument is the address
/// of the program's path, which ends with a zero byte. Rules on `execve` select it.
pub const IOCTL_ENC_EXEC: u32 = 0xb9 << 8 | 0x16;

/// Ranges are added in rising order. How a range is divided among calls does not change the
/// measurement, unless it is of zero pages.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncAdd {
    pub address: u64,
    pub pages: u64,
    pub protection: u64,
    /// Where the process has the contents, with any alignment; or 0 for zero pages.
    pub source: u64,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncStart {
    pub entry: u64,
    /// The first thread's stack for upcalls.
    pub stack: u64,
    pub stack_pages: u64,
    /// Where the process has a [`Signature`](super::identity::Signature), or 0.
    pub signature: u64,
    /// Written by the kernel.
    pub thread: u64,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncRun {
    pub thread: u64,
    /// Set this, from a signal handler too, to give the thread an upcall. The kernel reads it at the
    /// start, and clears it if it passed it on. It is the only input that the kernel writes.
    pub signal: u64,
    /// The result of the thread's yield.
    pub argument: u64,
    /// Written by the kernel: `EXIT_YIELDED` with the thread's value, `EXIT_ENDED` with the reason,
    /// or [`EXIT_FORKED`].
    pub exit: u64,
    pub value: u64,
    pub file: u64,
    /// 0, or the address of a `u32`. While that is not zero the thread holds a lock that its family
    /// needs. So for up to 2 s no signal stops it, not even SIGKILL, and it may have 1 MiB more than
    /// its limits allow. If it went over `max_pages`, the call fails with `ENOMEM` once the word is zero.
    pub busy: u64,
}

/// The enclave has forked. `file` is a new close-on-exec descriptor for the copy, and `value` the
/// copy's thread. The process now forks too, and its child runs that.
pub const EXIT_FORKED: u64 = 0x100;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncClient {
    pub message: u64,
    pub message_size: u64,
    pub answer: u64,
    /// The room for the answer; the kernel writes its size here.
    pub answer_size: u64,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncLimit {
    /// The kernel declines to lend any of the process's memory but this page-aligned range.
    pub lendable: u64,
    pub lendable_size: u64,
    /// Unless 0: a call fails with `ENOMEM` if the enclave needs more frames and evicted pages.
    /// It may copy the pages that its living forks share on top of that, but a family never has more
    /// than the sum of its limits.
    pub max_pages: u64,
}
