//! What the enclave's measurement says about how to run it.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use spin::Once;
use veil_abi::enc::FLAG_DEBUG;
use veil_image::layout::KIND_PROGRAM;
use veil_manifest::{Manifest, Profile};
use veil_window::MAX_THREADS;

use crate::sys::machine;
pub use crate::sys::machine::boot as page;

static MANIFEST: Once<Manifest> = Once::new();
static ASKED_FOR_LINUXS_MEMORY: AtomicBool = AtomicBool::new(false);

/// A program from `veil-cc` has one that pins nothing.
pub fn manifest() -> &'static Manifest<'static> {
    MANIFEST.call_once(|| match is_from_sdk() {
        true => Manifest::default(),
        false => Manifest::from_bytes(machine::manifest()).expect("it is measured"),
    })
}

pub fn is_from_sdk() -> bool {
    page().kind == KIND_PROGRAM
}

pub fn is_debug() -> bool {
    page().settings.flags & FLAG_DEBUG != 0
}

pub fn is_vault() -> bool {
    manifest().profile == Profile::Vault
}

pub fn pins() -> bool {
    manifest().pins()
}

pub fn max_threads() -> usize {
    (page().settings.max_threads as usize).clamp(1, MAX_THREADS)
}

/// Whether pipes, socket pairs and memfds stay inside.
pub fn protects() -> bool {
    manifest().profile != Profile::Confined
}

/// Whether /dev/shm and System V objects are Linux's.
pub fn uses_linuxs_memory() -> bool {
    !protects() || manifest().shared_memory || ASKED_FOR_LINUXS_MEMORY.load(Relaxed)
}

/// For a program from `veil-cc`, which has no manifest to say so.
pub fn ask_for_linuxs_memory() {
    ASKED_FOR_LINUXS_MEMORY.store(true, Relaxed);
}

/// Whether the program may give its own pipes, socket pairs and memfds to one outside.
pub fn may_hand_out() -> bool {
    !pins() || manifest().hands_out
}
