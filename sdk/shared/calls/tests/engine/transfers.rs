//! Transfers that are larger than the window.

use linux_raw_sys::errno::{EAGAIN, EFAULT, EINTR, EMSGSIZE};
use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_TRUNC, MSG_WAITALL, SO_TYPE, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
use veil_calls::Call;

use crate::rig::{PROGRAM, PROGRAM_SIZE, Program, SECRET, Shared, WINDOW, WINDOW_SIZE};

const SIZE: usize = 3 * WINDOW_SIZE + 5;

fn pattern() -> Vec<u8> {
    (0..SIZE).map(|index| (index % 251) as u8).collect()
}

fn error(errno: u32) -> i64 {
    -i64::from(errno)
}

/// A kernel whose descriptors are all of one kind.
fn with_kind(
    mode: u32,
    socket: u32,
    mut transfer: impl FnMut(&Call, &mut Shared) -> i64,
) -> impl FnMut(&Call, &mut Shared) -> i64 {
    move |call, shared| {
        match call.number as u32 {
            __NR_fstat => shared.put(call.args[1] + 24, &mode.to_le_bytes()),
            __NR_getsockopt => shared.put(call.args[3], &socket.to_le_bytes()),
            _ => return transfer(call, shared),
        }
        0
    }
}

#[test]
fn a_vectored_write_that_stops_short_has_written_a_prefix() {
    for (accepted, then) in [
        (10, EAGAIN),
        (WINDOW_SIZE + 9, EAGAIN),
        (0xf000, EINTR),
        (SIZE, 0),
    ] {
        let program = Program::new();
        let data = program.place(&pattern());
        let cut = 70_001;
        let vector = program.words(&[
            data,
            7,
            0,
            0,
            data + 7,
            cut - 7,
            data + cut,
            SIZE as u64 - cut,
        ]);
        let mut sent = Vec::new();
        let kernel = with_kind(S_IFSOCK, SOCK_STREAM, |call, shared| {
            let (address, size) = (shared.word(call.args[1]), shared.word(call.args[1] + 8));
            let size = (size as usize).min(accepted - sent.len());
            sent.extend_from_slice(shared.at(address, size));
            if size == 0 { error(then) } else { size as i64 }
        });
        assert_eq!(
            program.call(__NR_writev, &[3, vector, 4], kernel),
            Ok(accepted as i64)
        );
        assert!(sent == pattern()[..accepted]);
    }
}

#[test]
fn a_file_is_read_whole_from_the_right_places() {
    let program = Program::new();
    let file = pattern();
    let kernel = with_kind(S_IFREG, 0, |call, shared| {
        let rest = &file[call.args[3] as usize..];
        let piece = &rest[..rest.len().min(call.args[2] as usize)];
        shared.put(call.args[1], piece);
        piece.len() as i64
    });
    let result = program.call(__NR_pread64, &[3, PROGRAM, 2 * SIZE as u64, 5], kernel);
    assert_eq!(result, Ok(SIZE as i64 - 5));
    assert!(program.at(PROGRAM, SIZE - 5) == file[5..]);
}

#[test]
fn a_stream_is_read_again_only_if_the_program_waits_for_all() {
    let count = |mode, socket, flags: u32| {
        let kernel = with_kind(mode, socket, |call, _| call.args[2] as i64);
        Program::new().call(
            __NR_recvfrom,
            &[3, PROGRAM, SIZE as u64, flags.into()],
            kernel,
        )
    };
    assert_eq!(count(S_IFIFO, 0, 0), Ok(WINDOW_SIZE as i64));
    assert_eq!(count(S_IFSOCK, SOCK_STREAM, 0), Ok(WINDOW_SIZE as i64));
    assert_eq!(
        count(S_IFSOCK, SOCK_DGRAM, MSG_WAITALL),
        Ok(WINDOW_SIZE as i64)
    );
    assert_eq!(count(S_IFSOCK, SOCK_STREAM, MSG_WAITALL), Ok(SIZE as i64));
}

#[test]
fn a_datagram_goes_whole_or_not_at_all() {
    let send = |size: usize| {
        let kernel = with_kind(S_IFSOCK, SOCK_DGRAM, |call, _| {
            assert_eq!(call.args[2], size as u64);
            size as i64
        });
        Program::new().call(__NR_write, &[3, PROGRAM, size as u64], kernel)
    };
    assert_eq!(send(WINDOW_SIZE), Ok(WINDOW_SIZE as i64));
    assert_eq!(send(WINDOW_SIZE + 1), Ok(error(EMSGSIZE)));
}

#[test]
fn linux_faults_where_the_program_would() {
    let near_the_end = PROGRAM + PROGRAM_SIZE as u64 - 3;
    for number in [__NR_read, __NR_write] {
        let result = Program::new().call(number, &[3, near_the_end, 100], |call, _| {
            assert_eq!(call.args[1..3], [WINDOW + WINDOW_SIZE as u64 - 3, 100]);
            3
        });
        assert_eq!(result, Ok(3));
    }
    let claimed = Program::new().call(__NR_read, &[3, near_the_end, 100], |_, _| 4);
    assert_eq!(claimed, Ok(error(EFAULT)));
}

#[test]
fn what_tcp_discards_is_not_copied() {
    const TCP: u32 = 6;
    let first_byte = |kind: u32, protocol: u32| {
        let program = Program::new();
        let args = [3, PROGRAM, 4, MSG_TRUNC.into()];
        let result = program.call(__NR_recvfrom, &args, |call, shared| {
            if call.number == __NR_recvfrom.into() {
                shared.put(call.args[1], b"data");
                return 4;
            }
            let value = if call.args[2] == SO_TYPE.into() {
                kind
            } else {
                protocol
            };
            shared.put(call.args[3], &value.to_le_bytes());
            0
        });
        assert_eq!(result, Ok(4));
        program.at(PROGRAM, 1)[0]
    };
    assert_eq!(first_byte(SOCK_STREAM, TCP), SECRET);
    assert_eq!(first_byte(SOCK_STREAM, 0), b'd');
    assert_eq!(first_byte(SOCK_RAW, TCP), b'd');
}
