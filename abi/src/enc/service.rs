//! The driver's calls to the enc service.
//!
//! A request is an [`EncRequest`] and then a list; a reply is an [`EncReply`] and then a list. Frames
//! are 64-bit physical addresses. `STATUS_BUSY` means: try again. `STATUS_FULL` means: donate to the
//! enclave's pool, and try again. After either, the frames in the request are still Linux's.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most frames that `ENC_DONATE` takes, and that any reply gives back.
pub const ENC_MAX_FRAMES: usize = 512;
/// The most pages that one call hashes, encrypts, decrypts or lends.
pub const ENC_MAX_PAGES: usize = 64;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncRequest {
    pub enclave: u64,
    pub address: u64,
    pub pages: u64,
    pub argument: u64,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncReply {
    /// 1 if there is more to do: repeat the call.
    pub incomplete: u64,
    pub thread: u64,
    /// A range in which the enclave no longer has any evicted or lent page.
    pub address: u64,
    pub pages: u64,
}

/// A page on its way out of an enclave, or back.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EncPage {
    pub address: u64,
    /// Holds the ciphertext.
    pub frame: u64,
    pub tag: [u8; 16],
}

/// Lends the frame at `address` for the gate's slots, once and for good.
pub const ENC_LEND_SLOTS: u32 = 0;
/// Makes an enclave with the `FLAG_` bits in `argument`, from two frames. The first is its handle, which
/// the reply has as its `thread`. With no frames, it takes the two, and up to `pages` more for its
/// pool, from the pool of `enclave`: that saves a fork the changes of the frames' owner.
pub const ENC_CREATE: u32 = 1;
/// Takes frames for the pool: all or none.
pub const ENC_DONATE: u32 = 2;
/// Measures and maps `pages` at `address`, above all that were added before, with the `PROT_` bits
/// in `argument`. Takes as many frames, with their contents; or none, for any number of zero pages.
pub const ENC_ADD: u32 = 3;
/// Ends the measurement. `address` is the entry point, and the first thread's stack for upcalls is
/// `pages` at `argument`. The list is empty or a [`Signature`](super::identity::Signature); one that
/// does not verify gives `STATUS_DENIED`. Gives that thread.
pub const ENC_START: u32 = 4;
/// Answers the request of the thread in `argument`. A reply with `pages` asks Linux to drop its
/// records of that range. The thread may ask again.
pub const ENC_SERVE: u32 = 5;
/// Fails the request of the thread in `argument`, or the access for which it needs a loan. A fork
/// that has begun is given up.
pub const ENC_DECLINE: u32 = 6;
/// Takes a step in copying the enclave into the one at `address`, which is new and empty, for the
/// thread in `argument`. Here `STATUS_FULL` is about the copy's pool, and `STATUS_BUSY` lasts until
/// all threads have left. Linux recalls all loans first, and gives the copy the original's evicted
/// pages. The last reply has the copy's thread, and in `pages` how many the two share until a write.
pub const ENC_FORK: u32 = 7;
/// Gives up to `pages` frames of the pool back, zeroed. Here and at `ENC_DESTROY`, a frame can come
/// back from another member of a family of forks than the one to which it was donated.
pub const ENC_SHRINK: u32 = 8;
/// Evicts up to `pages` that were not used lately, and gives an [`EncPage`] for each. It looks at a
/// bounded number, and says `incomplete` unless that took it to the end of the address space. A
/// page can be passed over once. One that a fork still shares takes a frame of the pool. If there is
/// none, it is passed over too; or with an `argument` of 1 the call stops there, and gives 1 in `pages`.
pub const ENC_EVICT: u32 = 9;
/// Takes one [`EncPage`]. `STATUS_BAD_REQUEST` means that the page is not evicted. A wrong one gives
/// `STATUS_DENIED` and ends the enclave. After any refusal the frame is still Linux's.
pub const ENC_RESTORE: u32 = 10;
/// Lends frames for the pages from `address` on, for writing too if `argument` is 1. It stops at the
/// first page that is not outside memory, has a loan already, or is not backed by the next page of
/// the same range. The reply's `pages` says how many it took.
pub const ENC_LEND: u32 = 11;
/// Ends all loans in `pages` at `address`, at most [`ENC_MAX_FRAMES`], which show the process's
/// memory from `argument` on. It needs no memory.
pub const ENC_RECALL: u32 = 12;
/// Ends the enclave and its loans, and gives its frames back, zeroed. It is busy until all threads
/// have left. The handle comes back last. With an `argument` of 1, the frames come in the order of
/// their addresses: that takes a search of all memory, and keeps large pages whole. Otherwise
/// they first fill the pool of the enclave at `address`, if there is one, up to `pages`. A closed vault
/// neither gives nor gets frames in these ways.
pub const ENC_DESTROY: u32 = 13;
/// Takes a message from a vault's client, and gives the answer: see [`client`](super::client).
/// `STATUS_FULL` asks for frames, and `STATUS_BUSY` says that there is no answer yet.
pub const ENC_CLIENT: u32 = 14;
