//! All that happens before Linux starts, so that nothing Linux does can spoil it.

#![allow(
    unsafe_code,
    reason = "takes over the memory that the monitor set aside"
)]

use core::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use spin::{Mutex, Once};
use veil_abi::Level;
use veil_abi::call::{POLLER_NONE, SERVICE_HOST};
use veil_abi::config::BootConfig;
use veil_abi::layout::MAX_CPUS;
use veil_channel::{Identity, REPORT_SIZE, Server};
use veil_platform::arena::{Arena, STACK_SIZE};
use veil_platform::frames::FrameTable;
use veil_platform::guest::GuestFrames;
use veil_platform::handoff::handoff;
use veil_platform::secure_processor::{self, CERTIFICATES_SIZE, SecureProcessor};
use veil_platform::stop::{Fatal, stop};
use veil_platform::window::Window;
use veil_platform::{cpu, launch, paging};
use veil_service::{Frames, Gate, Host, Reason, Startup};
use zeroize::{Zeroize, Zeroizing};

use crate::facilities::Facilities;
use crate::gate::GateKeeper;
use crate::keeper::Keeper;
use crate::mailbox::Mailbox;
use crate::slot::Slots;
use crate::{ServiceHost, heap, rescue};

static FACILITIES: Once<Facilities> = Once::new();

pub fn boot(slots: Slots) -> Result<ServiceHost, Fatal> {
    let config = launch::config()?;
    let machine = launch::machine()?;
    let linux_cpus = launch::linux_cpus(config, &machine)?;
    let (memory, table) = (handoff().memory.get(), handoff().frame_table.get());
    // SAFETY: the monitor validated both ranges and gave them to this level before it made this
    // VMSA. It touches only the table, as atomics, and has marked all firmware unavailable there.
    let (mut arena, frames) = unsafe {
        let size = (table.end - table.start) as usize;
        let states = core::slice::from_raw_parts(table.start as *const AtomicU8, size);
        (
            Arena::new(memory.clone()),
            GuestFrames::new(FrameTable([states])),
        )
    };

    paging::admit_other_cpus(&mut arena, machine.cpus)?;
    let mut mailboxes: [Mutex<Mailbox>; MAX_CPUS] = core::array::from_fn(|_| Mutex::default());
    for mailbox in &mut mailboxes[..linux_cpus] {
        *mailbox.get_mut() = Mailbox::new(&mut arena)?;
    }
    // This and the evidence take the room of vCPU 0's stack, which lies in the image.
    let rescue_buffer = Mutex::new(arena.take(rescue::BUFFER_SIZE)?);
    let (facilities, channel) = attest(slots, config, &mut arena)?;
    wipe_stack_below();

    start_services(Resources {
        config,
        facilities,
        frames,
        arena,
        linux_cpus,
    });
    Ok(ServiceHost {
        config,
        facilities,
        channel,
        frames,
        memory,
        cpus: machine.cpus,
        linux_cpus,
        mailboxes,
        rescue_buffer,
        poller: AtomicU8::new(POLLER_NONE),
        refusals: AtomicU64::new(0),
    })
}

/// Makes the signing key, and gets the one report that binds it. This level's key for the secure
/// processor is gone afterwards.
#[inline(never)]
fn attest(
    slots: Slots,
    config: &'static BootConfig,
    arena: &mut Arena,
) -> Result<(&'static Facilities, Server<'static>), Reason> {
    let vmpck = handoff()
        .vmpck
        .each_ref()
        .map(|byte| byte.swap(0, Ordering::AcqRel));
    let mut secure_processor = SecureProcessor::new(Zeroizing::new(vmpck), Level::Services);
    let identity = Identity::generate(cpu::fill_random);

    let certificates = arena.take_array::<CERTIFICATES_SIZE>()?;
    let report = arena.take_array::<REPORT_SIZE>()?;
    let size = patiently(|| {
        let (signed, table) = secure_processor.report(&identity.report_data(), certificates)?;
        *report = signed;
        Ok(table.len())
    })?;
    let sealing_root = patiently(|| secure_processor.derive_key())?;

    let endorsement = [&report[..], &certificates[..size]];
    let facilities = FACILITIES
        .call_once(|| Facilities::new(slots, identity, endorsement, sealing_root, config));
    let readers = config.reader_keys.get(..config.reader_key_count.into());
    let channel = Server::new(
        &facilities.identity,
        report,
        &certificates[..size],
        &config.owner_key,
        readers.ok_or(Reason::BadConfig)?,
    );
    Ok((facilities, channel))
}

/// Moving a key leaves copies of it in frames that have returned.
#[inline(never)]
fn wipe_stack_below() {
    let mut below = [0_u64; STACK_SIZE / 2 / size_of::<u64>()];
    below.zeroize();
}

/// Hosts throttle requests to the secure processor, for a few seconds at most.
fn patiently<T>(mut ask: impl FnMut() -> Result<T, secure_processor::Error>) -> Result<T, Reason> {
    const PATIENCE_IN_CYCLES: u64 = 1 << 36;
    let start = cpu::cycles();
    loop {
        match ask() {
            Err(secure_processor::Error::Busy)
                if cpu::cycles().wrapping_sub(start) < PATIENCE_IN_CYCLES => {}
            result => return result.map_err(|_| Reason::NoReport),
        }
    }
}

struct Resources {
    config: &'static BootConfig,
    facilities: &'static Facilities,
    frames: GuestFrames<1>,
    arena: Arena,
    linux_cpus: usize,
}

impl Startup for Resources {
    fn setting(&self, key: &str) -> Option<&str> {
        self.config.setting(key)
    }

    fn take_memory(&mut self, size: usize) -> Option<&'static mut [u8]> {
        self.arena.take(size).ok()
    }

    fn grow_heap(&mut self, size: usize) -> Option<()> {
        heap::grow(self.take_memory(size)?)
    }

    fn take_frames(&mut self, total: usize) -> Option<Frames> {
        static KEEPER: Once<Keeper> = Once::new();
        let window = Mutex::new(Window::new(&mut self.arena, total)?);
        let frames = self.frames;
        Some(Frames::new(KEEPER.call_once(|| Keeper { frames, window })))
    }

    fn take_gate(&mut self) -> Option<&'static dyn Gate> {
        static KEEPER: Once<GateKeeper> = Once::new();
        if KEEPER.is_completed() {
            return None;
        }
        let keeper = GateKeeper::new(
            &mut self.arena,
            self.frames,
            self.config.gate,
            self.linux_cpus,
        )?;
        Some(KEEPER.call_once(|| keeper))
    }

    fn host(&self) -> &'static dyn Host {
        self.facilities
    }
}

fn start_services(mut resources: Resources) {
    let (config, facilities) = (resources.config, resources.facilities);
    for (index, slot) in facilities.slots.iter().enumerate() {
        let (name, id) = (slot.name(), slot.id());
        let earlier = facilities.slots[..index]
            .iter()
            .map(|slot| (slot.name(), slot.id()));
        let mut taken = earlier.chain([("host", SERVICE_HOST)]);
        let is_off = |(key, value): (&str, &str)| {
            key.strip_prefix(name) == Some(".enabled") && value == "false"
        };
        let result = if taken.any(|other| other.0 == name || other.1 == id) {
            Err("another service has the same name or number")
        } else if config.settings().any(is_off) {
            Ok(())
        } else {
            slot.start(&mut resources)
        };
        if let Err(cause) = result {
            stop(Reason::ServiceFailed, format_args!("{name}: {cause}"));
        }
    }
}
