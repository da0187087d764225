//! The channel between a vault's client and the enc service.

/// No message or answer is longer.
pub const MAX_MESSAGE: usize = 0x8000;
