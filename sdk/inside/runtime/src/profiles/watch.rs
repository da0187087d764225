//! Execute-only code and breakpoints, as a manifest's `[confine]` section asks.
//!
//! Both serve against a program's bugs. A program that sets out to undo them can.

use alloc::vec::Vec;

use veil_abi::enc::{PROT_ALL, PROT_EXECUTE, PROT_READ};
use veil_policy::Policy;

use crate::descriptors::report;
use crate::memory::{space, user};
use crate::process::{ending, thread};
use crate::sys::errno::{EFAULT, Result, require};
use crate::sys::frame::{Frame, Registers};
use crate::sys::layout::PAGE;
use crate::sys::sync::Mutex;
use crate::sys::{boot, slot};

const VECTOR_DEBUG: u64 = 1;
const VECTOR_BREAKPOINT: u64 = 3;
const INT3: u8 = 0xcc;
const TRAP_FLAG: u64 = 1 << 8;
const CODE: u64 = PROT_READ | PROT_EXECUTE;

static STATE: Mutex<State> = Mutex::new(State {
    first_program: None,
    breakpoints: Vec::new(),
});

struct State {
    first_program: Option<Vec<u8>>,
    breakpoints: Vec<Breakpoint>,
}

struct Breakpoint {
    in_file: u64,
    address: u64,
    original: u8,
    /// The slots of the threads that are running its instruction. Meanwhile others pass unseen.
    stepping: Vec<usize>,
}

fn policy() -> Policy<'static> {
    Policy::from_bytes(boot::manifest().confine).expect("it is measured")
}

/// Before the first program is loaded.
pub fn start() {
    space::with(|space| space.hides_code = policy().execute_only);
}

/// Breakpoints are for the first program, however often it is loaded.
pub fn loaded(path: &[u8], bias: u64) {
    let mut state = STATE.lock();
    state.breakpoints.clear();
    if state.first_program.get_or_insert_with(|| path.into()) != path {
        return;
    }
    for in_file in policy().breakpoints {
        let address = in_file.wrapping_add(bias);
        let Ok(original) = patch(address, INT3) else {
            ending::refuse(
                126,
                format_args!("the program has no code at the breakpoint {in_file:#x}"),
            );
        };
        let stepping = Vec::new();
        state.breakpoints.push(Breakpoint {
            in_file,
            address,
            original,
            stepping,
        });
    }
}

/// Gives the byte that was there.
fn patch(address: u64, byte: u8) -> Result<u8> {
    require(space::is_executable(address), EFAULT)?;
    let page = address & !(PAGE - 1);
    // Other threads may be running in this page.
    space::with(|space| space.protect(page..page + PAGE, PROT_ALL))?;
    let original = user::get(address)?;
    user::put(address, &byte)?;
    space::with(|space| space.protect(page..page + PAGE, CODE))?;
    Ok(original)
}

/// Gives whether the fault was a breakpoint's, in which case the thread goes on.
pub fn catch(frame: &mut Frame) -> bool {
    let upcall = &mut frame.upcall;
    if ![VECTOR_BREAKPOINT, VECTOR_DEBUG].contains(&upcall.vector) {
        return false;
    }
    let slot = slot::current().index();
    let mut state = STATE.lock();
    let mut breakpoints = state.breakpoints.iter_mut();
    if upcall.vector == VECTOR_DEBUG {
        let mut was_stepping = false;
        for breakpoint in breakpoints.filter(|it| it.stepping.contains(&slot)) {
            was_stepping = true;
            upcall.rflags &= !TRAP_FLAG;
            breakpoint.stepping.retain(|other| *other != slot);
            if breakpoint.stepping.is_empty() {
                // The program may have unmapped the code.
                let _ = patch(breakpoint.address, INT3);
            }
        }
        return was_stepping;
    }
    let is_hit = |it: &&mut Breakpoint| it.address + 1 == upcall.rip && it.original != INT3;
    let Some(hit) = breakpoints.find(is_hit) else {
        return false;
    };
    if patch(hit.address, hit.original).is_err() {
        return false;
    }
    hit.stepping.push(slot);
    (upcall.rip, upcall.rflags) = (hit.address, upcall.rflags | TRAP_FLAG);
    let (id, in_file) = (thread::current().id.get(), hit.in_file);
    drop(state);
    let Registers {
        rdi,
        rsi,
        rdx,
        rcx,
        r8,
        r9,
        rax,
        ..
    } = frame.registers;
    report::print(format_args!(
        "[{id}] breakpoint {in_file:#x} rdi={rdi:#x} rsi={rsi:#x} rdx={rdx:#x} rcx={rcx:#x} \
         r8={r8:#x} r9={r9:#x} rax={rax:#x} rsp={:#x}\n",
        frame.upcall.rsp
    ));
    true
}
