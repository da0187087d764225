use std::sync::atomic::Ordering::Relaxed;

use hpke::{Deserializable, OpModeS, Serializable};
use veil_abi::enc::client::*;
use veil_abi::enc::gate::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::service::*;
use veil_abi::enc::{END_FIRST_OWN, END_UNSPECIFIED, FLAG_VAULT};
use veil_enc::vault_keys::{self, Aead, Kdf, Kem};
use veil_gate::Exit;
use veil_service::Error;
use veil_space::Memory;
use zerocopy::{FromBytes, IntoBytes};

use crate::machine::*;

const INPUT: u64 = HEAP;
const OUTPUT: u64 = HEAP + PAGE;
const SHARED: u64 = HEAP + 16 * PAGE;
const WINDOW: u64 = HEAP + 17 * PAGE;
const SILENT_END: Exit = Exit(EXIT_ENDED, [END_UNSPECIFIED, 0, 0]);

fn header(kind: u8) -> Header {
    Header {
        version: CLIENT_VERSION,
        kind,
        offset: 0.into(),
    }
}

impl Machine {
    fn message(&self, task: Task, kind: u8, body: &[u8]) -> Result<Vec<u8>, Error> {
        let message = [header(kind).as_bytes(), body].concat();
        Ok(self
            .call(ENC_CLIENT, [task.enclave, 0, 0, 0], &message[..])?
            .1)
    }

    /// A fork of a template, with shared memory and a window.
    fn sandbox(&mut self) -> Task {
        let template = self.launch(FLAG_VAULT, b"");
        self.map(template, HEAP, 16, MAP_PRIVATE | 3);
        self.map(template, SHARED, 1, MAP_SHARED | 3);
        self.map(template, WINDOW, 1, MAP_OUTSIDE | 3);
        assert!(self.write(template, SHARED, b"model"));
        let task = self.fork(template);
        let window = self.allocate(1);
        self.insist(
            task.enclave,
            ENC_LEND,
            [task.enclave, WINDOW, 1, 1],
            window.as_bytes(),
        )
        .unwrap();
        task
    }

    /// Closes it, and gives it a client's input. Gives the key for its output.
    fn serve_client(&mut self, task: Task) -> [u8; 32] {
        let exchange = Exchange {
            input: INPUT,
            input_capacity: 100,
            output: OUTPUT,
            output_size: 50,
            frames: 20,
        };
        self.ask(task, OP_RECEIVE, exchange.as_bytes(), 0).unwrap();
        let terms = Offer::read_from_bytes(&self.message(task, KIND_HELLO, &[1; 32]).unwrap())
            .unwrap()
            .terms;
        let key = Deserializable::from_bytes(&terms.key).unwrap();
        let rng = &mut hpke::rand_core::UnwrapErr(getrandom::SysRng);
        let (encapsulated, context) = hpke::setup_sender_with_rng::<Aead, Kdf, Kem>(
            &OpModeS::Base,
            &key,
            terms.as_bytes(),
            rng,
        )
        .unwrap();
        let [input, output] = vault_keys::derive(|purpose, key| context.export(purpose, key));
        self.message(task, KIND_OPEN, &encapsulated.to_bytes())
            .unwrap();

        let mut piece = b"question".to_vec();
        let tag = vault_keys::seal(&input, &header(KIND_LAST_INPUT), &mut piece);
        assert_eq!(
            self.message(task, KIND_LAST_INPUT, &[&piece[..], &[0; 16]].concat()),
            Err(Error::DENIED)
        );
        self.message(task, KIND_LAST_INPUT, &[&piece[..], &tag].concat())
            .unwrap();
        output
    }
}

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
        vault_keys::open(&key, &header(KIND_OUTPUT), &mut sealed),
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
