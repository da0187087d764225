//! The process, as Linux claims it, for which each vCPU is working.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use veil_abi::layout::MAX_CPUS;
use veil_platform::paging::{STACK_STRIDE, STACKS};

/// A uid and a pid. Every call writes them, so each vCPU has a cache line of its own.
#[repr(align(64))]
struct Claim([AtomicU32; 2]);

static CLAIMS: [Claim; MAX_CPUS] = [const { Claim([const { AtomicU32::new(0) }; 2]) }; _];

/// A service's call to the host does not name the vCPU, but its stack does. That of vCPU 0 lies
/// in the image, below the others.
#[inline(always)]
fn of_this_cpu() -> &'static [AtomicU32; 2] {
    let local = 0_u8;
    let height = ((&raw const local).addr() as u64).saturating_sub(STACKS);
    &CLAIMS[height.div_ceil(STACK_STRIDE) as usize].0
}

/// A `pid` of 0 stands for no process.
#[inline(always)]
pub fn set(uid: u32, pid: u32) {
    let claim = of_this_cpu();
    claim[0].store(uid, Relaxed);
    claim[1].store(pid, Relaxed);
}

/// Gives the uid and the pid.
pub fn get() -> Option<[u32; 2]> {
    Some(of_this_cpu().each_ref().map(|it| it.load(Relaxed))).filter(|[_, pid]| *pid != 0)
}
