//! The check of a key at the rescue port, while Linux still runs.
//!
//! VMPL1 can be reached only through Linux or by stopping it, and an intruder in Linux could refuse
//! every key. So the launcher does the channel's handshake itself, with the image's public keys.

use std::io;

use veil_abi::channel::{DOORPLATE_MAGIC, Doorplate, Header, KIND_WELCOME, MAX_FRAME, REPORT_SIZE};
use veil_channel::{Identity, Server};
use zerocopy::{FromBytes, IntoBytes};

use crate::accel::Platform;
use crate::{Boot, Services};

const POLICY_DEBUG: u64 = 1 << 19;

#[derive(Clone)]
pub struct Doorkeeper {
    services: Services,
    plate: Doorplate,
}

impl Doorkeeper {
    /// There is none for an image that is not Veil's, whose keys are unknown.
    pub fn new(boot: &Boot, platform: Platform) -> Option<Self> {
        let services = boot.services.clone()?;
        let plate = Doorplate {
            magic: DOORPLATE_MAGIC,
            digest: services.digest,
            emulated: (platform == Platform::Emulator).into(),
            debug: (boot.policy.unwrap_or(0) & POLICY_DEBUG != 0).into(),
        };
        Some(Self { services, plate })
    }

    /// Answers frames until the peer has proved the owner's key or a reader's.
    pub fn admit(
        &self,
        mut receive: impl FnMut() -> io::Result<Vec<u8>>,
        mut send: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let random = |bytes: &mut [u8]| getrandom::fill(bytes).expect("Linux gives random bytes");
        let identity = Identity::generate(random);
        let mut report = [0; REPORT_SIZE];
        report[..size_of::<Doorplate>()].copy_from_slice(self.plate.as_bytes());
        let Services { owner, readers, .. } = &self.services;
        let server = Server::new(&identity, &report, &[], owner, readers);
        let mut answer = vec![0; MAX_FRAME];
        loop {
            // No call can come: the first session ends this.
            let size = server.handle(&mut receive()?, &mut answer, random, |_, _, _, _, _| Ok(()));
            send(&answer[..size])?;
            if Header::ref_from_prefix(&answer).is_ok_and(|it| it.0.kind == KIND_WELCOME) {
                return Ok(());
            }
        }
    }
}
