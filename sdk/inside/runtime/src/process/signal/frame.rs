//! Signal frames, laid out as Linux's, and the alternate stack.

use core::mem::offset_of;

use linux_raw_sys::general::*;
use veil_abi::enc::ADDRESS_END;
use veil_abi::enc::inside::{USER_CODE_SELECTOR, USER_DATA_SELECTOR};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::memory::user;
use crate::process::signal::actions::Action;
use crate::process::signal::masks;
use crate::process::thread::{self, AlternateStack};
use crate::sys::cpu::{COMPONENTS, STATE_SIZE, VectorState};
use crate::sys::errno::{EFAULT, EINVAL, ENOMEM, EPERM, Result, require};
use crate::sys::frame::{Frame, PAGE_FAULT, Registers};

pub const SMALLEST_STACK: u64 = MINSIGSTKSZ as u64;
const RED_ZONE: u64 = 128;
const STATE_MAGIC: u32 = 0x4650_5853;
const STATE_END_MAGIC: u32 = 0x4650_5845;
const LEGACY_STATE_SIZE: usize = 512;
/// The frame has XSAVE state and SS.
const CONTEXT_FLAGS: u64 = 7;
/// The arithmetic flags, with TF, DF, RF and AC.
const PROGRAM_FLAGS: u64 = 0x5_0dd5;
/// TF, DF and RF.
const CLEARED_FOR_HANDLER: u64 = 0x1_0500;

/// A `siginfo_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Info {
    pub signal: u32,
    errno: u32,
    pub code: i32,
    _padding: u32,
    fields: [u64; 14],
}

impl Info {
    pub fn from_linux(words: [u64; 16]) -> Self {
        zerocopy::transmute!(words)
    }

    pub fn of_fault(signal: u32, code: u32, address: u64) -> Self {
        let mut info = Self {
            signal,
            code: code as i32,
            ..Self::new_zeroed()
        };
        info.fields[0] = address;
        info
    }
}

/// A `stack_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stack {
    start: u64,
    flags: u32,
    _padding: u32,
    size: u64,
}

/// Linux's `ucontext`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Context {
    flags: u64,
    link: u64,
    stack: Stack,
    registers: Registers,
    rsp: u64,
    rip: u64,
    rflags: u64,
    selectors: u64,
    error_code: u64,
    vector: u64,
    old_mask: u64,
    fault_address: u64,
    vector_state: u64,
    reserved: [u64; 8],
    mask: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct SignalFrame {
    return_address: u64,
    context: Context,
    info: Info,
}

impl AlternateStack {
    fn holds(&self, rsp: u64) -> bool {
        rsp.wrapping_sub(self.start.get()).wrapping_sub(1) < self.size.get()
    }

    fn is_in_use(&self, rsp: u64) -> bool {
        self.flags.get() == 0 && self.holds(rsp)
    }

    fn describe(&self, rsp: u64) -> Stack {
        let state = match self.size.get() {
            0 => SS_DISABLE,
            _ if self.is_in_use(rsp) => SS_ONSTACK,
            _ => 0,
        };
        Stack {
            start: self.start.get(),
            flags: state | self.flags.get() as u32,
            _padding: 0,
            size: self.size.get(),
        }
    }

    fn set(&self, stack: &Stack, rsp: u64) -> Result<()> {
        require(!self.is_in_use(rsp), EPERM)?;
        match stack.flags & !SS_AUTODISARM {
            SS_DISABLE => self.disable(),
            0 | SS_ONSTACK => {
                require(stack.size >= SMALLEST_STACK, ENOMEM)?;
                self.start.set(stack.start);
                self.size.set(stack.size);
                self.flags.set((stack.flags & SS_AUTODISARM).into());
            }
            _ => return Err(EINVAL),
        }
        Ok(())
    }
}

pub fn sigaltstack(frame: &Frame, new_at: u64, old_at: u64) -> Result {
    let alternate = &thread::current().alternate_stack;
    let old = alternate.describe(frame.upcall.rsp);
    if let Some(new) = user::get_if(new_at)? {
        alternate.set(&new, frame.upcall.rsp)?;
    }
    user::put_if(old_at, &old)?;
    Ok(0)
}

