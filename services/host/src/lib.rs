//! The program at VMPL1. It starts the services in its list, and brings them calls from Linux and
//! from the owner's attested channel.

#![no_std]

mod boot;
mod dispatch;
mod facilities;
mod gate;
mod heap;
mod keeper;
mod mailbox;
#[cfg(all(target_os = "none", target_feature = "sse2"))]
mod memory_functions;
mod poller;
mod process;
mod rescue;
mod slot;

use core::convert::Infallible;
use core::ops::Range;
use core::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use spin::{Mutex, Once};
use veil_abi::Level;
use veil_abi::config::BootConfig;
use veil_abi::layout::MAX_CPUS;
use veil_channel::Server;
use veil_platform::guest::GuestFrames;
use veil_platform::handoff::handoff;
use veil_platform::stop::Fatal;
use veil_platform::{cpu, host};

use crate::facilities::Facilities;
use crate::mailbox::Mailbox;

#[doc(hidden)]
pub mod macro_support {
    pub use veil_abi::layout::{SERVICES, SERVICES_SHARED};
    pub use veil_platform as platform;

    pub use crate::slot::{AnySlot, Slot};
}

/// Makes a crate the VMPL1 program, with the services whose types are listed. They start in order.
#[macro_export]
macro_rules! services {
    ($($service:ty),* $(,)?) => {
        use $crate::macro_support::*;

        static SLOTS: &[&dyn AnySlot] = &[$({
            static SLOT: Slot<$service> = Slot::empty();
            &SLOT
        }),*];

        platform::program!(
            SERVICES,
            platform::start::Program {
                shared: SERVICES_SHARED,
                executable_ram: false,
                main: |cpu| $crate::main(SLOTS, cpu),
            }
        );
    };
}

struct ServiceHost {
    config: &'static BootConfig,
    facilities: &'static Facilities,
    channel: Server<'static>,
    frames: GuestFrames<1>,
    memory: Range<u64>,
    cpus: usize,
    linux_cpus: usize,
    /// One for each of Linux's vCPUs. Whoever holds it answers that vCPU's call.
    mailboxes: [Mutex<Mailbox>; MAX_CPUS],
    /// A frame as it travels on the rescue port.
    rescue_buffer: Mutex<&'static mut [u8]>,
    /// What each block says of the polling vCPU.
    poller: AtomicU8,
    refusals: AtomicU64,
}

static HOST: Once<ServiceHost> = Once::new();

#[doc(hidden)]
pub fn main(slots: slot::Slots, cpu: usize) -> Result<Infallible, Fatal> {
    let this = match cpu {
        0 => HOST.try_call_once(|| boot::boot(slots))?,
        _ => HOST.wait(),
    };
    if cpu == 0 {
        handoff().ready.store(1, Ordering::Release);
        host::run(Level::Monitor)?;
    }
    if cpu < this.linux_cpus {
        this.serve_linux(cpu);
    } else {
        this.poll();
    }

    // From here on Linux is gone, and only a host that holds the VM for its owner still runs this.
    this.facilities.tell_host_to_stop_linux();
    if cpu == 0 {
        this.rescue();
    }
    loop {
        cpu::sleep();
    }
}

impl ServiceHost {
    /// Returns when a service has halted the VM, or the host has stopped Linux.
    fn serve_linux(&self, cpu: usize) {
        loop {
            self.answer_any_call(&mut self.mailboxes[cpu].lock(), cpu);
            if self.facilities.is_halted() || host::run(Level::Linux).is_err() {
                return;
            }
        }
    }
}
