//! The calls behind `veil.h`. A program makes them as system calls, which the runtime answers;
//! Linux gives `ENOSYS`. Each gives a size, or a negated `errno`. Too little room gives `ERANGE`,
//! and no room at all, with a null pointer, asks for the size.

/// `(data[64], evidence, room)`
pub const CALL_ATTEST: u64 = 0x5600;
/// `(flags, data, size, sealed, room)`
pub const CALL_SEAL: u64 = 0x5601;
/// `(sealed, size, data, room)`. `EBADMSG` if it was changed or is another's; `ENOKEY` until the
/// owner has provisioned the root that it needs.
pub const CALL_UNSEAL: u64 = 0x5602;
/// `(name, secret, room)`, with a C string of at most 32 bytes. `ENOKEY` until it is provisioned.
pub const CALL_SECRET: u64 = 0x5603;
/// `(data, size)`: extends the register with the SHA-256 of the data.
pub const CALL_EXTEND: u64 = 0x5604;
/// `(identity, room)`: an [`Identity`](super::identity::Identity).
pub const CALL_IDENTITY: u64 = 0x5605;
/// `()`: makes /dev/shm and System V objects Linux's, for `veil-cc --veil-shared-memory`.
pub const CALL_USE_LINUXS_MEMORY: u64 = 0x5606;

/// Seals to the signer and product, not to the measurement.
pub const SEAL_TO_SIGNER: u64 = 1 << 0;
/// Seals under the owner's root, not the chip's. `ENOKEY` until that is provisioned.
pub const SEAL_PORTABLE: u64 = 1 << 1;
/// How much longer sealed data is.
pub const SEAL_OVERHEAD: usize = 64;
