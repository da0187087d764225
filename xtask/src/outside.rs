//! Fetches, patches and builds other projects' code: Linux, QEMU, OVMF and programs for the tests.

pub mod apt;
pub mod conformance;
pub mod debian;
pub mod kvm;
pub mod linux;
pub mod overlay;
pub mod ovmf;
pub mod programs;
pub mod qemu;
pub mod work_tree;
pub mod workloads;
