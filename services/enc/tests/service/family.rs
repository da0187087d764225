//! The area that an enclave shares with its forks, and the entries that show its pages.

use std::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::FLAG_VAULT;
use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_gate::Exit;
use veil_space::{Enclave, Memory, USE_MAX_COUNT};

use crate::machine::*;

pub const AREA: u64 = FAMILY.start;
const ALL: [u64; 4] = [AREA, (FAMILY.end - AREA) / PAGE, MAP_FAMILY, 0];

impl Machine {
    pub fn founder(&mut self) -> Task {
        let task = self.launch(0, b"");
        assert_eq!(self.op(task, OP_MAP, ALL), Ok(0));
        task
    }

    pub fn show(&mut self, task: Task, address: u64, pages: u64, how: u64, source: u64) {
        assert_eq!(self.op(task, OP_MAP, [address, pages, how, source]), Ok(0));
    }

    fn holders(&mut self, task: Task, page: u64) -> u64 {
        self.op(task, OP_HOLDERS, [page, 0, 0, 0]).unwrap()
    }
}

#[test]
fn all_members_see_a_page_whoever_touches_it_first_and_strangers_do_not() {
    let mut machine = Machine::new();
    let [parent, stranger] = [(); 2].map(|()| machine.founder());
    let child = machine.fork(parent);
    let grandchild = machine.fork(child);
    assert!(machine.write(grandchild, FAMILY.end - 4, b"ours"));
    assert_eq!(machine.read(parent, FAMILY.end - 4, 4).unwrap(), b"ours");
    assert_eq!(machine.read(stranger, FAMILY.end - 4, 4).unwrap(), [0; 4]);
    assert_eq!(machine.read(parent, FAMILY.end, 4), None);

    machine.evict_all(child);
    assert!(machine.evicted.keys().all(|it| it.1 < AREA));
    for task in [parent, grandchild, stranger] {
        machine.destroy(task.enclave);
    }
    assert_eq!(machine.read(child, FAMILY.end - 4, 4).unwrap(), b"ours");
    machine.destroy(child.enclave);
    machine.assert_all_is_back();
}

#[test]
fn a_discarded_page_is_zeros_for_all_and_is_flushed_wherever_a_member_may_run() {
    let mut machine = Machine::new();
    let parent = machine.founder();
    let discard = |machine: &mut Machine, task| {
        assert!(machine.write(parent, AREA, b"x"));
        machine.cpu.0.flushes.lock().unwrap().clear();
        machine.map(task, AREA, 1, MAP_NONE);
        assert_eq!(machine.read(parent, AREA, 1).unwrap(), [0]);
        machine.cpu.0.flushes.lock().unwrap().clone()
    };
    assert_eq!(discard(&mut machine, parent), [false]);
    let child = machine.fork(parent);
    assert_eq!(discard(&mut machine, child), [true]);
}

