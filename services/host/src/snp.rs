//! The dispatcher as a program for SEV-SNP: its platform, the polling vCPU and the rescue port.

mod heap;
mod platform;
mod poller;
mod rescue;

use core::convert::Infallible;
use core::sync::atomic::{AtomicBool, Ordering};

use spin::Once;
use veil_abi::Level;
use veil_memory_functions as _;
use veil_platform::handoff::handoff;
use veil_platform::stop::Fatal;
use veil_platform::{cpu, host, launch, speculation};
use veil_service::Reason;

pub use self::platform::Vmpl1;
use crate::{Capacity, Dispatcher, Facilities, List, Platform};

#[doc(hidden)]
pub mod macro_support {
    pub use spin::Once;
    pub use veil_abi::layout::{SERVICES, SERVICES_SHARED};
    pub use veil_platform as platform;
}

/// Makes a crate the VMPL1 program, with the services whose types are listed. They start in order.
#[macro_export]
macro_rules! services {
    ($($service:ty),* $(,)?) => {
        static VEIL_SERVICES: $crate::List<$crate::snp::Vmpl1> = &[$({
            static LISTED: $crate::Listed<
                $crate::snp::Vmpl1,
                $crate::snp::macro_support::Once<$service>,
            > = $crate::Listed::empty();
            &LISTED
        }),*];

        $crate::snp::macro_support::platform::program!(
            $crate::snp::macro_support::SERVICES,
            $crate::snp::macro_support::platform::start::Program {
                shared: $crate::snp::macro_support::SERVICES_SHARED,
                executable_ram: false,
                main: |cpu| $crate::snp::main(VEIL_SERVICES, cpu),
            }
        );
    };
}

static PLATFORM: Once<Vmpl1> = Once::new();
static FACILITIES: Once<Facilities<Vmpl1>> = Once::new();
static DISPATCHER: Once<Dispatcher<Vmpl1>> = Once::new();

#[doc(hidden)]
pub fn main(list: List<Vmpl1>, cpu: usize) -> Result<Infallible, Fatal> {
    speculation::restrict();
    // A frame as it travels on the rescue port. Only vCPU 0 serves that.
    let mut wire: &mut [u8] = &mut [];
    if cpu == 0 {
        wire = boot(list)?;
        handoff().ready.store(1, Ordering::Release);
        host::run(Level::Monitor)?;
    }
    let dispatcher = DISPATCHER.wait();
    if cpu < dispatcher.capacity.linux_cpus {
        dispatcher.serve_linux(cpu);
    } else {
        dispatcher.poll();
    }

    // From here on Linux is gone, and only a host that holds the VM for its owner still runs this.
    // Such a host stops only Linux at the first request, so one vCPU alone asks. If no service has
    // halted, the host refused to run Linux: the request then ends a VM that would otherwise hang.
    static HAS_ASKED: AtomicBool = AtomicBool::new(false);
    if !HAS_ASKED.swap(true, Ordering::Relaxed) {
        let reason = dispatcher.facilities.halt.get();
        host::terminate(*reason.unwrap_or(&Reason::HostRefused));
    }
    if cpu == 0 {
        dispatcher.rescue(wire);
    }
    loop {
        cpu::sleep();
    }
}

/// Returns the buffer of the rescue port. Not inlined, so that its stack is free for calls.
#[inline(never)]
fn boot(list: List<Vmpl1>) -> Result<&'static mut [u8], Fatal> {
    let (config, machine) = (launch::config()?, launch::machine()?);
    let capacity = Capacity {
        cpus: machine.cpus,
        linux_cpus: launch::linux_cpus(config, &machine)?,
        memory: handoff().memory.get(),
    };
    let platform = PLATFORM.try_call_once(|| Vmpl1::new(config, &capacity))?;
    // This and the evidence take the room of vCPU 0's stack, which lies in the image.
    let wire = platform.take_memory(rescue::BUFFER_SIZE);
    DISPATCHER.try_call_once(|| Dispatcher::boot(&FACILITIES, platform, list, config, capacity))?;
    Ok(wire.ok_or(Reason::TooLittleMemory)?)
}
