//! Exact counts of the operations that cost time on hardware.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Serialize;

use crate::LEVELS;

#[derive(Default, Serialize)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn count(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[derive(Default, Serialize)]
pub struct Stats {
    pub switches: Counter,
    pub rmpadjust: Counter,
    pub pvalidate: Counter,
    /// Indexed by the level left, then the level entered.
    pub switches_from_to: [[Counter; LEVELS]; LEVELS],
    pub invlpgb: Counter,
    pub tlbsync: Counter,
    pub vmgexit: Counter,
    pub hlt: Counter,
    pub nested_faults: Counter,
    pub conversions: Counter,
    pub guest_requests: Counter,
}
