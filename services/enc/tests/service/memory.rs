use std::collections::BTreeMap;

use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_abi::enc::{ADDRESS_END, END_BAD_EVICTED_PAGE};
use veil_gate::Exit;
use veil_service::Error;
use zerocopy::IntoBytes;

use crate::family::AREA;
use crate::machine::*;

#[test]
fn a_huge_mapping_costs_only_what_is_touched() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let before = machine.free.len();
    machine.map(
        task,
        HEAP + PAGE,
        (ADDRESS_END - HEAP) / PAGE - 1,
        MAP_PRIVATE | 3,
    );
    assert!(machine.write(task, ADDRESS_END - 8, b"the last"));
    assert_eq!(machine.read(task, 1 << 40, 4), Some(vec![0; 4]));
    assert_eq!(machine.read(task, HEAP, 4), None);
    assert!(before - machine.free.len() < 12);
    machine.destroy(task.enclave);
    machine.assert_all_is_back();
}

/// Each page's protection, and its first byte.
type Model = BTreeMap<u64, (u64, u8)>;

#[test]
fn random_work_with_evictions_and_forks_matches_a_model() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut machine = Machine::new();
    let founder = machine.founder();
    (0..8).for_each(|it| assert!(machine.write(founder, AREA + it * PAGE, &[it as u8 + 1])));
    let mut family = vec![(founder, Model::new())];
    // Across the end of a table.
    let base = HEAP + 0x20_0000 - 16 * PAGE;
    for _ in 0..1200 {
        let which = random.usize(..family.len());
        let (task, model) = &mut family[which];
        let (task, address, pages) = (*task, base + random.u64(..32) * PAGE, random.u64(1..8));
        let range = (0..pages).map(|page| address + page * PAGE);
        let protection = [0, 1, 3, 3, 3][random.usize(..5)];
        match random.u8(..48) {
            0..6 => {
                machine.map(task, address, pages, MAP_PRIVATE | protection);
                model.extend(range.map(|page| (page, (protection, 0))));
            }
            6..8 => {
                machine.map(task, address, pages, MAP_NONE);
                range.for_each(|page| _ = model.remove(&page));
            }
            8..12 => {
                assert_eq!(
                    machine.op(task, OP_PROTECT, [address, pages, protection, 0]),
                    Ok(0)
                );
                range.for_each(|page| _ = model.entry(page).and_modify(|it| it.0 = protection));
            }
            12 => machine.evict_all(task),
            26..30 => {
                let to = base + random.u64(..32) * PAGE;
                let result = machine.op(task, OP_MOVE, [address, pages, to, 0]);
                assert_eq!(result == Ok(0), address.abs_diff(to) >= pages * PAGE);
                for page in range.filter(|_| result == Ok(0)) {
                    let (moved, place) = (model.remove(&page), to + (page - address));
                    model.remove(&place);
                    model.extend(moved.map(|it| (place, it)));
                }
            }
            30..33 => {
                machine.show(task, address, pages, MAP_COPY | protection, AREA);
                for (index, page) in (1..).zip(range) {
                    model.entry(page).or_insert((protection, index));
                }
            }
            13 => {
                let copy = (machine.fork(task), model.clone());
                assert_eq!([task, copy.0].map(|it| machine.registers(it).rax), [0, 1]);
                family.push(copy);
            }
            14..26 => {
                let (byte, page) = (
                    random.u8(1..),
                    model.get_mut(&address).filter(|it| it.0 == 3),
                );
                assert_eq!(
                    machine.write(task, address, &[byte]),
                    page.map(|it| it.1 = byte).is_some()
                );
            }
            _ => {
                let expected = model
                    .get(&address)
                    .filter(|it| it.0 != 0)
                    .map(|it| vec![it.1]);
                assert_eq!(machine.read(task, address, 1), expected);
            }
        }
    }
    assert!(family.len() > 4 && !machine.evicted.is_empty());
    family
        .iter()
        .for_each(|it| _ = machine.destroy(it.0.enclave));
    machine.assert_all_is_back();
}

