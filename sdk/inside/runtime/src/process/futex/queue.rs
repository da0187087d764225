//! Waiting on a futex, and waking those who do.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::FUTEX_BITSET_MATCH_ANY;
use veil_family::{Id, Word};
use veil_window::REALTIME;

use crate::memory::regions::Backing;
use crate::memory::source::Home;
use crate::memory::{space, user};
use crate::process::thread::{self, Thread};
use crate::sys::clock::{self, Clock, SECOND};
use crate::sys::errno::*;
use crate::sys::sleep::{self, Patience};
use crate::sys::sync::Mutex;
use crate::sys::{family, waiting};

pub const ANY: u32 = FUTEX_BITSET_MATCH_ANY;
/// A thread can sleep in one place only. One that waits on futexes in several looks this often.
const GLANCE: u64 = SECOND / 200;

struct Waiter {
    address: u64,
    bits: u32,
    thread: &'static Thread,
    /// The futex's place among those that the thread waits on.
    index: u32,
}

/// Those of private memory, in the order of arrival.
static WAITERS: Mutex<Vec<Waiter>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Private,
    Family(Word),
    /// At this offset in the arena, where Linux keeps the queue.
    Outside(u64),
}

#[derive(Clone, Copy)]
pub struct Futex {
    pub address: u64,
    place: Place,
}

impl Futex {
    pub fn at(address: u64, is_private: bool) -> Result<Self> {
        require(address.is_multiple_of(4), EINVAL)?;
        if is_private {
            return Ok(Self {
                address,
                place: Place::Private,
            });
        }
        let place = match space::kind_at(address).ok_or(EFAULT)?.backing {
            Backing::Outside { shift, .. } => Place::Outside(address.wrapping_add(shift)),
            Backing::Paged(paged) if paged.is_shared => {
                let (Home::Cache(id) | Home::Node(id) | Home::Mirror(id)) = paged.source.home();
                Place::Family((id, address.wrapping_add(paged.shift)))
            }
            _ => Place::Private,
        };
        Ok(Self { address, place })
    }

    pub fn expect(self, expected: u32) -> Result<()> {
        require(user::load_atomically(self.address)? == expected, EAGAIN)
    }

    fn enqueue_inside(self, expected: u32, bits: u32, index: u32) -> Result<()> {
        let (address, thread, mut waiters) = (self.address, thread::current(), WAITERS.lock());
        self.expect(expected)?;
        waiters.push(Waiter {
            address,
            bits,
            thread,
            index,
        });
        Ok(())
    }

    fn enqueue_in_family(self, word: Word, expected: u32, bits: u32) -> Result<Id> {
        // The page cannot come in under the lock.
        self.expect(expected)?;
        family::with(|family| {
            self.expect(expected).map_err(|_| EAGAIN)?;
            let id = family.new_id();
            family.enqueue(id, family::member(), word, bits);
            Ok(id)
        })
    }

    pub fn wait(self, expected: u32, bits: u32, patience: Patience) -> Result<()> {
        match self.place {
            Place::Private => {
                let woken_by = &thread::current().woken_by;
                woken_by.store(0, SeqCst);
                self.enqueue_inside(expected, bits, 0)?;
                // A wake that has counted this thread must not be lost.
                let slept = sleep::park_until(patience, || woken_by.load(SeqCst) != 0);
                slept.or_else(|error| dequeue_inside().map(drop).ok_or(error))
            }
            Place::Family(word) => {
                let id = self.enqueue_in_family(word, expected, bits)?;
                let slept =
                    waiting::until(id, patience, |it| Ok((!it.is_queued(id)).then_some(())));
                slept.or_else(|error| require(!family::with(|it| it.dequeue(id)), error))
            }
            Place::Outside(offset) => {
                self.expect(expected)?;
                sleep::wait(offset, expected, bits, patience)
            }
        }
    }

    pub fn wake(self, count: u32, bits: u32) -> u32 {
        match self.place {
            Place::Private => {
                let woken = self.take_waiters(&mut WAITERS.lock(), count, bits);
                unpark(&woken)
            }
            Place::Family(word) => family::with(|family| family.wake_futex(word, count, bits)),
            Place::Outside(offset) => sleep::wake(offset, count, bits),
        }
    }

    pub fn has_plain_waiter(self) -> bool {
        let is_plain = |it: &Waiter| it.address == self.address && it.bits == ANY;
        WAITERS.lock().iter().any(is_plain)
    }

