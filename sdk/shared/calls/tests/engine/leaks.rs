//! Linux gets only the bytes that it would have read.

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{SIOCGIFCONF, SIOCSIFMTU};
use linux_raw_sys::net::{SCM_RIGHTS, SOL_SOCKET};
use linux_raw_sys::prctl::{PR_SET_NAME, PR_SET_NO_NEW_PRIVS};
use veil_calls::Memory;

use crate::rig::{Program, SECRET, pair, words};

fn leaks(program: &Program, number: u32, args: &[u64]) -> bool {
    let mut leaked = None;
    let result = program.call(number, args, |call, shared| {
        leaked = Some(shared.0.contains(&SECRET) || words(&call.args).contains(&SECRET));
        -22
    });
    assert_eq!(result, Ok(-22));
    leaked.unwrap()
}

#[test]
fn padding_and_unread_fields_stay_inside() {
    let program = Program::new();
    let garbage = u64::from_le_bytes([SECRET; 8]);
    let sparse = |size, fields: &[(u64, &[u8])]| {
        let address = program.room(size);
        for (offset, bytes) in fields {
            program.write(address + offset, bytes);
        }
        address
    };
    let (unwritten, path) = (program.room(512), program.place(b"/a\0"));
    let control = sparse(
        24,
        &[
            (0, &words(&[20, pair(SOL_SOCKET, SCM_RIGHTS)])),
            (16, &[1, 0, 0, 0]),
        ],
    );
    let message = program.words(&[
        0,
        garbage,
        program.words(&[path, 2]),
        1,
        control,
        24,
        garbage,
    ]);
    let cases: &[(u32, &[u64])] = &[
        (
            __NR_stat,
            &[path, unwritten, garbage, garbage, garbage, garbage],
        ),
        (__NR_close, &[garbage << 32 | 9]),
        (__NR_read, &[0, unwritten, 512]),
        (__NR_fcntl, &[0, F_GETFD.into(), garbage]),
        (
            __NR_fcntl,
            &[
                0,
                F_SETLK.into(),
                sparse(32, &[(0, &[0; 4]), (8, &[0; 16])]),
            ],
        ),
        (
            __NR_connect,
            &[3, sparse(128, &[(0, &[2, 0, 0, 80, 127, 0, 0, 1])]), 128],
        ),
        (__NR_bind, &[3, sparse(110, &[(0, b"\x01\0/s\0")]), 110]),
        (__NR_poll, &[sparse(8, &[(0, &[0; 6])]), 1]),
        (__NR_select, &[8, sparse(128, &[(0, &[1])])]),
        (__NR_select, &[4096, sparse(128, &[(0, &[0; 128])])]),
        (
            __NR_timer_create,
            &[0, sparse(64, &[(0, &[0; 16])]), unwritten],
        ),
        (
            __NR_epoll_ctl,
            &[3, 1, 0, sparse(12, &[(0, &[1, 0, 0, 0])])],
        ),
        (__NR_sendmsg, &[3, message]),
        (__NR_recvmsg, &[3, message]),
        (
            __NR_rt_sigqueueinfo,
            &[1, 1, sparse(128, &[(0, &[0; 12]), (16, &[0; 16])])],
        ),
        (
            __NR_adjtimex,
            &[sparse(208, &[(0, &[2, 0, 0, 0]), (16, &[0; 8])])],
        ),
        (
            __NR_prctl,
            &[PR_SET_NAME.into(), sparse(16, &[(0, &[b'n'; 15])])],
        ),
        (__NR_prctl, &[PR_SET_NO_NEW_PRIVS.into(), 1, garbage]),
        (__NR_capget, &[program.words(&[0x2008_0522]), unwritten]),
        (
            __NR_capset,
            &[program.words(&[0x1998_0330]), sparse(24, &[(0, &[0; 12])])],
        ),
        (
            __NR_name_to_handle_at,
            &[0, path, sparse(136, &[(0, &[128, 0, 0, 0])]), unwritten],
        ),
        (
            __NR_ioctl,
            &[
                3,
                SIOCSIFMTU.into(),
                sparse(40, &[(0, b"lo\0"), (16, &[0; 4])]),
            ],
        ),
        (
            __NR_ioctl,
            &[
                3,
                SIOCGIFCONF.into(),
                sparse(16, &[(0, &[80, 0, 0, 0]), (8, &words(&[unwritten]))]),
            ],
        ),
        (__NR_setsockopt, &[3, 999, 1, unwritten, 8]),
        (__NR_execve, &[path, program.words(&[path, path, 0]), 0]),
    ];
    for (number, args) in cases {
        assert!(!leaks(&program, *number, args), "{number} {args:x?}");
    }
    assert!(leaks(&program, __NR_write, &[1, unwritten, 1]));
}
