//! The form of the calls that may take several steps.

use alloc::string::ToString;

use veil_abi::kci::{
    KCI_CHECK, KCI_DONE, KCI_END_INIT, KCI_INCOMPLETE, KCI_LINK, KCI_LOCK, KCI_REFUSED,
    KCI_RELEASE, KCI_STEP_PAGES, KciKernel, KciPlacement, KciProgress,
};
use veil_module::Refusal;
use veil_service::{Error, PAGE_SIZE};
use zerocopy::{FromBytes, FromZeros, Immutable, Unalign};

pub const STEP_BYTES: usize = KCI_STEP_PAGES * PAGE_SIZE;
/// How many entries of one of Linux's arrays a call handles.
pub const STEP_ENTRIES: usize = 8192;

/// Why a job did not reach its end in this call.
pub enum Stop {
    Incomplete,
    Refused(Refusal),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

pub fn incomplete_unless(is_done: bool) -> Result<(), Stop> {
    is_done.then_some(()).ok_or(Stop::Incomplete)
}

#[derive(Clone, Copy)]
pub enum Task<'a> {
    Lock(&'a Unalign<KciKernel>),
    Check { size: u64 },
    Link(KciPlacement),
    EndInit,
    Release,
}

pub struct Job<'a> {
    pub module: usize,
    pub task: Task<'a>,
    pub offer: Offer<'a>,
}

/// The frames that a request names.
pub struct Offer<'a> {
    frames: &'a [Unalign<u64>],
    taken: usize,
}

impl<'a> Job<'a> {
    pub fn read(call: u32, mut request: &'a [u8]) -> Result<Self, Error> {
        let module = take::<u64>(&mut request)?.get() as usize;
        let task = match call {
            KCI_LOCK if module == 0 => Task::Lock(take(&mut request)?),
            KCI_CHECK => Task::Check {
                size: take::<u64>(&mut request)?.get(),
            },
            KCI_LINK => Task::Link(take::<KciPlacement>(&mut request)?.get()),
            KCI_END_INIT => Task::EndInit,
            KCI_RELEASE => Task::Release,
            _ => return Err(Error::BAD_REQUEST),
        };
        let frames = array(request, KCI_STEP_PAGES)?;
        let offer = Offer { frames, taken: 0 };
        Ok(Self {
            module,
            task,
            offer,
        })
    }

    pub fn progress(&self, outcome: Result<(), Stop>) -> KciProgress {
        let mut progress = KciProgress::new_zeroed();
        progress.module = self.module as u32;
        progress.frames_taken = self.offer.taken as u32;
        progress.state = match outcome {
            Ok(()) => KCI_DONE,
            Err(Stop::Incomplete) => KCI_INCOMPLETE,
            Err(Stop::Refused(refusal)) => {
                let [message @ .., _nul] = &mut progress.message;
                for (place, byte) in message.iter_mut().zip(refusal.to_string().bytes()) {
                    *place = byte;
                }
                progress.error = refusal.errno().unsigned_abs();
                KCI_REFUSED
            }
        };
        progress
    }
}

impl Offer<'_> {
    pub fn remaining(&self) -> impl Iterator<Item = u64> {
        self.frames[self.taken..].iter().map(Unalign::get)
    }

    pub fn mark_taken(&mut self, count: usize) {
        self.taken += count;
    }
}

pub fn take<'a, T: FromBytes + Immutable>(request: &mut &'a [u8]) -> Result<&'a Unalign<T>, Error> {
    let (value, rest) = Unalign::ref_from_prefix(request).or(Err(Error::BAD_REQUEST))?;
    *request = rest;
    Ok(value)
}

pub fn array<T: FromBytes + Immutable>(bytes: &[u8], limit: usize) -> Result<&[Unalign<T>], Error> {
    let entries = <[Unalign<T>]>::ref_from_bytes(bytes).or(Err(Error::BAD_REQUEST))?;
    (entries.len() <= limit)
        .then_some(entries)
        .ok_or(Error::TOO_LARGE)
}
