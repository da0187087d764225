//! The last step of every way in which an enclave ends itself.

use core::hint::spin_loop;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use veil_calls::Lie;
use veil_window::{Ending, Failure};

use crate::sys::gate;
use crate::sys::slot::{self, Slot};

/// One more than the slot of the first thread that set out to end the enclave, or 0.
static ENDER: AtomicUsize = AtomicUsize::new(0);

/// From now on no other thread takes the family's lock.
pub fn announce() {
    let _ = ENDER.compare_exchange(0, slot::current().index() + 1, SeqCst, SeqCst);
}

pub fn is_announced_by_another(own: &Slot) -> bool {
    ![0, own.index() + 1].contains(&ENDER.load(SeqCst))
}

pub fn end(ending: Ending) -> ! {
    let own = slot::current();
    announce();
    // A thread that ended with the family's lock would end every process that then needs it. One that
    // fails while it holds the lock cannot be waited for.
    while !own.is_in_family.load(SeqCst)
        && (is_announced_by_another(own) || own.others().any(|it| it.is_in_family.load(SeqCst)))
    {
        spin_loop();
    }
    gate::end(ending.reason())
}

pub fn lied(lie: Lie) -> ! {
    end(Ending::Lied(lie))
}

pub fn fail(failure: Failure) -> ! {
    end(Ending::Failed(failure))
}
