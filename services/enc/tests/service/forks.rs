//! Linux drives a fork in steps, and may try to mix two of them.

use std::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_abi::enc::{ADDRESS_END, FLAG_VAULT};
use veil_gate::VECTOR_PAGE_FAULT;
use veil_service::Error;
use veil_space::Memory;

use crate::machine::*;

fn step(machine: &Machine, task: Task, copy: u64) -> Option<Error> {
    machine.refusal(ENC_FORK, [task.enclave, copy, 0, task.thread])
}

#[test]
fn the_copy_is_another_enclave_and_an_empty_one() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.ask_to_fork(task);
    let [prepared, empty] = [machine.build(0, b"Linux's own code"), machine.create(0)];
    for copy in [task.enclave, prepared] {
        assert_eq!(step(&machine, task, copy), Some(Error::BAD_REQUEST));
    }
    machine.donate(empty, 16);
    assert_eq!(step(&machine, task, empty), None);
}

#[test]
fn a_fork_that_has_begun_goes_on_only_with_its_own_thread_and_copy() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let other = machine.new_thread(task);
    machine.ask_to_fork(task);
    machine.ask_to_fork(other);
    let [copy, second] = [(); 2].map(|()| machine.create(0));
    assert_eq!(step(&machine, task, copy), Some(Error::FULL));
    assert_eq!(step(&machine, other, copy), Some(Error::BAD_REQUEST));
    assert_eq!(step(&machine, task, second), Some(Error::BAD_REQUEST));

    let decline = [other.enclave, 0, 0, other.thread];
    assert_eq!(machine.refusal(ENC_DECLINE, decline), None);
    assert_eq!(machine.trap(other, 0, |_| ()).0.unwrap().0, EXIT_BUSY);
    machine.donate(copy, 16);
    assert_eq!(step(&machine, task, copy), None);
    assert_eq!(machine.trap(other, 0, |_| ()).0, None);
}

#[test]
fn nothing_is_copied_while_a_thread_runs() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let other = machine.new_thread(task);
    machine.ask_to_fork(task);
    let copy = machine.create(0);
    machine.donate(copy, 16);
    let visit = machine.enter(other);
    assert_eq!(step(&machine, task, copy), Some(Error::BUSY));
    visit.end(veil_gate::Exit(EXIT_INTERRUPTED, [0; 3]));
    assert_eq!(step(&machine, task, copy), None);
}

#[test]
fn a_vaults_fork_of_several_steps_copies_every_page() {
    let (mut machine, pages) = (Machine::new(), ENC_MAX_FRAMES as u64 + 8);
    let task = machine.launch(FLAG_VAULT, b"");
    machine.map(task, HEAP, pages, MAP_PRIVATE | 3);
    (0..pages).for_each(|page| assert!(machine.write(task, HEAP + page * PAGE, b"x")));
    machine.ask_to_fork(task);
    let enclave = machine.create(0);
    machine.donate(enclave, ENC_MAX_FRAMES);
    machine.donate(enclave, 32);
    let request = [task.enclave, enclave, 0, task.thread];
    let steps = [(); 2].map(|()| machine.call(ENC_FORK, request, &()).unwrap().0);
    assert_eq!(steps.map(|it| it.incomplete), [1, 0]);
    let thread = steps[1].thread;
    let last = machine.read(Task { enclave, thread }, HEAP + (pages - 1) * PAGE, 1);
    assert_eq!(last.unwrap(), b"x");
}

#[test]
fn a_fork_and_a_sweep_end_with_the_last_page() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.map(task, ADDRESS_END - PAGE, 1, MAP_PRIVATE | 3);
    assert!(machine.write(task, ADDRESS_END - 4, b"last"));
    let copy = machine.fork(task);
    machine.evict_all(copy);
    let last = (copy.enclave, ADDRESS_END - PAGE);
    assert!(machine.evicted.contains_key(&last));
    assert_eq!(machine.read(copy, ADDRESS_END - 4, 4).unwrap(), b"last");
}

