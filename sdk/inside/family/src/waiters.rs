//! Who sleeps for what, and the futexes in shared memory.
//!
//! A thread sleeps in Linux on one of [`TURNS`] counters, which it picks by the ID of what it waits
//! for. Changes here note which counters are due, and the caller wakes those once it has let go of the
//! lock.

use alloc::vec::Vec;

use crate::{Family, Id};

pub const TURNS: usize = 1024;
/// One for each counter.
pub type Bits = [u64; TURNS / 64];

/// A futex: a node, and an offset in it.
pub type Word = (Id, u64);

#[derive(Default)]
pub struct Waiters {
    awaited: Bits,
    due: Option<Bits>,
    /// In the order of arrival.
    queue: Vec<Waiter>,
}

struct Waiter {
    id: Id,
    member: Id,
    word: Word,
    bits: u32,
}

fn place(id: Id) -> (usize, u64) {
    (id as usize % TURNS / 64, 1 << (id % 64))
}

impl Family {
    /// Notes that the caller is about to sleep until something happens to `id`.
    pub fn expect(&mut self, id: Id) {
        let (index, bit) = place(id);
        self.waiters.awaited[index] |= bit;
    }

    pub(crate) fn wake(&mut self, id: Id) {
        let (index, bit) = place(id);
        if self.waiters.awaited[index] & bit != 0 {
            self.waiters.awaited[index] &= !bit;
            self.waiters.due.get_or_insert_default()[index] |= bit;
        }
    }

    pub fn take_due(&mut self) -> Option<Bits> {
        self.waiters.due.take()
    }

    /// Queues a thread under an ID from [`Family::new_id`]. It may wait on several words.
    pub fn enqueue(&mut self, id: Id, member: Id, word: Word, bits: u32) {
        self.waiters.queue.push(Waiter {
            id,
            member,
            word,
            bits,
        });
    }

    pub fn is_queued(&self, id: Id) -> bool {
        self.waiters.queue.iter().any(|it| it.id == id)
    }

    /// Returns false if it had been woken.
    pub fn dequeue(&mut self, id: Id) -> bool {
        self.waiters.queue.extract_if(.., |it| it.id == id).count() > 0
    }

    /// Returns how many it woke.
    pub fn wake_futex(&mut self, word: Word, count: u32, bits: u32) -> u32 {
        let mut woken = 0;
        while woken < count
            && let Some(at) =
                (self.waiters.queue.iter()).position(|it| it.word == word && it.bits & bits != 0)
        {
            let waiter = self.waiters.queue.remove(at);
            // One that was killed must not use up the wake.
            woken += u32::from(self.is_alive(waiter.member));
            self.wake(waiter.id);
        }
        woken
    }

    /// Returns how many it moved.
    pub fn requeue(&mut self, from: Word, to: Word, count: u32) -> u32 {
        let waiters = self.waiters.queue.iter_mut().filter(|it| it.word == from);
        waiters.take(count as usize).map(|it| it.word = to).count() as u32
    }

    pub(crate) fn forget_waiters(&mut self, member: Id) {
        self.waiters.queue.retain(|it| it.member != member);
    }
}
