//! Calls from a program in the guest, through Linux's Veil driver.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Exists only when Linux runs under Veil. Anyone may open it, for an [enclave](crate::enc::driver).
/// The ioctls here fail with `EPERM` unless the file was opened with `CAP_SYS_ADMIN` and holds no
/// enclave.
pub const PATH: &str = "/dev/veil";

/// Makes one call: `_IOWR(0xb9, 0, DeviceCall)`.
///
/// It succeeds whenever VMPL1 answered, even with a refusal in `status`. It fails with `EPERM` for
/// log, kci and enc, whose calls are the kernel's own; with `EMSGSIZE` for a request of more than
/// [`MAX_PAYLOAD`](crate::call::MAX_PAYLOAD) bytes; and, after the call, with `EOVERFLOW` if the
/// reply does not fit.
pub const IOCTL_CALL: u32 = 3 << 30 | (size_of::<DeviceCall>() as u32) << 16 | 0xb9 << 8;

/// Names the calling thread as the relay of the owner's channel: `_IO(0xb9, 1)`. This is recorded,
/// and its traffic on the channel's port then is not. Its other calls to services fail with `EPERM`.
pub const IOCTL_RELAY: u32 = 0xb9 << 8 | 1;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct DeviceCall {
    pub service: u32,
    pub call: u32,
    /// The address of the request.
    pub request: u64,
    /// The address of the room for the reply.
    pub reply: u64,
    pub request_size: u32,
    pub reply_capacity: u32,
    /// Written by the kernel.
    pub reply_size: u32,
    /// Written by the kernel: [`STATUS_OK`](crate::call::STATUS_OK) or an error.
    pub status: u32,
}