/// A parent and its child, which share a page at `HEAP`, and that page's frame.
fn sharing(flags: u64) -> (Machine, [Task; 2], u64) {
    let mut machine = Machine::new();
    let parent = machine.launch(flags, b"");
    machine.map(parent, HEAP, 1, MAP_PRIVATE | 3);
    assert!(machine.write(parent, HEAP, b"both"));
    let frame = machine.touch(parent, HEAP, false).unwrap().unwrap();
    let child = machine.fork(parent);
    (machine, [parent, child], frame)
}

#[test]
fn the_first_to_write_gets_a_copy_with_no_exit_and_the_last_keeps_the_frame() {
    for first in [0, 1] {
        let (mut machine, tasks, frame) = sharing(0);
        let (first, last) = (tasks[first], tasks[1 - first]);
        assert_eq!(machine.touch(first, HEAP, false), Ok(Some(frame)));
        machine.donate(first.enclave, 1);
        let fault = (VECTOR_PAGE_FAULT, 7);
        let trapped = machine.trap(first, HEAP, |it| (it.vector, it.error_code) = fault);
        assert_eq!(trapped.0, None);
        assert!(machine.write(first, HEAP, b"m"));
        assert_eq!(machine.read(first, HEAP, 4).unwrap(), b"moth");
        assert_eq!(machine.touch(last, HEAP, true), Ok(Some(frame)));
        assert_eq!(machine.read(last, HEAP, 4).unwrap(), b"both");
    }
}

#[test]
fn a_copy_is_flushed_from_every_vcpu_that_is_inside() {
    let (mut machine, [parent, _], _) = sharing(0);
    let other = machine.new_thread(parent);
    machine.enter(other);
    assert!(machine.write(parent, HEAP, b"x"));
    assert_eq!(*machine.cpu.0.flushes.lock().unwrap(), [true]);
}

#[test]
fn a_vaults_fork_shares_no_private_frame() {
    for (flags, count) in [(0, 2), (FLAG_VAULT, 0)] {
        let (mut machine, [_, child], frame) = sharing(flags);
        assert_eq!(machine.cpu.use_of(frame).unwrap().load(Relaxed), count);
        // Linux made this one with no flags.
        let own = machine.touch(child, HEAP, false).unwrap();
        let grandchild = machine.fork(child);
        let is_shared = machine.touch(grandchild, HEAP, false).unwrap() == own;
        assert_eq!((own == Some(frame), is_shared), (flags == 0, flags == 0));
    }
}

#[test]
fn a_shared_frame_goes_back_to_linux_once_both_have_evicted_it() {
    let (mut machine, tasks, frame) = sharing(0);
    let holders = tasks.map(|task| {
        machine.evict_all(task);
        assert!(machine.evicted.contains_key(&(task.enclave, HEAP)));
        machine.cpu.holder(frame).unwrap()
    });
    assert_eq!(holders, [Holder::Enclave, Holder::Linux]);
    for task in tasks {
        assert_eq!(machine.read(task, HEAP, 4).unwrap(), b"both");
        machine.destroy(task.enclave);
    }
    machine.assert_all_is_back();
}

#[test]
fn an_upcall_and_a_late_reply_leave_the_forks_pages_alone() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let other = machine.new_thread(task);
    assert!(machine.write(task, STACK, b"") && machine.write(task, STACK + PAGE, b""));
    let asked = machine.begin_op(other, OP_IDENTITY, [STACK, 0, 0, 0]).0;
    assert_eq!(asked.unwrap().0, EXIT_NEEDS_SERVICE);
    let copy = machine.fork(task);
    let serve = [task.enclave, 0, 0, other.thread];
    assert_eq!(machine.refusal(ENC_SERVE, serve), None);
    assert!(machine.op(other, OP_IDENTITY, [STACK, 0, 0, 0]).unwrap() <= PAGE);

    machine.donate(task.enclave, 1);
    let visit = machine.enter(task);
    visit.thread.set_upcall([6, 0, 0]);
    visit.deliver(&mut visit.thread.registers()).unwrap();
    visit.end(veil_gate::Exit(EXIT_INTERRUPTED, [0; 3]));
    for page in [STACK, STACK + PAGE] {
        let mut is_blank = |task| machine.read(task, page, 4096).unwrap() == [0; 4096];
        assert_eq!([is_blank(task), is_blank(copy)], [false, true]);
    }
}
