use std::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::client::*;
use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_abi::enc::{END_FIRST_OWN, END_UNSPECIFIED, FLAG_DEBUG, FLAG_VAULT};
use veil_formats::vault_keys;
use veil_gate::Exit;
use veil_service::Error;
use veil_space::{Enclave, Memory};
use zerocopy::IntoBytes;

use crate::client::*;
use crate::machine::*;

const SILENT_END: Exit = Exit(EXIT_ENDED, [END_UNSPECIFIED, 0, 0]);

#[test]
fn the_client_alone_gets_the_output_and_the_reason() {
    let mut machine = Machine::new();
    let task = machine.sandbox();
    let key = machine.serve_client(task);
    assert_eq!(
        machine.message(task, KIND_HELLO, &[2; 32]),
        Err(Error::BAD_REQUEST)
    );
    assert_eq!(
        machine.read(task, INPUT, 16).unwrap(),
        [9_u64.as_bytes(), b"question"].concat()
    );
    assert_eq!(machine.read(task, SHARED, 5).unwrap(), b"model");
    assert!(machine.write(task, OUTPUT, b"answer"));
    assert_eq!(machine.message(task, KIND_OUTPUT, &[]), Err(Error::BUSY));
    assert_eq!(
        machine.op(task, OP_END, [END_FIRST_OWN + 7, 0, 0, 0]),
        Err(SILENT_END)
    );

    let mut sealed = machine.message(task, KIND_OUTPUT, &[]).unwrap();
    let expected = [(END_FIRST_OWN + 7).as_bytes(), b"answer", &[0; 44]].concat();
    assert_eq!(
        vault_keys::open(&key, &header(KIND_OUTPUT, 0), &mut sealed),
        Some(&expected[..])
    );
}

#[test]
fn what_works_before_the_input_comes_is_closed_after() {
    type Way = fn(&mut Machine, Task) -> bool;
    let ways: [(&str, Way); 8] = [
        ("window", |it, task| it.write(task, WINDOW, b"x")),
        ("shared data", |it, task| {
            it.op(task, OP_PROTECT, [SHARED, 1, 3, 0]) == Ok(0) && it.write(task, SHARED, b"x")
        }),
        ("new window", |it, task| {
            it.op(task, OP_MAP, [HEAP, 1, MAP_OUTSIDE | 3, 0]) == Ok(0)
        }),
        ("new thread", |it, task| {
            it.op(task, OP_NEW_THREAD, [STACK, STACK + PAGE, 0, 0]) != Ok(ERROR_BAD_REQUEST)
        }),
        ("yield", |it, task| {
            it.op(task, OP_YIELD, [7, 0, 0, 0]) != Err(SILENT_END)
        }),
        ("fork", |it, task| {
            it.op(task, OP_FORK, [0; 4]) != Err(SILENT_END)
        }),
        ("state", |it, task| {
            it.op(task, OP_READ_STATE, [STACK, 0, 0, 0]) != Err(SILENT_END)
        }),
        ("more memory", |it, task| {
            it.map(task, 2 * HEAP, 64, MAP_PRIVATE | 3);
            (0..64).all(|page| it.touch(task, 2 * HEAP + page * PAGE, true) != Err(SILENT_END))
        }),
    ];
    for (name, way) in ways {
        let mut machine = Machine::new();
        let [open, sealed] = [(); 2].map(|()| machine.sandbox());
        machine.serve_client(sealed);
        assert!(way(&mut machine, open), "{name}");
        assert!(!way(&mut machine, sealed), "{name}");
    }
}

#[test]
fn the_frames_come_back_in_an_order_that_the_program_cannot_choose() {
    let teardown = |is_sealed: bool, pages: &[u64]| {
        let mut machine = Machine::new();
        let task = machine.sandbox();
        machine.donate(task.enclave, 512);
        if is_sealed {
            machine.serve_client(task);
        }
        pages
            .iter()
            .for_each(|page| assert!(machine.write(task, HEAP + page * PAGE, b"x")));
        machine.destroy(task.enclave)
    };
    assert_ne!(teardown(false, &[2, 3, 4]), teardown(false, &[9, 2]));
    assert_eq!(teardown(true, &[2, 3, 4]), teardown(true, &[9, 2]));
}

