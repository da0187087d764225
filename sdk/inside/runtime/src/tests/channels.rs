use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use veil_manifest::{Manifest, Profile};
use zerocopy::IntoBytes;

use crate::memory::user;
use crate::sys::errno::*;
use crate::sys::machine::LIED;
use crate::tests::linux;
use crate::tests::rig::*;

fn pipe(flags: u32) -> [u64; 2] {
    let place = lent([]);
    call(__NR_pipe2, &[place, flags.into()]).unwrap();
    user::get::<[u32; 2]>(place).unwrap().map(u64::from)
}

fn pair(kind: u32) -> [u64; 2] {
    let place = lent([]);
    call(__NR_socketpair, &[AF_UNIX.into(), kind.into(), 0, place]).unwrap();
    user::get::<[u32; 2]>(place).unwrap().map(u64::from)
}

fn header(data: u64, size: u64, control: u64) -> u64 {
    lent([0, 0, lent([data, size].as_bytes()), 1, control, 24, 0].as_bytes())
}

fn pass(socket: u64, descriptor: u64) -> Result {
    let control = lent([20, 1 << 32 | 1, descriptor].as_bytes());
    call(__NR_sendmsg, &[socket, header(lent("x"), 1, control)])
}

fn passed(socket: u64) -> u64 {
    let control = lent([]);
    assert_eq!(
        call(__NR_recvmsg, &[socket, header(lent([]), 1, control)]),
        Ok(1)
    );
    user::get::<u32>(control + 16).unwrap().into()
}

#[test]
fn linux_sees_nothing_of_a_pipe_or_a_pair_unless_the_profile_is_confined() {
    for profile in [Profile::Enclave, Profile::Confined] {
        under(
            &Manifest {
                profile,
                ..Manifest::default()
            },
            || {
                for [from, to] in [pipe(0), pair(SOCK_STREAM), pair(SOCK_DGRAM)] {
                    assert_eq!(write(to, "a secret"), Ok(8));
                    assert_eq!(read(from, 100).unwrap(), b"a secret");
                }
                assert_eq!(linux_has_seen("secret"), profile == Profile::Confined);
            },
        );
    }
}

#[test]
fn a_long_stream_passes_between_processes_and_then_ends() {
    unpinned(|| {
        let ([from, to], sent) = (
            pipe(0),
            Vec::from_iter((0..300_000_u32).map(|it| (it % 251) as u8)),
        );
        let child = fork(|| assert_eq!(write(to, &sent), Ok(sent.len() as u64)));
        close(to);
        let mut got = Vec::<u8>::new();
        while let piece @ [_, ..] = &read(from, 7000).unwrap()[..] {
            got.extend(piece);
        }
        assert!(got == sent && wait(child) == 0);
    });
}

#[test]
fn a_full_pipe_keeps_only_what_the_writer_was_told_it_took() {
    unpinned(|| {
        let [from, to] = pipe(O_NONBLOCK);
        assert_eq!(write(to, [1; 70_000]), Ok(65_536));
        assert_eq!(write(to, "more"), Err(EAGAIN));
        assert_eq!(read(from, 100_000).unwrap(), [1; 65_536]);
        assert_eq!(read(from, 1), Err(EAGAIN));
    });
}

#[test]
fn the_end_comes_when_the_writer_is_killed() {
    unpinned(|| {
        let [from, to] = pipe(0);
        fork(|| write(to, "last words").map(|_| die()).unwrap());
        close(to);
        assert_eq!(read(from, 100).unwrap(), b"last words");
        assert_eq!(read(from, 100).unwrap(), b"");
    });
}

#[test]
fn messages_keep_their_bounds() {
    unpinned(|| {
        let [from, to] = pair(SOCK_SEQPACKET);
        ["first", "", "third"]
            .into_iter()
            .for_each(|it| _ = write(to, it).unwrap());
        assert_eq!(
            call(
                __NR_recvfrom,
                &[from, lent([]), 2, (MSG_PEEK | MSG_TRUNC).into()]
            ),
            Ok(5)
        );
        assert_eq!(
            [2, 9, 9].map(|room| read(from, room).unwrap()),
            [&b"fi"[..], b"", b"third"]
        );
    });
}

#[test]
fn a_passed_descriptor_stays_inside_and_outlasts_its_sender() {
    unpinned(|| {
        let [here, there] = pair(SOCK_STREAM);
        let child = fork(|| {
            let ([from, to], file) = (pipe(0), call(__NR_memfd_create, &[lent("m")]).unwrap());
            assert_eq!([write(to, "secret 1"), write(file, "secret 2")], [Ok(8); 2]);
            assert_eq!([pass(there, from), pass(there, file)], [Ok(1); 2]);
            assert!(!linux_has_seen("secret"));
        });
        assert_eq!(wait(child), 0);
        let [from, file] = [passed(here), passed(here)];
        assert_eq!(read(from, 100).unwrap(), b"secret 1");
        assert_eq!(
            peek(map(8, MAP_SHARED, file).unwrap(), 8).unwrap(),
            b"secret 2"
        );
    });
}

#[test]
fn linux_cannot_put_bytes_into_a_pipe_or_change_them() {
    unpinned(|| {
        let [from, to] = pipe(O_NONBLOCK);
        lie(|call, make| {
            if call.number == __NR_write.into() {
                linux::bytes(call.args[1], call.args[2]).fill(b'!');
                make(call);
            }
            make(call)
        });
        write(to, "true").unwrap();
        assert_eq!(read(from, 100).unwrap(), b"true");
        assert_eq!(read(from, 100), Err(EAGAIN));
    });
}

