//! The gate, in ring 0 of VMPL2. It enters, pre-empts and saves the threads of enclaves.
//!
//! It has no state but each vCPU's own area. The dispatcher builds its page tables, and the
//! monitor starts it in long mode with its descriptor tables loaded, because #HV can come before
//! its first instruction.

#![no_std]
#![no_main]
#![allow(unsafe_code, reason = "switches address spaces and register state")]

mod entry;

use core::arch::asm;
use core::sync::atomic::{
    AtomicU8, AtomicU16, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use veil_abi::Level;
use veil_abi::call::{STATE_DONE, STATE_PENDING};
use veil_abi::enc::gate::{
    CPU_AREAS, CPU_DATA_SIZE, CPU_STRIDE, DIRECT_MAP, GateSlot, NOTICE, NOTICE_FRAMES,
    NOTICE_SLOTS, NOTICE_USES, TSS_SIZE,
};
use veil_abi::stop::{REASON_SET, Reason};
use veil_gate::{Exit, Processor, Visit};
use veil_space::{FrameWords, Memory, Registers, Thread};

/// x87, SSE and AVX.
const VECTOR_COMPONENTS: u32 = 7;
/// The MSRs that limit speculation. If the host intercepts a write, the entry code passes over it.
const SPEC_CTRL: u32 = 0x48;
const PRED_CMD: u32 = 0x49;
const IBRS_AND_STIBP: u32 = 0b11;
const SLOT_WORDS: usize = size_of::<GateSlot>() / 8;

/// The top of a vCPU's area.
#[repr(C)]
struct Cpu {
    tss: [u8; TSS_SIZE as usize],
    /// The thread that is in ring 3, or 0.
    thread: AtomicU64,
    own_root: AtomicU64,
    _unused: [u8; CPU_DATA_SIZE as usize - TSS_SIZE as usize - 17],
    /// The entry code sets this, the area's last byte, when #HV comes in ring 0.
    interrupted: AtomicU8,
}

const _: () = assert!(size_of::<Cpu>() as u64 == CPU_DATA_SIZE);

fn notice(index: usize) -> u64 {
    // SAFETY: the page is mapped in every address space, and is only ever used as atomics.
    let words = unsafe { &*(NOTICE as *const FrameWords) };
    words[index].load(Acquire)
}

impl Memory for &Cpu {
    fn frame(self, address: u64) -> &'static FrameWords {
        // SAFETY: all RAM is mapped there, none of it holds an object of the gate, and any bytes
        // are valid atomics.
        unsafe { &*((DIRECT_MAP + address) as *const FrameWords) }
    }

    fn uses(self) -> &'static [AtomicU16] {
        let table = (DIRECT_MAP + notice(NOTICE_USES)) as *const AtomicU16;
        // SAFETY: the dispatcher set this table aside, for good, before the gate first ran.
        unsafe { core::slice::from_raw_parts(table, notice(NOTICE_FRAMES) as usize) }
    }
}

impl Processor for &Cpu {
    fn flush(self, everywhere: bool) {
        const WHOLE_ASID: u64 = 1 << 2 | 1 << 3;
        match everywhere {
            // Twice, since the host may move the gate to another core between the two instructions.
            // SAFETY: INVLPGB and TLBSYNC only drop cached translations.
            true => unsafe {
                asm!(".rept 2", ".byte 0x0f, 0x01, 0xfe, 0x0f, 0x01, 0xff", ".endr", in("rax") WHOLE_ASID, in("ecx") 0, in("edx") 0);
            },
            false => load_root(current_root()),
        }
    }

    fn flush_page(self, page: u64) {
        // SAFETY: it only drops a cached translation.
        unsafe { asm!("invlpg [{}]", in(reg) page, options(nostack, preserves_flags)) };
    }

    fn is_interrupted(self) -> bool {
        self.interrupted.load(Relaxed) != 0
    }
}

fn current_root() -> u64 {
    let root;
    // SAFETY: it only fills a register.
    unsafe { asm!("mov {}, cr3", out(reg) root) };
    root
}

fn load_root(root: u64) {
    // SAFETY: every root that the gate loads has the gate's own mappings in its upper half.
    unsafe { asm!("mov cr3, {}", in(reg) root) };
}

