use crate::processor::Flush;

#[derive(Clone, Copy)]
pub struct Clock {
    pub tsc_khz: u64,
    /// When the TSC was zero, in seconds since 1970.
    pub started: u64,
}

/// What the surrounding emulator supplies. The model holds none of its locks during these calls,
/// so they may call back into it.
pub trait Host: Send + Sync {
    /// Reads what a device would see at `address`: shared memory or MMIO.
    fn read(&self, address: u64, data: &mut [u8]);
    fn write(&self, address: u64, data: &[u8]);

    fn read_port(&self, port: u16, data: &mut [u8]);
    fn write_port(&self, port: u16, data: &[u8]);

    /// Only the vCPU's own thread asks for its MSRs. `None` and `false` mean #GP.
    fn read_msr(&self, vcpu: usize, index: u32) -> Option<u64>;
    fn write_msr(&self, vcpu: usize, index: u32, value: u64) -> bool;

    /// EAX, EBX, ECX and EDX of a processor without SEV.
    fn cpuid(&self, vcpu: usize, leaf: u32, subleaf: u32) -> [u32; 4];

    fn clock(&self) -> Clock;

    /// Drops TLB entries on every vCPU, before the calling vCPU's next instruction.
    fn flush(&self, flush: Flush);

    /// Makes a running vCPU exit soon, and a sleeping one ask whether it may run.
    fn kick(&self, vcpu: usize);

    /// From now on, calls [`tick`](crate::hypervisor::Hypervisor::tick) every millisecond.
    fn start_ticking(&self);

    /// Ends the emulator with this exit status.
    fn stop(&self, status: u8);
}
