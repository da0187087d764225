//! Putting frames together.

use veil_abi::channel::{Header, VERSION};
use zerocopy::IntoBytes;

pub const HEADER_SIZE: usize = size_of::<Header>();

pub fn header(kind: u8, session: u64, sequence: u64) -> Header {
    Header {
        version: VERSION,
        kind,
        session: session.into(),
        sequence: sequence.into(),
    }
}

/// Writes a frame at the start of `out`, and gives its size.
pub fn write(out: &mut [u8], header: &Header, parts: &[&[u8]]) -> usize {
    out[..HEADER_SIZE].copy_from_slice(header.as_bytes());
    parts.iter().fold(HEADER_SIZE, |size, part| {
        out[size..][..part.len()].copy_from_slice(part);
        size + part.len()
    })
}
