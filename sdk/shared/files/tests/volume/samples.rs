//! What earlier builds stored.

use veil_files::{Error, Part, ROOT, Volume};

use crate::mock::{Contents, Mock, at_version, contents, put_as, reopen};
use crate::updates::{NEW, OLD, under};

fn sample(name: &str, nodes: &[u64]) -> Mock {
    let folder = format!("{}/tests/samples/{name}", env!("CARGO_MANIFEST_DIR"));
    let read = |name: &str| std::fs::read(format!("{folder}/{name}")).unwrap();
    let mut mock = Mock::new(0);
    let data = nodes.iter().copied().map(Part::Data);
    for part in data.chain([Part::Index, Part::Journal]) {
        *mock.bytes(part) = read(&part.to_string());
    }
    mock.state = read("state").try_into().unwrap();
    mock
}

fn tree<const N: usize>(entries: [(&str, Option<&str>); N]) -> Contents {
    entries
        .map(|(path, text)| (path.into(), text.map(Vec::from)))
        .into()
}

#[test]
fn the_first_format_still_opens_and_any_version_can_go_on_with_it() {
    let mut mock = sample("directory-1", &[3]);
    let mut expected = tree([
        ("folder", None),
        ("folder/stored", Some("from a checkpoint")),
        ("recent", Some("from the journal")),
    ]);
    assert_eq!(reopen(&mut mock), Ok(expected.clone()));
    let other_key = Volume::stored(&[8; 32], false).find(&mut mock, b"");
    assert_eq!(other_key, Err(Error::Damaged(Part::Index)));
    assert_eq!(under(NEW).find(&mut mock, b""), Err(Error::OtherKey));

    put_as(5, &mut mock, "new", b"of 5");
    expected.extend(tree([("new", Some("of 5"))]));
    for _ in ["in the journal", "after a checkpoint"] {
        assert_eq!(reopen(&mut mock), Err(Error::HigherVersion(5)));
        assert_eq!(
            contents(&mut at_version(5), &mut mock),
            Ok(expected.clone())
        );
        at_version(5).checkpoint(&mut mock).unwrap();
    }
}

#[test]
fn the_second_format_still_opens() {
    let mut mock = sample("directory-2", &[2, 3]);
    let expected = tree([
        ("one", Some("from a checkpoint of version 1")),
        ("three", Some("from a checkpoint of version 3")),
        ("recent", Some("from the journal")),
    ]);
    assert_eq!(contents(&mut at_version(4), &mut mock), Ok(expected));
    let lower = at_version(3).find(&mut mock, b"");
    assert_eq!(lower, Err(Error::HigherVersion(4)));
}

#[test]
fn the_third_format_still_opens() {
    let mut mock = sample("directory-3", &[2, 3]);
    let expected = tree(["old", "new", "recent"].map(|it| (it, Some(it))));
    assert_eq!(contents(&mut under(NEW), &mut mock), Ok(expected));
    assert_eq!(under(OLD).find(&mut mock, b""), Err(Error::NewerTcb));
}

#[test]
fn the_fourth_and_fifth_formats_still_open() {
    for (name, volume) in [
        ("directory-4", (|| at_version(2)) as fn() -> _),
        ("directory-5", || under(NEW)),
    ] {
        let stored = sample(name, &[3]);
        for mut mock in [stored.rebooted(1, [0; 64]), stored] {
            let mut volume = volume();
            let (file, mut bytes) = (volume.find(&mut mock, b"d/large").unwrap(), [0; 40_000]);
            assert_eq!(volume.read(&mut mock, file.node, 0, &mut bytes), Ok(33_000));
            assert!(bytes[..100] == [0; 100] && bytes[100..33_000] == [7; 32_900]);
            let folder = volume.child(ROOT, b"d").unwrap().node;
            for (base, target) in [(ROOT, "from the journal"), (folder, "from a checkpoint")] {
                let link = volume.child(base, b"link").unwrap().node;
                assert_eq!(volume.link_target(link), Ok(target.as_bytes()));
            }
        }
    }
}
