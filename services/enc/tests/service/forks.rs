//! Linux drives a fork in steps, and may try to mix two of them.

use veil_abi::enc::ADDRESS_END;
use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_service::Error;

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
fn a_fork_of_several_steps_copies_every_page() {
    let (mut machine, pages) = (Machine::new(), ENC_MAX_FRAMES as u64 + 8);
    let task = machine.launch(0, b"");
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
