//! Each condition on a request from Linux or the owner, alone, beside a request that passes.

use std::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::owner::*;
use veil_abi::enc::service::*;
use veil_abi::enc::{ADDRESS_END, END_FIRST_OWN, FLAG_VAULT};
use veil_service::{Error, Role};
use veil_space::{Memory, Thread, USE_CLAIMED_ENCLAVE, USE_ENCLAVE};
use zerocopy::IntoBytes;

use crate::machine::*;

const BAD: Option<Error> = Some(Error::BAD_REQUEST);

#[test]
fn a_list_has_whole_frames_within_its_limit_and_not_frame_zero() {
    let mut machine = Machine::new();
    let enclave = machine.create(0);
    let frames = machine.allocate(ENC_MAX_FRAMES + 1);
    let donate = |list: &[u8]| machine.call(ENC_DONATE, [enclave, 0, 0, 0], list).err();
    assert_eq!(donate(frames.as_bytes()), BAD);
    assert_eq!(donate(&frames.as_bytes()[..9]), BAD);
    assert_eq!(donate(&[0; 8]), BAD);
    assert_eq!(donate(frames[1..].as_bytes()), None);

    // The stand-in denies all slots that get as far as it.
    let lend_slots = |address| machine.refusal(ENC_LEND_SLOTS, [0, address, 0, 0]);
    assert_eq!([0, PAGE].map(lend_slots), [BAD, Some(Error::DENIED)]);
}

#[test]
fn pages_are_added_in_order_and_before_the_start() {
    let mut machine = Machine::new();
    let enclave = machine.build(0, b"");
    let (next, frame) = (STACK + 2 * PAGE, machine.allocate(1));
    let mut add = |address, pages, protection, frames: &[u64]| {
        let request = [enclave, address, pages, protection];
        let added = machine.insist(enclave, ENC_ADD, request, frames.as_bytes());
        added.err()
    };
    assert_eq!(add(next - PAGE, 1, 3, &[]), BAD);
    assert_eq!(add(next, 0, 3, &[]), BAD);
    assert_eq!(add(next, 1, 8, &[]), BAD);
    assert_eq!(add(next, 2, 3, &frame), BAD);
    assert_eq!(add(next, 1, 7, &frame), None);

    let outside = [enclave, ADDRESS_END, 2, STACK];
    assert_eq!(machine.refusal(ENC_START, outside), BAD);
    machine.start(enclave, &[]).unwrap();
    assert_eq!(machine.refusal(ENC_ADD, [enclave, HEAP, 1, 3]), BAD);
    assert_eq!(machine.start(enclave, &[]).err(), BAD);
}

#[test]
fn a_handle_in_use_is_busy_and_any_other_frame_is_refused() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let decline = |enclave, thread| machine.refusal(ENC_DECLINE, [enclave, 0, 0, thread]);
    let free = FRAMES / 2 * PAGE;
    assert_eq!(decline(task.enclave, task.thread), None);
    assert_eq!(decline(free, task.thread), BAD);
    assert_eq!(decline(task.thread, task.thread), BAD);
    assert_eq!(decline(task.enclave, free), BAD);

    machine.enter(task);
    assert_eq!(decline(task.enclave, task.thread), Some(Error::BUSY));
    (machine.cpu).change_use(task.enclave, USE_ENCLAVE, USE_CLAIMED_ENCLAVE);
    assert_eq!(decline(task.enclave, free), Some(Error::BUSY));
}

#[test]
fn only_a_running_enclave_that_is_no_vault_loses_pages() {
    let evicted = |flags, is_started: bool| {
        let mut machine = Machine::new();
        let enclave = machine.build(flags, b"");
        if is_started {
            machine.start(enclave, &[]).unwrap();
        }
        machine.evict_all(Task { enclave, thread: 0 });
        machine.evicted.len()
    };
    assert_eq!(evicted(0, true), 1);
    assert_eq!([evicted(0, false), evicted(FLAG_VAULT, true)], [0, 0]);
}

