//! What all the processes of a confined program share, so that forking multiplies no limit.

#![allow(unsafe_code, reason = "shares memory with forked processes")]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, ptr, slice};

use linux_raw_sys::general::{MAP_SHARED, PROT_READ, PROT_WRITE};
use veil_calls::table::{Form, ROWS, Row};

use crate::sys;

const VACANT: u32 = 0;
/// Marks the place of a child that is being made. If its parent is killed just then, the place is
/// lost.
const RESERVED: u32 = u32::MAX;

fn forms() -> impl Iterator<Item = &'static Form> {
    ROWS.iter().flat_map(Row::all_forms)
}

pub struct Family {
    denials: &'static AtomicU32,
    /// One bit for each form of the table: whether it has been reported as lacking a grant.
    reported: &'static [AtomicU32],
    /// The ID of each process.
    places: &'static [AtomicU32],
}

impl Family {
    pub fn found(processes: u16) -> io::Result<Self> {
        let bitmap = forms().count().div_ceil(32);
        let count = 1 + bitmap + usize::from(processes);
        let start = sys::map(4 * count, PROT_READ | PROT_WRITE, MAP_SHARED)?;
        // SAFETY: the memory is zeroed, lasts for ever, and is used only through these atomics.
        let words: &[AtomicU32] = unsafe { slice::from_raw_parts(start as *const _, count) };
        let (denials, (reported, places)) = (&words[0], words[1..].split_at(bitmap));
        if let Some(first) = places.first() {
            first.store(sys::process_id() as u32, SeqCst);
        }
        Ok(Self {
            denials,
            reported,
            places,
        })
    }

    /// Returns the number of this denial, from 1.
    pub fn count_denial(&self) -> u32 {
        let count = self
            .denials
            .fetch_update(SeqCst, SeqCst, |it| it.checked_add(1));
        count.map_or(u32::MAX, |before| before + 1)
    }

    /// Whether no process of the family has asked this about `form` before.
    pub fn is_first_use(&self, form: &Form) -> bool {
        forms().position(|it| ptr::eq(it, form)).is_none_or(|at| {
            let bit = 1 << (at % 32);
            self.reported[at / 32].fetch_or(bit, SeqCst) & bit == 0
        })
    }

    /// Has `fork` make a process if there is a place for one. A process keeps its place until it has
    /// been waited for.
    pub fn fork(&self, fork: &dyn Fn() -> i64) -> Option<i64> {
        let place = self.places.iter().find(|place| {
            let holder = place.load(SeqCst);
            let is_free = holder == VACANT || holder != RESERVED && !sys::exists(holder);
            is_free
                && place
                    .compare_exchange(holder, RESERVED, SeqCst, SeqCst)
                    .is_ok()
        })?;
        let child = fork();
        if child != 0 {
            place.store(u32::try_from(child).unwrap_or(VACANT), SeqCst);
        }
        Some(child)
    }
}
