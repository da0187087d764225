//! Frames that pass from one enclave's pool to another's, and never to Linux.

use std::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_service::Error;
use veil_space::Enclave;

use crate::client::*;
use crate::machine::*;

fn pool(machine: &Machine, enclave: u64) -> u64 {
    Enclave::at(machine.cpu, enclave).pool_size().load(Relaxed)
}

/// Gives how many frames Linux gets.
fn bequeath(machine: &Machine, enclave: u64, heir: u64, most: u64) -> usize {
    let mut frames = 0;
    loop {
        let request = [enclave, heir, most, 0];
        let (reply, list) = machine.call(ENC_DESTROY, request, &()).unwrap();
        frames += list.len() / 8;
        if reply.incomplete == 0 {
            return frames;
        }
    }
}

#[test]
fn a_stranger_that_is_left_an_enclaves_frames_finds_nothing_in_them() {
    let mut machine = Machine::new();
    let [victim, thief] = [(); 2].map(|()| machine.launch(0, b""));
    machine.map(victim, HEAP, 8, MAP_PRIVATE | 3);
    machine.map(thief, HEAP, 32, MAP_PRIVATE | 3);
    let pages = |count| (0..count).map(|page| HEAP + page * PAGE);
    pages(8).for_each(|page| assert!(machine.write(victim, page, &[0x5e; 4096])));
    let secret = machine.touch(victim, HEAP, false).unwrap();
    assert_eq!(bequeath(&machine, victim.enclave, thief.enclave, 100), 0);

    let frames = Vec::from_iter(pages(32).map(|page| machine.touch(thief, page, false).unwrap()));
    assert!(frames.contains(&secret));
    pages(32).for_each(|page| assert_eq!(machine.read(thief, page, 4096).unwrap(), [0; 4096]));
    machine.destroy(thief.enclave);
    machine.assert_all_is_back();
}

#[test]
fn a_fork_can_come_from_its_originals_pool_and_go_back_up_to_a_bound() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let request = [task.enclave, 0, 10, 0];
    assert_eq!(machine.refusal(ENC_SHRINK, request), None);
    machine.donate(task.enclave, 1);
    assert_eq!(machine.refusal(ENC_CREATE, request), Some(Error::FULL));
    machine.donate(task.enclave, 19);
    let copy = machine.call(ENC_CREATE, request, &()).unwrap().0.thread;
    assert_eq!([task.enclave, copy].map(|it| pool(&machine, it)), [8, 10]);
    machine.ask_to_fork(task);
    let fork = [task.enclave, copy, 0, task.thread];
    assert_eq!(machine.refusal(ENC_FORK, fork), None);

    assert_eq!(bequeath(&machine, copy, task.enclave, 17), 3);
    assert!(bequeath(&machine, task.enclave, task.enclave, 100) > 17);
    machine.assert_all_is_back();
}

#[test]
fn a_closed_vault_neither_gives_frames_to_another_enclave_nor_gets_any() {
    for is_open in [true, false] {
        let mut machine = Machine::new();
        let vault = machine.sandbox();
        machine.donate(vault.enclave, 20);
        if !is_open {
            machine.close(vault, EXCHANGE);
        }
        let refusal = machine.refusal(ENC_CREATE, [vault.enclave, 0, 0, 0]);
        assert_eq!(refusal, (!is_open).then_some(Error::DENIED));
        let [giver, heir] = [(); 2].map(|()| machine.create(0));
        assert_eq!(bequeath(&machine, giver, vault.enclave, 100) == 0, is_open);
        assert_eq!(bequeath(&machine, vault.enclave, heir, 100) == 0, is_open);
    }
}
