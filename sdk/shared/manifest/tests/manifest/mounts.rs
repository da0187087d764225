//! Mounts, links and trees in a manifest.

use veil_manifest::source::compile;
use veil_manifest::tree::Tree;
use veil_manifest::{Access, Manifest, MountSource, Place};

use crate::refusal;

const SAMPLE: &str = include_str!("../samples/mounts-1.toml");
const COMPILED: &[u8] = include_bytes!("../samples/mounts-1.bin");

fn sample() -> Manifest<'static> {
    Manifest::from_bytes(COMPILED).unwrap()
}

#[test]
fn the_sample_compiles_as_it_did() {
    assert_eq!(compile(SAMPLE, None).unwrap(), COMPILED);
    let manifest = sample();
    assert_eq!(manifest.to_bytes(), COMPILED);
    assert!(manifest.hands_out && !crate::sample().hands_out);
    assert_eq!(
        manifest.mounts[2].source,
        MountSource::Memory { size: 256 << 20 }
    );
    assert_eq!(manifest.real_path(b"/usr/bin/db"), Some("/opt/db/bin/db"));
    assert_eq!(manifest.real_path(b"/opt/db/bin/db"), None);
    let tree = Tree {
        size: 300_000,
        root: [0x44; 32],
        position: 8,
    };
    assert_eq!(
        [0x11, 0x33].map(|it| manifest.tree(&[it; 32])),
        [Some(tree), None]
    );
}

#[test]
fn the_tree_of_a_file_that_is_no_longer_pinned_is_left_out() {
    let compiled = compile(&SAMPLE.replace("= \"1111", "= \"5555"), None).unwrap();
    assert_eq!(Manifest::from_bytes(&compiled).unwrap().trees, []);
}

#[test]
fn the_longest_match_decides() {
    for (path, place) in [
        ("/tmp", Place::Memory(2, b"")),
        ("/tmp/a/b", Place::Memory(2, b"a/b")),
        ("/tmpx", Place::Plain(Access::None)),
        ("/tmp/in/a", Place::Plain(Access::Read)),
        ("/tmp/data/a", Place::Protected(0, b"a")),
        ("/tmp/fixed", Place::Plain(Access::Pass)),
        ("/tmp/fixed/rules", Place::Pinned(&[0x33; 32])),
        ("/tmp/start", Place::Plain(Access::Pass)),
        ("/dev/shm/a", Place::Memory(0, b"a")),
        ("/dev", Place::Plain(Access::Pass)),
        ("/etc", Place::Plain(Access::Pass)),
        ("/etc/db/a", Place::Renamed(1, b"a")),
        ("/srv/settings/a", Place::Plain(Access::None)),
        ("/var/lib", Place::Plain(Access::Write)),
        ("/var/log", Place::Renamed(3, b"")),
        ("/var/log/hot/a", Place::Memory(4, b"a")),
        ("/var/log/hot.1", Place::Renamed(3, b"hot.1")),
        ("/var/log/old/a", Place::Plain(Access::Read)),
    ] {
        assert_eq!(sample().place(path.as_bytes()), place, "{path}");
    }
    assert_eq!(sample().listing(b"/etc"), [(&b"db"[..], false)]);
    let of_linux = Vec::from_iter(sample().linux_paths());
    assert_eq!(
        of_linux[2..],
        [
            ("/var", true),
            ("/srv/settings", false),
            ("/srv/logs", true)
        ]
    );
}

#[test]
fn mounts_and_sharing_need_no_pins() {
    let text = "version = 1\nshared-memory = true\nhand-out = true\nmounts.'/tmp'.memory = '1M'";
    let compiled = compile(text, None).unwrap();
    let manifest = Manifest::from_bytes(&compiled).unwrap();
    assert!(manifest.shared_memory && manifest.hands_out && !manifest.pins());
    assert_eq!(manifest.place(b"/tmp/a"), Place::Memory(0, b"a"));
    assert_eq!(manifest.place(b"/etc/a"), Place::Plain(Access::Write));
}

#[test]
fn shared_memory_grants_the_directory_of_linux() {
    for (shared_memory, access) in [(false, Access::None), (true, Access::Write)] {
        let manifest = Manifest {
            shared_memory,
            ..crate::sample()
        };
        assert_eq!(manifest.place(b"/dev/shm/a"), Place::Plain(access));
        assert_eq!(
            manifest.linux_paths().any(|it| it == ("/dev/shm", true)),
            shared_memory
        );
    }
}

#[test]
fn a_pattern_is_open_if_linux_can_choose_whether_it_sees_the_file() {
    for (pattern, is_open) in [
        ("/dev/shm/*", false),
        ("/tmp/a/*", false),
        ("/etc/db/*", false),
        ("/var/lib/*", false),
        ("/tmp/*", true),
        ("/var/*", true),
        ("/var/log/*", true),
    ] {
        let manifest = Manifest {
            arguments: vec![pattern],
            ..sample()
        };
        assert_eq!(manifest.has_open_arguments(), is_open, "{pattern}");
    }
}

#[test]
fn a_clash_or_nonsense_gets_its_line_and_cause() {
    let (mount, link) = ("\"/etc/db\"", "= \"/opt/db/bin/db\"");
    for (old, new, line, cause) in [
        (mount, "'etc'", 16, "is not an absolute path"),
        (mount, "'/'", 16, "mount the directories beneath"),
        (mount, "'/tmp/'", 16, "mounted twice"),
        (mount, "'/dev'", 16, "the runtime serves that"),
        (mount, "'/dev/fd/3'", 16, "the runtime serves that"),
        (mount, "'/proc/sys'", 16, "the runtime serves that"),
        (mount, "'/tmp/data/a'", 16, "a protected directory"),
        (mount, "'/usr/bin/db'", 16, "a pinned file"),
        (mount, "'/var'", 16, "also in [paths]"),
        ("/srv/settings", "srv", 16, "is not an absolute path"),
        ("{ read =", "{ memory = '1M', read =", 16, "exactly one of"),
        ("{ read =", "{ from =", 16, "unknown field `from`"),
        ("{ memory = \"256M\" }", "{}", 15, "exactly one of"),
        ("{ memory = \"256M\" }", "'256M'", 15, "{ memory = SIZE }"),
        ("\"256M\"", "256", 15, "give a unit"),
        ("hand-out", "shared-memory", 19, "Linux's /dev/shm"),
        (link, "= '/opt/other'", 22, "/opt/other is not in [pinned]"),
        (link, "= '/tmp/fixed/rules'", 22, "has another hash"),
        (link, "= '/usr/bin/db'", 22, "is a link too"),
        ("\n1111", "\n", 25, "expected a SHA-256"),
        ("300000", "0", 25, "no tree has this size"),
    ] {
        let refusal = refusal(&SAMPLE.replacen(old, new, 1), None);
        assert!(
            refusal.starts_with(&format!("m:{line}: ")) && refusal.contains(cause),
            "{new}: {refusal}"
        );
    }
    let pin = format!("pinned.'/a' = '{}'", "1".repeat(64));
    let vault = format!("version = 1\nprofile = 'vault'\nprogram = '/a'\n{pin}\n");
    compile(&vault, None).unwrap();
    for key in ["hand-out = true", "mounts.'/a.d'.read = '/b'"] {
        assert!(refusal(&(vault.clone() + key), None).contains("a vault shares nothing"));
    }
}
