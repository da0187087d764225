//! The owner's channel to a VM that has just been verified.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use getrandom::SysRng;
use veil_abi::call::{self, HOST_FACTS, Role, SERVICE_HOST};
use veil_abi::channel::{DOORPLATE_MAGIC, Doorplate};
use veil_channel::MAX_FRAME;
use veil_channel_client::rand_core::UnwrapErr;
use veil_channel_client::{Client, Failure, Greeting, PeerKey};
use zerocopy::FromBytes;

use crate::evidence::verify_with_table;
use crate::transport::Transport;
use crate::{Attested, Endpoint, Error, Evidence, Expectations, Framing};

/// The VM that a command's options describe.
pub trait Target {
    /// Needs neither the VM nor a private key.
    fn expectations(&self) -> anyhow::Result<Expectations>;

    /// The role of its key, if that can be told without the VM.
    fn role(&self) -> anyhow::Result<Option<Role>> {
        Ok(None)
    }

    /// May be called again, after a connection has ended.
    fn connect(&self, timeout: Duration) -> anyhow::Result<Connection>;
}

/// Clones share one session, and take turns in it. Each has its own time limit.
#[derive(Clone)]
pub struct Connection {
    /// Nothing is left after a failure, since a late answer could come to another clone.
    session: Arc<Mutex<Option<Session>>>,
    role: Role,
    timeout: Duration,
    evidence: Evidence,
    attested: Attested,
}

struct Session {
    transport: Transport,
    client: Client,
    outgoing: Vec<u8>,
}

impl Session {
    fn call(&mut self, service: u32, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        let size = self
            .client
            .call(service, call, request, &mut self.outgoing)?;
        self.transport.send(&self.outgoing[..size])?;
        let mut frame = self.transport.receive()?;
        let reply = self.client.receive(&mut frame)?;
        reply.map(<[u8]>::to_vec).map_err(Error::Refused)
    }
}

impl Connection {
    /// Verifies the VM's report, and only then proves `key` to it and asks for its facts. Each
    /// exchange may take `timeout`.
    pub fn open(
        endpoint: &Endpoint,
        expected: &Expectations,
        key: &PeerKey,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let mut rng = UnwrapErr(SysRng);
        let mut transport = Transport::connect(endpoint, timeout)?;
        let mut outgoing = vec![0; MAX_FRAME];

        let (mut greeting, mut offer) = greet(&mut transport, endpoint.framing, &mut outgoing)?;
        // The launcher stops Linux only for an accepted key, and only then can VMPL1 answer.
        if endpoint.framing == Framing::Rescue
            && let offered = greeting.receive(&offer)?
            && let Ok((plate, _)) = Doorplate::read_from_prefix(offered.report())
            && plate.magic == DOORPLATE_MAGIC
        {
            check_doorplate(&plate, expected)?;
            let (proving, size) = offered.accept(key, &mut rng, &mut outgoing)?;
            transport.send(&outgoing[..size])?;
            proving.receive(&mut transport.receive()?)?;
            (greeting, offer) = greet(&mut transport, endpoint.framing, &mut outgoing)?;
        }
        let offered = greeting.receive(&offer)?;
        let (key_of_vm, table) = (offered.attested_key(), offered.certificates());
        let attested = verify_with_table(key_of_vm, offered.report(), table, expected)?;
        attested.check_expiry(SystemTime::now())?;
        let endorsement = attested.endorsement();
        let chain = [endorsement.leaf.clone(), endorsement.issuer.clone()];
        let evidence = Evidence::new(offered.attested_key(), offered.report(), &chain);

        let (proving, size) = offered.accept(key, &mut rng, &mut outgoing)?;
        transport.send(&outgoing[..size])?;
        let client = proving.receive(&mut transport.receive()?)?;
        let mut connection = Self {
            role: client.role(),
            session: Arc::new(Mutex::new(Some(Session {
                transport,
                client,
                outgoing,
            }))),
            timeout,
            evidence,
            attested,
        };
        let facts = match connection.call(SERVICE_HOST, HOST_FACTS, &[]) {
            Err(Error::Refused(call::Error::NO_CALL)) => Vec::new(),
            reply => reply?,
        };
        connection.attested = connection.attested.judge_signed(&facts, expected)?;
        connection.evidence.facts = facts;
        Ok(connection)
    }

    /// After any error but [`Error::Refused`], the connection is over, and the call may have run.
    pub fn call(&mut self, service: u32, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        let mut place = self.session.lock().expect("a call does not panic");
        let over = || Error::Io(io::ErrorKind::ConnectionReset.into());
        let session = place.as_mut().ok_or_else(over)?;
        session.transport.set_timeout(self.timeout);
        let reply = session.call(service, call, request);
        if !matches!(reply, Ok(_) | Err(Error::Refused(_))) {
            *place = None;
        }
        reply
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn attested(&self) -> &Attested {
        &self.attested
    }

    /// With its whole chain, so that it can be verified later on its own.
    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }
}

/// Sends a hello, and gives the VM's answer.
fn greet(
    transport: &mut Transport,
    framing: Framing,
    outgoing: &mut [u8],
) -> Result<(Greeting, Vec<u8>), Error> {
    let (greeting, size) = Greeting::new(&mut UnwrapErr(SysRng), outgoing);
    transport.send(&outgoing[..size])?;
    let offer = match framing {
        Framing::Relay => transport.receive()?,
        Framing::Rescue => skip_to_offer(transport, &greeting)?,
    };
    Ok((greeting, offer))
}

/// Only the launcher's word, which spares Linux a rescue whose report would then be refused.
fn check_doorplate(plate: &Doorplate, expected: &Expectations) -> Result<(), Error> {
    if plate.emulated != 0 && !expected.trust_emulator {
        return Err(Error::Emulator);
    }
    if plate.debug != 0 && !expected.allow_debug {
        return Err(Error::DebugPolicy);
    }
    expected.check_digest(plate.digest)
}

/// A serial line may still hold answers, whole or cut, for a client that has gone.
fn skip_to_offer(transport: &mut Transport, greeting: &Greeting) -> Result<Vec<u8>, Error> {
    let mut last_skipped = None;
    loop {
        match transport.receive() {
            Ok(frame) => match greeting.receive(&frame) {
                Ok(_) => return Ok(frame),
                Err(failure) => last_skipped = Some(failure),
            },
            Err(Error::Channel(Failure::Malformed)) => {}
            Err(error) => return Err(last_skipped.map_or(error, Error::Channel)),
        }
    }
}
