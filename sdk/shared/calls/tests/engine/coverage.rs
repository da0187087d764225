//! The table against all of Linux's interface, and against the manual.

use std::collections::BTreeSet;

use linux_raw_sys::general::*;
use veil_calls::table::{self, Arg, CloseOnExec, Forms, ROWS, Returns};
use veil_calls::{ABSENT, Call, INSIDE, closes_on_exec, escapes_manifest};

use crate::rig::Program;

const MANUAL: &str = include_str!("../../../../../docs/system-calls.md");

#[test]
fn every_call_of_linux_6_12_is_in_exactly_one_place() {
    let others = INSIDE.iter().chain(ABSENT).map(|it| it.0);
    let mut numbers = Vec::from_iter(ROWS.iter().map(|row| row.number).chain(others));
    numbers.sort();
    let all = (0..=__NR_uretprobe).chain(__NR_pidfd_send_signal..=__NR_mseal);
    assert_eq!(numbers, Vec::from_iter(all.map(|it| it as u16)));
}

/// The names in the first column of the table under `heading`.
fn listed(heading: &str) -> BTreeSet<&'static str> {
    let (_, rest) = MANUAL.split_once(&format!("\n## {heading}\n")).unwrap();
    let lines = rest.lines().take_while(|line| !line.starts_with('#'));
    let cells = lines.filter_map(|line| line.strip_prefix("| ")?.split('|').next());
    let names = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    names.collect()
}

#[test]
fn the_manual_lists_each_call_that_is_not_plainly_forwarded() {
    let names = |list: &[(u16, &'static str)]| BTreeSet::from_iter(list.iter().map(|it| it.1));
    assert_eq!(listed("Answered inside"), names(INSIDE));
    assert_eq!(listed("Calls that an enclave cannot have"), names(ABSENT));
    let optional = |escapes| {
        let rows = ROWS.iter().filter(|row| row.is_optional());
        let rows = rows.filter(|row| row.all_forms().all(|form| form.escapes) == escapes);
        BTreeSet::from_iter(rows.map(|row| row.name))
    };
    assert_eq!(listed("Optional calls"), optional(false));
    let mut escaping = optional(true);
    escaping.insert("chroot");
    assert_eq!(listed("Calls that could get around a manifest"), escaping);
}

/// A runtime holds to the manifest only the paths of the calls that it knows.
#[test]
fn an_optional_call_with_a_path_counts_as_an_escape() {
    for form in ROWS.iter().flat_map(|row| row.all_forms()) {
        let has_path = form.args.iter().any(|it| matches!(it, Arg::Path));
        assert!(
            !(form.optional && has_path) || form.escapes,
            "{}",
            form.name
        );
    }
    let unshare = |flags: u32| escapes_manifest(&Call::new(__NR_unshare, &[flags.into()]));
    assert!(unshare(CLONE_NEWNS) && unshare(CLONE_NEWUSER) && !unshare(CLONE_NEWNET));
}

#[test]
fn close_on_exec_follows_the_flag_of_each_call() {
    let program = Program::new();
    let flag = u64::from(O_CLOEXEC);
    let (with, without) = (program.words(&[flag]), program.words(&[0]));
    let closes = |number, args: &[u64]| closes_on_exec(&Call::new(number, args), &program);
    assert!(closes(__NR_openat, &[0, 0, flag]) && !closes(__NR_openat, &[0, 0, 0, flag]));
    assert!(closes(__NR_openat2, &[0, 0, with]) && !closes(__NR_openat2, &[0, 0, without]));
    assert!(closes(__NR_fsopen, &[0, 1]) && !closes(__NR_fsopen, &[0, flag]));
    assert!(closes(__NR_pidfd_getfd, &[]) && !closes(__NR_dup, &[flag]));
    for form in ROWS.iter().flat_map(|row| row.all_forms()) {
        let is_silent = matches!(form.close_on_exec, CloseOnExec::Off);
        let makes = matches!(form.returns, Returns::NewFd);
        assert!(!(form.optional && makes && is_silent), "{}", form.name);
    }
}

#[test]
fn each_ioctl_has_the_size_that_its_number_states() {
    /// Their numbers state another size than Linux uses.
    const MISSTATED: [&str; 11] = [
        "FS_IOC_GETFLAGS",
        "FS_IOC_SETFLAGS",
        "FS_IOC_GETVERSION",
        "FS_IOC_SETVERSION",
        "EXT4_IOC_GETVERSION",
        "EXT4_IOC_SETVERSION",
        "EXT4_IOC_GROUP_EXTEND",
        "BLKBSZGET",
        "BLKBSZSET",
        "TUNSETIFF",
        "TUNGETIFF",
    ];
    let Forms::ByCommand { cases, .. } = table::named("ioctl").unwrap().forms else {
        panic!("ioctl has commands");
    };
    assert_eq!(
        BTreeSet::from_iter(cases.iter().map(|it| it.0)).len(),
        cases.len()
    );
    for (number, form) in cases {
        let shape = match form.args.get(2) {
            Some(Arg::In(shape) | Arg::Out(shape) | Arg::InOut(shape)) => shape,
            Some(Arg::Record(record)) => &record.head,
            _ => continue,
        };
        let stated = (number >> 16 & 0x3fff) as usize;
        let is_right = stated == 0 || stated == shape.size;
        assert_eq!(is_right, !MISSTATED.contains(&form.name), "{}", form.name);
    }
}
