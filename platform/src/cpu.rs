//! Single instructions that have no safe wrapper elsewhere. The firmware never executes CPUID.

#![allow(unsafe_code, reason = "RDSEED and RDTSC")]

use core::arch::asm;

use veil_abi::stop::Reason;

use crate::stop::Fatal;

pub use x86_64::instructions::hlt as sleep;

pub fn fill_random(bytes: &mut [u8]) {
    for chunk in bytes.chunks_mut(8) {
        let word = (0..1_000_000).find_map(|_| seed());
        let word = word.unwrap_or_else(|| Fatal::from(Reason::NoRandomness).stop());
        chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
    }
}

fn seed() -> Option<u64> {
    let (word, valid): (u64, u8);
    // SAFETY: it only fills two registers.
    unsafe {
        asm!("rdseed {}", "setc {}", out(reg) word, out(reg_byte) valid, options(nomem, nostack));
    }
    // Some processors report a failure as a valid zero (CVE-2025-62626).
    (valid != 0 && word != 0).then_some(word)
}

/// The host controls this clock: use it for pacing, never for a decision about security.
pub fn cycles() -> u64 {
    // SAFETY: it only fills registers.
    unsafe { core::arch::x86_64::_rdtsc() }
}
