//! What the gate makes of each trap and operation.

use std::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::ENC_LEND;
use veil_abi::enc::{ADDRESS_END, END_FIRST_OWN, END_MEMORY_TAMPERED};
use veil_gate::{Exit, VECTOR_PAGE_FAULT, VECTOR_VC};
use veil_space::{Enclave, Thread};
use zerocopy::IntoBytes;

use crate::machine::*;

#[test]
fn a_page_that_is_no_longer_validated_ends_the_enclave_and_cpuid_does_not() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let exit = |code| machine.trap(task, 0, |it| (it.vector, it.error_code) = (VECTOR_VC, code));
    assert_eq!(
        [ERROR_CPUID, 0x404].map(|code| exit(code).0),
        [None, Some(Exit(EXIT_ENDED, [END_MEMORY_TAMPERED, 0, 0]))]
    );
}

#[test]
fn a_fault_that_the_mapping_forbids_reaches_the_enclave() {
    let [read, write, fetch, key] = [0, 1 << 1, 1 << 4, 1 << 5];
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    assert!(machine.write(task, STACK, b""));
    let is_reported = |(address, code)| {
        let fault = (VECTOR_PAGE_FAULT, code);
        let trapped = machine.trap(task, address, |it| (it.vector, it.error_code) = fault);
        assert_eq!(trapped.0, None);
        Thread::claimed(machine.cpu, task.thread).upcall().is_some()
    };
    let allowed = [(CODE, read), (CODE, fetch), (STACK, write)];
    assert_eq!(allowed.map(is_reported), [false; 3]);
    let forbidden = [
        (CODE, write),
        (CODE, key),
        (STACK, fetch),
        (STACK | 1 << 48, read),
    ];
    assert_eq!(forbidden.map(is_reported), [true; 4]);
}

/// Two threads fault on one page, and the second finds it there.
#[test]
fn a_read_of_a_page_that_is_lent_for_reading_needs_nothing_more() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.map(task, HEAP, 1, MAP_OUTSIDE | 3);
    let (frames, request) = (machine.allocate(1), [task.enclave, HEAP, 0, 0]);
    let lent = machine.insist(task.enclave, ENC_LEND, request, frames.as_bytes());
    assert_eq!(lent.unwrap().pages, 1);
    let fault = (VECTOR_PAGE_FAULT, 0);
    let trapped = machine.trap(task, HEAP, |it| (it.vector, it.error_code) = fault);
    assert_eq!(trapped.0, None);
    assert!(Thread::claimed(machine.cpu, task.thread).upcall().is_none());
}

#[test]
fn a_signal_waits_for_exactly_the_stack_pointers_within_the_stack() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    assert!(machine.write(task, STACK + PAGE, b""));
    let visit = machine.enter(task);
    let is_delivered = |rsp| {
        let mut registers = visit.thread.registers();
        registers.rsp = rsp;
        visit.thread.signal().store(1, Relaxed);
        visit.deliver(&mut registers).unwrap();
        visit.thread.signal().load(Relaxed) == 0
    };
    let top = STACK + 2 * PAGE;
    assert_eq!(
        [STACK, STACK + 1, top, top + 1].map(is_delivered),
        [true, false, false, true]
    );
}

#[test]
fn a_thread_waits_for_the_lock_until_an_interrupt_comes() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let unmap = || machine.begin_op(task, OP_MAP, [HEAP, 0, MAP_NONE, 0]).0;
    let space = Enclave::at(machine.cpu, task.enclave).try_lock();
    assert_eq!(unmap(), Some(Exit(EXIT_INTERRUPTED, [0; 3])));
    assert_eq!(machine.cpu.0.looks.load(Relaxed), 3);
    drop(space);
    assert_eq!(unmap(), None);
}

#[test]
fn an_operation_with_one_bad_argument_is_refused() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.map(task, HEAP, 1, MAP_SHARED | 3);
    let bad = [
        (OP_NEW_THREAD, [STACK, STACK, 0, 0]),
        (OP_NEW_THREAD, [STACK, ADDRESS_END + 1, 0, 0]),
        (OP_END, [END_FIRST_OWN - 1, 0, 0, 0]),
        (OP_MAP, [HEAP + PAGE, 1, MAP_OUTSIDE | 3, 8]),
        (OP_MAP, [HEAP + 8, 1, MAP_PRIVATE | 3, 0]),
        (OP_MAP, [ADDRESS_END, 1, MAP_PRIVATE | 3, 0]),
        (OP_PROTECT, [HEAP, 1, 8, 0]),
        (OP_IDENTITY, [CODE, 0, 0, 0]),
        (OP_IDENTITY, [HEAP, 0, 0, 0]),
    ];
    for (op, arguments) in bad {
        let result = machine.op(task, op, arguments);
        assert_eq!(result, Ok(ERROR_BAD_REQUEST), "{op} {arguments:x?}");
    }
    let thread = machine.op(task, OP_NEW_THREAD, [STACK, ADDRESS_END, 0, 0]);
    assert!(Thread::claim(machine.cpu, thread.unwrap()).is_some());
    let ended = machine.op(task, OP_END, [END_FIRST_OWN, 0, 0, 0]);
    assert_eq!(ended, Err(Exit(EXIT_ENDED, [END_FIRST_OWN, 0, 0])));
}

#[test]
fn a_frame_that_is_unmapped_is_flushed_from_every_vcpu_that_is_inside() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    for _ in 0..3 {
        machine.map(task, HEAP, 1, MAP_PRIVATE | 3);
        assert!(machine.write(task, HEAP, b"x"));
        machine.map(task, HEAP, 1, MAP_NONE);
        let another = machine.new_thread(task);
        machine.enter(another);
    }
    assert_eq!(*machine.cpu.0.flushes.lock().unwrap(), [false, true, true]);
}
