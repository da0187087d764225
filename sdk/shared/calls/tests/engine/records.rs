//! Structures that state their own size: Linux chooses neither how much is copied, nor where.

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FS_IOC_FIEMAP, FS_IOC_GETFSLABEL, SIOCGIFCONF};
use veil_calls::Lie;

use crate::rig::{PROGRAM, Program, SECRET, pair, words};

#[test]
fn a_list_goes_to_the_programs_own_pointer_and_within_its_room() {
    let list = |length: u64| {
        let program = Program::new();
        let room = program.room(80);
        let head = program.words(&[80, room]);
        let result = program.call(
            __NR_ioctl,
            &[3, SIOCGIFCONF.into(), head],
            |call, shared| {
                let body = shared.word(call.args[2] + 8);
                shared.put(body, &[1; 80]);
                shared.put(call.args[2], &words(&[length, PROGRAM + 0x1000]));
                0
            },
        );
        assert_eq!(program.at(head + 8, 8), words(&[room]));
        result.map(|_| program.at(room + 39, 2))
    };
    assert_eq!(list(40), Ok(vec![1, SECRET]));
    assert_eq!(list(120), Err(Lie::BadLength));
}

#[test]
fn linux_cannot_enlarge_the_room_that_a_head_states() {
    let map = |found: u32| {
        let program = Program::new();
        let head = program.words(&[0, 0, 0, 1]);
        let result = program.call(
            __NR_ioctl,
            &[3, FS_IOC_FIEMAP.into(), head],
            |call, shared| {
                shared.put(call.args[2] + 16, &words(&[pair(0, found), 9]));
                0
            },
        );
        assert_eq!(program.at(head + 24, 8), words(&[1]));
        result
    };
    assert_eq!((map(1), map(2)), (Ok(0), Err(Lie::BadLength)));
}

#[test]
fn a_structure_that_states_its_size_stays_within_the_room() {
    let get = |size: u64| {
        Program::new().call(__NR_sched_getattr, &[0, PROGRAM, 48], |call, shared| {
            shared.put(call.args[1], &words(&[size]));
            0
        })
    };
    assert_eq!((get(48), get(56)), (Ok(0), Err(Lie::BadLength)));
}

#[test]
fn a_name_has_its_end() {
    let get = |number, args: [u64; 3], length| {
        Program::new().call(number, &args, |call, shared| {
            shared.put(call.args[2], &vec![b'n'; length]);
            0
        })
    };
    let label = [3, FS_IOC_GETFSLABEL.into(), PROGRAM];
    assert_eq!(get(__NR_ioctl, label, 255), Ok(0));
    assert_eq!(get(__NR_ioctl, label, 256), Err(Lie::BadString));
    assert_eq!(get(__NR_sysfs, [2, 0, PROGRAM], 32), Err(Lie::BadString));
}

#[test]
fn a_key_that_does_not_fit_is_only_counted() {
    const KEYCTL_READ: u64 = 11;
    for (size, expected) in [(4, [0, SECRET]), (5, [SECRET; 2])] {
        let program = Program::new();
        let result = program.call(__NR_keyctl, &[KEYCTL_READ, 1, PROGRAM, 4], |_, _| size);
        assert_eq!(
            (result, program.at(PROGRAM + 3, 2)),
            (Ok(size), expected.into())
        );
    }
}
