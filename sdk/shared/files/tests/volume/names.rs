//! Symbolic links, and paths that start at a node.

use linux_raw_sys::errno::{EEXIST, EINVAL, ENOENT, ENOTDIR, EOPNOTSUPP};
use veil_files::{Change, Error, NodeId, ROOT, Volume};

use crate::mock::{DIRECTORY, FILE, Mock, process, put, saved};

fn make(volume: &mut Volume, mock: &mut Mock, base: NodeId, name: &[u8], mode: u32) -> NodeId {
    let create = Change::Create(name, mode);
    volume.change_in(mock, [base; 2], create, 0).unwrap().node
}

/// Checks the writer's view, one from the journal, and one from the index.
fn in_every_view(volume: &mut Volume, mock: &mut Mock, check: impl Fn(&Volume)) {
    check(volume);
    for _ in 0..2 {
        let mut other = process();
        other.refresh(mock).unwrap();
        check(&other);
        volume.checkpoint(mock).unwrap();
    }
}

#[test]
fn a_directory_is_held_through_renames_until_it_is_removed() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let [a, b] = [b"a", b"b"].map(|it| make(&mut volume, &mut mock, ROOT, it, DIRECTORY));
    let inner = make(&mut volume, &mut mock, a, b"inner", DIRECTORY);
    let rename = Change::Rename(b"inner", b"moved");
    process().change_in(&mut mock, [a, b], rename, 0).unwrap();
    assert_eq!(volume.path_of(inner).unwrap(), b"a/inner");
    let file = make(&mut volume, &mut mock, inner, b"f", FILE);
    in_every_view(&mut volume, &mut mock, |it| {
        assert_eq!(it.path_of(file).unwrap(), b"b/moved/f");
        assert_eq!(it.path_of(ROOT).unwrap(), b"");
        assert_eq!(
            [inner, b, ROOT].map(|node| it.parent(node)),
            [b, ROOT, ROOT].map(Ok)
        );
        let status = it.known_status(file).unwrap();
        assert_eq!(it.child(inner, b"f"), Ok(status));
        assert_eq!(it.known_list(inner).unwrap(), [(b"f".into(), status)]);
        assert_eq!(it.child(a, b"inner"), Err(ENOENT.into()));
        assert_eq!(it.child(b, b"moved/f"), Err(EINVAL.into()));
    });
    let into_itself = volume.change_in(&mut mock, [ROOT, inner], Change::Rename(b"b", b"x"), 0);
    assert_eq!(into_itself, Err(EINVAL.into()));

    let remove = Change::RemoveDirectory(b"a");
    process().change(&mut mock, remove, 0).unwrap();
    for _ in ["with no name", "forgotten"] {
        let create = volume.change_in(&mut mock, [a; 2], Change::Create(b"x", FILE), 0);
        assert_eq!(create, Err(ENOENT.into()));
        assert_eq!(volume.parent(a), Err(ENOENT.into()));
        assert_eq!(volume.path_of(a), Err(ENOENT.into()));
        volume.checkpoint(&mut mock).unwrap();
    }
}

#[test]
fn a_file_has_a_path_while_it_has_any_name() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let file = put(&mut mock, "first", b"x");
    let folder = make(&mut volume, &mut mock, ROOT, b"d", DIRECTORY);
    let linked = volume.change_in(&mut mock, [file, folder], Change::Link(b"", b"second"), 0);
    assert_eq!(linked.unwrap().links, 2);
    for change in [
        Change::RemoveFile(b"d/second"),
        Change::RemoveDirectory(b"d"),
    ] {
        volume.change(&mut mock, change, 0).unwrap();
    }
    in_every_view(&mut volume, &mut mock, |it| {
        assert_eq!(it.path_of(file).unwrap(), b"first")
    });
}

#[test]
fn a_symbolic_link_is_kept_and_never_followed() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let folder = make(&mut volume, &mut mock, ROOT, b"d", DIRECTORY);
    let link = volume
        .change(&mut mock, Change::Symlink(b"l", b"./d"), 7)
        .unwrap();
    assert_eq!((link.mode, link.size, link.modified), (0o120777, 3, 7));
    for (change, errno) in [
        (Change::Symlink(b"l", b"x"), EEXIST),
        (Change::Symlink(b"m", b""), ENOENT),
        (Change::Create(b"l/f", FILE), ENOTDIR),
        (Change::RemoveDirectory(b"l"), ENOTDIR),
        (Change::Append(link.node, b"x"), EINVAL),
        (Change::SetPermissions(link.node, 0), EOPNOTSUPP),
    ] {
        assert_eq!(volume.change(&mut mock, change, 0), Err(errno.into()));
    }
    let check = |it: &Volume| {
        assert!(it.child(ROOT, b"l") == Ok(link) && link.is_link());
        assert_eq!(it.link_target(link.node), Ok(&b"./d"[..]));
        assert_eq!(it.link_target(folder), Err(EINVAL.into()));
    };
    in_every_view(&mut volume, &mut mock, check);
    volume.rekey(&mut mock, &[8; 32]).unwrap();
    let mut moved = Volume::stored(&[8; 32], false);
    moved.refresh(&mut mock).unwrap();
    check(&moved);
}

#[test]
fn two_names_trade_their_files() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let outer = make(&mut volume, &mut mock, ROOT, b"d", DIRECTORY);
    let inner = make(&mut volume, &mut mock, outer, b"e", DIRECTORY);
    let file = put(&mut mock, "f", b"x");
    for (one, other, errno) in [
        ("d", "d/e", EINVAL),
        ("d/e", "d", EINVAL),
        ("f", "g", ENOENT),
    ] {
        let exchange = Change::Exchange(one.as_bytes(), other.as_bytes());
        assert_eq!(volume.change(&mut mock, exchange, 0), Err(errno.into()));
    }
    let exchange = Change::Exchange(b"e", b"f");
    volume
        .change_in(&mut mock, [outer, ROOT], exchange, 0)
        .unwrap();
    in_every_view(&mut volume, &mut mock, |it| {
        assert_eq!(
            [file, inner].map(|node| it.path_of(node).unwrap()),
            [&b"d/e"[..], b"f"]
        );
        assert_eq!(
            [file, inner].map(|node| it.known_status(node).unwrap().links),
            [1; 2]
        );
        assert_eq!(it.parent(inner), Ok(ROOT));
    });
}

#[test]
fn nothing_is_known_of_a_directory_that_was_refused() {
    let mut old = Mock::new(0);
    let node = put(&mut old, "a", b"x");
    let mut new = old.clone();
    put(&mut new, "a", b"y");
    let (mut volume, mut mock) = (process(), old.rebooted(1, saved(&new)));
    assert_eq!(volume.refresh(&mut mock), Err(Error::RolledBack));
    assert_eq!(volume.child(ROOT, b"a"), Err(Error::RolledBack));
    let read = volume.read_known(&mut mock, node, 0, &mut [0]);
    assert_eq!(read, Err(Error::RolledBack));
}
