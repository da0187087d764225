//! Which descriptors are open, and which of them are of a random device.
//!
//! The numbers are Linux's own. The table knows the first 64 that were inherited and all that were
//! made since, so that Linux cannot give the program one that it is using already.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::RangeInclusive;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use ::veil_calls::{Descriptors, Origin, Watch};
use linux_raw_sys::general::*;

use crate::forward::{self, Arg::Value};
use crate::programs;
use crate::sync::Mutex;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Random,
}

static OPEN: Mutex<BTreeMap<u32, Kind>> = Mutex::new(BTreeMap::new());
static WATCHES: Mutex<BTreeMap<(u32, u32), Watch>> = Mutex::new(BTreeMap::new());
/// Most programs open no random device, and so need no look-up.
static HAS_RANDOM: AtomicBool = AtomicBool::new(false);

pub struct Table;

impl Descriptors for Table {
    fn made(&self, descriptor: u32, origin: Origin) -> bool {
        let source = match origin {
            Origin::Replacing(from) if from == descriptor => return true,
            Origin::Replacing(from) => {
                self.closing(descriptor, descriptor);
                Some(from)
            }
            Origin::Copy(from) => Some(from),
            Origin::New => None,
        };
        let mut open = OPEN.lock();
        let kind = source.and_then(|from| open.get(&from).copied());
        let was_free = open
            .insert(descriptor, kind.unwrap_or(Kind::Plain))
            .is_none();
        drop(open);
        if let Some(from) = source {
            programs::copied(from, descriptor);
        }
        was_free || matches!(origin, Origin::Replacing(_))
    }

    fn closing(&self, first: u32, last: u32) {
        if first <= last {
            programs::closed(first, last);
            remove(&mut OPEN.lock(), first..=last);
            remove(&mut WATCHES.lock(), (first, 0)..=(last, u32::MAX));
        }
    }

    fn end(&self) -> u32 {
        let open = OPEN.lock();
        let last = open.last_key_value().map(|(last, _)| *last);
        last.map_or(0, |last| last.saturating_add(1))
    }

    fn watch(&self, descriptor: u32, poller: u32, watch: Option<Watch>) -> Option<Watch> {
        match watch {
            Some(watch) => WATCHES.lock().insert((descriptor, poller), watch),
            None => WATCHES.lock().remove(&(descriptor, poller)),
        }
    }

    fn watched(&self, descriptor: u32, poller: u32) -> Option<Watch> {
        WATCHES.lock().get(&(descriptor, poller)).copied()
    }
}

fn remove<K: Ord, V>(map: &mut BTreeMap<K, V>, keys: RangeInclusive<K>) {
    map.extract_if(keys, |_, _| true).for_each(drop);
}

/// Takes one bit for each of the first 64.
pub fn inherit(descriptors: u64) {
    let inherited = (0..64).filter(|descriptor| descriptors >> descriptor & 1 != 0);
    OPEN.lock().extend(inherited.map(|it| (it, Kind::Plain)));
}

pub fn mark_random(descriptor: u32) {
    HAS_RANDOM.store(true, Relaxed);
    OPEN.lock().insert(descriptor, Kind::Random);
}

pub fn is_random(descriptor: u64) -> bool {
    HAS_RANDOM.load(Relaxed) && OPEN.lock().get(&(descriptor as u32)) == Some(&Kind::Random)
}

pub fn close_for_exec() {
    let open: Vec<u32> = OPEN.lock().keys().copied().collect();
    for descriptor in open.into_iter().map(u64::from) {
        let flags = forward::own(__NR_fcntl, &mut [Value(descriptor), Value(F_GETFD.into())]);
        if flags.is_ok_and(|flags| flags as u32 & FD_CLOEXEC != 0) {
            let _ = forward::own(__NR_close, &mut [Value(descriptor)]);
        }
    }
}
