//! Hash trees, and the file that holds them.

use veil_manifest::Hash;
use veil_manifest::tree::{BLOCK, Error, GROUP, MAGIC, Tree, leaf};

fn build(count: usize, file: &mut Vec<u8>) -> (Tree, Vec<Hash>) {
    let leaves = Vec::from_iter((0..count).map(|it| leaf(&it.to_le_bytes())));
    (
        Tree::build((count * BLOCK - 1) as u64, &leaves, file),
        leaves,
    )
}

/// Also returns how many reads it took.
fn fetch(tree: &Tree, group: usize, file: &[u8]) -> Result<(Vec<Hash>, usize), Error<()>> {
    let mut reads = 0;
    let leaves = tree.leaves(group as u64, |position, into| {
        assert!(into.len() <= 4096);
        reads += 1;
        into.copy_from_slice(
            file.get(position as usize..position as usize + into.len())
                .ok_or(())?,
        );
        Ok(())
    });
    Ok((leaves?, reads))
}

#[test]
fn each_group_takes_one_read_for_each_level() {
    let mut file = MAGIC.to_vec();
    for (count, levels) in [(1, 1), (128, 1), (129, 2), (16384, 2), (16385, 3)] {
        let (tree, leaves) = build(count, &mut file);
        for (group, expected) in leaves.chunks(GROUP).enumerate() {
            assert_eq!(fetch(&tree, group, &file), Ok((expected.into(), levels)));
        }
        assert_eq!(fetch(&tree, count.div_ceil(GROUP), &file), Ok((vec![], 0)));
    }
}

#[test]
fn the_root_is_as_it_was() {
    let root = build(129, &mut Vec::new()).0.root;
    assert_eq!(
        hex::encode(root),
        "088a5b3662f2f526270fbcfd69b4915d737b9065ecdde54c4ac3c8561d855f55"
    );
}

#[test]
fn a_changed_file_never_gives_a_wrong_leaf() {
    let mut file = Vec::new();
    let (tree, leaves) = build(200, &mut file);
    for place in (0..file.len()).step_by(29) {
        let mut changed = file.clone();
        changed[place] ^= 1;
        for (group, expected) in leaves.chunks(GROUP).enumerate() {
            let is_needed = place / 32 >= 200 || place / 32 / GROUP == group;
            let expected = if is_needed {
                Err(Error::Changed)
            } else {
                Ok((expected.into(), 2))
            };
            assert_eq!(fetch(&tree, group, &changed), expected);
        }
    }
    assert_eq!(
        fetch(&tree, 0, &file[..file.len() - 1]),
        Err(Error::Read(()))
    );

    // A tree that is sound in itself, but of other leaves.
    let (mut forged, mut other) = (Vec::new(), leaves);
    other[0] = leaf(b"other");
    Tree::build(tree.size, &other, &mut forged);
    assert_eq!(fetch(&tree, 0, &forged), Err(Error::Changed));
}