#[test]
fn the_area_needs_an_empty_place_and_takes_no_other_change() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.map(task, AREA + PAGE, 1, MAP_PRIVATE | 3);
    let early = [
        (OP_MAP, ALL),
        (OP_MAP, [HEAP, 1, MAP_ALIAS | 3, AREA]),
        (OP_HOLDERS, [AREA, 0, 0, 0]),
    ];
    for (op, arguments) in early {
        assert_eq!(machine.op(task, op, arguments), Ok(ERROR_BAD_REQUEST));
    }
    machine.map(task, AREA + PAGE, 1, MAP_NONE);
    let part = [AREA, 1, MAP_FAMILY, 0];
    assert_eq!(machine.op(task, OP_MAP, part), Ok(ERROR_BAD_REQUEST));
    assert_eq!(machine.op(task, OP_MAP, ALL), Ok(0));
    assert!(machine.write(task, AREA, b"kept"));

    let bad = [
        (OP_MAP, ALL),
        (OP_MAP, [AREA, 1, MAP_PRIVATE | 3, 0]),
        (OP_MAP, [AREA, 1, MAP_OUTSIDE | 3, 0]),
        (OP_MAP, [AREA - PAGE, 2, MAP_NONE, 0]),
        (OP_MAP, [FAMILY.end, 1, MAP_NONE, 0]),
        (OP_MAP, [AREA + PAGE, 1, MAP_ALIAS | 3, AREA]),
        (OP_MAP, [HEAP, 1, MAP_ALIAS | 3, AREA - PAGE]),
        (OP_MAP, [HEAP, 1, MAP_COPY | 3, AREA + 8]),
        (OP_MAP, [HEAP, 2, MAP_COPY | 3, FAMILY.end - PAGE]),
        (OP_PROTECT, [AREA, 1, 0, 0]),
        (OP_MOVE, [AREA, 1, HEAP, 0]),
        (OP_MOVE, [HEAP, 2, AREA - PAGE, 0]),
        (OP_HOLDERS, [STACK, 0, 0, 0]),
        (OP_IDENTITY, [AREA, 0, 0, 0]),
    ];
    for (op, arguments) in bad {
        let result = machine.op(task, op, arguments);
        assert_eq!(result, Ok(ERROR_BAD_REQUEST), "{op} {arguments:x?}");
    }
    machine.map(task, AREA - PAGE, 1, MAP_NONE);
    assert_eq!(machine.read(task, AREA, 4).unwrap(), b"kept");
}

#[test]
fn neither_a_vault_nor_its_fork_has_an_area() {
    for (flags, result) in [(0, 0), (FLAG_VAULT, ERROR_BAD_REQUEST)] {
        let mut machine = Machine::new();
        let template = machine.launch(flags, b"");
        // Linux creates the copy with no flags.
        let copy = machine.fork(template);
        for task in [template, copy] {
            assert_eq!(machine.op(task, OP_MAP, ALL), Ok(result));
        }
    }
}

#[test]
fn an_alias_writes_through_and_a_copy_does_not() {
    let mut machine = Machine::new();
    let task = machine.founder();
    let [alias, own, copy] = [0, 1, 2].map(|page| HEAP + page * PAGE);
    machine.map(task, own, 1, MAP_PRIVATE | 3);
    machine.show(task, alias, 2, MAP_ALIAS | 3, AREA);
    machine.show(task, copy, 1, MAP_COPY | 1, AREA);
    assert!(machine.write(task, alias, b"one") && machine.write(task, own, b"own"));
    assert_eq!(machine.read(task, AREA + PAGE, 3).unwrap(), [0; 3]);
    assert_eq!(machine.read(task, copy, 3).unwrap(), b"one");

    assert!(!machine.write(task, copy, b"t"));
    assert_eq!(machine.op(task, OP_PROTECT, [copy, 1, 3, 0]), Ok(0));
    assert!(machine.write(task, copy, b"t"));
    assert_eq!(machine.read(task, copy, 3).unwrap(), b"tne");
    assert_eq!(machine.read(task, AREA, 3).unwrap(), b"one");

    machine.map(task, AREA, 1, MAP_NONE);
    assert_eq!(machine.read(task, alias, 3).unwrap(), b"one");
    assert_eq!(machine.op(task, OP_PROTECT, [alias, 1, 0, 0]), Ok(0));
    assert_eq!(machine.read(task, alias, 3), None);
    machine.destroy(task.enclave);
    machine.assert_all_is_back();
}

#[test]
fn the_service_replies_only_into_a_page_that_nobody_else_has() {
    let mut machine = Machine::new();
    let task = machine.founder();
    machine.show(task, HEAP, 1, MAP_ALIAS | 3, AREA);
    machine.show(task, HEAP + PAGE, 1, MAP_COPY | 3, AREA);
    let mut ask = |page| machine.op(task, OP_IDENTITY, [page, 0, 0, 0]).unwrap();
    assert_eq!(ask(HEAP), ERROR_BAD_REQUEST);
    assert!(ask(HEAP + PAGE) <= PAGE);
    assert_ne!(machine.read(task, HEAP + PAGE, 32).unwrap(), [0; 32]);
    assert_eq!(machine.read(task, AREA, 32).unwrap(), [0; 32]);
}

