use std::fs;

use linux_raw_sys::general::*;
use zerocopy::IntoBytes;

use crate::memory::{space, user};
use crate::sys::errno::*;
use crate::sys::layout::{PAGE, PROGRAM};
use crate::tests::linux;
use crate::tests::rig::*;

const SHARED_ZEROS: u32 = MAP_SHARED | MAP_ANONYMOUS;

#[test]
fn mappings_never_overlap_and_their_places_are_used_again() {
    unpinned(|| {
        let (mut seed, mut held) = (1_u64, Vec::<(u64, u64)>::new());
        let first = map(PAGE, MAP_PRIVATE | MAP_ANONYMOUS, 0).unwrap();
        for _ in 0..3000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            let pick = seed >> 33;
            if held.len() > 100 {
                let (address, size) = held.swap_remove(pick as usize % held.len());
                call(__NR_munmap, &[address, size]).unwrap();
            }
            let size = (pick % 16 + 1) * PAGE;
            let address = map(size, MAP_PRIVATE | MAP_ANONYMOUS, 0).unwrap();
            assert!(
                held.iter()
                    .all(|it| it.0 + it.1 <= address || address + size <= it.0)
            );
            assert!(first - address < 200 * 16 * PAGE);
            held.push((address, size));
        }
    });
}

#[test]
fn a_private_mapping_of_a_file_comes_in_by_the_block_and_forgets_changes_when_told() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "original")
        .and_then(|()| file.as_file().set_len(1 << 30))
        .unwrap();
    unpinned(|| {
        let descriptor = open(file.path().to_str().unwrap(), O_RDONLY).unwrap();
        let start = map(2 << 30, MAP_PRIVATE, descriptor).unwrap();
        close(descriptor);
        user::write(start, b"changed!").unwrap();
        assert_eq!(peek(start, 8).unwrap(), b"changed!");
        call(__NR_madvise, &[start, PAGE, MADV_DONTNEED.into()]).unwrap();
        assert_eq!(peek(start, 8).unwrap(), b"original");
        assert_eq!(*linux::READ.lock().unwrap(), 64 << 10);
        assert_eq!(peek(start + (1 << 30), 1), Err(EFAULT));
    });
}

#[test]
fn shared_memory_is_one_for_the_family_and_has_futexes() {
    unpinned(|| {
        let word = map(1 << 30, SHARED_ZEROS, 0).unwrap() + (1 << 29);
        let child = fork(|| {
            while user::get(word) == Ok(0_u32) {
                let _ = call(__NR_futex, &[word, FUTEX_WAIT.into(), 0]);
            }
            user::put(word + 4, &7_u32).unwrap();
        });
        let elsewhere = call(__NR_mremap, &[word, 0, PAGE, MREMAP_MAYMOVE.into()]).unwrap();
        while call(__NR_futex, &[elsewhere, FUTEX_WAKE.into(), 1]) == Ok(0) {}
        user::put(elsewhere, &1_u32).unwrap();
        call(__NR_futex, &[elsewhere, FUTEX_WAKE.into(), 1]).unwrap();
        assert_eq!((wait(child), user::get(word + 4)), (0, Ok(7_u32)));
    });
}

#[test]
fn marks_for_a_fork_and_seals_have_their_effect() {
    unpinned(|| {
        let [wiped, dropped, sealed] = ["a", "b", "c"].map(lent);
        call(__NR_madvise, &[wiped, PAGE, MADV_WIPEONFORK.into()]).unwrap();
        call(__NR_madvise, &[dropped, PAGE, MADV_DONTFORK.into()]).unwrap();
        call(__NR_mseal, &[sealed, PAGE]).unwrap();
        let child = fork(|| {
            assert_eq!(
                [wiped, dropped, sealed].map(user::get),
                [Ok(0), Err(EFAULT), Ok(b'c')]
            )
        });
        assert_eq!((wait(child), user::get(wiped)), (0, Ok(b'a')));
        assert_eq!(call(__NR_munmap, &[sealed, PAGE]), Err(EPERM));
    });
}

#[test]
fn system_v_objects_let_go_of_a_process_that_is_killed() {
    const SEM_UNDO: u16 = 0x1000;
    unpinned(|| {
        let [segment, set] =
            [__NR_shmget, __NR_semget].map(|it| call(it, &[42, 1, 0o1600]).unwrap());
        let (start, status) = (call(__NR_shmat, &[segment]).unwrap(), lent([]));
        let attachments =
            || call(__NR_shmctl, &[segment, 2, status]).and_then(|_| user::get::<u64>(status + 88));
        wait(fork(|| {
            call(__NR_semop, &[set, lent([0, 3, SEM_UNDO].as_bytes()), 1]).unwrap();
            user::put(
                start,
                &[
                    attachments().unwrap(),
                    call(__NR_semctl, &[set, 0, 12]).unwrap(),
                ],
            )
            .unwrap();
            die();
        }));
        assert_eq!(user::get(start), Ok([2_u64, 3]));
        assert_eq!(
            [attachments(), call(__NR_semctl, &[set, 0, 12])],
            [Ok(1), Ok(0)]
        );
        call(__NR_shmctl, &[segment, 0])
            .and_then(|_| call(__NR_shmdt, &[start]))
            .unwrap();
        assert_eq!(attachments(), Err(EINVAL));
        assert!(space::with(|it| it
            .regions
            .within(PROGRAM)
            .all(|it| !it.1.is_shared())));
    });
}
