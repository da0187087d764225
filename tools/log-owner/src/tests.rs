//! The commands' logic against the real service, with no VM between them.

mod archive;
mod fetch;
mod output;

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use veil_abi::call::Role;
use veil_abi::channel::MAX_REPLY;
use veil_abi::config::PublicKey;
use veil_abi::log::{LOG_APPEND, LOG_FLAG_EVENT, LogAppend, LogEntry, LogReceipt};
use veil_channel::Identity;
use veil_log::Log;
use veil_service::{Event, Host, Reason, Reply, Service, Startup};
use veil_verifier::Error;
use zerocopy::IntoBytes;

use crate::archive::{BootSummary, Writer};
use crate::fetch::{Fetcher, Keeper};
use crate::output::{Format, Printer};
use crate::vm::{Boot, Vm};

const USER: u16 = 1005;

/// Stands for an attestation report: the tests take this key on trust.
struct Key(PublicKey);

impl Boot for Key {
    fn epoch(&self) -> [u8; 16] {
        veil_channel::epoch(&self.0)
    }

    fn digest(&self) -> [u8; 48] {
        [0xd1; 48]
    }

    fn has_signed(&self, label: &str, message: &[u8], signature: &[u8; 96]) -> bool {
        veil_channel::verify(&self.0, label, message, signature)
    }
}

struct Signer(Identity);

impl Host for Signer {
    fn epoch(&self) -> [u8; 16] {
        self.0.epoch()
    }

    fn sign(&self, label: &str, message: &[u8]) -> [u8; 96] {
        self.0.sign(label, message)
    }

    fn sealing_key(&self, _: &str) -> [u8; 32] {
        unreachable!("the log seals nothing")
    }

    fn announce(&self, _: &Event<'_>) {}

    fn halt(&self, _: Reason) {}
}

impl Startup for &'static Signer {
    fn setting(&self, key: &str) -> Option<&str> {
        (key == "log.size").then_some("4194304")
    }

    fn take_memory(&mut self, size: usize) -> Option<&'static mut [u8]> {
        Some(vec![0; size].leak())
    }

    fn host(&self) -> &'static dyn Host {
        *self
    }
}

struct TestVm {
    log: Log,
    key: Key,
    role: Role,
    /// After this many more calls, the next one runs but its answer is lost, as are all later ones.
    answers_left: usize,
    next_serial: Cell<u32>,
}

impl TestVm {
    fn boot(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let identity = Identity::generate(|bytes| rng.fill(bytes));
        let key = Key(*identity.public_key());
        let mut signer: &'static Signer = Box::leak(Box::new(Signer(identity)));
        Self {
            log: Log::start(&mut signer).unwrap(),
            key,
            role: Role::Owner,
            answers_left: usize::MAX,
            next_serial: Cell::new(1),
        }
    }

    fn append(&self, kind: u16, flags: u8, text: &[u8]) {
        let entry = LogEntry {
            size: text.len() as u32,
            kind,
            flags,
            reserved: 0,
        };
        let request = [LogAppend::default().as_bytes(), entry.as_bytes(), text].concat();
        let mut reply = [0; size_of::<LogReceipt>()];
        (self
            .log
            .call(LOG_APPEND, &request, &mut Reply::new(&mut reply)))
        .unwrap();
    }

    /// Appends one record of the event with this serial.
    fn record(&self, kind: u16, serial: u32, body: impl AsRef<[u8]>) {
        let flags = if kind == USER { LOG_FLAG_EVENT } else { 0 };
        let stamp = format!("audit(1700000000.050:{serial}): ");
        self.append(kind, flags, &[stamp.as_bytes(), body.as_ref()].concat());
    }

    fn messages(&self, count: usize, size: usize) {
        for _ in 0..count {
            let serial = self.next_serial.replace(self.next_serial.get() + 1);
            self.record(USER, serial, format!("msg='{}'", "m".repeat(size)));
        }
    }

    fn fetch_with(&mut self, format: Format, keeper: Keeper) -> Result<String> {
        let mut out = Vec::new();
        let mut fetcher = Fetcher::new(Printer::new(format, &mut out), keeper);
        fetcher.attach(self)?;
        fetcher.fetch(self, Duration::ZERO)?;
        fetcher.close()?;
        Ok(String::from_utf8(out).unwrap())
    }

    fn fetch(&mut self, format: Format) -> String {
        self.fetch_with(format, Keeper::Nobody).unwrap()
    }

    fn fetch_into(&mut self, path: &Path, trim: bool) -> Result<String> {
        let archive = Writer::open(path)?;
        self.fetch_with(Format::Audit, Keeper::Archive { archive, trim })
    }
}

impl Vm for TestVm {
    fn boot(&self) -> &dyn Boot {
        &self.key
    }

    fn evidence(&self) -> Vec<u8> {
        self.key.0.to_vec()
    }

    fn role(&self) -> Role {
        self.role
    }

    fn call(&mut self, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        let mut buffer = vec![0; MAX_REPLY];
        let mut reply = Reply::new(&mut buffer);
        let result = self.log.owner_call(self.role, call, request, &mut reply);
        let broken = || Error::Io(io::ErrorKind::UnexpectedEof.into());
        self.answers_left = self.answers_left.checked_sub(1).ok_or_else(broken)?;
        result.map_err(Error::Refused)?;
        Ok(reply.bytes().to_vec())
    }
}

/// What the archive holds, and the serial of each of its records.
fn verify(path: &Path) -> Result<(Vec<BootSummary>, Vec<u32>)> {
    let mut serials = Vec::new();
    let attest = |evidence: &[u8]| Ok(Key(evidence.try_into()?));
    let boots = crate::archive::check(path, attest, |(_, record)| {
        serials.push(record.split().0.unwrap_or_default().serial);
        Ok(())
    })?;
    Ok((boots, serials))
}

fn message(error: anyhow::Error) -> String {
    format!("{error:#}")
}
