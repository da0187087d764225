//! Each service's own way to the facilities. It cannot sign, derive or announce as another.

use hkdf::Hkdf;
use sha2::Sha384;
use veil_abi::facts::FACTS_LABEL;
use veil_channel::keys::HANDSHAKE_LABEL;
use veil_service::{Error, Event, Host, Needs, Reason, Tcb};

use crate::{Facilities, Platform};

/// The labels under which the dispatcher itself signs.
pub const RESERVED_LABELS: [&str; 2] = [HANDSHAKE_LABEL, FACTS_LABEL];

pub struct Handle<P: Platform> {
    pub facilities: &'static Facilities<P>,
    pub name: &'static str,
    pub needs: Option<Needs>,
}

impl<P: Platform> Handle<P> {
    /// Whether the service has declared the label, or it starts with its name and a slash.
    pub fn claims(&self, label: &str) -> bool {
        let rest = label.strip_prefix(self.name);
        rest.is_some_and(|it| it.starts_with('/'))
            || self.needs.is_some_and(|it| it.labels.contains(&label))
    }

    /// A service that declares nothing has the labels that nobody claims, unless it would share
    /// them with a second such service.
    fn inherits(&self, label: &str) -> bool {
        let mut others = self.facilities.handles().filter(|it| it.name != self.name);
        self.needs.is_none()
            && !RESERVED_LABELS.contains(&label)
            && others.all(|it| it.needs.is_some() && !it.claims(label))
    }

    /// `sign` cannot return an error, and a made-up result could be taken for a secret. So a refusal
    /// stops the VM.
    fn require_own(&self, label: &str) {
        if !self.claims(label) && !self.inherits(label) {
            self.overstep("it used a label that is not its own");
        }
    }

    pub fn overstep(&self, what: &str) -> ! {
        let detail = format_args!("{}: {what}; see Service::needs", self.name);
        (self.facilities.platform).stop(Reason::ServiceOverstepped, detail)
    }
}

impl<P: Platform> Host for Handle<P> {
    fn epoch(&self) -> [u8; 16] {
        self.facilities.identity.epoch()
    }

    fn sign(&self, label: &str, message: &[u8]) -> [u8; 96] {
        self.require_own(label);
        self.facilities.identity.sign(label, message)
    }

    fn sealing_tcb(&self) -> Tcb {
        self.facilities.sealing.tcb
    }

    fn sealing_key_at(&self, label: &str, tcb: Tcb) -> Result<[u8; 32], Error> {
        self.require_own(label);
        let (facilities, mut key) = (self.facilities, [0; 32]);
        let root = (facilities.sealing).root_at(facilities.platform, (tcb, self.caller()))?;
        Hkdf::<Sha384>::new(Some(b"veil/v1/sealing"), &*root)
            .expand(label.as_bytes(), &mut key)
            .expect("HKDF can give 32 bytes");
        Ok(key)
    }

    fn evidence(&self) -> [&[u8]; 3] {
        let (key, it) = (
            self.facilities.identity.public_key(),
            &self.facilities.attestation,
        );
        [key, it.report, it.certificates]
    }

    fn facts(&self) -> u64 {
        self.facilities.facts()
    }

    fn fill_random(&self, bytes: &mut [u8]) -> bool {
        self.facilities.platform.fill_random(bytes);
        true
    }

    fn caller(&self) -> Option<u32> {
        self.facilities.process().map(|[uid, _]| uid)
    }

    fn announce(&self, event: &Event<'_>) {
        self.facilities.announce(self.name, event.fields);
    }

    fn can_announce(&self) -> bool {
        self.facilities.services().all(|it| it.can_observe())
    }

    fn can_announce_routine(&self) -> bool {
        self.facilities.can_announce_routine()
    }

    fn halt(&self, reason: Reason) {
        self.facilities.halt.call_once(|| reason);
    }
}
