//! Calls from Linux to the services.
//!
//! Linux finds Veil with the SVSM query call, and lends one block per vCPU with
//! [`LEND_BLOCK`]. To call, with interrupts off, it fills in the block, stores [`STATE_PENDING`]
//! last, and asks the host to run VMPL1. Only [`STATE_DONE`] means that there is an answer: the
//! host may return early, and then Linux asks again.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Veil's private SVSM protocol: "VEIL" in ASCII.
pub const PROTOCOL: u32 = 0x5645_494c;
pub const PROTOCOL_VERSION: u32 = 1;

/// The protocol's one call. It lends the page-aligned [`BLOCK_SIZE`] bytes at RCX to the level in
/// RDX (1), for the vCPU with the APIC ID in R8, once and for good.
pub const LEND_BLOCK: u32 = 0;

pub const BLOCK_SIZE: usize = 0x10000;
/// The request, and then the reply, lie this far into the block.
pub const PAYLOAD_OFFSET: usize = 64;
pub const MAX_PAYLOAD: usize = BLOCK_SIZE - PAYLOAD_OFFSET;

pub const STATE_IDLE: u8 = 0;
pub const STATE_PENDING: u8 = 1;
pub const STATE_DONE: u8 = 2;

/// The start of a block.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BlockHeader {
    pub state: u8,
    /// Written by VMPL1: one of the `POLLER_` values.
    pub poller: u8,
    /// [`PROTOCOL_VERSION`].
    pub version: u16,
    pub service: u32,
    pub call: u32,
    pub request_size: u32,
    /// Written by VMPL1.
    pub reply_size: u32,
    /// Written by VMPL1: [`STATUS_OK`] or an error.
    pub status: u32,
    /// Must be zero.
    pub reserved: [u8; 32],
    /// The user of the process that caused the call, or the user who made its user namespace,
    /// as Linux claims.
    pub uid: u32,
    /// That process, or 0 if none did.
    pub pid: u32,
}

const _: () = assert!(size_of::<BlockHeader>() == PAYLOAD_OFFSET);

/// No vCPU watches this block: the caller must switch.
pub const POLLER_NONE: u8 = 0;
/// The last vCPU watches all blocks. A caller may spin for a while before it switches.
pub const POLLER_AWAKE: u8 = 1;
/// That vCPU sleeps until it gets an NMI. A caller reads this after it stores its state, with a
/// full barrier between.
pub const POLLER_ASLEEP: u8 = 2;

pub const SERVICE_HOST: u32 = 0;
pub const SERVICE_LOG: u32 = 1;
pub const SERVICE_KCI: u32 = 2;
pub const SERVICE_ENC: u32 = 3;
pub const SERVICE_HANDOVER: u32 = 4;
/// Services that are not part of Veil take numbers from here.
pub const SERVICE_FIRST_CUSTOM: u32 = 0x100;

/// For Linux and the owner. Takes nothing; gives UTF-8 lines of `key=value`. Each service's keys
/// start with its name and a dot: `NAME.id` and `NAME.state` (`on` or `off`) are always there.
pub const HOST_STATUS: u32 = 0;
/// For Linux. Takes a frame of the owner's channel, without its length; gives the frame to return.
pub const HOST_CHANNEL: u32 = 1;
/// For the owner and readers. Gives the word of [facts](crate::facts), and then its signature.
pub const HOST_FACTS: u32 = 2;

pub const STATUS_OK: u32 = 0;
pub const STATUS_BAD_VERSION: u32 = 1;
pub const STATUS_NO_SERVICE: u32 = 2;
pub const STATUS_NO_CALL: u32 = 3;
pub const STATUS_BAD_REQUEST: u32 = 4;
pub const STATUS_DENIED: u32 = 5;
pub const STATUS_BUSY: u32 = 6;
pub const STATUS_FULL: u32 = 7;
pub const STATUS_TOO_LARGE: u32 = 8;
/// The call must be recorded, and the protected log cannot take the record.
pub const STATUS_LOG_FULL: u32 = 9;
/// The secure processor gave no key.
pub const STATUS_NO_CHIP_KEY: u32 = 10;
/// The key is that of a TCB version which this boot does not reach.
pub const STATUS_NEWER_TCB: u32 = 11;
pub const STATUS_NOT_FOUND: u32 = 12;

/// Why a call was refused. A refused call has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub u32);

impl Error {
    pub const BAD_VERSION: Self = Self(STATUS_BAD_VERSION);
    pub const NO_SERVICE: Self = Self(STATUS_NO_SERVICE);
    pub const NO_CALL: Self = Self(STATUS_NO_CALL);
    pub const BAD_REQUEST: Self = Self(STATUS_BAD_REQUEST);
    pub const DENIED: Self = Self(STATUS_DENIED);
    pub const BUSY: Self = Self(STATUS_BUSY);
    pub const FULL: Self = Self(STATUS_FULL);
    pub const TOO_LARGE: Self = Self(STATUS_TOO_LARGE);
    pub const LOG_FULL: Self = Self(STATUS_LOG_FULL);
    pub const NO_CHIP_KEY: Self = Self(STATUS_NO_CHIP_KEY);
    pub const NEWER_TCB: Self = Self(STATUS_NEWER_TCB);
    pub const NOT_FOUND: Self = Self(STATUS_NOT_FOUND);
}

impl core::fmt::Display for Error {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(match *self {
            Self::BAD_VERSION => "the firmware does not know this version of the protocol",
            Self::NO_SERVICE => "no such service is running",
            Self::NO_CALL => "the service has no such call",
            Self::BAD_REQUEST => "the request is malformed",
            Self::DENIED => "the caller may not make this call",
            Self::BUSY => "the service is busy",
            Self::FULL => "the service has no room left",
            Self::TOO_LARGE => "the request or its reply is too large",
            Self::LOG_FULL => {
                "the protected log cannot record it: trim the log, unless Linux has ended"
            }
            Self::NO_CHIP_KEY => "the chip gave no key: restart, with its key unmasked",
            Self::NEWER_TCB => "it was sealed under newer firmware: update the host's, and restart",
            Self::NOT_FOUND => "the service has nothing of that name",
            Self(status) => return write!(f, "status {status}"),
        })
    }
}

impl core::error::Error for Error {}

/// Who is at the far end of the owner's channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Owner,
    /// Holds one of the config's reader keys: may look, but not change.
    Reader,
}
