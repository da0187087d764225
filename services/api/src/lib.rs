//! What a service is, and what it may ask of the dispatcher, which runs it at VMPL1.
//!
//! A service sees only private copies of requests, so it needs no unsafe code, and its tests run
//! on any machine. Calls arrive on many vCPUs at once, with interrupts off: keep them short, and
//! never panic on what a caller sent.

#![no_std]
#![forbid(unsafe_code)]

mod frames;
mod gate;
mod needs;
mod reply;

use core::fmt;

pub use frames::{FrameKeeper, Frames, PAGE_SIZE, Region};
pub use gate::Gate;
pub use needs::Needs;
pub use reply::Reply;
pub use veil_abi::call::{Error, Role, SERVICE_FIRST_CUSTOM};
pub use veil_abi::config::BootConfig;
pub use veil_abi::stop::Reason;
pub use veil_abi::tcb::Tcb;

/// A service: it answers calls from Linux and from the owner, with bytes in and bytes out.
pub trait Service: Sized + Send + Sync + 'static {
    /// Its name, of letters, digits, `-` and `_`. It prefixes its settings, status keys and labels.
    const NAME: &'static str;
    /// The number by which callers reach it.
    const ID: u32;

    /// Declares what it needs. A service that declares nothing may take what the others leave. If
    /// it is the only such service, that includes every label that is nobody else's.
    fn needs(_config: &BootConfig) -> Option<Needs> {
        None
    }

    /// Runs once, before Linux starts, unless the setting `NAME.enabled` is `false`. An error ends
    /// the boot.
    fn start(startup: &mut dyn Startup) -> Result<Self, &'static str>;

    /// Answers Linux, which may be hostile.
    fn call(&self, call: u32, request: &[u8], reply: &mut Reply<'_>) -> Result<(), Error>;

    /// Answers a peer that has proved its key over the attested channel.
    fn owner_call(
        &self,
        _role: Role,
        _call: u32,
        _request: &[u8],
        _reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        Err(Error::NO_CALL)
    }

    /// Describes the service for `veil status` and `veilctl attest`. Linux can read all of it.
    fn status(&self, _report: &mut dyn FnMut(&str, &dyn fmt::Display)) {}

    /// Hears each event that the dispatcher or a service announces. It must not announce one itself.
    fn observe(&self, _event: &Event<'_>) {}

    /// A service that keeps events says here whether it has room for more.
    fn can_observe(&self) -> bool {
        true
    }

    /// Whether it has room for an event that anyone can repeat. Those must leave room for others.
    fn can_observe_routine(&self) -> bool {
        self.can_observe()
    }

    /// Hears, once, that Linux has ended for good. `cause` is one of the `LOG_END_` values of
    /// `veil_abi::log`, and may be only the hypervisor's claim.
    fn observe_end(&self, _cause: u32) {
        self.observe(&Event {
            source: "host",
            fields: format_args!("op=linux-stopped"),
        });
    }

    /// Whether the service, after Linux has ended, still holds what the owner must fetch.
    fn awaits_owner(&self) -> bool {
        false
    }
}

/// Something that happened at VMPL1 and belongs in the owner's records.
pub struct Event<'a> {
    /// The name of the service, or `host` for the dispatcher. [`Host::announce`] fills it in.
    pub source: &'a str,
    /// Fields of the form `key=value`, separated by spaces.
    pub fields: fmt::Arguments<'a>,
}

/// What a service may ask for while it starts.
pub trait Startup {
    /// A value of the measured config, by its full key, such as `log.size`.
    fn setting(&self, key: &str) -> Option<&str>;

    /// Takes zeroed, page-aligned memory that no lower level can reach, for good. The config
    /// bounds the total.
    fn take_memory(&mut self, size: usize) -> Option<&'static mut [u8]>;

    /// Takes memory for the heap, which starts empty and which all services share. Running out
    /// of it stops the VM, so a service bounds what a caller can make it allocate.
    fn grow_heap(&mut self, _size: usize) -> Option<()> {
        None
    }

    /// Returns the means to protect Linux's frames, in regions of at most `total` bytes in all. It
    /// takes 8 KiB of memory, and 4 KiB for each 2 MiB of `total`, which is at most 1 GiB. Only
    /// one service can have it.
    fn take_frames(&mut self, _total: usize) -> Option<Frames> {
        None
    }

    /// Returns the means to run enclaves. Only one service can have it, and without one VMPL2 never
    /// runs. Its memory does not count against the config's.
    fn take_gate(&mut self) -> Option<&'static dyn Gate> {
        None
    }

    /// Returns this service's own handle.
    fn host(&self) -> &'static dyn Host;
}

/// A service's handle: what it may ask of the dispatcher at any time. It is not the hypervisor.
pub trait Host: Sync {
    /// Names this boot: no two boots have the same. The attestation report binds it.
    fn epoch(&self) -> [u8; 16];

    /// Signs with the attested key: ECDSA on P-384, as r and s. Each use has a label of its own,
    /// so that no signature can pass for another kind. A label that is not the service's own
    /// ([`Needs::labels`]) stops the VM.
    fn sign(&self, label: &str, message: &[u8]) -> [u8; 96];

    /// The TCB version at which to seal new data in this boot. Store it with the data.
    fn sealing_tcb(&self) -> Tcb {
        Tcb::default()
    }

    /// A key that is the same whenever this image boots on this chip at `tcb` or a newer version,
    /// and differs by label. A label that is not the service's own stops the VM.
    ///
    /// It fails with [`Error::NEWER_TCB`] or [`Error::NO_CHIP_KEY`]. An older version's key takes a
    /// request to the secure processor, and so may also fail with [`Error::BUSY`], until a later call,
    /// or with [`Error::FULL`], once the caller has had its share of them.
    fn sealing_key_at(&self, _label: &str, _tcb: Tcb) -> Result<[u8; 32], Error> {
        Err(Error::NO_CHIP_KEY)
    }

    /// The attested key, the report that binds it, and the host's certificate table: with these,
    /// anyone can check a signature. None of it is secret.
    fn evidence(&self) -> [&[u8]; 3] {
        [&[]; 3]
    }

    /// The VM's present [facts](veil_abi::facts), to be signed for a client that has no key.
    fn facts(&self) -> u64 {
        0
    }

    /// Fills a buffer with secret random bytes, and says whether it could.
    #[must_use]
    fn fill_random(&self, _bytes: &mut [u8]) -> bool {
        false
    }

    /// The user for whom Linux says that it makes the present call. VMPL1 cannot check that claim.
    fn caller(&self) -> Option<u32> {
        None
    }

    /// Tells every service of an event. During a call that Linux says a process caused, they hear
    /// ` uid=N pid=N` after its fields.
    fn announce(&self, event: &Event<'_>);

    /// Whether an event would be kept now. Ask before an act that must not go unrecorded.
    fn can_announce(&self) -> bool {
        true
    }

    /// Whether the event of an act that an unprivileged user can repeat would be kept now. This turns
    /// false earlier than [`Self::can_announce`], so that such acts leave room for the owner's.
    fn can_announce_routine(&self) -> bool {
        self.can_announce()
    }

    /// Stops the VM when the service returns: Linux gets no answer, to this call or any later one.
    /// The owner's rescue channel goes on if the host holds the VM.
    fn halt(&self, reason: Reason);
}
