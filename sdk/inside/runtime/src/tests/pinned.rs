use std::fs;
use std::os::unix::fs::FileExt;

use linux_raw_sys::general::*;
use veil_manifest::Manifest;
use veil_manifest::tree::{BLOCK, Tree, leaf};

use crate::sys::errno::*;
use crate::tests::linux;
use crate::tests::rig::*;

const BLOCKS: u64 = 130;
const LAST: u64 = (BLOCKS - 1) * BLOCK as u64;

/// Runs `test` with a pinned file whose blocks each repeat their number, and with Linux's way to it.
/// `spoil` gets the file of trees, which is not offered if it leaves that empty.
fn with_file(spoil: fn(&mut Vec<u8>), test: impl FnOnce(&str, &fs::File)) {
    let bytes = Vec::from_iter((0..BLOCKS as u8).flat_map(|number| [number; BLOCK]));
    let (file, mut trees, hash) = (
        tempfile::NamedTempFile::new().unwrap(),
        Vec::new(),
        leaf(&bytes),
    );
    fs::write(&file, &bytes).unwrap();
    let tree = Tree::build(
        bytes.len() as u64,
        &Vec::from_iter(bytes.chunks(BLOCK).map(leaf)),
        &mut trees,
    );
    spoil(&mut trees);
    let path = file.path().to_str().unwrap();
    let manifest = Manifest {
        program: Some(path),
        pinned: vec![(path, &hash)],
        trees: vec![(hash, tree)],
        ..Manifest::default()
    };
    assert_eq!(
        status_of(&manifest, &trees, || test(
            path,
            &fs::File::options().write(true).open(path).unwrap()
        )),
        0
    );
}

fn read_at(descriptor: u64, offset: u64) -> Result<Vec<u8>> {
    call(__NR_lseek, &[descriptor, offset]).and_then(|_| read(descriptor, 1))
}

#[test]
fn with_a_tree_only_the_blocks_that_are_used_are_read() {
    with_file(
        |_| {},
        |path, _| {
            let start = map(LAST + 1, MAP_PRIVATE, open(path, 0).unwrap()).unwrap();
            assert_eq!(peek(start + LAST, 1), Ok(vec![BLOCKS as u8 - 1]));
            assert!(*linux::READ.lock().unwrap() < 3 * BLOCK as u64);
        },
    );
}

#[test]
fn a_changed_block_is_never_used_with_a_tree_or_without() {
    for spoil in [|_: &mut Vec<u8>| {}, Vec::clear] {
        with_file(spoil, |path, linuxs| {
            let file = open(path, 0).unwrap();
            let start = map(LAST + 1, MAP_PRIVATE, file).unwrap();
            linuxs.write_at(b"!", LAST + 9).unwrap();
            assert_eq!(
                [read_at(file, LAST), peek(start + LAST, 1)],
                [Err(EIO), Err(EFAULT)]
            );
            assert_eq!(read_at(file, LAST - 1), Ok(vec![BLOCKS as u8 - 2]));
            assert_eq!(
                printed(),
                format!("veil: refused {path}: it is not the file that the manifest pins\n")
            );
        });
    }
}

#[test]
fn a_file_that_was_replaced_is_refused_when_it_is_opened() {
    for spoil in [|_: &mut Vec<u8>| {}, Vec::clear] {
        with_file(spoil, |path, linuxs| {
            linuxs.write_at(b"!", 0).unwrap();
            assert_eq!(open(path, 0), Err(EPERM));
        });
    }
}

#[test]
fn a_changed_tree_vouches_for_nothing() {
    // The leaf of the last block becomes that of a block of zeros.
    with_file(
        |trees| trees[32 * (BLOCKS as usize - 1)..][..32].copy_from_slice(&leaf(&[0; BLOCK])),
        |path, linuxs| {
            linuxs.write_at(&[0; BLOCK], LAST).unwrap();
            assert_eq!(read_at(open(path, 0).unwrap(), LAST), Err(EIO));
            assert!(printed().contains("hash trees has changed"));
        },
    );
}
