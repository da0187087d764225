//! What Linux would keep for a sandbox's descriptors: their numbers, and the tokens of its channels.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use linux_raw_sys::general::*;
use veil_window::NO_DEADLINE;

use crate::profiles::vault::clocks;
use crate::sys::errno::*;
use crate::sys::sync::Mutex;

pub const MAX_DESCRIPTORS: u32 = 1024;
/// Of a pipe, as in Linux.
const CAPACITY: u64 = 64 << 10;

static OPEN: Mutex<BTreeMap<u32, Arc<Object>>> = Mutex::new(BTreeMap::new());

/// One direction of a channel.
#[derive(Default)]
pub struct Way {
    pub tokens: AtomicU64,
    /// One of its two ends has been closed or shut.
    pub is_over: AtomicBool,
}

pub enum Kind {
    /// An eventfd, which is also what stands in a file's place.
    Counter {
        value: AtomicU64,
        is_semaphore: bool,
    },
    End {
        incoming: Option<Arc<Way>>,
        outgoing: Option<Arc<Way>>,
    },
    /// An epoll instance, with the events and the data of each descriptor.
    Poller(Mutex<BTreeMap<u32, (u32, u64)>>),
}

pub struct Object {
    pub kind: Kind,
    pub flags: AtomicU32,
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Kind::End { incoming, outgoing } = &self.kind {
            incoming
                .iter()
                .chain(outgoing)
                .for_each(|way| way.is_over.store(true, SeqCst));
        }
    }
}

pub fn get(descriptor: u64) -> Result<Arc<Object>> {
    OPEN.lock().get(&(descriptor as u32)).cloned().ok_or(EBADF)
}

pub fn add(lowest: u32, object: Arc<Object>) -> Result {
    let mut open = OPEN.lock();
    let free = (lowest..MAX_DESCRIPTORS)
        .find(|it| !open.contains_key(it))
        .ok_or(EMFILE)?;
    open.insert(free, object);
    Ok(free.into())
}

pub fn make(kind: Kind, flags: u32) -> Result {
    add(
        0,
        Arc::new(Object {
            kind,
            flags: AtomicU32::new(flags & (O_ACCMODE | O_NONBLOCK)),
        }),
    )
}

pub fn replace(descriptor: u32, object: Arc<Object>) -> Result {
    require(descriptor < MAX_DESCRIPTORS, EBADF)?;
    OPEN.lock().insert(descriptor, object);
    Ok(descriptor.into())
}

/// Returns how many were open.
pub fn close(first: u32, last: u32) -> usize {
    OPEN.lock().extract_if(first..=last, |_, _| true).count()
}

pub fn make_channel(is_socket: bool, flags: u32) -> Result<[u32; 2]> {
    let ways = [Some(Arc::default()), is_socket.then(Arc::default)];
    let make = |side: usize| {
        let (incoming, outgoing) = (ways[side].clone(), ways[side ^ 1].clone());
        let access = if is_socket {
            O_RDWR
        } else {
            [O_RDONLY, O_WRONLY][side]
        };
        make(
            Kind::End { incoming, outgoing },
            flags & O_NONBLOCK | access,
        )
        .map(|it| it as u32)
    };
    let first = make(0)?;
    Ok([first, make(1).inspect_err(|_| _ = close(first, first))?])
}

impl Object {
    /// As `poll` has them.
    pub fn events(&self) -> u32 {
        let when = |condition, events| if condition { events } else { 0 };
        match &self.kind {
            Kind::Counter { value, .. } => POLLOUT | when(value.load(SeqCst) > 0, POLLIN),
            Kind::End { incoming, outgoing } => {
                let is_over =
                    |way: &Option<Arc<Way>>| way.as_ref().map(|it| it.is_over.load(SeqCst));
                let tokens = |way: &Option<Arc<Way>>| way.as_ref().map(|it| it.tokens.load(SeqCst));
                when(tokens(incoming).is_some_and(|it| it > 0), POLLIN)
                    | when(
                        tokens(outgoing).is_some_and(|it| it + u64::from(PIPE_BUF) <= CAPACITY),
                        POLLOUT,
                    )
                    | match (is_over(incoming), is_over(outgoing)) {
                        (Some(true), None) => POLLHUP,
                        (Some(true), Some(both)) => POLLIN | POLLRDHUP | when(both, POLLHUP),
                        (None, Some(true)) => POLLERR,
                        _ => 0,
                    }
            }
            Kind::Poller(_) => 0,
        }
    }

    /// Tries `attempt` until it gives something, unless the call must not wait.
    pub fn wait<T>(
        &self,
        hurries: bool,
        mut attempt: impl FnMut() -> Option<Result<T>>,
    ) -> Result<T> {
        let (hurries, mut outcome) = (hurries || self.flags.load(SeqCst) & O_NONBLOCK != 0, None);
        clocks::spin(NO_DEADLINE, false, || {
            outcome = attempt();
            outcome.is_none() && !hurries
        });
        outcome.unwrap_or(Err(EAGAIN))
    }

    pub fn take_tokens(&self, size: u64, hurries: bool, peeks: bool) -> Result {
        let Kind::End {
            incoming: Some(way),
            ..
        } = &self.kind
        else {
            return Err(EBADF);
        };
        self.wait(hurries, || {
            let is_over = way.is_over.load(SeqCst);
            let had = way.tokens.update(SeqCst, SeqCst, |it| {
                if peeks { it } else { it.saturating_sub(size) }
            });
            (had > 0 || is_over || size == 0).then_some(Ok(had.min(size)))
        })
    }

    pub fn give_tokens(&self, size: u64, hurries: bool) -> Result {
        let Kind::End {
            outgoing: Some(way),
            ..
        } = &self.kind
        else {
            return Err(EBADF);
        };
        let fitting = |had: u64| {
            if size <= PIPE_BUF.into() && had + size > CAPACITY {
                0
            } else {
                size.min(CAPACITY - had)
            }
        };
        let mut done = 0;
        let result = self.wait(hurries, || {
            if way.is_over.load(SeqCst) {
                return Some(Err(EPIPE));
            }
            let had = way
                .tokens
                .update(SeqCst, SeqCst, |it| it + fitting(it).min(size - done));
            done += fitting(had).min(size - done);
            (done == size).then_some(Ok(size))
        });
        result.or_else(|error| unless_moved(done, error))
    }
}
