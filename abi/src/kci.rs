//! The calls of the kernel code integrity service.
//!
//! All of Linux's calls but [`KCI_PATCH`] are jobs, which Linux repeats for as long as the answer,
//! a [`KciProgress`], says [`KCI_INCOMPLETE`]. A job's request is a module's number as a `u64`,
//! then the job's arguments, then the physical addresses of the next frames that the job takes:
//! at most [`KCI_STEP_PAGES`] of them. Linux can read a frame that was taken, but not write it.
//! Frames come back wiped.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// What the service takes of the config's `service_memory`.
pub const KCI_MEMORY: u64 = 4 << 20;
/// How many modules may be loaded or loading. Their numbers start at 1.
pub const KCI_MAX_MODULES: usize = 512;
pub const KCI_MAX_FILE_SIZE: u64 = 128 << 20;
/// How many pages each part of a job handles in one call, since interrupts wait meanwhile.
pub const KCI_STEP_PAGES: usize = 512;

/// Locks the kernel, once. Its module is 0 and its argument a [`KciKernel`]. It takes the kernel's
/// text, the real-mode trampoline's text, the read-only data, room for the catalog, and an array of
/// [`KciItem`]. Only the array comes back.
pub const KCI_LOCK: u32 = 0;
/// Judges a module's file. Its module is 0 at first, and its argument the file's size as a `u64`.
/// It takes a copy of that file.
pub const KCI_CHECK: u32 = 1;
/// Writes a checked module's text and makes it executable. Its argument is a [`KciPlacement`]. It
/// takes the text, the init text, room for the catalog, an array of [`KciPatch`] with the present
/// state of the module's sites, an array of each section's address as a `u64`, and the read-only
/// data. The arrays and the file come back.
pub const KCI_LINK: u32 = 2;
/// Gives back a module's init text.
pub const KCI_END_INIT: u32 = 3;
/// Gives back all of a module, at any stage, and forgets it.
pub const KCI_RELEASE: u32 = 4;
/// Takes a `KCI_PATCH_` step as a `u64`, and then at most [`KCI_MAX_PATCHES`] of [`KciPatch`].
pub const KCI_PATCH: u32 = 5;
/// For the owner and readers. Takes a module's number as a `u32`. Gives a line of `NUMBER NAME HASH
/// SIGNER` for each loaded module with a greater number, in order, as far as they fit.
pub const KCI_MODULES: u32 = 6;

pub const KCI_INCOMPLETE: u32 = 0;
pub const KCI_DONE: u32 = 1;
/// The module is forgotten, and all its frames are back.
pub const KCI_REFUSED: u32 = 2;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KciProgress {
    pub state: u32,
    pub module: u32,
    /// How many of this request's frames were taken.
    pub frames_taken: u32,
    /// With [`KCI_REFUSED`]: Linux's number for the error.
    pub error: u32,
    /// After [`KCI_CHECK`]: the file's size without its signature.
    pub length: u32,
    /// After [`KCI_CHECK`]: the room that [`KCI_LINK`] takes for the module's catalog.
    pub catalog_pages: u32,
    /// With [`KCI_REFUSED`]: the cause, padded with at least one NUL.
    pub message: [u8; 256],
}

/// A catalog needs this many bytes for each item and for one more, and room for the exports' names.
pub const KCI_CATALOG_ITEM_SIZE: usize = 32;

/// Stands for all of a module's format that [`KciKernel`] does not describe: the order of its parts,
/// the names of its tables, and the fields of their entries. The lock refuses any other version.
pub const KCI_MODULE_FORMAT: u64 = 1;

/// What the kernel says of itself while it is still trusted. Addresses are virtual.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KciKernel {
    pub text: u64,
    pub module_area_start: u64,
    pub module_area_end: u64,
    /// The values that the address of a module's per-CPU data may span.
    pub per_cpu_start: u64,
    pub per_cpu_end: u64,
    /// Where functions jump to return, or 0 if they use RET.
    pub return_thunk: u64,
    /// The function that returns 0, a call of which is made inline.
    pub return_zero: u64,
    pub text_pages: u32,
    pub trampoline_pages: u32,
    pub read_only_pages: u32,
    pub catalog_pages: u32,
    pub items: u32,
    pub module_struct_size: u32,
    pub module_format: u64,
    /// The size of an alternative, an export, a jump label and a static call in a module's tables.
    pub entry_sizes: [u32; 4],
    /// The sections that Linux does not load, whatever their flags. Each name ends with a NUL.
    pub unloaded_sections: [u8; 128],
    /// Likewise, those that become read-only after the module's init.
    pub sealed_sections: [u8; 128],
    /// The boot CPU's capability words, bugs included, padded with zeros.
    pub features: [u32; 32],
    /// Padded with NULs.
    pub vermagic: [u8; 128],
}

pub const KCI_ITEM_FUNCTION: u32 = 1;
/// `value` is the name's offset in the read-only data, and `detail` its length.
pub const KCI_ITEM_EXPORT: u32 = 2;
/// `value` is the label's target, and `detail` the instruction's size.
pub const KCI_ITEM_JUMP_LABEL: u32 = 3;
pub const KCI_ITEM_CALL: u32 = 4;
/// A static call in tail position, or a trampoline. If it is conditional, `detail` is the second
/// byte of its opcode.
pub const KCI_ITEM_TAIL_CALL: u32 = 5;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KciItem {
    pub kind: u32,
    pub detail: u32,
    pub address: u64,
    pub value: u64,
}

/// Where Linux has put a module.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KciPlacement {
    /// The address of each part, in the order of Linux's `enum mod_mem_type`.
    pub bases: [u64; 7],
    pub sizes: [u64; 7],
    pub per_cpu: u64,
    /// The length of the array of [`KciPatch`].
    pub sites: u64,
    /// The length of the array of addresses.
    pub sections: u64,
}

/// Puts INT3 on the first byte of each site.
pub const KCI_PATCH_ARM: u64 = 0;
/// Writes the other bytes of each site, which must be armed.
pub const KCI_PATCH_FILL: u64 = 1;
/// Writes the first byte of each site, which must be armed and filled for the same target.
pub const KCI_PATCH_FINISH: u64 = 2;
pub const KCI_MAX_PATCHES: usize = 256;

/// Where a jump label or static call is to lead. The service chooses the bytes.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KciPatch {
    pub address: u64,
    /// Or 0, for nowhere: the site does nothing or, in tail position, returns.
    pub target: u64,
}