#[test]
fn holders_are_counted_across_forks_unmaps_and_ends() {
    let mut machine = Machine::new();
    let parent = machine.founder();
    assert_eq!(machine.holders(parent, AREA), 0);
    machine.show(parent, HEAP, 1, MAP_ALIAS, AREA);
    let child = machine.fork(parent);
    assert_eq!(machine.holders(child, AREA), 2);
    assert_eq!(machine.begin_op(parent, OP_MAP, [HEAP, 1, 0, 0]).0, None);
    assert_eq!(machine.holders(parent, AREA), 1);
    machine.destroy(child.enclave);
    assert_eq!(machine.holders(parent, AREA), 0);
}

#[test]
fn a_count_that_is_full_refuses_an_alias_and_has_a_fork_copy() {
    let mut machine = Machine::new();
    let task = machine.founder();
    assert!(machine.write(task, AREA, b"x"));
    machine.show(task, HEAP, 1, MAP_COPY | 1, AREA);
    let frame = machine.touch(task, AREA, false).unwrap().unwrap();
    let count = machine.cpu.use_of(frame).unwrap();
    count.store(USE_MAX_COUNT, Relaxed);
    let alias = [HEAP + PAGE, 1, MAP_ALIAS | 1, AREA];
    assert_eq!(machine.op(task, OP_MAP, alias), Ok(ERROR_FULL));
    let copy = machine.fork(task);
    assert_eq!(machine.read(copy, HEAP, 1).unwrap(), b"x");
    assert_eq!(count.load(Relaxed), USE_MAX_COUNT);
}

#[test]
fn frames_that_one_member_fills_and_another_discards_do_not_pile_up() {
    let mut machine = Machine::new();
    let writer = machine.founder();
    let reader = machine.fork(writer);
    let before = machine.free.len();
    for page in (0..1000).map(|page| AREA + page * PAGE) {
        assert!(machine.write(writer, page, b"x"));
        machine.map(reader, page, 1, MAP_NONE);
    }
    assert!(before - machine.free.len() < 140);
}

#[test]
fn a_member_waits_for_the_areas_lock_and_leaves_without_it() {
    let mut machine = Machine::new();
    let parent = machine.founder();
    let child = machine.fork(parent);
    let space = Enclave::at(machine.cpu, parent.enclave).try_lock().unwrap();
    let area = space.try_lock_area(space.family().unwrap());
    let count = |machine: &Machine| machine.begin_op(child, OP_HOLDERS, [AREA, 0, 0, 0]).0;
    assert_eq!(count(&machine), Some(Exit(EXIT_INTERRUPTED, [0; 3])));
    drop(area);
    assert_eq!(count(&machine), None);
}

#[test]
fn a_fork_that_is_given_up_at_any_step_loses_nothing() {
    for frames in 0..12 {
        let mut machine = Machine::new();
        let task = machine.founder();
        machine.show(task, HEAP, 2, MAP_ALIAS | 3, AREA);
        assert!(machine.write(task, STACK, b"own") && machine.write(task, HEAP, b"all"));
        machine.ask_to_fork(task);
        let copy = machine.create(0);
        machine.donate(copy, frames);
        let request = [task.enclave, copy, 0, task.thread];
        machine.refusal(ENC_FORK, request);
        assert_eq!(machine.refusal(ENC_DECLINE, request), None);
        machine.destroy(copy);
        assert!(machine.write(task, STACK + 3, b"!"));
        assert_eq!(machine.read(task, STACK, 4).unwrap(), b"own!");
        assert_eq!(machine.read(task, AREA, 3).unwrap(), b"all");
        assert_eq!(machine.holders(task, AREA), 1);
        machine.destroy(task.enclave);
        machine.assert_all_is_back();
    }
}
