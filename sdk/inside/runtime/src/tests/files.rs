use std::fs;

use linux_raw_sys::general::*;
use veil_manifest::{Manifest, Mount, MountSource};
use zerocopy::IntoBytes;

use crate::memory::user;
use crate::sys::errno::*;
use crate::tests::rig::*;

const NEW: u32 = O_CREAT | O_RDWR;

fn pinning<'a>(mounts: Vec<Mount<'a>>) -> Manifest<'a> {
    Manifest {
        program: Some("/program"),
        mounts,
        ..Manifest::default()
    }
}

fn with_tmp(size: u64, test: impl FnOnce()) {
    under(
        &pinning(vec![Mount {
            path: "/tmp",
            source: MountSource::Memory { size },
        }]),
        test,
    );
}

fn on_paths<const N: usize>(number: u32, paths: [&str; N]) -> Result {
    call(number, &paths.map(lent))
}

fn mkdir(path: &str) {
    call(__NR_mkdir, &[lent(path), 0o755]).unwrap();
}

fn working_directory() -> String {
    let buffer = lent([]);
    String::from_utf8(peek(buffer, call(__NR_getcwd, &[buffer, 4096]).unwrap() - 1).unwrap())
        .unwrap()
}

#[test]
fn a_file_in_memory_is_the_familys_and_not_linuxs() {
    with_tmp(1 << 20, || {
        let file = open("/tmp/spilled", NEW).unwrap();
        assert_eq!(wait(fork(|| assert_eq!(write(file, "a secret"), Ok(8)))), 0);
        write(file, ", and more").unwrap();
        assert_eq!(
            read(open("/tmp/../tmp/./spilled", 0).unwrap(), 100).unwrap(),
            b"a secret, and more"
        );
        assert!(!linux_has_seen("secret") && !fs::exists("/tmp/spilled").unwrap());
    });
}

#[test]
fn a_full_file_system_has_room_again_once_a_killed_holder_is_gone() {
    with_tmp(64 << 10, || {
        wait(fork(|| {
            let file = open("/tmp/a", NEW).unwrap();
            on_paths(__NR_unlink, ["/tmp/a"]).unwrap();
            if write(file, [1; 100_000]) == Ok(64 << 10) && write(file, "x") == Err(ENOSPC) {
                open("/tmp/was-full", NEW).map(|_| die()).unwrap();
            }
        }));
        assert_eq!(
            write(open("/tmp/was-full", O_WRONLY).unwrap(), [2; 64 << 10]),
            Ok(64 << 10)
        );
    });
}

#[test]
fn links_lead_within_a_mount_and_out_of_it() {
    with_tmp(1 << 20, || {
        mkdir("/tmp/a");
        mkdir("/tmp/a/b");
        for link in [
            ["a/b", "/tmp/down"],
            ["../dev/null", "/tmp/out"],
            ["/etc/passwd", "/tmp/denied"],
            ["loop", "/tmp/loop"],
        ] {
            on_paths(__NR_symlink, link).unwrap();
        }
        open("/tmp/down/../file", NEW)
            .and_then(|_| open("/tmp/a/file", 0))
            .unwrap();
        assert_eq!(read(open("/tmp/out", 0).unwrap(), 1).unwrap(), b"");
        assert_eq!(
            [open("/tmp/denied", 0), open("/tmp/loop", 0)],
            [Err(EPERM), Err(ELOOP)]
        );
    });
}

#[test]
fn a_working_directory_follows_a_rename_in_memory_and_in_linux() {
    let folder = tempfile::tempdir().unwrap();
    let linuxs = folder.path().to_str().unwrap();
    let mounts = vec![Mount {
        path: "/memory",
        source: MountSource::Memory { size: 1 << 20 },
    }];
    under(
        &Manifest {
            writable: vec![linuxs],
            ..pinning(mounts)
        },
        || {
            for top in ["/memory", linuxs] {
                let [old, new] = ["old", "new"].map(|name| format!("{top}/{name}"));
                mkdir(&old);
                on_paths(__NR_chdir, [&old])
                    .and_then(|_| on_paths(__NR_rename, [&old, &new]))
                    .unwrap();
                mkdir(&old);
                open("file", NEW).unwrap();
                assert_eq!(open(&format!("{old}/file"), 0), Err(ENOENT));
                open("../new/file", 0).unwrap();
                assert_eq!(working_directory(), new);
            }
        },
    );
}