#[test]
fn an_eviction_says_whether_it_has_reached_the_end() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let is_incomplete = |pages| {
        let evicted = machine.call(ENC_EVICT, [task.enclave, 0, pages, 0], &());
        evicted.unwrap().0.incomplete
    };
    // The first sweep only clears the marks of use.
    assert_eq!([1, 1, 1].map(is_incomplete), [0, 1, 0]);
}

#[test]
fn a_page_comes_back_only_to_its_own_address() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.evict_all(task);
    let page = machine.evicted[&(task.enclave, CODE)].clone();
    // The tables would take each of these for the page.
    for address in [CODE + 8, CODE | 1 << 48] {
        assert_eq!(machine.restore(task, address, &page).err(), BAD);
    }
    let without_frame = EncPage {
        address: CODE,
        frame: 0,
        tag: page.1,
    };
    let restored = machine.call(ENC_RESTORE, [task.enclave, 0, 0, 0], &without_frame);
    assert_eq!(restored.err(), BAD);
    assert_eq!(machine.restore(task, CODE, &page), Ok(()));
}

#[test]
fn a_loan_stops_at_a_frame_that_is_not_linuxs_and_a_recall_at_its_end() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.map(task, HEAP, 4, MAP_OUTSIDE | 3);
    let own = machine.allocate(1)[0];
    let (request, frames) = ([task.enclave, HEAP + PAGE, 0, 1], [own, task.thread]);
    let lent = machine.insist(task.enclave, ENC_LEND, request, frames.as_bytes());
    assert_eq!(lent.unwrap().pages, 1);

    machine.map(task, HEAP, 1, MAP_NONE);
    let holder_after_recall = |pages| {
        let recall = [task.enclave, HEAP, pages, 0];
        assert_eq!(machine.refusal(ENC_RECALL, recall), None);
        machine.cpu.holder(own).unwrap()
    };
    assert_eq!(
        [1, 2].map(holder_after_recall),
        [Holder::Borrowed, Holder::Linux]
    );
}

#[test]
fn a_frame_is_not_counted_into_the_values_that_mark_a_handle() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.map(task, HEAP, 2, MAP_OUTSIDE | 3);
    let frame = machine.allocate(1)[0];
    let count = machine.cpu.use_of(frame).unwrap();
    count.store(veil_space::USE_MAX_COUNT - 1, Relaxed);
    let lend = |page| {
        let request = [task.enclave, page, 0, 1];
        let lent = machine.insist(task.enclave, ENC_LEND, request, frame.as_bytes());
        lent.err()
    };
    assert_eq!(
        [HEAP, HEAP + PAGE].map(lend),
        [None, Some(Error::TOO_LARGE)]
    );
}

#[test]
fn the_service_writes_no_reply_to_a_page_that_has_become_read_only() {
    for (protection, expected) in [(3, true), (1, false)] {
        let mut machine = Machine::new();
        let task = machine.launch(0, b"");
        let other = machine.new_thread(task);
        let frame = machine.touch(task, STACK, true).unwrap().unwrap();
        let exit = machine.begin_op(task, OP_IDENTITY, [STACK, 0, 0, 0]).0;
        assert_eq!(exit.unwrap().0, EXIT_NEEDS_SERVICE);
        let protect = [STACK, 1, protection, 0];
        assert_eq!(machine.op(other, OP_PROTECT, protect), Ok(0));
        let serve = [task.enclave, 0, 0, task.thread];
        assert_eq!(machine.refusal(ENC_SERVE, serve), None);
        assert_eq!(machine.cpu.bytes(frame) != [0; PAGE as usize], expected);
    }
}

#[test]
fn an_enclave_that_has_ended_is_not_served() {
    for has_ended in [false, true] {
        let mut machine = Machine::new();
        let task = machine.launch(0, b"");
        let other = machine.new_thread(task);
        assert!(machine.write(task, STACK, b""));
        machine.begin_op(task, OP_IDENTITY, [STACK, 0, 0, 0]);
        if has_ended {
            machine.begin_op(other, OP_END, [END_FIRST_OWN, 0, 0, 0]);
        }
        let serve = [task.enclave, 0, 0, task.thread];
        assert_eq!(machine.refusal(ENC_SERVE, serve), None);
        assert_eq!(machine.registers(task).rip == CODE, has_ended);
    }
}

