//! Lets two tests at a time use VMs. A test may use several, so that it never waits for itself.

use std::collections::HashMap;
use std::sync::{Condvar, LazyLock, Mutex};
use std::thread::{self, ThreadId};

/// The full run counts level switches against their targets, which a second VM would disturb.
fn tests_at_once() -> usize {
    if crate::full() { 1 } else { 2 }
}

static HOLDERS: LazyLock<Mutex<HashMap<ThreadId, usize>>> = LazyLock::new(Mutex::default);
static RELEASED: Condvar = Condvar::new();

pub struct Slot(ThreadId);

impl Slot {
    pub fn take() -> Self {
        let test = thread::current().id();
        let taken = |it: &mut HashMap<_, _>| it.len() >= tests_at_once() && !it.contains_key(&test);
        let mut holders = RELEASED.wait_while(HOLDERS.lock().unwrap(), taken).unwrap();
        *holders.entry(test).or_default() += 1;
        Self(test)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut holders = HOLDERS.lock().unwrap();
        holders.entry(self.0).and_modify(|count| *count -= 1);
        holders.retain(|_, count| *count > 0);
        RELEASED.notify_all();
    }
}
