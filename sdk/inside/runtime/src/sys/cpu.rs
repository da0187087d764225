//! The processor's state beyond the general registers, and CPUID.

#![allow(unsafe_code, reason = "uses single instructions")]

use core::arch::asm;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::sys::frame::{Frame, Registers};
use crate::sys::machine;
pub use crate::sys::machine::{fs_base, gs_base, set_fs_base, set_gs_base};

pub fn ticks() -> u64 {
    // SAFETY: the gate allows it.
    unsafe { core::arch::x86_64::_rdtsc() }
}

pub fn random() -> u64 {
    let value;
    // SAFETY: the gate allows it.
    unsafe { asm!("2: rdrand {}", "jnc 2b", out(reg) value, options(nomem, nostack)) };
    value
}

pub fn fill_randomly(bytes: &mut [u8]) {
    for piece in bytes.chunks_mut(8) {
        piece.copy_from_slice(&random().to_le_bytes()[..piece.len()]);
    }
}

pub fn stack_pointer() -> u64 {
    let value;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

pub fn with_all_keys<T>(action: impl FnOnce() -> T) -> T {
    let set = |keys: u32| {
        // SAFETY: the runtime's own pages have key 0, which stays open.
        unsafe { asm!("wrpkru", in("eax") keys, in("ecx") 0, in("edx") 0, options(nostack)) };
    };
    let keys: u32;
    // SAFETY: the gate allows it.
    unsafe { asm!("rdpkru", out("eax") keys, in("ecx") 0, out("edx") _, options(nomem, nostack)) };
    set(0);
    let result = action();
    set(keys);
    result
}

/// x87, SSE and AVX: all that the gate enables.
pub const COMPONENTS: u32 = 7;
pub const STATE_SIZE: usize = 832;

/// As XSAVE writes it.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub struct VectorState {
    pub control_word: u16,
    pub status_word: u16,
    _environment: [u8; 20],
    pub mxcsr: u32,
    _x87: [u8; 132],
    low_halves: [[u8; 16]; 16],
    _reserved: [u8; 48],
    /// The processor leaves these to software.
    pub spare: [u32; 12],
    pub components_in_use: u64,
    _header: [u8; 56],
    high_halves: [[u8; 16]; 16],
}

const _: () = assert!(size_of::<VectorState>() == STATE_SIZE);

const SSE: u64 = 2;
const AVX: u64 = 4;

impl VectorState {
    /// The program's state. The runtime has left all but the vector registers as they were.
    pub fn of(frame: &Frame) -> Self {
        let mut state = Self::new_zeroed();
        // SAFETY: the area is aligned, and large enough for these components.
        unsafe {
            asm!("xsave64 [{}]", in(reg) &raw mut state, in("eax") COMPONENTS, in("edx") 0,
                options(nostack));
        }
        state.low_halves = frame.vectors.map(|[low, _]| low);
        state.high_halves = frame.vectors.map(|[_, high]| high);
        state.components_in_use |= SSE | AVX;
        state
    }

    /// Returns false if the processor refuses the state.
    pub fn restore(&self, frame: &mut Frame) -> bool {
        // SAFETY: the area is aligned and large enough, and a call may change the vector registers.
        if unsafe { machine::guarded_restore((&raw const *self).cast(), COMPONENTS) } < 0 {
            return false;
        }
        let given = |component, half| match self.components_in_use & component {
            0 => [0; 16],
            _ => half,
        };
        for (index, vector) in frame.vectors.iter_mut().enumerate() {
            *vector = [
                given(SSE, self.low_halves[index]),
                given(AVX, self.high_halves[index]),
            ];
        }
        true
    }

    /// Gives the thread the state with which programs and signal handlers start.
    pub fn reset(frame: &mut Frame) {
        let initial = Self {
            mxcsr: 0x1f80,
            ..Self::new_zeroed()
        };
        initial.restore(frame);
    }
}

#[derive(FromBytes, Immutable)]
#[repr(C)]
struct CpuidEntry {
    leaf: u32,
    subleaf: u32,
    _xcr0_and_xss: [u32; 4],
    values: [u32; 4],
    _reserved: [u32; 2],
}

/// EAX, EBX, ECX and EDX. What the checked page lacks is zero.
pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    const OSXSAVE: u32 = 1 << 27;
    const PKU: u32 = 1 << 3;
    let page = machine::cpuid_page();
    let (entries, _) = page[4..].as_chunks::<12>();
    let entries = entries.iter().take(page[0].min(64) as usize);
    let has_subleaves = matches!(
        leaf,
        4 | 7 | 0xb | 0xd | 0xf | 0x10 | 0x8000_001d | 0x8000_0020 | 0x8000_0026
    );
    let entry = (entries.map(|it| -> &CpuidEntry { zerocopy::transmute_ref!(it) }))
        .find(|entry| entry.leaf == leaf && (!has_subleaves || entry.subleaf == subleaf));
    let [eax, mut ebx, mut ecx, edx] = entry.map_or([0; 4], |entry| entry.values);
    // These follow from what the gate enables.
    match (leaf, subleaf) {
        (1, _) => ecx |= OSXSAVE,
        (7, 0) => ecx |= (ecx & PKU) << 1,
        (0xd, 0 | 1) => ebx = STATE_SIZE as u32,
        _ => {}
    }
    [eax, ebx, ecx, edx]
}

pub fn answer_cpuid(registers: &mut Registers) {
    let values = cpuid(registers.rax as u32, registers.rcx as u32).map(u64::from);
    [registers.rax, registers.rbx, registers.rcx, registers.rdx] = values;
}
