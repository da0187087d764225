use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_abi::enc::{ADDRESS_END, END_BAD_STACK};
use veil_gate::{Exit, Visit};
use veil_service::Error;
use zerocopy::{FromBytes, IntoBytes};

use crate::machine::*;

#[test]
fn nothing_is_freed_under_a_vcpu_that_is_inside() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let visit = machine.enter(task);
    assert_eq!(
        machine
            .call(ENC_DESTROY, [task.enclave, 0, 0, 0], &())
            .err(),
        Some(Error::BUSY)
    );
    assert_eq!(visit.end(Exit(EXIT_INTERRUPTED, [0; 3])).0, EXIT_ENDED);
    machine.destroy(task.enclave);
    machine.assert_all_is_back();
}

#[test]
fn the_gate_runs_only_an_idle_thread_of_the_named_enclave() {
    let mut machine = Machine::new();
    let [task, other] = [(); 2].map(|()| machine.launch(0, b""));
    let data = machine.touch(task, STACK, true).unwrap().unwrap();
    let begin = |thread| {
        Visit::begin(machine.cpu, [task.enclave, thread, 0, 0])
            .err()
            .map(|it| it.0)
    };
    for forged in [
        0,
        task.enclave,
        data,
        task.thread + 8,
        other.thread,
        1 << 60,
    ] {
        assert_eq!(begin(forged), Some(EXIT_BUSY));
    }
    assert_eq!(
        [begin(task.thread), begin(task.thread)],
        [None, Some(EXIT_BUSY)]
    );
}

#[test]
fn an_enclaves_frame_cannot_be_given_or_lent_to_another() {
    let mut machine = Machine::new();
    let [victim, thief] = [(); 2].map(|()| machine.launch(0, b""));
    machine.map(victim, HEAP, 1, MAP_SHARED | 3);
    machine.map(thief, HEAP, 1, MAP_OUTSIDE | 3);
    let [private, shared] =
        [STACK, HEAP].map(|page| machine.touch(victim, page, true).unwrap().unwrap());
    let own = machine.allocate(2);
    for (call, own) in [ENC_DONATE, ENC_LEND].into_iter().zip(own) {
        let mut give = |frame: u64| {
            machine
                .insist(
                    thief.enclave,
                    call,
                    [thief.enclave, HEAP, 1, 1],
                    frame.as_bytes(),
                )
                .err()
        };
        for frame in [private, shared, victim.enclave, victim.thread] {
            assert_eq!(give(frame), Some(Error::DENIED));
        }
        assert_eq!(give(own), None);
    }
}

#[test]
fn linux_cannot_fork_an_enclave_unasked_nor_run_or_add_to_half_a_copy() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let copy = machine.create(0);
    let request = [task.enclave, copy, 0, task.thread];
    assert_eq!(
        machine.call(ENC_FORK, request, &()).err(),
        Some(Error::BAD_REQUEST)
    );

    assert_eq!(
        machine.op(task, OP_FORK, [0; 4]).unwrap_err().0,
        EXIT_NEEDS_FORK
    );
    machine.donate(copy, 3);
    assert_eq!(
        machine.call(ENC_FORK, request, &()).err(),
        Some(Error::FULL)
    );
    assert_eq!(machine.trap(task, 0, |_| ()).0.unwrap().0, EXIT_BUSY);
    assert_eq!(machine.start(copy, &[]).err(), Some(Error::BAD_REQUEST));
    assert_eq!(
        machine.insist(copy, ENC_ADD, [copy, HEAP, 1, 7], &[]).err(),
        Some(Error::BAD_REQUEST)
    );

    machine.call(ENC_DECLINE, request, &()).unwrap();
    assert_eq!(machine.registers(task).rax, ERROR_DECLINED);
    assert_eq!(
        machine.insist(copy, ENC_FORK, request, &[]).err(),
        Some(Error::BAD_REQUEST)
    );
    let twin = machine.fork(task);
    assert_eq!(machine.registers(twin).rax, 1);
}

