//! The log service's calls, and the key that signs for it.

use anyhow::{Context, Result, anyhow, ensure};
use veil_abi::call::{Error as Refusal, Role, SERVICE_LOG};
use veil_abi::log::{
    LOG_CHECKPOINT, LOG_READ, LOG_STATUS, LOG_TRIM, LogCheckpoint, LogPosition, LogStatus,
};
use veil_log::chain::CHECKPOINT_LABEL;
use veil_verifier::{Attested, Connection, Error};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::record::Record;

/// One boot of one image, as its attestation report has shown it.
pub trait Boot {
    fn epoch(&self) -> [u8; 16];
    fn digest(&self) -> [u8; 48];
    fn has_signed(&self, label: &str, message: &[u8], signature: &[u8; 96]) -> bool;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SignedCheckpoint {
    pub checkpoint: LogCheckpoint,
    pub signature: [u8; 96],
}

impl SignedCheckpoint {
    pub fn check(&self, boot: &dyn Boot) -> Result<&LogCheckpoint> {
        let message = self.checkpoint.as_bytes();
        ensure!(
            self.checkpoint.epoch == boot.epoch()
                && boot.has_signed(CHECKPOINT_LABEL, message, &self.signature),
            "the checkpoint's signature is not that of the attested VM"
        );
        Ok(&self.checkpoint)
    }
}

pub trait Vm {
    fn boot(&self) -> &dyn Boot;
    /// What lets a third party trust [`Vm::boot`].
    fn evidence(&self) -> Vec<u8>;
    fn role(&self) -> Role;
    fn call(&mut self, call: u32, request: &[u8]) -> Result<Vec<u8>, Error>;

    fn status(&mut self) -> Result<LogStatus> {
        match self.call(LOG_STATUS, &[]) {
            Err(Error::Refused(Refusal::NO_SERVICE)) => Err(anyhow!(
                "the VM keeps no log: its image has log.enabled off"
            )),
            reply => parse(&reply?),
        }
    }

    fn read(&mut self, sequence: u64) -> Result<Vec<Record>> {
        let reply = self
            .call(LOG_READ, sequence.as_bytes())
            .with_context(|| format!("cannot read the log from record {sequence}"))?;
        let (mut rest, mut records) = (&reply[..], Vec::new());
        while !rest.is_empty() {
            records.push(Record::take(&mut rest).context("the VM sent a malformed record")?);
        }
        Ok(records)
    }

    fn checkpoint(&mut self, sequence: u64) -> Result<SignedCheckpoint> {
        let signed: SignedCheckpoint = parse(&self.call(LOG_CHECKPOINT, sequence.as_bytes())?)?;
        signed.check(self.boot())?;
        Ok(signed)
    }

    fn trim(&mut self, position: &LogPosition) -> Result<()> {
        self.call(LOG_TRIM, position.as_bytes())
            .context("cannot trim the log")?;
        Ok(())
    }
}

fn parse<T: FromBytes>(reply: &[u8]) -> Result<T> {
    T::read_from_bytes(reply).map_err(|_| anyhow!("the VM's log is of another version"))
}

impl Boot for Attested {
    fn epoch(&self) -> [u8; 16] {
        self.epoch()
    }

    fn digest(&self) -> [u8; 48] {
        self.digest()
    }

    fn has_signed(&self, label: &str, message: &[u8], signature: &[u8; 96]) -> bool {
        self.check_signature(label, message, signature).is_ok()
    }
}

impl Vm for Connection {
    fn boot(&self) -> &dyn Boot {
        self.attested()
    }

    fn evidence(&self) -> Vec<u8> {
        self.evidence().to_bytes()
    }

    fn role(&self) -> Role {
        self.role()
    }

    fn call(&mut self, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        self.call(SERVICE_LOG, call, request)
    }
}
