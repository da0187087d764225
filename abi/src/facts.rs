//! What VMPL1 signs about its VM, so that whoever knows only the digest can judge it.
//!
//! The facts are bits in the upper half of a word. In an enclave's evidence and in a vault's terms
//! they share that word with the enclave's flags.

pub const FACTS_MASK: u64 = !0 << 32;
/// Always set. Firmware that states no facts leaves it clear.
pub const FACT_STATED: u64 = 1 << 32;
/// The hypervisor's side can run commands as root in Linux.
pub const FACT_HOST_ACCESS: u64 = 1 << 33;
/// Linux boots from a disk that the launch digest does not cover.
pub const FACT_UNVERIFIED_ROOT: u64 = 1 << 34;
/// OVMF may run code that the launch digest does not cover.
pub const FACT_UNCHECKED_BOOT: u64 = 1 << 35;
/// The settings ask for the kernel's code to be locked, and it is not.
pub const FACT_UNLOCKED_KERNEL: u64 = 1 << 36;

/// The label under which the attested key signs the word alone.
pub const FACTS_LABEL: &str = "vm facts";
