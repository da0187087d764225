//! The enc service: it builds enclaves from frames that Linux donates, and measures, attests,
//! evicts, forks and wipes them. The gate runs their threads.

#![no_std]
#![forbid(unsafe_code)]

mod books;
mod building;
mod claim;
mod eviction;
mod fork;
mod keys;
mod loans;
mod owner;
mod requests;
mod roster;
mod states;
mod store;
mod teardown;
mod vault;
mod words;

use core::fmt;
use core::sync::atomic::{AtomicU16, AtomicU64, Ordering::Relaxed};

use spin::Mutex;
use veil_abi::call::SERVICE_ENC;
use veil_abi::enc::ENC_MEMORY;
use veil_abi::enc::client::TERMS_LABEL;
use veil_abi::enc::identity::QUOTE_LABEL;
use veil_abi::enc::service::*;
use veil_service::{BootConfig, Error, Event, Gate, Host, Needs, Reply, Role, Service, Startup};
use veil_space::{FrameWords, Memory};
use zerocopy::FromBytes;

use crate::eviction::Pager;
use crate::keys::CHIP_ROOT_LABEL;
use crate::roster::Roster;
use crate::store::Store;

/// The frames that Linux has donated to enclaves.
#[derive(Clone, Copy)]
pub(crate) struct Donated(&'static dyn Gate, &'static [AtomicU16]);

impl Memory for Donated {
    fn frame(self, address: u64) -> &'static FrameWords {
        self.0.frame(address)
    }

    fn uses(self) -> &'static [AtomicU16] {
        self.1
    }
}

pub struct Enc {
    gate: &'static dyn Gate,
    host: &'static dyn Host,
    pager: Pager,
    roster: Mutex<Roster>,
    store: Mutex<Store>,
    /// Held while a frame's count of loans and its state change together.
    loans: Mutex<()>,
    frames: AtomicU64,
    borrowed_frames: AtomicU64,
}

/// Frames on their way to or from Linux.
struct Batch {
    frames: [u64; ENC_MAX_FRAMES],
    count: usize,
}

impl Batch {
    fn new() -> Self {
        Self {
            frames: [0; _],
            count: 0,
        }
    }

    /// Frame 0 stands for none in every list, and Linux never has it to give.
    fn parse(list: &[u8], limit: usize) -> Result<Self, Error> {
        let (words, rest) = list.as_chunks();
        let mut batch = Self::new();
        if words.len() > limit || !rest.is_empty() || words.contains(&[0; 8]) {
            return Err(Error::BAD_REQUEST);
        }
        words
            .iter()
            .for_each(|&word| batch.push(u64::from_le_bytes(word)));
        Ok(batch)
    }

    fn push(&mut self, frame: u64) {
        self.frames[self.count] = frame;
        self.count += 1;
    }
}

impl core::ops::Deref for Batch {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.frames[..self.count]
    }
}

impl Enc {
    fn memory(&self) -> Donated {
        Donated(self.gate, self.gate.uses())
    }

    fn take(&self, frames: &[u64]) -> Result<(), Error> {
        self.gate.take(frames)?;
        self.frames.fetch_add(frames.len() as u64, Relaxed);
        Ok(())
    }

    fn give_back(&self, frames: &[u64], wipe: bool) {
        self.gate.give_back(frames, wipe);
        self.frames.fetch_sub(frames.len() as u64, Relaxed);
    }

    fn announce(&self, fields: fmt::Arguments<'_>) {
        self.host.announce(&Event {
            source: Self::NAME,
            fields,
        });
    }
}

/// Shows bytes in the log.
struct Hex<'a>(&'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Service for Enc {
    const NAME: &'static str = "enc";
    const ID: u32 = SERVICE_ENC;

    fn needs(_: &BootConfig) -> Option<Needs> {
        Some(Needs {
            memory: ENC_MEMORY as usize,
            gate: true,
            labels: &[CHIP_ROOT_LABEL, QUOTE_LABEL, TERMS_LABEL],
            ..Needs::default()
        })
    }

    fn start(startup: &mut dyn Startup) -> Result<Self, &'static str> {
        let host = startup.host();
        Ok(Self {
            gate: startup
                .take_gate()
                .ok_or("the gate is taken, or has no memory")?,
            host,
            pager: Pager::new(host).ok_or("there is no randomness")?,
            roster: Mutex::default(),
            store: Mutex::new(Store::new(startup).ok_or("there is no memory for secrets")?),
            loans: Mutex::new(()),
            frames: AtomicU64::new(0),
            borrowed_frames: AtomicU64::new(0),
        })
    }

    fn call(&self, call: u32, request: &[u8], reply: &mut Reply<'_>) -> Result<(), Error> {
        if call > ENC_CLIENT {
            return Err(Error::NO_CALL);
        }
        let (request, list) =
            EncRequest::read_from_prefix(request).map_err(|_| Error::BAD_REQUEST)?;
        let done = EncReply::default();
        match call {
            ENC_LEND_SLOTS if request.address == 0 => return Err(Error::BAD_REQUEST),
            ENC_LEND_SLOTS => {
                return self
                    .gate
                    .accept_slots(request.address)
                    .and(reply.push(&done));
            }
            ENC_CREATE => return reply.push(&self.create(&request, list)?),
            ENC_DESTROY => {
                let enclave = self.claim(request.enclave)?;
                return self.destroy(enclave, &request, reply);
            }
            _ => (),
        }
        let enclave = &mut self.claim(request.enclave)?;
        let answer = match call {
            ENC_DONATE => self.donate(enclave, list).map(|()| done),
            ENC_ADD => self.add(enclave, &request, list).map(|()| done),
            ENC_START => self.start_enclave(enclave, &request, list),
            ENC_SERVE => self.serve(enclave, request.argument),
            ENC_DECLINE => self.decline(enclave, request.argument).map(|()| done),
            ENC_FORK => self.fork(enclave, &request),
            ENC_RESTORE => self.restore(enclave, list).map(|()| done),
            ENC_LEND => self.lend(enclave, &request, list),
            ENC_RECALL => self.recall(enclave, &request).map(|()| done),
            ENC_SHRINK => return self.shrink(enclave, request.pages, reply),
            ENC_EVICT => return self.evict(enclave, &request, reply),
            _ => return self.answer_client(enclave, list, reply),
        };
        reply.push(&answer?)
    }

    fn owner_call(
        &self,
        role: Role,
        call: u32,
        request: &[u8],
        reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        self.answer_owner(role, call, request, reply)
    }

    fn observe_end(&self, _cause: u32) {
        self.store.lock().has_ended = true;
    }

    fn awaits_owner(&self) -> bool {
        let store = self.store.lock();
        store.name.is_some() && store.saved < store.states.settled
    }

    fn status(&self, report: &mut dyn FnMut(&str, &dyn fmt::Display)) {
        let roster = self.roster.lock();
        report("enclaves", &roster.count);
        report("created", &roster.created);
        report("frames", &self.frames.load(Relaxed));
        report("borrowed_frames", &self.borrowed_frames.load(Relaxed));
        report("evictions", &self.pager.evictions());
        drop(roster);
        let store = self.store.lock();
        report("owner_root", &store.root.is_some());
        if let Some(name) = &store.name {
            report("vm_name", &owner::printable(name));
        }
    }
}