#[test]
fn upcalls_nest_on_their_stack_and_a_signal_waits_for_it_to_be_left() {
    let mut machine = Machine::new();
    let task = machine.launch(0, b"");
    let frame = machine.touch(task, STACK + PAGE, true).unwrap().unwrap();
    let visit = Visit::begin(machine.cpu, [task.enclave, task.thread, 1, 0])
        .ok()
        .unwrap();
    let cpu = machine.cpu;
    let upcall = |rsp: u64| {
        Upcall::read_from_prefix(&cpu.bytes(frame)[(rsp % PAGE) as usize..])
            .unwrap()
            .0
    };
    let (mut registers, top) = (visit.thread.registers(), STACK + 2 * PAGE - 64);

    registers.vector = 6;
    visit
        .handle(&mut registers, 0)
        .and_then(|()| visit.deliver(&mut registers))
        .unwrap();
    assert_eq!(
        (registers.rip, registers.rsp, upcall(top).vector),
        (CODE, top, 6)
    );
    visit.deliver(&mut registers).unwrap();
    assert_eq!(registers.rsp, top);
    visit
        .handle(&mut registers, 0)
        .and_then(|()| visit.deliver(&mut registers))
        .unwrap();
    assert_eq!(
        (registers.rsp, upcall(registers.rsp).rsp),
        (top - 128 - 64, top)
    );

    registers.rsp = HEAP;
    visit.deliver(&mut registers).unwrap();
    assert_eq!((upcall(top).vector, upcall(top).rsp), (VECTOR_SIGNAL, HEAP));

    registers.rsp = STACK + 8;
    let overflow = visit
        .handle(&mut registers, 0)
        .and_then(|()| visit.deliver(&mut registers));
    assert_eq!(
        visit.end(overflow.unwrap_err()),
        Exit(EXIT_ENDED, [END_BAD_STACK, 0, 0])
    );
}

/// The stand-in panics if either level reaches for a frame that is not an enclave's.
#[test]
fn no_calls_or_operations_make_a_level_panic_or_lose_a_frame() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut machine = Machine::new();
        let founder = machine.founder();
        let [plain, vault] = [0, 4].map(|flags| machine.launch(flags, b""));
        let tasks = [founder, machine.fork(founder), plain, vault];
        let mut handles = Vec::from_iter(tasks.iter().map(|it| it.enclave));
        for task in tasks {
            machine.donate(task.enclave, 64);
        }
        let odd = [
            0,
            1,
            2,
            3,
            7,
            64,
            512,
            513,
            PAGE,
            CODE,
            STACK,
            HEAP,
            HEAP + PAGE,
            FAMILY.start,
            FAMILY.start - PAGE,
            ADDRESS_END - PAGE,
            ADDRESS_END,
            1 << 63,
            u64::MAX,
        ];
        let mut accepted = 0;
        for _ in 0..1500 {
            let task = tasks[random.usize(..tasks.len())];
            let frames =
                Vec::from_iter((0..random.usize(..4)).map(|_| random.u64(..FRAMES) * PAGE));
            let (handle, call) = (
                handles[random.usize(..handles.len())],
                random.u32(..=ENC_CLIENT + 1),
            );
            let op = [
                random.u64(..9),
                OP_MAP,
                OP_MOVING,
                OP_FIRST_OF_SERVICE + random.u64(..10),
            ][random.usize(..4)];
            let how = random.u64(..8) << 8 | random.u64(..8);
            let mut value = || {
                *[odd[random.usize(..odd.len())], handle, task.thread]
                    [random.usize(..6).saturating_sub(3)..]
                    .first()
                    .unwrap()
            };
            let request = [task.enclave, value(), value(), value()];
            let third = if op & 0x7f == OP_MOVE { value() } else { how };
            let arguments = [value(), value(), third, value()];
            let address = value();
            if call != ENC_DESTROY
                && call != ENC_RESTORE
                && let Ok((reply, _)) = machine.call(call, request, &frames[..])
            {
                accepted += 1;
                handles.extend((call == ENC_CREATE).then_some(reply.thread));
            }
            machine.trap(task, address, |it| {
                (it.vector, it.error_code) = (14, how & 6)
            });
            if op != OP_END {
                machine.trap(task, 0, |it| {
                    (it.vector, it.rax, it.rip) = (VECTOR_OP, op, CODE);
                    [it.rdi, it.rsi, it.rdx, it.r10] = arguments;
                });
            }
        }
        assert!(accepted > 100);
        handles
            .into_iter()
            .for_each(|handle| _ = machine.destroy(handle));
        machine.assert_all_is_back();
    }
}
