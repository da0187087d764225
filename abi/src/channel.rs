//! The owner's channel: how its frames travel, and what is in them.
//!
//! The owner sends one frame and gets one back. Over TCP a frame is a 32-bit length and that many
//! bytes. The rescue port is a serial line with no connections, so there each frame, in both
//! directions, is COBS-encoded, with a zero byte before and after: a cut frame spoils only itself.

use crate::call::MAX_PAYLOAD;

/// The TCP port of the relay, inside the guest.
pub const PORT: u16 = 7411;
pub const MAX_FRAME: usize = MAX_PAYLOAD;
