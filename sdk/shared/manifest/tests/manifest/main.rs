mod mounts;
mod trees;

use veil_abi::enc::{FLAG_CONFINED, FLAG_UNPINNED};
use veil_manifest::path::normalize;
use veil_manifest::source::{Launch, compile};
use veil_manifest::{Access, KeySource, Manifest, Place, Profile};

const SAMPLE: &str = include_str!("../samples/manifest-1.toml");
const COMPILED: &[u8] = include_bytes!("../samples/manifest-1.bin");

fn sample() -> Manifest<'static> {
    Manifest::from_bytes(COMPILED).unwrap()
}

fn refusal(text: &str, profile: Option<Profile>) -> String {
    compile(text, profile).unwrap_err().describe("m", text)
}

#[test]
fn the_first_version_compiles_as_it_did() {
    assert_eq!(compile(SAMPLE, None).unwrap(), COMPILED);
    assert_eq!(sample().to_bytes(), COMPILED);
    assert_eq!(sample().max_memory, Some(64 << 20));
}

#[test]
fn spelling_does_not_change_the_compiled_form() {
    let respelled = format!("\u{feff}# A comment\n{SAMPLE}")
        .replace("profile = \"enclave\"\n", "")
        .replace(r#""TERM", "LC_*""#, r#""LC_*", "TERM", "TERM""#)
        .replace("\"/tmp\"", "'//tmp/./'")
        .replace("\"64M\"", "67_108_864")
        .replace('\n', "\r\n");
    assert_eq!(compile(&respelled, None).unwrap(), COMPILED);
}

#[test]
fn a_mistake_gets_its_line_and_cause() {
    let second = "[[protected]]\npath = '/data/x'\nname = 'x'\n[limits]";
    for (old, new, expected) in [
        ("version = 1", "", "m:1: the file must start with"),
        ("= 1\n", "= 2\nnew = 1\n", "m:1: this release reads"),
        ("\"enclave\"", "'sgx'", "m:2: the profiles are"),
        ("\"enclave\"", "'confined'", "m:5: the confined profile"),
        ("m = \"/usr/bin/db", "m = \"/x", "m:3: the program is not"),
        ("program =", "#", "m:5: this has no effect"),
        ("\"-batch\"", "'...'", "m:5: \"...\" can only come last"),
        ("\n\n", "\ndescriptors = [0]\n", "m:6: for descriptor 0"),
        ("HOME", "'A=B'", "m:9: \"A=B\" is not the name"),
        ("\"/etc/hosts", "\"hosts", "m:12: \"hosts\" is not an abs"),
        ("/usr/share", "/a/../b", "m:12: \"/a/../b\" has `..`"),
        ("write", "wirte", "m:13: unknown field `wirte`"),
        ("\"data\"", "''", "m:17: a name has 1 to 32 bytes"),
        ("provisioned", "tpm", "m:18: unknown variant `tpm`"),
        ("[limits]", second, "m:22: two protected directories"),
        ("= 8", "= 0", "m:22: invalid value"),
        ("64M", "64Q", "m:23: expected a size"),
        ("\"2222", "\"", "m:27: expected a SHA-256"),
        ("/tmp/rules", "/data/x", "m:28: this file is in a protec"),
        ("/tmp/rules", "/usr/bin/db/", "m:28: this file is pinned tw"),
    ] {
        let refusal = refusal(&SAMPLE.replacen(old, new, 1), None);
        assert!(refusal.starts_with(expected), "{new}: {refusal}");
    }
    assert_eq!(
        refusal(SAMPLE, Some(Profile::TwoWay)),
        "m:2: the profile is enclave, but --profile says two-way"
    );
}

#[test]
fn without_a_manifest_nothing_is_pinned() {
    let flags = |profile| Launch::new(None, profile).unwrap().manifest().flags();
    assert_eq!(flags(None), FLAG_UNPINNED);
    assert_eq!(flags(Some(Profile::TwoWay)), FLAG_UNPINNED | FLAG_CONFINED);
    assert_eq!(sample().flags(), 0);
}

#[test]
fn each_path_has_one_place() {
    for (path, place) in [
        ("../../usr//bin/./db", Place::Pinned(&[0x11; 32])),
        ("/tmp/rules", Place::Pinned(&[0x33; 32])),
        ("/data", Place::Protected(0, b"")),
        ("/tmp/../data/a/b/", Place::Protected(0, b"a/b")),
        ("/database", Place::Plain(Access::None)),
        ("/data/../../etc/shadow", Place::Plain(Access::None)),
        ("/usr/share/a", Place::Plain(Access::Read)),
        ("/tmp/a", Place::Plain(Access::Write)),
        ("/dev/null", Place::Null(b"")),
        ("/dev/null/a", Place::Null(b"a")),
        ("/dev/tty", Place::Plain(Access::None)),
        ("/dev/stdout", Place::Plain(Access::Write)),
        ("/dev/stdout/a", Place::Plain(Access::None)),
        ("/dev/fd/3", Place::Plain(Access::Write)),
        ("/dev/fd/3/a", Place::Plain(Access::None)),
        ("/dev/fd", Place::Plain(Access::None)),
        ("/dev/fd/a", Place::Plain(Access::None)),
        ("/usr/bin", Place::Plain(Access::Pass)),
        ("/usr/bi", Place::Plain(Access::None)),
        (".", Place::Plain(Access::Pass)),
        ("/", Place::Plain(Access::Pass)),
    ] {
        let normal = normalize(b"/srv/work", path.as_bytes());
        assert_eq!(sample().place(&normal), place, "{path}");
    }
    let in_usr: [(&[u8], _); 3] = [(b"bin", false), (b"bin.d", false), (b"share", false)];
    assert_eq!(sample().listing(b"/usr"), in_usr);
    assert_eq!(sample().listing(b"/usr/bin"), [(&b"db"[..], true)]);
}

#[test]
fn arguments_and_variables_follow_their_patterns() {
    let mut manifest = sample();
    assert_eq!(manifest.check_arguments(&["-batch", "/data/a.db"]), Ok(()));
    let more = ["-batch", "/data/.db", "more"];
    assert_eq!(manifest.check_arguments(&more), Ok(()));
    assert_eq!(manifest.check_arguments(&["-batch", "/data/a.dbx"]), Err(1));
    assert_eq!(manifest.check_arguments(&["-batch"]), Err(1));
    assert_eq!(manifest.check_arguments(&["-batchx", "/data/.db"]), Err(0));
    manifest.arguments.pop();
    assert_eq!(manifest.check_arguments(&more), Err(2));

    let offered = ["TERM=a", "TERMX=b", "LD_PRELOAD=c", "LC_A=d", "LC_ALL=e"];
    let expected = ["TERM=a", "LC_A=d", "HOME=/data", "LC_ALL=C"];
    let environment = manifest.environment(offered.map(Vec::from).into());
    assert_eq!(environment, expected.map(Vec::from));
}

#[test]
fn a_path_pattern_matches_only_plain_names_in_its_directory() {
    let allows = |pattern, argument: &str| {
        let arguments = vec![pattern];
        let manifest = Manifest {
            arguments,
            ..sample()
        };
        manifest.check_arguments(&[argument]).is_ok()
    };
    for (pattern, good, bad) in [
        ("/srv/db/*", "/srv/db/x.db", "/srv/db/../../dev/fd/9/x.db"),
        ("/srv/db/*", "/srv/db/a/é..b", "/srv/db/a/../.."),
        ("/srv/db/*", "/srv/db/a-b_c", "/srv/db/a;cat b|"),
        ("/srv/db/*", "/srv/db/", "/srv/db/a -o"),
        ("/srv/db/.*", "/srv/db/.a", "/srv/db/../a"),
        ("/srv/*/*.db", "/srv/a/b.db", "/srv/../b.db"),
        ("/srv/*/*.db", "/srv/a/b/c.db", "/srv/$(a)/b.db"),
        ("../db/*", "../db/a", "../db/../a"),
        ("--in=db/*", "--in=db/a", "--in=db/../a"),
        (".read /db/*", ".read /db/a", ".read /db/a\n.dump"),
        ("/bin/echo *", "/bin/echo ../a; b", "/bin/cat a"),
        ("a*a", "aa", "a"),
        (r"count(\*)", "count(*)", "count(secret)"),
        (r"\**\\*", r"*a\*", r"*a\b"),
    ] {
        assert!(allows(pattern, good), "{pattern}: {good}");
        assert!(!allows(pattern, bad), "{pattern}: {bad}");
    }
}

#[test]
fn arguments_are_open_unless_linux_can_only_choose_a_file() {
    let is_open = |pattern, writable| {
        let manifest = Manifest {
            arguments: vec!["-batch", pattern],
            directory: Some("/data"),
            writable: vec![writable],
            ..sample()
        };
        manifest.has_open_arguments()
    };
    for closed in [
        ".dump",
        r"select \* from t",
        "/data/*",
        "/data/a/b*/*.db",
        "./*.db",
        "--out=/tmp/*",
    ] {
        assert!(!is_open(closed, "/tmp"), "{closed}");
    }
    for open in [
        "...",
        "*",
        "*.db",
        "--limit=*",
        "select * from t",
        "cat /data/*",
        "/data/a *",
        "/tmp/show /data/*",
        "/tmp/show;/data/*",
        "/data/* *",
        "/*",
        "/data*",
        "/data/../*",
        "/dev/fd/*",
        "/usr/bin/*",
    ] {
        assert!(is_open(open, "/tmp"), "{open}");
    }
    assert!(!is_open("/usr/*", "/") && is_open("./../*", "/"));
    for (passed, open) in [("PORT", None), ("HOME", None), ("LD_*", Some("LD_AUDIT"))] {
        let manifest = Manifest {
            arguments: Vec::new(),
            passed_variables: vec![passed],
            ..sample()
        };
        assert_eq!(manifest.open_variable(), open);
        assert_eq!(manifest.has_open_arguments(), open.is_some());
    }
    let unpinned = Launch::new(None, None).unwrap();
    assert!(unpinned.manifest().has_open_arguments());
}

#[test]
fn what_a_manifest_does_not_name_is_closed() {
    let unnamed = SAMPLE.replace("key = \"provisioned\"\nneeds-state = true\n", "");
    let compiled = compile(&unnamed, None).unwrap();
    let closed = Manifest::from_bytes(&compiled).unwrap();
    assert_eq!(closed.protected[0].key, KeySource::Signer);
    assert!(closed.protected[0].needs_state);
    assert!(!closed.stdin && !closed.shared_memory && closed.descriptors.is_empty());

    let named = format!("stdin = true\nshared-memory = true\ndescriptors = [9, 3]\n{unnamed}");
    let compiled = compile(&named, None).unwrap();
    let open = Manifest::from_bytes(&compiled).unwrap();
    assert!(open.stdin && open.shared_memory && open.descriptors == [3, 9]);
    let idle = refusal("version = 1\nstdin = true", None);
    assert_eq!(idle, "m:2: this has no effect without `program`");
}

#[test]
fn a_size_has_one_meaning_however_it_is_spelt() {
    let with = |size: &str| compile(&format!("version = 1\nlimits.memory = {size}"), None);
    let plain = with("67108864").unwrap();
    for size in [
        "64M", "64m", "64MB", "64MiB", "64 MiB", "65536K", "67108864",
    ] {
        assert_eq!(with(&format!("{size:?}")).unwrap(), plain, "{size}");
    }
    for bad in ["", "G", "1.5G", "-1M", "1X", "0M", "99999999999T"] {
        assert!(with(&format!("{bad:?}")).is_err(), "{bad}");
    }
}
