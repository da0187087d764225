//! Properties of every row.

use linux_raw_sys::general::*;
use veil_calls::table::{self, Arg, Forms, ROWS};
use veil_calls::{Blocking, Call, Memory, Trace};

use crate::rig::{PROGRAM, PROGRAM_SIZE, Program, WINDOW, WINDOW_SIZE, words};

#[test]
fn an_unknown_call_is_not_forwarded() {
    for number in [__NR_ptrace, 9999] {
        assert_eq!(
            Program::new().call(number, &[], |_, _| unreachable!()),
            Ok(-38)
        );
    }
}

fn odd_value(random: &mut fastrand::Rng) -> u64 {
    match random.u8(..10) {
        0 => 0,
        1..=3 => random.u64(..40),
        4..=6 => PROGRAM + 8 * random.u64(..64),
        7 => PROGRAM + PROGRAM_SIZE as u64 - random.u64(..80),
        8 => random.u64(..) >> random.u32(..64),
        _ => random.u64(..20).wrapping_neg(),
    }
}

/// A confined program's policy rests on this too.
#[test]
fn whatever_program_and_kernel_do_pointers_stay_in_the_window_and_nothing_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    let program = Program::new();
    let once_for_each_form = ROWS
        .iter()
        .flat_map(|row| row.all_forms().map(move |_| row));
    for row in once_for_each_form.flat_map(|row| [row; 40]) {
        program.write(PROGRAM, &words(&[(); 80].map(|()| odd_value(&mut random))));
        let mut args = [(); 6].map(|()| odd_value(&mut random));
        if let Forms::ByCommand { cases, .. } = row.forms {
            let command = cases[random.usize(..cases.len())].0.into();
            if let Some(at) = (0..3).find(|&at| {
                let mut tried = args;
                tried[at] = command;
                row.form(&tried).is_ok()
            }) {
                args[at] = command;
            }
        }
        let _ = program.call(row.number.into(), &args, |call, shared| {
            // The engine also asks about a command that does not exist.
            let kinds = match (table::form_of(call), call.number as u32) {
                (Some(form), _) => form.args,
                (None, number) if number == __NR_fcntl => &[Arg::Fd, Arg::Int, Arg::Unused],
                (None, number) if number == __NR_setsockopt => {
                    &[Arg::Fd, Arg::Int, Arg::Int, Arg::Body, Arg::Int]
                }
                (None, _) => &[Arg::Fd, Arg::Int, Arg::Int, Arg::Body, Arg::Length],
            };
            for (kind, value) in kinds.iter().zip(call.args) {
                let is_number = matches!(
                    kind,
                    Arg::Int | Arg::Uint | Arg::Flags | Arg::Long | Arg::Fd | Arg::Reserved
                );
                let in_window = (WINDOW..=WINDOW + WINDOW_SIZE as u64).contains(&value);
                assert!(
                    is_number || in_window || value == 0 || value >> 63 == 1,
                    "{} {call:x?}",
                    row.name
                );
            }
            if random.bool() {
                shared.put(WINDOW, &words(&[(); 40].map(|()| odd_value(&mut random))));
            }
            odd_value(&mut random) as i64
        });
    }
}

#[test]
fn a_call_says_whether_it_can_wait_and_who_must_make_it() {
    let manner = |number: u32, args: &[u64]| {
        let call = Call::new(number, args);
        table::lookup(call.number)
            .unwrap()
            .form(&call.args)
            .unwrap()
            .manner(&call.args)
    };
    assert_eq!(manner(__NR_read, &[7]).blocking, Blocking::OnDescriptor(7));
    assert_eq!(
        manner(__NR_recvmsg, &[7, 0, 0x40]).blocking,
        Blocking::Never
    );
    assert_eq!(manner(__NR_poll, &[0, 0, 0]).blocking, Blocking::Never);
    assert_eq!(manner(__NR_poll, &[0, 0, 1]).blocking, Blocking::Maybe);
    assert!(!manner(__NR_epoll_pwait, &[3, 8, 1, 0, 0]).thread_bound);
    assert!(manner(__NR_epoll_pwait, &[3, 8, 1, 0, 8]).thread_bound);
    assert!(manner(__NR_read, &[]).restarts && !manner(__NR_nanosleep, &[]).restarts);
}

#[test]
fn a_trace_is_one_readable_line() {
    let program = Program::new();
    let (text, host) = (
        program.place(b"a\n\"\0"),
        program.place(&[2, 0, 0, 80, 127, 0, 0, 1]),
    );
    let cases: [(u32, &[u64], _, _); 6] = [
        (
            __NR_openat,
            &[0xffff_ff9c, text, 2],
            Some(-2),
            r#"openat(-100, "a\n\"", 0x2, 0x0) = -ENOENT"#,
        ),
        (__NR_read, &[0, text, 9], Some(1), r#"read(0, "a", 9) = 1"#),
        (__NR_write, &[1, 1, 9], None, "write(1, 0x1, 9)"),
        (__NR_fcntl, &[3, 1, 7], Some(0), "fcntl[F_GETFD](3, 1) = 0"),
        (
            __NR_connect,
            &[3, host, 8],
            None,
            "connect(3, 127.0.0.1:80, 8)",
        ),
        (__NR_brk, &[], None, "brk(0x0, 0x0, 0x0, 0x0, 0x0, 0x0)"),
    ];
    for (number, args, result, line) in cases {
        let (call, memory) = (&Call::new(number, args), &program);
        assert_eq!(
            Trace {
                call,
                result,
                memory
            }
            .to_string(),
            line
        );
    }
}