#[test]
fn shared_frames_are_let_go_at_a_step_that_the_program_cannot_choose() {
    let is_shared_after_a_step = |is_sealed: bool, pages: u64| {
        let mut machine = Machine::new();
        let task = machine.sandbox();
        let shared = machine.touch(task, SHARED, false).unwrap().unwrap();
        machine.donate(task.enclave, 512);
        machine.donate(task.enclave, 100);
        if is_sealed {
            machine.serve_client(task);
            assert_eq!(
                machine.call(ENC_DONATE, [task.enclave, 0, 0, 0], &()).err(),
                Some(Error::DENIED)
            );
        }
        machine.map(task, HEAP / 2, pages, MAP_PRIVATE | 3);
        (0..pages).for_each(|page| _ = machine.touch(task, HEAP / 2 + page * PAGE, true).unwrap());
        machine
            .call(ENC_DESTROY, [task.enclave, 0, 0, 0], &())
            .unwrap();
        machine.cpu.use_of(shared).unwrap().load(Relaxed) > 1
    };
    assert_eq!(
        [1, 550].map(|pages| is_shared_after_a_step(false, pages)),
        [false, true]
    );
    assert_eq!(
        [1, 550].map(|pages| is_shared_after_a_step(true, pages)),
        [false, false]
    );
}

#[test]
fn only_a_vault_that_cannot_be_debugged_closes_and_only_once() {
    let receive = |machine: &mut Machine, task, exchange: Exchange| {
        machine.ask(task, OP_RECEIVE, exchange.as_bytes(), 0).err()
    };
    let mut machine = Machine::new();
    for flags in [0, FLAG_VAULT | FLAG_DEBUG] {
        let task = machine.launch(flags, b"");
        let refusal = receive(&mut machine, task, EXCHANGE);
        assert_eq!(refusal, Some(ERROR_BAD_REQUEST));
    }
    let task = machine.sandbox();
    let [mut endless, mut unaligned] = [EXCHANGE; 2];
    (endless.input_capacity, unaligned.output) = (u64::MAX, OUTPUT + 8);
    let bad = Some(ERROR_BAD_REQUEST);
    assert_eq!(
        [endless, unaligned, EXCHANGE, EXCHANGE].map(|it| receive(&mut machine, task, it)),
        [bad, bad, None, bad]
    );
}

#[test]
fn a_closing_of_several_steps_reaches_the_last_window_and_takes_no_loan_meanwhile() {
    let mut machine = Machine::new();
    let task = machine.sandbox();
    let (pages, far) = (ENC_MAX_FRAMES as u64 + 8, 4 * HEAP);
    // With gaps, or the gate would join the entries.
    for page in 0..pages {
        machine.map(task, 2 * HEAP + 2 * page * PAGE, 1, MAP_PRIVATE | 3);
    }
    machine.map(task, far, 2, MAP_OUTSIDE | 3);
    assert_eq!(machine.lend(task, far, 1), 1);

    machine.donate(task.enclave, 64);
    assert!(machine.write(task, STACK, EXCHANGE.as_bytes()));
    machine.begin_op(task, OP_RECEIVE, [STACK, 0, 0, 0]);
    let serve = [task.enclave, 0, 0, task.thread];
    assert_eq!(machine.refusal(ENC_SERVE, serve), None);
    assert_eq!(machine.lend(task, far + PAGE, 1), 0);
    let hello = machine.message(task, KIND_HELLO, &[1; 32]);
    assert_eq!(hello, Err(Error::BAD_REQUEST));

    assert_eq!(machine.refusal(ENC_SERVE, serve), None);
    assert!(machine.message(task, KIND_HELLO, &[1; 32]).is_ok());
    assert_eq!(machine.read(task, far, 1), None);
}

#[test]
fn a_closed_vault_gives_no_frame_back_and_makes_no_fork() {
    for is_open in [true, false] {
        let mut machine = Machine::new();
        let task = machine.sandbox();
        if !is_open {
            machine.close(task, EXCHANGE);
        }
        let copy = machine.create(0);
        machine.donate(task.enclave, 4);
        machine.donate(copy, 32);
        let shrunk = machine.call(ENC_SHRINK, [task.enclave, 0, 1, 0], &());
        assert_eq!(shrunk.unwrap().1.len() == 8, is_open);
        let mapped = machine.op(task, OP_MAP, [OUTPUT, 1, MAP_SHARED | 3, 0]);
        assert_eq!(mapped == Ok(0), is_open);
        machine.begin_op(task, OP_FORK, [0; 4]);
        let fork = [task.enclave, copy, 0, task.thread];
        assert_eq!(machine.refusal(ENC_FORK, fork).is_none(), is_open);
    }
}

