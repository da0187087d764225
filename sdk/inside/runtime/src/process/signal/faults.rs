//! Turns the program's own faults into signals, as Linux would. Linux learns nothing of them.

use linux_raw_sys::general::*;
use veil_abi::enc::inside::{Upcall, VECTOR_NO_LOAN};

use crate::memory::space;
use crate::process::signal::actions::action_of;
use crate::process::signal::delivery::{crash, run_handler};
use crate::process::signal::frame::Info;
use crate::process::signal::masks::{self, bit};
use crate::sys::cpu::VectorState;
use crate::sys::frame::{Frame, PAGE_FAULT};

const DIVIDE: u64 = 0;
const DEBUG: u64 = 1;
const BREAKPOINT: u64 = 3;
const INVALID_OPCODE: u64 = 6;
const STACK_SEGMENT: u64 = 12;
const PROTECTION: u64 = 13;
const X87: u64 = 16;
const ALIGNMENT: u64 = 17;
const SIMD: u64 = 19;

/// The error code of an `int3` that the gate does not let ring 3 use.
const REFUSED_BREAKPOINT: u64 = BREAKPOINT << 3 | 2;
const BY_PROTECTION_KEY: u64 = 1 << 5;

pub fn fault(frame: &mut Frame) {
    let upcall = &mut frame.upcall;
    if upcall.vector == PROTECTION && upcall.error_code == REFUSED_BREAKPOINT {
        (upcall.vector, upcall.error_code) = (BREAKPOINT, 0);
        upcall.rip += 1;
    }
    let (signal, code, address) = classify(frame);
    let (action, old_mask) = (action_of(signal), masks::current());
    if !action.is_caught() || old_mask & bit(signal) != 0 {
        crash(frame, signal, Some(address));
    }
    if masks::set(old_mask | action.blocks(signal)).is_ok() {
        let info = Info::of_fault(signal, code, address);
        run_handler(frame, &action, &info, old_mask);
    } else if frame.upcall.vector == BREAKPOINT {
        // Another signal goes first. After its handler the instruction is run again.
        frame.upcall.rip -= 1;
    }
}

/// Gives the signal, its code and its address.
fn classify(frame: &Frame) -> (u32, u32, u64) {
    let upcall = &frame.upcall;
    let Upcall { rip, address, .. } = *upcall;
    match upcall.vector {
        DIVIDE => (SIGFPE, FPE_INTDIV, rip),
        DEBUG => (SIGTRAP, TRAP_TRACE, rip),
        BREAKPOINT => (SIGTRAP, SI_KERNEL, 0),
        INVALID_OPCODE => (SIGILL, ILL_ILLOPN, rip),
        STACK_SEGMENT => (SIGBUS, SI_KERNEL, 0),
        PAGE_FAULT if space::kind_at(address).is_none() => (SIGSEGV, SEGV_MAPERR, address),
        PAGE_FAULT if upcall.error_code & BY_PROTECTION_KEY != 0 => (SIGSEGV, SEGV_PKUERR, address),
        PAGE_FAULT => (SIGSEGV, SEGV_ACCERR, address),
        X87 | SIMD => (SIGFPE, arithmetic_code(frame), rip),
        ALIGNMENT => (SIGBUS, BUS_ADRALN, 0),
        VECTOR_NO_LOAN => (SIGBUS, BUS_ADRERR, address),
        _ => (SIGSEGV, SI_KERNEL, 0),
    }
}

fn arithmetic_code(frame: &Frame) -> u32 {
    let state = VectorState::of(frame);
    let unmasked = match frame.upcall.vector {
        X87 => (state.status_word & !state.control_word).into(),
        _ => state.mxcsr & !(state.mxcsr >> 7),
    };
    let causes = [
        (0x01, FPE_FLTINV),
        (0x04, FPE_FLTDIV),
        (0x08, FPE_FLTOVF),
        (0x12, FPE_FLTUND),
    ];
    let cause = causes.iter().find(|(bits, _)| unmasked & bits != 0);
    cause.map_or(FPE_FLTRES, |(_, code)| *code)
}