/// # Safety
/// Both places have the size of [`Registers`], and the first may be written.
unsafe fn copy_registers(to: *mut u64, from: *const u64) {
    const WORDS: usize = size_of::<Registers>() / 8;
    // SAFETY: passed on from the caller.
    unsafe {
        asm!("rep movsq", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") WORDS => _, options(nostack, preserves_flags));
    }
}

/// A request by the GHCB's MSR protocol. The host may resume the gate whenever it likes.
fn ask_host(request: u64) {
    const GHCB_MSR: u32 = 0xc001_0130;
    // SAFETY: the hypervisor can change neither private memory nor registers.
    unsafe {
        asm!("wrmsr", "rep vmmcall", in("ecx") GHCB_MSR, in("eax") request as u32, in("edx") request >> 32);
    }
}

extern "sysv64" fn stop() -> ! {
    const TERMINATE: u64 = 0x100;
    loop {
        ask_host(TERMINATE | (REASON_SET as u64) << 12 | (Reason::Exception as u64) << 16);
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    stop()
}

impl Cpu {
    /// Empty until Linux has lent the slots.
    fn slot(&self) -> Option<&'static [AtomicU64; SLOT_WORDS]> {
        let number = (self as *const Self as u64 - CPU_AREAS) / CPU_STRIDE;
        let slots = Some(notice(NOTICE_SLOTS)).filter(|&slots| slots != 0)?;
        self.frame(slots).as_chunks().0.get(number as usize)
    }

    #[inline(always)]
    fn answer(&self, Exit(exit, [first, second, third]): Exit) {
        let Some([state, _, _, _, results @ ..]) = self.slot() else {
            return;
        };
        for (word, value) in results.iter().zip([exit, first, second, third]) {
            word.store(value, Relaxed);
        }
        state.store(STATE_DONE.into(), Release);
    }

    fn run_linux(&self) {
        const RUN_VMPL: u64 = 0x016;
        self.interrupted.store(0, Relaxed);
        ask_host(RUN_VMPL | (Level::Linux as u64) << 32);
    }

    /// Stays with Linux until it names a thread that may run.
    fn await_thread(&self) -> Visit<&Self> {
        loop {
            if let Some([state, thread, signal, argument, _, enclave, ..]) = self.slot()
                && state.load(Acquire) == STATE_PENDING.into()
            {
                let request = [enclave, thread, signal, argument].map(|it| it.load(Relaxed));
                match Visit::begin(self, request) {
                    Ok(visit) => return visit,
                    Err(exit) => self.answer(exit),
                }
            }
            self.run_linux();
        }
    }

    /// Nothing of the last thread stays in any register that ring 3 can read, and neither it nor
    /// Linux steers this one's indirect branches.
    fn enter(&self, Visit { enclave, thread }: Visit<&Self>, registers: &mut Registers) {
        self.thread.store(thread.handle, Relaxed);
        load_root(enclave.root().load(Relaxed));
        // SAFETY: any words are valid registers.
        unsafe {
            copy_registers(
                (&raw mut *registers).cast(),
                thread.register_words().as_ptr().cast(),
            )
        };
        let [fs, gs, keys] = thread.bases_and_keys();
        // SAFETY: the gate itself uses none of these registers. The values are what `leave` saved,
        // or a new thread's, so none of them faults. The first write is IBPB, which only affects
        // prediction.
        unsafe {
            asm!(
                "wrmsr", "mov eax, {components}", "xrstor64 [{}]",
                in(reg) thread.vector_state().as_ptr(), components = const VECTOR_COMPONENTS,
                in("ecx") PRED_CMD, inout("eax") 1 => _, in("edx") 0,
            );
            asm!(
                "mov ds, ecx", "mov es, ecx", "mov fs, ecx", "mov gs, ecx",
                "wrfsbase {}", "wrgsbase {}", "wrpkru",
                in(reg) fs, in(reg) gs, in("rax") keys, in("ecx") 0, in("edx") 0,
            );
        }
    }

    #[inline(always)]
    fn leave(&self, visit: Visit<&Self>, registers: &Registers, exit: Exit) {
        let (fs, gs, keys);
        // SAFETY: it writes only the claimed thread's area, which is aligned and large enough.
        unsafe {
            asm!("xsave64 [{}]", in(reg) visit.thread.vector_state().as_ptr(), in("eax") VECTOR_COMPONENTS, in("edx") 0);
            asm!(
                "rdfsbase {}", "rdgsbase {}", "rdpkru",
                out(reg) fs, out(reg) gs, out("rax") keys, in("ecx") 0, out("edx") _,
            );
        }
        visit.thread.set_bases_and_keys([fs, gs, keys]);
        // SAFETY: it writes only the claimed thread's atomics.
        unsafe {
            copy_registers(
                visit.thread.register_words().as_ptr() as *mut u64,
                (&raw const *registers).cast(),
            )
        };
        load_root(self.own_root.load(Relaxed));
        self.thread.store(0, Relaxed);
        self.answer(visit.end(exit));
        self.run_linux();
    }
}

/// Takes the registers of the thread that trapped, and returns with those of the next to run.
extern "sysv64" fn trap(registers: &mut Registers, cpu: &Cpu, fault_address: u64) {
    let handle = cpu.thread.load(Relaxed);
    if handle == 0 {
        // Only the vCPU's first entry comes with no thread.
        cpu.own_root.store(current_root(), Relaxed);
        // SAFETY: it only affects prediction.
        unsafe { asm!("wrmsr", in("ecx") SPEC_CTRL, in("eax") IBRS_AND_STIBP, in("edx") 0) };
    } else {
        let visit = Visit::of(cpu, Thread::claimed(cpu, handle));
        let handled = visit.handle(registers, fault_address);
        let Err(exit) = handled.and_then(|()| visit.deliver(registers)) else {
            return;
        };
        cpu.leave(visit, registers, exit);
    }
    loop {
        let visit = cpu.await_thread();
        cpu.enter(visit, registers);
        let Err(exit) = visit.deliver(registers) else {
            return;
        };
        cpu.leave(visit, registers, exit);
    }
}