#[test]
fn no_answer_shows_whether_a_sealed_vaults_program_holds_the_lock() {
    let answers = |task: Task, machine: &Machine| {
        let _space = Enclave::at(machine.cpu, task.enclave).try_lock();
        let page = EncPage {
            frame: PAGE,
            ..EncPage::default()
        };
        let request = [task.enclave, WINDOW, 1, 0];
        let calls = [ENC_RECALL, ENC_SHRINK, ENC_EVICT].map(|call| machine.refusal(call, request));
        let restored = machine.call(ENC_RESTORE, request, &page).err();
        [&calls[..], &[restored]].concat()
    };
    let mut machine = Machine::new();
    let [plain, sealed] = [machine.launch(0, b""), machine.sandbox()];
    machine.serve_client(sealed);
    assert_eq!(answers(plain, &machine), [Some(Error::BUSY); 4]);
    assert!(!answers(sealed, &machine).contains(&Some(Error::BUSY)));
}

#[test]
fn a_request_from_before_the_sealing_is_not_answered_after() {
    for is_sealed in [false, true] {
        let mut machine = Machine::new();
        let task = machine.sandbox();
        let waiting = machine.new_thread(task);
        assert!(machine.write(task, OUTPUT, b""));
        machine.begin_op(waiting, OP_IDENTITY, [OUTPUT, 0, 0, 0]);
        if is_sealed {
            machine.serve_client(task);
        }
        let serve = [task.enclave, 0, 0, waiting.thread];
        assert_eq!(machine.refusal(ENC_SERVE, serve), None);
        assert_eq!(machine.registers(waiting).rip == CODE, is_sealed);
    }
}

#[test]
fn input_comes_in_order_in_whole_pieces_and_within_the_capacity() {
    let (whole, bad) = (PIECE_SIZE as u64, Some(Error::BAD_REQUEST));
    let mut machine = Machine::new();
    let task = machine.sandbox();
    let mut exchange = EXCHANGE;
    exchange.input_capacity = whole + 10;
    machine.close(task, exchange);
    let [key, _] = machine.connect(task);
    let send = |kind, offset, size| {
        let piece = vec![7; size];
        machine.send_piece(task, &key, header(kind, offset), &piece)
    };
    assert_eq!(send(KIND_LAST_INPUT, whole, 10), bad);
    assert_eq!(send(KIND_INPUT, 0, 10), bad);
    assert_eq!(send(KIND_INPUT, 0, PIECE_SIZE), None);
    assert_eq!(send(KIND_INPUT, 0, PIECE_SIZE), bad);
    assert_eq!(send(KIND_LAST_INPUT, whole, 11), bad);
    assert_eq!(send(KIND_LAST_INPUT, whole, 10), None);
    assert_eq!(send(KIND_LAST_INPUT, whole + 10, 0), bad);
}

#[test]
fn output_is_read_in_whole_pieces_up_to_its_end_by_a_client_of_this_version() {
    let (whole, bad) = (PIECE_SIZE as u64, Some(Error::BAD_REQUEST));
    let mut machine = Machine::new();
    let task = machine.sandbox();
    let mut exchange = EXCHANGE;
    exchange.output_size = whole;
    machine.close(task, exchange);
    let [key, _] = machine.connect(task);
    machine.send_piece(task, &key, header(KIND_LAST_INPUT, 0), b"");
    machine.begin_op(task, OP_END, [END_FIRST_OWN, 0, 0, 0]);
    let fetch = |offset| machine.send(task, header(KIND_OUTPUT, offset), &[]).err();
    assert_eq!([0, whole, 8, 2 * whole].map(fetch), [None, None, bad, bad]);

    let mut later = header(KIND_OUTPUT, 0);
    later.version += 1;
    assert_eq!(machine.send(task, later, &[]), Err(Error::BAD_VERSION));
}

#[test]
fn two_vaults_that_end_at_once_each_give_back_all_their_own_frames() {
    let mut machine = Machine::new();
    let mut vaults = [(); 2].map(|()| {
        let before = machine.free.clone();
        let task = machine.launch(FLAG_VAULT, b"");
        machine.donate(task.enclave, ENC_MAX_FRAMES);
        machine.serve_client(task);
        (task.enclave, &before - &machine.free)
    });
    let mut steps = 0;
    while vaults.iter().any(|it| !it.1.is_empty()) {
        for (enclave, frames) in vaults.iter_mut().filter(|it| !it.1.is_empty()) {
            let step = machine.call(ENC_DESTROY, [*enclave, 0, 0, 0], &()).unwrap();
            let given = step.1.as_chunks().0.iter();
            given.for_each(|it| assert!(frames.remove(&u64::from_le_bytes(*it))));
        }
        steps += 1;
        assert!(steps < 10);
    }
    machine.assert_all_is_back();
}
