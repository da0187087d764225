//! What a debug enclave shows to Linux: its calls, and where it crashed. Others show neither.

use alloc::vec::Vec;
use core::fmt;
use core::panic::PanicInfo;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use veil_calls::{Call, Trace};
use veil_window::{Failure, Request};

use crate::descriptors::report::print;
use crate::memory::{space, user};
use crate::process::thread;
use crate::sys::boot::{self, is_debug};
use crate::sys::frame::Frame;
use crate::sys::sync::Mutex;
use crate::sys::window::Data;
use crate::sys::{end, outside};

const DEEPEST: usize = 32;
/// How many words of the stack are searched when frame pointers lead nowhere.
const SEARCHED: u64 = 512;

static IS_TRACING: AtomicBool = AtomicBool::new(false);
/// The program's path with a NUL, and how far above its own addresses it is loaded.
static PROGRAM: Mutex<(Vec<u8>, u64)> = Mutex::new((Vec::new(), 0));

pub fn set_tracing(is_wanted: bool) {
    IS_TRACING.store(is_wanted && is_debug(), Relaxed);
}

pub fn name_program(path: &[u8], bias: u64) {
    if is_debug() && !boot::is_from_sdk() {
        *PROGRAM.lock() = ([path, &[0]].concat(), bias);
    }
}

/// Ends the enclave for a fault of the runtime's own. It needs no heap and no lock.
pub fn broke(failure: Failure, how: fmt::Arguments) -> ! {
    if is_debug() {
        outside::print(format_args!("the runtime {how}\n"));
    }
    end::fail(failure)
}

pub fn panicked(info: &PanicInfo) -> ! {
    broke(Failure::RuntimePanic, format_args!("{info}"))
}

/// A call that may not return is shown beforehand, with no result.
pub fn trace(call: &Call, result: Option<i64>) {
    if IS_TRACING.load(Relaxed) {
        let (id, memory) = (thread::current().id.get(), &user::PROGRAM);
        let trace = Trace {
            call,
            result,
            memory,
        };
        print(format_args!("[{id}] {trace}\n"));
    }
}

pub fn show_crash(frame: &Frame, signal: u32, address: Option<u64>) {
    if !is_debug() {
        return;
    }
    let id = thread::current().id.get();
    match address {
        Some(address) => print(format_args!(
            "[{id}] signal {signal}, at address {address:#x}\n"
        )),
        None => print(format_args!("[{id}] signal {signal}\n")),
    }
    let mut callers = follow_frame_pointers(frame);
    let is_guess = callers.len() < 2;
    if is_guess {
        callers = search_stack(frame);
    }
    let (path, bias) = PROGRAM.lock().clone();
    for (depth, address) in (0..).zip([frame.upcall.rip].into_iter().chain(callers)) {
        Data::spare().put(0, &path);
        let _ = outside::request(Request::PrintFrame {
            depth,
            address,
            is_guess: (is_guess && depth > 0).into(),
            bias,
            path_size: path.len() as u64,
        });
    }
}

fn follow_frame_pointers(frame: &Frame) -> Vec<u64> {
    let mut callers = Vec::new();
    let (mut pointer, mut floor) = (frame.registers.rbp, frame.upcall.rsp);
    while pointer >= floor
        && callers.len() < DEEPEST
        && let Ok([outer, caller]) = user::get::<[u64; 2]>(pointer)
        && follows_a_call(caller)
    {
        callers.push(caller);
        (pointer, floor) = (outer, pointer + 16);
    }
    callers
}

/// It also finds the callers of functions that have since returned.
fn search_stack(frame: &Frame) -> Vec<u64> {
    let places = (0..SEARCHED).map(|index| frame.upcall.rsp.wrapping_add(8 * index));
    let words = places.filter_map(|place| user::get(place).ok());
    let callers = words.filter(|word| follows_a_call(*word));
    callers.take(DEEPEST).collect()
}

fn follows_a_call(address: u64) -> bool {
    const CALL: u8 = 0xe8;
    let Ok(code) = user::get::<[u8; 7]>(address.wrapping_sub(7)) else {
        return false;
    };
    let is_indirect_call = |pair: &[u8]| pair[0] == 0xff && pair[1] >> 3 & 7 == 2;
    space::is_executable(address) && (code[2] == CALL || code.windows(2).any(is_indirect_call))
}
