//! From a handle that Linux names to an enclave or a thread that this vCPU alone works on.

use core::ops::Deref;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use veil_service::Error;
use veil_space::{
    Enclave, Memory, Openness, Space, Thread, USE_CLAIMED_ENCLAVE, USE_CLAIMED_THREAD, USE_ENCLAVE,
};

use crate::books::Books;
use crate::{Donated, Enc};

/// Longer than a step of the gate takes, unless the host has paused it.
const LOCK_ATTEMPTS: usize = 1 << 12;

pub(crate) struct Claimed {
    enclave: Enclave<Donated>,
    pub books: Books,
}

impl Deref for Claimed {
    type Target = Enclave<Donated>;

    fn deref(&self) -> &Enclave<Donated> {
        &self.enclave
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.books.save(self.enclave);
        self.memory
            .change_use(self.handle, USE_CLAIMED_ENCLAVE, USE_ENCLAVE);
    }
}

pub(crate) struct ClaimedThread(Thread, Donated);

impl Deref for ClaimedThread {
    type Target = Thread;

    fn deref(&self) -> &Thread {
        &self.0
    }
}

impl Drop for ClaimedThread {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}

fn refusal(memory: Donated, handle: u64, claimed: u16) -> Error {
    // The use that comes before the claimed one means that it was released just now.
    match memory.use_of(handle).map(|it| it.load(SeqCst)) {
        Some(found) if found == claimed || found == claimed - 1 => Error::BUSY,
        _ => Error::BAD_REQUEST,
    }
}

impl Enc {
    pub(crate) fn claim(&self, handle: u64) -> Result<Claimed, Error> {
        if !self
            .memory()
            .change_use(handle, USE_ENCLAVE, USE_CLAIMED_ENCLAVE)
        {
            return Err(refusal(self.memory(), handle, USE_CLAIMED_ENCLAVE));
        }
        let enclave = Enclave::at(self.memory(), handle);
        Ok(Claimed {
            enclave,
            books: Books::load(enclave),
        })
    }
}

impl Claimed {
    /// The page tables, unless teardown has begun to take them apart.
    pub fn space(&self) -> Result<Space<Donated>, Error> {
        match self.books.teardown {
            0 => self.remains(),
            _ => Err(Error::DENIED),
        }
    }

    /// The pool, for frames that pass between enclaves. They keep their contents, which is safe
    /// since all of a frame is overwritten as it leaves a pool. A closed vault's program could
    /// signal with their number or their order.
    pub fn open_pool(&self) -> Result<Space<Donated>, Error> {
        match self.openness() {
            Openness::Open => self.space(),
            _ => Err(Error::DENIED),
        }
    }

    pub fn remains(&self) -> Result<Space<Donated>, Error> {
        (0..LOCK_ATTEMPTS)
            .find_map(|_| self.try_lock())
            .ok_or(Error::BUSY)
    }

    pub fn thread(&self, handle: u64) -> Result<ClaimedThread, Error> {
        let thread = Thread::claim(self.memory, handle);
        let thread = thread.ok_or_else(|| refusal(self.memory, handle, USE_CLAIMED_THREAD))?;
        let thread = ClaimedThread(thread, self.memory);
        let is_own = thread.enclave().load(Relaxed) == self.handle;
        is_own.then_some(thread).ok_or(Error::BAD_REQUEST)
    }

    /// Call after a change of phase, which keeps new threads out.
    pub fn require_empty(&self) -> Result<(), Error> {
        (self.inside().load(SeqCst) == 0)
            .then_some(())
            .ok_or(Error::BUSY)
    }

    pub fn require_pool(&self, frames: u64) -> Result<(), Error> {
        (self.pool_size().load(Relaxed) >= frames)
            .then_some(())
            .ok_or(Error::FULL)
    }
}