    /// The caller unparks them.
    fn take_waiters(self, all: &mut Vec<Waiter>, count: u32, bits: u32) -> Vec<Waiter> {
        let is_meant = |it: &mut Waiter| it.address == self.address && it.bits & bits != 0;
        let taken = all.extract_if(.., is_meant).take(count as usize);
        taken
            .inspect(|it| it.thread.woken_by.store(it.index + 1, SeqCst))
            .collect()
    }

    pub fn requeue(self, to: Self, counts: [u32; 2], expected: Option<u32>) -> Result<u32> {
        require(counts.iter().all(|count| *count as i32 >= 0), EINVAL)?;
        let [to_wake, to_move] = counts;
        let check = || expected.map_or(Ok(()), |expected| self.expect(expected));
        check()?;
        match (self.place, to.place) {
            (Place::Private, Place::Private) => {
                let mut waiters = WAITERS.lock();
                check()?;
                let woken = self.take_waiters(&mut waiters, to_wake, ANY);
                let left = waiters.iter_mut().filter(|it| it.address == self.address);
                let moved = left
                    .take(to_move as usize)
                    .map(|it| it.address = to.address)
                    .count();
                drop(waiters);
                Ok(unpark(&woken) + moved as u32)
            }
            (Place::Family(from), Place::Family(to)) => family::with(|family| {
                check().map_err(|_| EAGAIN)?;
                Ok(family.wake_futex(from, to_wake, ANY) + family.requeue(from, to, to_move))
            }),
            // They find that they were woken early, and wait again.
            _ => Ok(self.wake((to_wake + to_move).min(i32::MAX as u32), ANY)),
        }
    }
}

fn unpark(woken: &[Waiter]) -> u32 {
    woken.iter().for_each(|it| sleep::unpark(it.thread.slot()));
    woken.len() as u32
}

/// Returns the place of the futex that has woken this thread, if one has.
fn dequeue_inside() -> Option<u32> {
    WAITERS.lock().retain(|it| !it.thread.is_current());
    thread::current().woken_by.load(SeqCst).checked_sub(1)
}

/// Waits on futexes, each with its expected value, and returns the place of one that was woken.
pub fn wait_on_any(futexes: &[(Futex, u32)], patience: Patience) -> Result<u32> {
    let woken_by = &thread::current().woken_by;
    woken_by.store(0, SeqCst);
    let mut queued = Vec::new();
    let mut wait = || -> Result<u32> {
        for (index, &(futex, expected)) in (0..).zip(futexes) {
            match futex.place {
                Place::Private => futex.enqueue_inside(expected, ANY, index)?,
                Place::Family(word) => {
                    queued.push((index, futex.enqueue_in_family(word, expected, ANY)?))
                }
                Place::Outside(_) => futex.expect(expected)?,
            }
        }
        let is_private = futexes.iter().all(|it| it.0.place == Place::Private);
        let clock = if patience.flags & REALTIME != 0 {
            Clock::Realtime
        } else {
            Clock::Monotonic
        };
        loop {
            let soon = if is_private {
                u64::MAX
            } else {
                clock::now(clock) + GLANCE
            };
            let deadline = patience.deadline.min(soon);
            match sleep::park_until(
                Patience {
                    deadline,
                    ..patience
                },
                || woken_by.load(SeqCst) != 0,
            ) {
                Err(ETIMEDOUT) if deadline < patience.deadline => {}
                slept => return slept.map(|()| 0),
            }
            let has_changed = |it: &(Futex, u32)| {
                matches!(it.0.place, Place::Outside(_)) && it.0.expect(it.1).is_err()
            };
            let woken = family::with(|family| {
                queued
                    .iter()
                    .find(|it| !family.is_queued(it.1))
                    .map(|it| it.0)
            });
            if let Some(index) = woken.or(futexes.iter().position(has_changed).map(|it| it as u32))
            {
                return Ok(index);
            }
        }
    };
    let result = wait();
    let woken = queued
        .iter()
        .filter(|it| !family::with(|family| family.dequeue(it.1)));
    let woken = woken.map(|it| it.0).min();
    dequeue_inside().or(woken).map_or(result, Ok)
}

pub fn wake_one(address: u64) -> Result<u32> {
    Ok(Futex::at(address, false)?.wake(1, ANY))
}

/// The threads that waited are gone, after a fork or for a new program.
pub fn forget_waiters() {
    WAITERS.lock().clear();
}
