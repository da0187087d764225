//! `veilctl run`: a command's streams, the VM's devices, and each way in which it ends.

mod bundle;
mod devices;
mod endings;
mod files;
mod host_access;
mod streams;

const FAILED: i32 = veil_launcher::STATUS_FAILED as i32;

/// Every byte value, in an order that shows a lost or repeated block.
fn noise(size: usize) -> Vec<u8> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(1), next);
    states.take(size).map(|state| (state >> 24) as u8).collect()
}
