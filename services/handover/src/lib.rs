//! Hands the owner's secrets to Linux, and values from Linux to the owner.
//!
//! Each name passes once in a boot. So an intruder who becomes root later can neither take a secret
//! again nor replace what was published.

#![no_std]
#![forbid(unsafe_code)]

mod shelf;

use core::fmt::Display;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use spin::Mutex;
use veil_abi::call::SERVICE_HANDOVER;
use veil_abi::handover::*;
use veil_service::{BootConfig, Error, Event, Host, Needs, Reply, Role, Service, Startup};

use crate::shelf::Shelf;

pub struct Handover {
    host: &'static dyn Host,
    secrets: Mutex<Shelf>,
    published: Mutex<Shelf>,
    is_delivered: AtomicBool,
    has_ended: AtomicBool,
}

/// Returns a request's name, padded and as text, and the bytes after it.
fn split(request: &[u8]) -> Result<(&Name, &str, &[u8]), Error> {
    let (name, rest): (&Name, _) = request.split_first_chunk().ok_or(Error::BAD_REQUEST)?;
    let text = str::from_utf8(name).unwrap_or("").trim_end_matches('\0');
    parse_name(text).or(Err(Error::BAD_REQUEST))?;
    Ok((name, text, rest))
}

impl Handover {
    /// Does `act` only if the log can record it, and then records it.
    fn record(
        &self,
        op: &str,
        name: &str,
        act: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.host.can_announce() {
            return Err(Error::LOG_FULL);
        }
        act()?;
        self.host.announce(&Event {
            source: Self::NAME,
            fields: format_args!("op={op} name={name}"),
        });
        Ok(())
    }

    fn take(&self, request: &[u8], reply: &mut Reply<'_>) -> Result<(), Error> {
        let ((name, text, _), mut secrets) = (split(request)?, self.secrets.lock());
        let secret = match secrets.get(name) {
            Err(Error::NOT_FOUND) if !self.is_delivered.load(Relaxed) => Err(Error::BUSY),
            found => found,
        }?;
        self.record("take", text, || reply.push(secret))?;
        secrets.wipe(|it| it == name);
        Ok(())
    }

    fn publish(&self, request: &[u8]) -> Result<(), Error> {
        let ((name, text, value), mut published) = (split(request)?, self.published.lock());
        match published.get(name) {
            Ok(first) => (first == value).then_some(()).ok_or(Error::DENIED),
            Err(_) => self.record("publish", text, || published.add(name, value)),
        }
    }

    fn give(&self, request: &[u8]) -> Result<(), Error> {
        let ((name, text, secret), mut secrets) = (split(request)?, self.secrets.lock());
        match secrets.get(name) {
            Err(Error::NOT_FOUND) => self.record("give", text, || secrets.add(name, secret)),
            // An owner who connects again must not make it possible to take the secret again.
            _ => Ok(()),
        }
    }
}

impl Service for Handover {
    const NAME: &'static str = "handover";
    const ID: u32 = SERVICE_HANDOVER;

    fn needs(_: &BootConfig) -> Option<Needs> {
        Some(Needs {
            memory: HANDOVER_MEMORY as usize,
            ..Needs::default()
        })
    }

    fn start(startup: &mut dyn Startup) -> Result<Self, &'static str> {
        let memory = startup.take_memory(HANDOVER_MEMORY as usize);
        let (secrets, published) =
            (memory.ok_or("too little memory")?).split_at_mut(MAX_ITEMS * MAX_SECRET_SIZE);
        Ok(Self {
            host: startup.host(),
            secrets: Mutex::new(Shelf::new(secrets)),
            published: Mutex::new(Shelf::new(published)),
            is_delivered: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
        })
    }

    fn call(&self, call: u32, request: &[u8], reply: &mut Reply<'_>) -> Result<(), Error> {
        match call {
            TAKE => self.take(request, reply),
            PUBLISH => self.publish(request),
            _ => Err(Error::NO_CALL),
        }
    }

    fn owner_call(
        &self,
        role: Role,
        call: u32,
        request: &[u8],
        reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        match call {
            OWNER_READ => reply.push(self.published.lock().get(split(request)?.0)?)?,
            OWNER_HAS_ENDED => reply.push(&self.has_ended.load(Relaxed))?,
            _ if role != Role::Owner => return Err(Error::DENIED),
            OWNER_GIVE => self.give(request)?,
            OWNER_DELIVERED => self.is_delivered.store(true, Relaxed),
            OWNER_REVOKE => self.secrets.lock().wipe(|_| true),
            _ => return Err(Error::NO_CALL),
        }
        Ok(())
    }

    fn status(&self, report: &mut dyn FnMut(&str, &dyn Display)) {
        report("untaken", &self.secrets.lock().count());
        report("published", &self.published.lock().count());
    }

    fn observe_end(&self, _: u32) {
        self.has_ended.store(true, Relaxed);
    }
}
