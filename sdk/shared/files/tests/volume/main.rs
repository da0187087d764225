mod crashes;
mod full_disk;
mod mock;
mod names;
mod rekeying;
mod samples;
mod states;
mod streaming;
mod tampering;
mod updates;
mod versions;

use linux_raw_sys::errno::{
    EBUSY, EEXIST, EFBIG, EINVAL, EISDIR, ENAMETOOLONG, ENOENT, ENOTDIR, ENOTEMPTY, EPERM, ESTALE,
};
use veil_files::{Change, Error, MAX_WRITE, Part};

use mock::{DIRECTORY, FILE, Mock, process, put};

#[test]
fn a_wrong_change_fails_as_on_linux_and_changes_nothing() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    for path in [b"d", b"e"] {
        let create = Change::Create(path, DIRECTORY);
        volume.change(&mut mock, create, 0).unwrap();
    }
    let file = put(&mut mock, "d/f", b"x");
    let state = mock.state;
    for (change, errno) in [
        (Change::Create(b"d/f", FILE), EEXIST),
        (Change::Create(b"", DIRECTORY), EEXIST),
        (Change::Create(b"x/f", FILE), ENOENT),
        (Change::Create(b"d/f/g", FILE), ENOTDIR),
        (Change::Create(b"d/../g", FILE), EINVAL),
        (Change::Create(&[b'n'; 256], FILE), ENAMETOOLONG),
        (Change::Link(b"d", b"x"), EPERM),
        (Change::Rename(b"d", b"d/x"), EINVAL),
        (Change::Rename(b"e", b"d"), ENOTEMPTY),
        (Change::Rename(b"d/f", b"e"), EISDIR),
        (Change::RenameWithoutReplacing(b"d", b"e"), EEXIST),
        (Change::RemoveFile(b"e"), EISDIR),
        (Change::RemoveDirectory(b"d/f"), ENOTDIR),
        (Change::RemoveDirectory(b""), EBUSY),
        (Change::Write(file, u64::MAX, b"x"), EFBIG),
        (Change::Resize(file, u64::MAX), EFBIG),
        (Change::Touch(99), ESTALE),
    ] {
        let result = volume.change(&mut mock, change, 0);
        assert_eq!(result, Err(Error::Errno(errno)), "{change:?}");
    }
    assert_eq!(mock.state, state);
}

#[test]
fn a_removed_file_lasts_while_it_is_open() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let node = put(&mut mock, "a", b"x");
    mock.open.insert(node);
    let remove = Change::RemoveFile(b"a");
    volume.change(&mut mock, remove, 0).unwrap();
    volume.checkpoint(&mut mock).unwrap();
    assert_eq!(process().read(&mut mock, node, 0, &mut [0; 2]), Ok(1));

    mock.open.clear();
    put(&mut mock, "b", b"x");
    volume.checkpoint(&mut mock).unwrap();
    assert!(!mock.parts().contains(&Part::Data(node)));
}

#[test]
fn the_journal_stays_short() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let node = put(&mut mock, "a", b"x");
    for _ in 0..12 {
        let write = Change::Write(node, 0, &[1; MAX_WRITE]);
        volume.change(&mut mock, write, 0).unwrap();
    }
    assert!(mock.bytes(Part::Journal).len() < 5 * MAX_WRITE);
}
