//! The ways into the runtime: the gate's upcalls, and the direct calls of programs from the SDK.

#![allow(unsafe_code, reason = "saves and restores the program's registers")]

use core::arch::global_asm;
use core::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::inside::*;
use veil_image::layout::RUNTIME;
use veil_window::Failure;

use crate::dispatch;
use crate::memory::{paging, user};
use crate::process::signal::{delivery, faults};
use crate::process::{clone, debug, start};
use crate::profiles::{first, watch};
use crate::sys::frame::{Frame, PAGE_FAULT};
use crate::sys::layout::PROGRAM;
use crate::sys::{cpu, end, machine, outside, slot};

const VECTOR_INVALID_OPCODE: u64 = 6;
const VECTOR_COMMUNICATION: u64 = 29;
const VECTOR_DIRECT: u64 = 0x1000;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const CPUID_SIZE: u64 = 2;
/// A direct call is `call *address(%rip)`, made beyond the caller's red zone.
const DIRECT_CALL_SIZE: u64 = 6;

global_asm!(
    ".globl direct_call, direct_call_on_stack, upcall",
    // It writes nothing until it is on the stack for upcalls, where signals wait.
    "direct_call:",
    "mov r11, rsp",
    "rdgsbase rsp",
    "direct_call_on_stack:",
    "push {data}",
    "lea rcx, [r11 + 8]",
    "push rcx",
    "pushfq",
    "push {code}",
    "push qword ptr [r11]",
    "push 0",
    "push 0",
    "push {direct}",
    "upcall:",
    ".irp register, rcx, rax, rdx, rbx, rbp, rsi, rdi, r15, r14, r13, r12, r11, r10, r9, r8",
    "push \\register",
    ".endr",
    "sub rsp, 512",
    ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "vmovdqu [rsp + 32 * \\number], ymm\\number",
    ".endr",
    "mov rdi, rsp",
    "mov rbx, rsp",
    "and rsp, -16",
    "cld",
    "call {handle}",
    ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "vmovdqu ymm\\number, [rbx + 32 * \\number]",
    ".endr",
    "lea rsp, [rbx + 512]",
    ".irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx",
    "pop \\register",
    ".endr",
    "add rsp, 24",
    "iretq",
    data = const USER_DATA_SELECTOR,
    code = const USER_CODE_SELECTOR,
    direct = const VECTOR_DIRECT,
    handle = sym handle,
);

unsafe extern "C" {
    safe fn direct_call();
    safe fn direct_call_on_stack();
}

fn address(label: extern "C" fn()) -> u64 {
    label as usize as u64
}

extern "C" fn handle(frame: &mut Frame) {
    let Upcall {
        vector,
        error_code,
        rip,
        rsp,
        ..
    } = frame.upcall;
    let mut interrupted_call = None;
    match vector {
        VECTOR_DIRECT => interrupted_call = dispatch::system_call(frame, DIRECT_CALL_SIZE),
        VECTOR_START if !start::has_started() => first::start(frame, address(direct_call)),
        VECTOR_START => clone::begin(frame),
        VECTOR_COMMUNICATION if error_code == ERROR_CPUID => {
            cpu::answer_cpuid(&mut frame.registers);
            frame.upcall.rip += CPUID_SIZE;
            if RUNTIME.contains(&rip) {
                return;
            }
        }
        VECTOR_SIGNAL => {
            // A handler must see the call as not yet made: musl cancels threads by that.
            if (address(direct_call)..address(direct_call_on_stack)).contains(&rip)
                && let Ok(after) = user::get::<u64>(rsp)
            {
                frame.upcall.rip = after.wrapping_sub(DIRECT_CALL_SIZE);
                frame.upcall.rsp += 8;
            }
        }
        _ if RUNTIME.contains(&rip) => return recover(frame),
        VECTOR_INVALID_OPCODE if is_syscall(rip) => {
            frame.upcall.rip += SYSCALL.len() as u64;
            interrupted_call = dispatch::system_call(frame, SYSCALL.len() as u64);
        }
        _ if mend(frame) || watch::catch(frame) => {}
        _ => faults::fault(frame),
    }
    outside::end_if_asked(slot::current());
    delivery::deliver_pending(frame, interrupted_call);
}

fn is_syscall(rip: u64) -> bool {
    // Execute-only code is hidden by a protection key.
    let read = || user::get(rip);
    read().or_else(|_| cpu::with_all_keys(read)) == Ok(SYSCALL)
}

/// Returns whether the fault was at a page of a file that has now come in.
fn mend(frame: &mut Frame) -> bool {
    let Upcall {
        vector,
        address,
        error_code,
        ..
    } = frame.upcall;
    if vector != PAGE_FAULT || address >= PROGRAM.end || slot::current().is_in_family.load(Relaxed)
    {
        return false;
    }
    paging::mend(address, error_code).unwrap_or_else(|_| {
        // It is a bus error, as for a page that Linux does not have.
        frame.upcall.vector = VECTOR_NO_LOAN;
        false
    })
}

fn recover(frame: &mut Frame) {
    match machine::recovery(frame.upcall.rip) {
        Some(_) if mend(frame) => {}
        Some(next) => frame.upcall.rip = next,
        None if frame.upcall.vector == VECTOR_NO_LOAN => end::fail(Failure::NoWindow),
        None => debug::broke(
            Failure::RuntimeFault,
            format_args!("faulted: {:x?}", frame.upcall),
        ),
    }
}