#[test]
fn linux_cannot_have_bytes_sent_twice_by_denying_that_they_were() {
    unpinned(|| {
        let ([from, to], [done, tell]) = (pipe(0), pipe(0));
        let child = fork(|| {
            lie(|call, make| match call.number as u32 {
                // It waits until the reader has the bytes, and then says that it took none.
                __NR_write if call.args[2] == 4 => {
                    let mut polled = [1 << 32 | (call.args[0] + 1)];
                    make(call);
                    make(&veil_calls::Call::new(
                        __NR_poll,
                        &[polled.as_mut_ptr() as u64, 1, u64::MAX],
                    ));
                    -11
                }
                _ => make(call),
            });
            assert_eq!(write(to, "once"), Ok(4));
        });
        assert_eq!((done, read(from, 100).unwrap()), (to + 1, b"once".into()));
        write(tell, "!").unwrap();
        assert_eq!(wait(child), 0);
    });
}

#[test]
fn an_end_that_linux_makes_up_is_not_believed() {
    unpinned(|| {
        let [from, _to] = pipe(0);
        // Linux's clock runs fast too, so that the reader's patience is soon over.
        *linux::SPEED.lock().unwrap() = 1000;
        lie(|call, make| {
            if call.number == __NR_read.into() {
                0
            } else {
                make(call)
            }
        });
        assert_eq!(read(from, 100), Err(EIO));
    });
}

#[test]
fn a_descriptor_that_is_in_use_or_too_long_a_count_ends_the_enclave() {
    let lies: [linux::Lie; 2] = [
        |call, make| {
            if call.number == __NR_eventfd2.into() {
                1
            } else {
                make(call)
            }
        },
        |call, make| {
            if call.number == __NR_read.into() {
                101
            } else {
                make(call)
            }
        },
    ];
    for (told, expected) in [(None, 0), (Some(lies[0]), LIED), (Some(lies[1]), LIED)] {
        let status = status_of(&Manifest::default(), &[], || {
            let [from, to] = pipe(0);
            write(to, "x").unwrap();
            told.into_iter().for_each(lie);
            open("/dev/shm/file", O_CREAT)
                .and_then(|_| read(from, 100))
                .unwrap();
        });
        assert_eq!(status, expected);
    }
}

#[test]
fn a_pipe_that_is_handed_out_goes_on_working() {
    for has_backlog in [false, true] {
        unpinned(|| {
            let (mut ends, [from, to]) = ([0_u32; 2], pipe(0));
            let arguments = [
                AF_UNIX.into(),
                SOCK_STREAM.into(),
                0,
                ends.as_mut_ptr() as u64,
            ];
            assert_eq!(linux::syscall(libc::SYS_socketpair, &arguments), 0);
            let early = if has_backlog { "early, " } else { "" };
            write(to, early).unwrap();
            // What comes back through Linux's socket is as a program outside would have it.
            pass(ends[0].into(), from).unwrap();
            let outside = passed(ends[1].into());
            write(to, "late").unwrap();
            close(to);
            let pieces = std::iter::repeat_with(|| read(outside, 100).unwrap())
                .take_while(|it| !it.is_empty());
            assert_eq!(
                pieces.flatten().collect::<Vec<_>>(),
                format!("{early}late").as_bytes()
            );
        });
    }
}

#[test]
fn linux_cannot_put_a_file_or_an_address_of_its_own_in_a_channels_place() {
    let folder = tempfile::tempdir().unwrap();
    let public = format!("{}/public", folder.path().display());
    std::fs::write(&public, "public").unwrap();
    let manifest = Manifest {
        program: Some("/program"),
        readable: vec![&public],
        ..Manifest::default()
    };
    under(&manifest, || {
        let ([from, to], [here, there]) = (pipe(0), pair(SOCK_DGRAM));
        call(__NR_dup2, &[from, 0])
            .and(write(to, "a secret"))
            .and(write(there, "question"))
            .unwrap();
        assert_eq!(read(open(&public, 0).unwrap(), 100).unwrap(), b"public");
        lie(|call, make| match call.number as u32 {
            // Whatever is opened is the pipe, and each message comes from a socket with a name.
            __NR_open | __NR_openat => make(&veil_calls::Call::new(__NR_dup, &[0])),
            __NR_recvmsg => {
                let count = make(call);
                linux::bytes(call.args[1] + 8, 4).copy_from_slice(&8_u32.to_le_bytes());
                count
            }
            _ => make(call),
        });
        assert_eq!(open(&public, 0), Err(EACCES));
        assert_eq!(open(&format!("/dev/fd/{here}"), O_WRONLY), Err(ENXIO));
        assert_eq!(
            open(&format!("/dev/fd/{to}"), O_WRONLY | O_CREAT | O_EXCL),
            Err(EEXIST)
        );
        let size = lent(100_u32.as_bytes());
        assert_eq!(
            call(__NR_recvfrom, &[here, lent([]), 100, 0, lent([]), size]),
            Ok(8)
        );
        assert_eq!(user::get(size), Ok(0_u32));
        assert_eq!(call(__NR_splice, &[from, 0, u64::MAX, 0, 100]), Err(EBADF));
        assert_eq!(read(from, 100).unwrap(), b"a secret");
    });
}
