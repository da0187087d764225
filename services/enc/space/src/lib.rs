//! An enclave's page tables and records, which the gate and the enc service share.
//!
//! They lie in frames that Linux donated, and are only ever seen as atomic words: the two levels
//! and the processor's page walks all reach them at once.

#![no_std]
#![forbid(unsafe_code)]

mod enclave;
mod entry;
mod family;
mod space;
mod thread;

use core::sync::atomic::{AtomicU16, AtomicU64, Ordering::SeqCst};

pub use enclave::{Enclave, Openness, Phase};
pub use entry::{Entry, Kind};
pub use family::{Area, Family};
pub use space::{Leaf, NoFrames, Space};
pub use thread::{Registers, Thread, Waiting};
use veil_abi::enc::ADDRESS_END;
pub use veil_abi::layout::PAGE_SIZE;

/// The contents of a frame.
pub type FrameWords = [AtomicU64; 512];

/// How one level reaches the frames of enclaves.
pub trait Memory: Copy {
    /// Returns the words of a frame, which must be an enclave's.
    fn frame(self, address: u64) -> &'static FrameWords;

    /// One entry for each frame of the VM: a `USE_` value, or how many entries lead to a frame that is
    /// not private. Handles come from Linux, and this table alone says whether they are real.
    fn uses(self) -> &'static [AtomicU16];

    fn use_of(self, address: u64) -> Option<&'static AtomicU16> {
        let entry = self.uses().get((address / PAGE_SIZE) as usize);
        entry.filter(|_| address.is_multiple_of(PAGE_SIZE))
    }

    /// Returns whether the frame's use was `from`, and so is now `to`.
    fn change_use(self, address: u64, from: u16, to: u16) -> bool {
        self.use_of(address)
            .is_some_and(|entry| entry.compare_exchange(from, to, SeqCst, SeqCst).is_ok())
    }

    /// Counts one more entry that leads to a frame, and gives how many there were, unless too many.
    #[inline]
    fn count_up(self, frame: u64) -> Option<u16> {
        let more = |count| (count < USE_MAX_COUNT).then(|| count + 1);
        self.use_of(frame)?.fetch_update(SeqCst, SeqCst, more).ok()
    }

    /// Returns whether that was the last. The entry must be gone from every TLB: from here on,
    /// another enclave may write the frame or free it.
    #[inline]
    fn count_down(self, frame: u64) -> bool {
        self.use_of(frame)
            .is_some_and(|count| count.fetch_sub(1, SeqCst) == 1)
    }
}

pub const USE_MAX_COUNT: u16 = 0xfff0;
pub const USE_CONDEMNED: u16 = 0xfffb;
pub const USE_ENCLAVE: u16 = 0xfffc;
/// The service is working on the enclave.
pub const USE_CLAIMED_ENCLAVE: u16 = 0xfffd;
pub const USE_THREAD: u16 = 0xfffe;
/// The gate is running the thread, or the service is answering it.
pub const USE_CLAIMED_THREAD: u16 = 0xffff;

/// Where `pages` at `address` end, if they are whole pages that an enclave can have.
pub fn range_end(address: u64, pages: u64) -> Option<u64> {
    let end = address.checked_add(pages.checked_mul(PAGE_SIZE)?)?;
    (address.is_multiple_of(PAGE_SIZE) && end <= ADDRESS_END).then_some(end)
}