#[test]
fn a_teardown_waits_for_a_claimed_thread_and_leaves_nothing_to_take_meanwhile() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    machine.donate(task.enclave, ENC_MAX_FRAMES);
    machine.donate(task.enclave, 8);
    let thread = Thread::claim(machine.cpu, task.thread).unwrap();
    let call = |call| machine.call(call, [task.enclave, HEAP, 1, 0], &()).unwrap();
    assert_eq!(call(ENC_SHRINK).1.len(), 8);
    for _ in 0..3 {
        assert_eq!(call(ENC_DESTROY).0.incomplete, 1);
        assert_eq!(call(ENC_SHRINK).1.len() + call(ENC_RECALL).1.len(), 0);
    }
    thread.release(machine.cpu);
    machine.destroy(task.enclave);
    machine.assert_all_is_back();
}

#[test]
fn frames_come_back_by_large_pages_if_the_first_step_asks_for_that() {
    let by_large_pages = |in_order| {
        let mut machine = Machine::new();
        let task = machine.launch(0, b"");
        (0..2).for_each(|_| machine.donate(task.enclave, ENC_MAX_FRAMES));
        let mut steps = machine.destroy_asking(task.enclave, in_order);
        machine.assert_all_is_back();
        // The top table and the record come last of all.
        let last = steps.last_mut().unwrap();
        last.truncate(last.len() - 2);
        steps.retain(|step| !step.is_empty());
        let large_page = |frame: &u64| frame / (512 * PAGE);
        let ends = steps
            .iter()
            .map(|it| [&it[0], &it[it.len() - 1]].map(large_page));
        let ends = Vec::from_iter(ends);
        steps.concat().is_sorted()
            && ends.iter().all(|[first, last]| first == last)
            && ends.is_sorted_by(|a, b| a < b)
    };
    assert!(by_large_pages(|step| step == 0));
    assert!(!by_large_pages(|step| step != 0));
}

#[test]
fn the_owner_is_shown_only_what_has_been_measured() {
    let mut machine = Machine::new();
    let [unfinished, abandoned] = [(); 2].map(|()| machine.build(0, b""));
    machine.donate(abandoned, ENC_MAX_FRAMES);
    assert_eq!(machine.refusal(ENC_DESTROY, [abandoned, 0, 0, 0]), None);
    let listed = |it: &Machine| it.owner_call(Role::Reader, OWNER_LIST, &[]).unwrap().len();
    assert_eq!(listed(&machine), 0);
    machine.start(unfinished, &[]).unwrap();
    assert_eq!(listed(&machine), size_of::<Running>());
}

#[test]
fn the_list_goes_on_below_a_given_number() {
    let mut machine = Machine::new();
    for _ in 0..3 {
        let enclave = machine.build(0, b"");
        machine.start(enclave, &[]).unwrap();
    }
    let numbers = |request: &[u8]| {
        let reply = machine
            .owner_call(Role::Reader, OWNER_LIST, request)
            .unwrap();
        let all = reply.chunks(size_of::<Running>());
        Vec::from_iter(all.map(|it| u64::from_le_bytes(*it.first_chunk().unwrap())))
    };
    assert_eq!(numbers(&[]), [3, 2, 1]);
    assert_eq!(numbers(3_u64.as_bytes()), [2, 1]);
    assert_eq!(numbers(1_u64.as_bytes()), []);
}

#[test]
fn a_secret_has_a_greatest_size() {
    let machine = Machine::new();
    let provision = |size| {
        let request = vec![1; size_of::<Addressee>() + size];
        let provisioned = machine.owner_call(Role::Owner, OWNER_PROVISION, &request);
        provisioned.err()
    };
    assert_eq!(
        [0, 1, 2].map(|more| provision(MAX_SECRET_SIZE + more)),
        [None, Some(Error::TOO_LARGE), Some(Error::TOO_LARGE)]
    );
}
