//! Moving entries, and the page tables that come and go with them.

use std::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::ENC_RECALL;
use veil_gate::Exit;
use veil_space::Enclave;

use crate::client::*;
use crate::family::AREA;
use crate::machine::*;

const FAR: u64 = (1 << 42) + 3 * PAGE;

fn tables(machine: &Machine, task: Task) -> u64 {
    let enclave = Enclave::at(machine.cpu, task.enclave);
    enclave.tables().load(Relaxed)
}

#[test]
fn a_vast_range_moves_with_its_frames_and_few_tables() {
    let (mut machine, pages) = (Machine::new(), 1 << 21);
    let task = machine.launch(0, b"");
    let before = tables(&machine, task);
    machine.map(task, HEAP, pages, MAP_PRIVATE | 3);
    let last = (pages - 1) * PAGE;
    assert!(machine.write(task, HEAP + last, b"last"));
    let frame = machine.touch(task, HEAP + last, false);
    assert_eq!(machine.op(task, OP_MOVE, [HEAP, pages, FAR, 0]), Ok(0));
    assert_eq!(machine.touch(task, FAR + last, false), frame);
    assert_eq!(machine.read(task, FAR, 1).unwrap(), [0]);
    for gone in [HEAP, HEAP + last, FAR - PAGE, FAR + last + PAGE] {
        assert_eq!(machine.read(task, gone, 1), None);
    }
    assert!(tables(&machine, task) <= before + 6);
}

#[test]
fn a_loan_is_recalled_and_asked_for_at_its_new_place() {
    const PROCESS: u64 = 0x7000;
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.show(task, HEAP, 2, MAP_OUTSIDE | 3, PROCESS);
    assert_eq!(machine.lend(task, HEAP, 1), 1);
    let recall = Exit(EXIT_NEEDS_RECALL, [HEAP, HEAP + 2 * PAGE, 0]);
    assert_eq!(machine.op(task, OP_MOVE, [HEAP, 2, FAR, 0]), Err(recall));
    let request = [task.enclave, HEAP, 1, PROCESS];
    assert_eq!(machine.refusal(ENC_RECALL, request), None);
    assert_eq!(machine.op(task, OP_MOVE, [HEAP, 2, FAR, 0]), Ok(0));
    for offset in [0, PAGE] {
        let wanted = Exit(EXIT_NEEDS_LOAN, [FAR + offset, PROCESS + offset, 0]);
        assert_eq!(machine.touch(task, FAR + offset, false), Err(wanted));
    }
}

#[test]
fn an_alias_that_replaces_its_twin_counts_once() {
    let mut machine = Machine::new();
    let task = machine.founder();
    for place in [HEAP, FAR] {
        machine.show(task, place, 1, MAP_ALIAS | 3, AREA);
    }
    assert_eq!(machine.op(task, OP_MOVE, [HEAP, 1, FAR, 0]), Ok(0));
    assert_eq!(machine.op(task, OP_HOLDERS, [AREA, 0, 0, 0]), Ok(1));
}

#[test]
fn a_move_onto_itself_or_with_forged_progress_is_refused() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    for (op, arguments, result) in [
        (OP_MOVE, [HEAP, 2, HEAP + PAGE, 0], ERROR_BAD_REQUEST),
        (OP_MOVE, [HEAP + PAGE, 2, HEAP, 0], ERROR_BAD_REQUEST),
        (OP_MOVE, [HEAP, 1, FAR + 8, 0], ERROR_BAD_REQUEST),
        (OP_MOVING, [HEAP, 1, FAR, 8], ERROR_BAD_REQUEST),
        (OP_MOVE, [HEAP, 2, HEAP + 2 * PAGE, 8], 0),
    ] {
        assert_eq!(machine.op(task, op, arguments), Ok(result));
    }
}

#[test]
fn a_closed_vault_moves_only_private_memory() {
    for is_closed in [false, true] {
        let mut machine = Machine::new();
        let task = machine.sandbox();
        if is_closed {
            machine.close(task, EXCHANGE);
        }
        let results = [OUTPUT, SHARED].map(|page| machine.op(task, OP_MOVE, [page, 1, FAR, 0]));
        let shared = if is_closed { ERROR_BAD_REQUEST } else { 0 };
        assert_eq!(results, [Ok(0), Ok(shared)]);
    }
}

#[test]
fn mapping_and_unmapping_at_ever_new_places_keeps_no_table() {
    let mut machine = Machine::new();
    let task = machine.founder();
    let (free, before) = (machine.free.len(), tables(&machine, task));
    for round in 1..=300 {
        let (own, common) = (round << 38, AREA + (round << 30));
        machine.map(task, own - PAGE, 2, MAP_PRIVATE | 3);
        assert!(machine.write(task, own, b"x") && machine.write(task, common, b"x"));
        if round % 50 == 0 {
            machine.evict_all(task);
        }
        machine.map(task, own - PAGE, 2, MAP_NONE);
        machine.map(task, common, 1, MAP_NONE);
    }
    assert_eq!(tables(&machine, task), before);
    assert!(free - machine.free.len() < 12);
}
