//! What a *family*, that is an enclave and all its forks, shares and keeps from Linux.
//!
//! One [`Family`] lies in memory that all members see, under one lock. So nothing here waits or
//! asks Linux, and nothing returns what it has allocated. A member can be killed at any time outside
//! that lock. Whatever it uses is therefore on record here, and [`Family::reap`] lets go of it.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod cache;
mod channel;
mod chunks;
mod contents;
mod directory;
pub mod errno;
mod locks;
mod members;
mod mirror;
mod node;
mod semaphores;
mod system_v;
mod waiters;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

pub use cache::{Checked, Hash};
pub use channel::{End, MAX_RIGHTS, Taken, Turn};
pub use chunks::{Area, CHUNK, PAGE};
pub use directory::{New, Renaming};
pub use locks::{Lock, Owner};
pub use members::{Opening, Target};
pub use node::{Attribute, Caller, Status};
pub use semaphores::{MAX_OPERATIONS, MAX_SEMAPHORES, Operation, Semaphore};
pub use system_v::{Header, Table};
pub use waiters::{Bits, TURNS, Word};

/// Names a member, an opening, a node, a channel or a waiter. None is 0, and none is used twice.
pub type Id = u64;

pub struct Family {
    last_id: Id,
    chunks: chunks::Chunks,
    members: BTreeMap<Id, members::Member>,
    openings: BTreeMap<Id, Opening>,
    nodes: BTreeMap<Id, node::Node>,
    volumes: Vec<node::Volume>,
    /// The nodes that stand in for mapped protected files, by directory and file.
    mirrors: BTreeMap<[u64; 2], Id>,
    channels: BTreeMap<Id, channel::Channel>,
    cache: cache::Cache,
    system_v: [system_v::Objects; 2],
    waiters: waiters::Waiters,
}

impl Family {
    /// `pages` is a zeroed part of `area`, aligned to a [`CHUNK`].
    pub fn new(area: &'static dyn Area, pages: Range<u64>) -> Self {
        Self {
            last_id: 0,
            chunks: chunks::Chunks::new(area, pages),
            members: BTreeMap::new(),
            openings: BTreeMap::new(),
            nodes: BTreeMap::new(),
            volumes: Vec::from([node::Volume::new(u64::MAX)]),
            mirrors: BTreeMap::new(),
            channels: BTreeMap::new(),
            cache: Default::default(),
            system_v: Default::default(),
            waiters: Default::default(),
        }
    }

    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }
}
