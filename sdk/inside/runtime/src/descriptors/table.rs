//! Which descriptors are open, and what the runtime must not take Linux's word for about each.
//!
//! The table knows the first 64 that were inherited and all that were made since, so that Linux cannot
//! give the program one that it is using already. A pinned program has only those that the table knows.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use veil_calls::{Descriptors, Origin, Watch};

use crate::descriptors::file::File;
use crate::sys::sync::{self, Mutex};

/// The same for a descriptor and its duplicates.
type Identity = u64;

#[derive(Clone)]
struct Entry {
    identity: Identity,
    /// With none it is a file of Linux's, of which there is nothing to know.
    file: Option<Arc<dyn File>>,
    /// An `exec` stays in the enclave, so the flag does too. If Linux could set it on a protected file,
    /// the new program would find a descriptor of Linux's under that number, and use it in the clear.
    closes_on_exec: bool,
}

struct Known {
    open: BTreeMap<u32, Entry>,
    /// How many descriptors each has.
    counts: BTreeMap<Identity, u32>,
    /// For each epoll instance, by the descriptor that it watches.
    watches: BTreeMap<Identity, BTreeMap<u32, Watch>>,
    last_identity: Identity,
}

static KNOWN: Mutex<Known> = Mutex::new(Known {
    open: BTreeMap::new(),
    counts: BTreeMap::new(),
    watches: BTreeMap::new(),
    last_identity: 0,
});

/// Files that have lost a descriptor, each with whether that was its last.
type Closed = Vec<(Arc<dyn File>, bool)>;

impl Known {
    fn new_entry(&mut self) -> Entry {
        self.last_identity += 1;
        Entry {
            identity: self.last_identity,
            file: None,
            closes_on_exec: false,
        }
    }

    fn insert(&mut self, descriptor: u32, entry: Entry) {
        *self.counts.entry(entry.identity).or_default() += 1;
        self.open.insert(descriptor, entry);
    }

    /// One that the table lacks was inherited.
    fn adopt(&mut self, descriptor: u32) -> Entry {
        self.open.get(&descriptor).cloned().unwrap_or_else(|| {
            let entry = self.new_entry();
            self.insert(descriptor, entry.clone());
            entry
        })
    }

    fn forget(&mut self, descriptors: RangeInclusive<u32>) -> Closed {
        for watches in self.watches.values_mut() {
            (watches.extract_if(descriptors.clone(), |_, _| true)).for_each(drop);
        }
        let mut closed = Closed::new();
        for (_, entry) in self.open.extract_if(descriptors, |_, _| true) {
            let count = self
                .counts
                .get_mut(&entry.identity)
                .expect("each is counted");
            *count -= 1;
            let was_last = *count == 0;
            if was_last {
                self.counts.remove(&entry.identity);
                self.watches.remove(&entry.identity);
            }
            closed.extend(entry.file.map(|file| (file, was_last)));
        }
        closed
    }
}

/// Files learn of a close once the table is free, but before a fork can copy it.
fn change(action: impl FnOnce(&mut Known) -> Closed) {
    sync::without_fork(|| {
        let closed = action(&mut KNOWN.lock());
        closed
            .into_iter()
            .for_each(|(file, was_last)| file.closed(was_last));
    });
}

/// The table, for one forwarded call.
pub struct Table<'a> {
    /// Whether the descriptors that the call makes are close-on-exec.
    pub closes_on_exec: &'a dyn Fn() -> bool,
}

impl Descriptors for Table<'_> {
    fn made(&self, descriptor: u32, origin: Origin) -> bool {
        let (closes_on_exec, mut is_possible) = ((self.closes_on_exec)(), true);
        change(|known| {
            let entry = match origin {
                Origin::Replacing(from) if from == descriptor => return Closed::new(),
                Origin::New => known.new_entry(),
                Origin::Copy(from) | Origin::Replacing(from) => known.adopt(from),
            };
            let closed = match origin {
                Origin::Replacing(_) => known.forget(descriptor..=descriptor),
                _ => Closed::new(),
            };
            is_possible = !known.open.contains_key(&descriptor);
            if is_possible {
                known.insert(
                    descriptor,
                    Entry {
                        closes_on_exec,
                        ..entry
                    },
                );
            }
            closed
        });
        is_possible
    }

    fn closing(&self, first: u32, last: u32) {
        if first <= last {
            change(|known| known.forget(first..=last));
        }
    }

    fn end(&self) -> u32 {
        let last = KNOWN.lock().open.last_key_value().map(|(last, _)| *last);
        last.map_or(0, |last| last.saturating_add(1))
    }

    fn watch(&self, descriptor: u32, poller: u32, watch: Option<Watch>) -> Option<Watch> {
        let mut known = KNOWN.lock();
        let poller = known.poller(poller);
        match watch {
            Some(watch) => (known.watches.entry(poller).or_default()).insert(descriptor, watch),
            None => known.watches.get_mut(&poller)?.remove(&descriptor),
        }
    }

    fn watched(&self, descriptor: u32, poller: u32) -> Option<Watch> {
        let known = KNOWN.lock();
        known
            .watches
            .get(&known.poller(poller))?
            .get(&descriptor)
            .copied()
    }
}

impl Known {
    /// A descriptor that the table lacks may not be open at all, so it is not adopted.
    fn poller(&self, descriptor: u32) -> Identity {
        (self.open.get(&descriptor)).map_or(!Identity::from(descriptor), |it| it.identity)
    }
}

/// Takes this one as inherited, if the table does not know it.
pub fn adopt(descriptor: u32) {
    KNOWN.lock().adopt(descriptor);
}

pub fn is_known(descriptor: u32) -> bool {
    KNOWN.lock().open.contains_key(&descriptor)
}

pub fn file(descriptor: u32) -> Option<Arc<dyn File>> {
    KNOWN.lock().open.get(&descriptor)?.file.clone()
}

/// The file, unless it is Linux's.
pub fn inside(descriptor: u32) -> Option<Arc<dyn File>> {
    file(descriptor).filter(|it| it.opening().is_some())
}

/// Says what a new descriptor refers to. Another thread may have closed it already.
pub fn attach(descriptor: u32, file: Arc<dyn File>) {
    change(|known| match known.open.get_mut(&descriptor) {
        Some(entry) if known.counts[&entry.identity] == 1 => {
            Closed::from_iter(entry.file.replace(file).map(|old| (old, true)))
        }
        _ => Closed::from([(file, true)]),
    });
}

/// Returns nothing for a descriptor that the table does not know.
pub fn closes_on_exec(descriptor: u32) -> Option<bool> {
    Some(KNOWN.lock().open.get(&descriptor)?.closes_on_exec)
}

/// Changes those that the table knows.
pub fn set_close_on_exec(descriptors: RangeInclusive<u32>, closes: bool) {
    for (_, entry) in KNOWN.lock().open.range_mut(descriptors) {
        entry.closes_on_exec = closes;
    }
}

/// Those that close on `exec`, or else the others.
pub fn list(closes_on_exec: bool) -> Vec<u32> {
    let known = KNOWN.lock();
    let chosen = known
        .open
        .iter()
        .filter(|(_, it)| it.closes_on_exec == closes_on_exec);
    chosen.map(|(descriptor, _)| *descriptor).collect()
}
