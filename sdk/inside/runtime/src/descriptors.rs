//! Which descriptors are open, and what the runtime must not take Linux's word for about each.
//!
//! The numbers are Linux's own. The table knows the first 64 that were inherited and all that were
//! made since, so that Linux cannot give the program one that it is using already. A pinned program
//! has only those that the table knows.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use ::veil_calls::{Call, Descriptors, Origin, Watch};
use linux_raw_sys::general::*;

use crate::forward::{self, Arg::Value};
use crate::sync::Mutex;
use crate::{programs, user};

pub const TIOCGPTPEER: u32 = 0x5441;

/// The same for a descriptor and its duplicates. That of an inherited one is its number.
type FileId = u64;

/// Where the bytes come from that the program reads from a file descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Linux,
    /// The processor's random numbers.
    Random,
    /// It is a standard input that the manifest does not name, and reads as empty.
    Withheld,
    /// It is only for output.
    None,
}

#[derive(Clone, Copy)]
struct Entry {
    file: FileId,
    source: Source,
    closes_on_exec: bool,
}

impl Entry {
    fn of(file: FileId) -> Self {
        Self {
            file,
            source: Source::Linux,
            closes_on_exec: false,
        }
    }
}

struct Known {
    open: BTreeMap<u32, Entry>,
    /// For each epoll instance, by the descriptor that it watches.
    watches: BTreeMap<FileId, BTreeMap<u32, Watch>>,
}

static KNOWN: Mutex<Known> = Mutex::new(Known {
    open: BTreeMap::new(),
    watches: BTreeMap::new(),
});
static NEXT_FILE: AtomicU64 = AtomicU64::new(1 << 32);
/// Most programs open no random device, and so need no look-up.
static HAS_RANDOM: AtomicBool = AtomicBool::new(false);

impl Known {
    fn entry(&self, descriptor: u32) -> Entry {
        let inherited = Entry::of(descriptor.into());
        self.open.get(&descriptor).copied().unwrap_or(inherited)
    }

    fn forget(&mut self, descriptors: RangeInclusive<u32>) {
        for watches in self.watches.values_mut() {
            (watches.extract_if(descriptors.clone(), |_, _| true)).for_each(drop);
        }
        let closed = self.open.extract_if(descriptors, |_, _| true);
        let pollers = closed.filter(|(_, it)| self.watches.contains_key(&it.file));
        for (_, poller) in Vec::from_iter(pollers) {
            if self.open.values().all(|it| it.file != poller.file) {
                self.watches.remove(&poller.file);
            }
        }
    }
}

/// The table, for as long as this call takes.
pub struct Table<'a>(pub &'a Call);

impl Descriptors for Table<'_> {
    fn made(&self, descriptor: u32, origin: Origin) -> bool {
        let closes_on_exec = ::veil_calls::closes_on_exec(self.0, &user::Program);
        let mut known = KNOWN.lock();
        let (source, entry) = match origin {
            Origin::Replacing(from) if from == descriptor => return true,
            Origin::New | Origin::Copy(_) if known.open.contains_key(&descriptor) => return false,
            Origin::New => (None, Entry::of(NEXT_FILE.fetch_add(1, Relaxed))),
            Origin::Copy(from) | Origin::Replacing(from) => (Some(from), known.entry(from)),
        };
        if let Origin::Replacing(_) = origin {
            known.forget(descriptor..=descriptor);
        }
        let entry = Entry {
            closes_on_exec,
            ..entry
        };
        known.open.insert(descriptor, entry);
        drop(known);
        if let Some(from) = source {
            programs::copied(from, descriptor);
        }
        true
    }

    fn closing(&self, first: u32, last: u32) {
        if first <= last {
            programs::closed(first, last);
            KNOWN.lock().forget(first..=last);
        }
    }

    fn end(&self) -> u32 {
        let last = KNOWN.lock().open.last_key_value().map(|(last, _)| *last);
        last.map_or(0, |last| last.saturating_add(1))
    }

    fn watch(&self, descriptor: u32, poller: u32, watch: Option<Watch>) -> Option<Watch> {
        let mut known = KNOWN.lock();
        let poller = known.entry(poller).file;
        match watch {
            Some(watch) => (known.watches.entry(poller).or_default()).insert(descriptor, watch),
            None => known.watches.get_mut(&poller)?.remove(&descriptor),
        }
    }

    fn watched(&self, descriptor: u32, poller: u32) -> Option<Watch> {
        let known = KNOWN.lock();
        let watches = known.watches.get(&known.entry(poller).file)?;
        watches.get(&descriptor).copied()
    }
}

/// Takes one bit for each of the first 64.
pub fn inherit(descriptors: u64) {
    let inherited = (0..u64::BITS).filter(|descriptor| descriptors >> descriptor & 1 != 0);
    (KNOWN.lock().open).extend(inherited.map(|it| (it, Entry::of(it.into()))));
}

/// Takes these as the inherited ones, in place of those that Linux named.
pub fn inherit_only(descriptors: impl Iterator<Item = (u32, Source)>) {
    KNOWN.lock().open.clear();
    for (descriptor, source) in descriptors {
        adopt(descriptor);
        set_source(descriptor, source);
    }
}

/// Returns `None` for a descriptor that the table does not know.
pub fn source(descriptor: u32) -> Option<Source> {
    Some(KNOWN.lock().open.get(&descriptor)?.source)
}

pub fn set_source(descriptor: u32, source: Source) {
    HAS_RANDOM.fetch_or(source == Source::Random, Relaxed);
    if let Some(entry) = KNOWN.lock().open.get_mut(&descriptor) {
        entry.source = source;
    }
}

pub fn is_random(descriptor: u64) -> bool {
    HAS_RANDOM.load(Relaxed) && source(descriptor as u32) == Some(Source::Random)
}

/// Gives nothing for a descriptor that the table does not know.
pub fn closes_on_exec(descriptor: u32) -> Option<bool> {
    Some(KNOWN.lock().open.get(&descriptor)?.closes_on_exec)
}

/// Of those that the table knows.
pub fn set_close_on_exec(descriptors: RangeInclusive<u32>, closes: bool) {
    for (_, entry) in KNOWN.lock().open.range_mut(descriptors) {
        entry.closes_on_exec = closes;
    }
}

/// Takes this one as inherited, if the table does not know it.
pub fn adopt(descriptor: u32) {
    let inherited = Entry::of(descriptor.into());
    KNOWN.lock().open.entry(descriptor).or_insert(inherited);
}

pub fn close_for_exec() {
    let open = KNOWN.lock().open.clone();
    for (descriptor, _) in open.into_iter().filter(|(_, it)| it.closes_on_exec) {
        let _ = forward::own(__NR_close, &mut [Value(descriptor.into())]);
    }
}
