//! From a fresh VMSA (see `Vmsa::at_entry`) to a program's `main`, on each vCPU.

#![allow(unsafe_code, reason = "the entry code")]

use core::arch::global_asm;
use core::convert::Infallible;
use core::ops::Range;
use core::panic::PanicInfo;

use veil_abi::layout::{C_BIT, FIRMWARE};
use veil_abi::stop::Reason;
use x86_64::registers::control::{Cr0Flags, Cr4Flags, EferFlags};

use crate::paging::{PAGE_TABLE_ROOT, STACK_STRIDE, STACKS};
use crate::stop::{Fatal, stop};
use crate::{exceptions, ghcb, host, paging, serial};

global_asm!(
    ".section .entry, \"ax\"",
    ".globl entry",
    ".code32",
    "entry:",
    "    movl %cr4, %eax",
    "    orl ${cr4}, %eax",
    "    movl %eax, %cr4",
    "    movl $boot_root, %eax",
    "    movl %eax, %cr3",
    "    movl $0xc0000080, %ecx",
    "    rdmsr",
    "    orl ${efer}, %eax",
    "    wrmsr",
    "    movl %cr0, %eax",
    "    orl ${cr0}, %eax",
    "    movl %eax, %cr0",
    "    lgdt gdt_pointer",
    "    ljmp $0x10, $2f",
    ".code64",
    "2:  movl $0x18, %eax",
    "    movl %eax, %ds",
    "    movl %eax, %es",
    "    movl %eax, %ss",
    "    movl %esi, %edi",
    "    leaq boot_stack_end(%rip), %rsp",
    "    testl %edi, %edi",
    "    jz 4f",
    "3:  pause",
    "    movq {root}(%rip), %rax",
    "    testq %rax, %rax",
    "    jz 3b",
    "    movq %rax, %cr3",
    "    imulq ${stride}, %rdi, %rax",
    "    movabsq ${stacks}, %rsp",
    "    addq %rax, %rsp",
    "4:  call firmware_main",
    "    ud2",
    // The selectors are those of Linux's boot protocol. Accessed bits are set: this is read-only.
    ".section .rodata",
    ".balign 8",
    "gdt: .quad 0, 0, 0x00af9b000000ffff, 0x00cf93000000ffff",
    "gdt_pointer: .word 31",
    "    .long gdt",
    // One 1 GiB page, which holds the firmware.
    ".section .data",
    ".balign 4096",
    "boot_root: .quad boot_table + 3",
    "    .fill 511, 8, 0",
    "boot_table: .fill {gib}, 8, 0",
    "    .quad ({gib} << 30) + (1 << {c_bit}) + 0x83",
    "    .fill 511 - {gib}, 8, 0",
    ".section .bss",
    ".balign 4096",
    ".globl boot_stack_guard",
    "boot_stack_guard: .skip {stride}",
    "boot_stack_end:",
    ".text",
    cr0 = const Cr0Flags::PAGING.bits() | Cr0Flags::WRITE_PROTECT.bits(),
    cr4 = const Cr4Flags::PHYSICAL_ADDRESS_EXTENSION.bits(),
    efer = const EferFlags::LONG_MODE_ENABLE.bits() | EferFlags::NO_EXECUTE_ENABLE.bits(),
    root = sym PAGE_TABLE_ROOT,
    stacks = const STACKS,
    stride = const STACK_STRIDE,
    gib = const FIRMWARE.start >> 30,
    c_bit = const C_BIT,
    options(att_syntax),
);

pub struct Program {
    /// Its pages in the firmware's layout that are shared with the host.
    pub shared: Range<u64>,
    /// Whether it will jump to code in RAM.
    pub executable_ram: bool,
    /// Runs on each vCPU, and is given that vCPU's number.
    pub main: fn(usize) -> Result<Infallible, Fatal>,
}

/// Makes a crate a firmware program, given its place in the layout and a [`Program`].
#[macro_export]
macro_rules! program {
    ($place:expr, $program:expr) => {
        #[allow(unsafe_code, reason = "the entry code and the linker need these names")]
        mod entry {
            use super::*;

            core::arch::global_asm!(
                ".globl image_start",
                ".set image_start, {}",
                const $place.start
            );

            #[unsafe(no_mangle)]
            extern "sysv64" fn firmware_main(cpu: usize) -> ! {
                // SAFETY: only the entry code calls this, and the layout keeps shared pages apart.
                unsafe { $crate::start::run($program, cpu) }
            }
        }
    };
}

/// # Safety
/// The entry code calls this once on each vCPU, and no Rust object lies in the shared pages.
pub unsafe fn run(program: Program, cpu: usize) -> ! {
    exceptions::init();
    if cpu == 0 {
        // SAFETY: passed on from the caller.
        unsafe { init(&program) }.unwrap_or_else(|fatal| fatal.stop());
    }
    let Err(fatal) = (program.main)(cpu);
    fatal.stop()
}

/// # Safety
/// As for [`run`].
unsafe fn init(program: &Program) -> Result<(), Fatal> {
    host::check_version()?;
    host::check_snp()?;
    // SAFETY: passed on from the caller. The first call maps the pages as the second needs them.
    unsafe {
        paging::init(&program.shared, program.executable_ram);
        ghcb::init(program.shared.clone())?;
    }
    ghcb::with(|ghcb| serial::CONSOLE.init(ghcb))?;
    _ = log::set_logger(&serial::Logger);
    log::set_max_level(log::LevelFilter::Info);
    Ok(())
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    // The message could quote a secret; the place cannot.
    match info.location() {
        Some(place) => stop(Reason::Panic, format_args!("at {place}")),
        None => Fatal::from(Reason::Panic).stop(),
    }
}