#[test]
fn linux_cannot_move_the_working_directory_under_another_rule() {
    let folder = tempfile::tempdir().unwrap();
    let linuxs = folder.path().to_str().unwrap();
    under(
        &Manifest {
            writable: vec![linuxs],
            ..pinning(vec![])
        },
        || {
            on_paths(__NR_chdir, [linuxs]).unwrap();
            lie(|call, make| match call.number as u32 {
                __NR_getcwd => {
                    crate::tests::linux::bytes(call.args[0], 9).copy_from_slice(b"/dev/shm\0");
                    9
                }
                _ => make(call),
            });
            assert_eq!(working_directory(), linuxs);
        },
    );
}

#[test]
fn a_mount_shows_linuxs_files_under_another_name() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("settings"), "x = 1").unwrap();
    let source = MountSource::Linux {
        path: folder.path().to_str().unwrap(),
        writable: false,
    };
    under(
        &pinning(vec![Mount {
            path: "/etc/app",
            source,
        }]),
        || {
            on_paths(__NR_chdir, ["/etc/app"]).unwrap();
            for path in ["/etc/app/settings", "settings", "../app/settings"] {
                assert_eq!(read(open(path, 0).unwrap(), 100).unwrap(), b"x = 1");
            }
            assert_eq!(
                [open("settings", O_WRONLY), open("settings", O_WRONLY)],
                [Err(EPERM); 2]
            );
            assert_eq!(
                printed(),
                "veil: refused /etc/app/settings: the manifest does not allow this open\n"
            );
        },
    );
}

#[test]
fn a_lock_hinders_other_processes_until_its_holder_is_killed() {
    with_tmp(1 << 20, || {
        let file = open("/tmp/lock", NEW).unwrap();
        let lock = |command: u32, start: u64| {
            call(
                __NR_fcntl,
                &[
                    file,
                    command.into(),
                    lent([F_WRLCK.into(), start, 10, 0].as_bytes()),
                ],
            )
        };
        lock(F_SETLK, 0).unwrap();
        let status = wait(fork(|| {
            assert_eq!([lock(F_SETLK, 5), lock(F_SETLK, 10)], [Err(EAGAIN), Ok(0)]);
            die();
        }));
        assert_eq!((status, lock(F_SETLKW, 10)), (SIGKILL, Ok(0)));
    });
}

#[test]
fn a_mapping_stays_one_with_its_file_through_a_truncation() {
    with_tmp(1 << 20, || {
        let file = open("/tmp/mapped", NEW).unwrap();
        write(file, "old").unwrap();
        let start = map(4096, MAP_SHARED, file).unwrap();
        assert_eq!(peek(start, 3).unwrap(), b"old");
        wait(fork(|| {
            _ = write(open("/tmp/mapped", O_WRONLY | O_TRUNC).unwrap(), "n").unwrap()
        }));
        assert_eq!(peek(start, 3).unwrap(), b"n\0\0");
        user::write(start, b"m").unwrap();
        assert_eq!(read(open("/tmp/mapped", 0).unwrap(), 9).unwrap(), b"m");
    });
}

#[test]
fn the_calls_that_copy_work_between_any_two_files() {
    with_tmp(1 << 20, || {
        let ([first, second], ends) = (
            ["/tmp/1", "/tmp/2"].map(|it| open(it, NEW).unwrap()),
            lent([]),
        );
        call(__NR_pipe, &[ends]).unwrap();
        let [from, to] = user::get::<[u32; 2]>(ends).unwrap().map(u64::from);
        write(first, "0123456789").unwrap();
        assert_eq!(
            call(__NR_copy_file_range, &[first, lent([2]), second, 0, 3]),
            Ok(3)
        );
        assert_eq!(call(__NR_sendfile, &[to, first, lent([7]), 100]), Ok(3));
        assert_eq!(call(__NR_splice, &[from, 0, second, 0, 100]), Ok(3));
        assert_eq!(read(open("/tmp/2", 0).unwrap(), 100).unwrap(), b"234789");
        assert_eq!(call(__NR_splice, &[first, 0, second, 0, 100]), Err(EINVAL));
    });
}

#[test]
fn a_file_that_is_being_replaced_never_looks_absent() {
    with_tmp(1 << 20, || {
        let [old, new] = ["/tmp/old", "/tmp/new"].map(lent);
        let replace = move || {
            close(call(__NR_open, &[new, NEW.into(), 0o600]).unwrap());
            call(__NR_rename, &[new, old]).unwrap();
        };
        replace();
        let child = fork(|| (0..3000).for_each(|_| replace()));
        (0..3000).for_each(|_| close(call(__NR_open, &[old]).unwrap()));
        assert_eq!(wait(child), 0);
    });
}