/// Saves the thread's state on its stack, and sets `frame` to enter the handler.
pub fn push(frame: &mut Frame, action: &Action, info: &Info, old_mask: u64) -> Result<()> {
    let alternate = &thread::current().alternate_stack;
    let upcall = frame.upcall;
    let stack = alternate.describe(upcall.rsp);
    let switches = action.has(SA_ONSTACK) && stack.flags & (SS_DISABLE | SS_ONSTACK) == 0;
    let top = match switches {
        true => stack.start.wrapping_add(stack.size),
        false => upcall.rsp.wrapping_sub(RED_ZONE),
    };
    let state_at = top.wrapping_sub(STATE_SIZE as u64 + 4) & !63;
    let frame_at = (state_at.wrapping_sub(size_of::<SignalFrame>() as u64) & !15).wrapping_sub(8);
    let overflows = (switches || alternate.is_in_use(upcall.rsp)) && !alternate.holds(frame_at);
    let is_callable = action.has(SA_RESTORER) && action.handler < ADDRESS_END;
    require(!overflows && is_callable, EFAULT)?;

    let mut state = VectorState::of(frame);
    let size = STATE_SIZE as u32;
    state.spare[..5].copy_from_slice(&[STATE_MAGIC, size + 4, COMPONENTS, 0, size]);
    // So that a handler's changes to the x87 and SSE registers count.
    state.components_in_use |= 3;
    user::put(state_at, &state)?;
    user::put(state_at + u64::from(size), &STATE_END_MAGIC)?;

    let is_fault = info.code > 0 && upcall.vector < 32;
    let if_fault = |value| if is_fault { value } else { 0 };
    let context = Context {
        flags: CONTEXT_FLAGS,
        link: 0,
        stack,
        registers: frame.registers,
        rsp: upcall.rsp,
        rip: upcall.rip,
        rflags: upcall.rflags,
        selectors: USER_CODE_SELECTOR | USER_DATA_SELECTOR << 48,
        error_code: if_fault(upcall.error_code),
        vector: if_fault(upcall.vector),
        old_mask,
        fault_address: match upcall.vector {
            PAGE_FAULT => upcall.address,
            _ => 0,
        },
        vector_state: state_at,
        reserved: [0; 8],
        mask: old_mask,
    };
    let signal_frame = SignalFrame {
        return_address: action.restorer,
        context,
        info: *info,
    };
    user::put(frame_at, &signal_frame)?;

    if stack.flags & SS_AUTODISARM != 0 {
        alternate.disable();
    }
    VectorState::reset(frame);
    let registers = &mut frame.registers;
    registers.rax = 0;
    registers.rdi = info.signal.into();
    registers.rsi = frame_at + offset_of!(SignalFrame, info) as u64;
    registers.rdx = frame_at + offset_of!(SignalFrame, context) as u64;
    frame.upcall.rip = action.handler;
    frame.upcall.rsp = frame_at;
    frame.upcall.rflags &= !CLEARED_FOR_HANDLER;
    Ok(())
}

/// Undoes [`push`]. `EFAULT` means that the handler's context is broken.
pub fn pop(frame: &mut Frame) -> Result<()> {
    let context: Context = user::get(frame.upcall.rsp)?;
    require(context.rip < ADDRESS_END, EFAULT)?;
    masks::set(context.mask)?;
    restore_vector_state(frame, context.vector_state)?;
    let _ = (thread::current().alternate_stack).set(&context.stack, frame.upcall.rsp);
    frame.registers = context.registers;
    let upcall = &mut frame.upcall;
    (upcall.rip, upcall.rsp) = (context.rip, context.rsp);
    upcall.rflags = upcall.rflags & !PROGRAM_FLAGS | context.rflags & PROGRAM_FLAGS;
    Ok(())
}

fn restore_vector_state(frame: &mut Frame, address: u64) -> Result<()> {
    if address == 0 {
        VectorState::reset(frame);
        return Ok(());
    }
    let mut state = VectorState::new_zeroed();
    user::read(address, &mut state.as_mut_bytes()[..LEGACY_STATE_SIZE])?;
    state.components_in_use = 3;
    if state.spare[0] == STATE_MAGIC {
        user::read(address, state.as_mut_bytes())?;
    }
    require(state.restore(frame), EFAULT)
}