#[test]
fn forks_share_a_shared_page_until_the_last_has_gone() {
    let mut machine = Machine::new();
    let parent = machine.launch(0, b"");
    machine.map(parent, HEAP, 3, MAP_SHARED | 3);
    assert!(machine.write(parent, HEAP, b"before"));
    let child = machine.fork(parent);
    assert!(machine.write(child, HEAP + PAGE, b"after"));
    assert_eq!(machine.read(parent, HEAP + PAGE, 5).unwrap(), b"after");
    machine.map(parent, HEAP + PAGE, 1, MAP_NONE);
    machine.destroy(parent.enclave);
    assert_eq!(machine.read(child, HEAP, 6).unwrap(), b"before");
    assert_eq!(machine.read(child, HEAP + PAGE, 5).unwrap(), b"after");
    machine.destroy(child.enclave);
    machine.assert_all_is_back();
}

#[test]
fn only_the_last_ciphertext_of_a_place_brings_its_page_back() {
    for attempt in ["right", "stale", "swapped", "changed", "another enclave's"] {
        let mut machine = Machine::new();
        let [task, other] = [(); 2].map(|()| machine.launch(0, b""));
        let mut evict = |task: Task, text: &[u8]| {
            machine.map(task, HEAP, 2, MAP_PRIVATE | 3);
            assert!(machine.write(task, HEAP, text) && machine.write(task, HEAP + PAGE, text));
            machine.evict_all(task);
            [HEAP, HEAP + PAGE].map(|page| machine.evicted[&(task.enclave, page)].clone())
        };
        let ([stale, _], [right, swapped], [others, _]) = (
            evict(task, b"secret"),
            evict(task, b"secret"),
            evict(other, b"secret"),
        );
        assert!(!right.0.windows(6).any(|it| it == b"secret"));
        let mut changed = right.clone();
        changed.0[100] ^= 1;
        let page = match attempt {
            "right" => right,
            "stale" => stale,
            "swapped" => swapped,
            "changed" => changed,
            _ => others,
        };
        let result = machine.restore(task, HEAP, &page);
        if attempt == "right" {
            assert_eq!(machine.read(task, HEAP, 6).unwrap(), b"secret");
        } else {
            assert_eq!(result, Err(Error::DENIED), "{attempt}");
            assert_eq!(
                machine.touch(task, HEAP, false),
                Err(Exit(EXIT_ENDED, [END_BAD_EVICTED_PAGE, 0, 0]))
            );
        }
    }
}

#[test]
fn a_loan_is_asked_for_upgraded_and_recalled() {
    const PROCESS: u64 = 0x7000;
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    assert_eq!(
        machine.op(task, OP_MAP, [HEAP, 2, MAP_OUTSIDE | 7, PROCESS]),
        Ok(0)
    );
    let wanted = Exit(EXIT_NEEDS_LOAN, [HEAP + PAGE, PROCESS + PAGE, 0]);
    assert_eq!(machine.touch(task, HEAP + PAGE + 5, false), Err(wanted));

    let frames = machine.allocate(3);
    let lent = machine.insist(
        task.enclave,
        ENC_LEND,
        [task.enclave, HEAP, 3, 0],
        frames.as_bytes(),
    );
    assert_eq!(lent.unwrap().pages, 2);
    assert_eq!(machine.touch(task, HEAP + PAGE, false), Ok(Some(frames[1])));
    assert_eq!(
        machine.touch(task, HEAP, true),
        Err(Exit(EXIT_NEEDS_LOAN, [HEAP, 0, 1]))
    );
    assert_eq!(machine.cpu.holder(frames[1]), Some(Holder::Borrowed));

    machine
        .call(
            ENC_RECALL,
            [task.enclave, HEAP + PAGE, 1, PROCESS + PAGE],
            &(),
        )
        .unwrap();
    assert_eq!(machine.cpu.holder(frames[1]), Some(Holder::Linux));
    assert_eq!(machine.touch(task, HEAP + PAGE, false), Err(wanted));
    machine.destroy(task.enclave);
    machine.assert_all_is_back();
}
