use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use veil_calls::Call;
use veil_calls::table::ROWS;
use veil_policy::{CallRule, Endpoint, Policy, Test, check_grant, permits_control_message};

fn test(argument: u8, mask: u64, value: u64) -> Option<Test> {
    Some(Test {
        argument,
        mask,
        value,
    })
}

fn rule(name: &str, test: Option<Test>) -> CallRule {
    CallRule::new(name, test, true).unwrap()
}

#[test]
fn an_endpoint_holds_what_it_says_in_either_spelling() {
    for (endpoint, address, inside) in [
        ("127.0.0.1:80", "127.0.0.1:80", true),
        ("127.0.0.1:80", "[::ffff:127.0.0.1]:80", true),
        ("127.0.0.1:80", "127.0.0.1:81", false),
        ("127.0.0.1:80", "0.0.0.0:80", false),
        ("10.0.0.0/8:1-9", "10.255.0.1:9", true),
        ("10.0.0.0/8:1-9", "11.0.0.0:9", false),
        ("0.0.0.0/0:*", "[::1]:1", false),
        ("[fd00::/8]:*", "[fd12::1]:0", true),
        ("[::1]:443", "[::2]:443", false),
        ("*:53", "[::2]:53", true),
    ] {
        let parsed: Endpoint = endpoint.parse().unwrap();
        assert_eq!(
            parsed.contains(address.parse().unwrap()),
            inside,
            "{endpoint} {address}"
        );
    }
    for bad in [
        "",
        "80",
        "localhost:80",
        "::1:80",
        "10.0.0.1/8:1",
        "10.0.0.0/33:1",
        "*:9-1",
        "*:65536",
    ] {
        assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
    }
}

#[test]
fn bits_that_linux_ignores_avoid_no_rule() {
    let policy = Policy {
        denied: vec![
            rule("socket", test(0, u64::MAX, AF_INET.into())),
            rule("kill", test(0, u64::MAX, -1_i64 as u64)),
        ],
        ..Policy::default()
    };
    let socket =
        |family: u64| policy.permits(&Call::new(__NR_socket, &[family, SOCK_STREAM.into()]));
    assert!(socket(AF_UNIX.into()));
    assert!(!socket(AF_INET.into()));
    assert!(!socket(1 << 32 | u64::from(AF_INET)));
    assert!(!policy.permits(&Call::new(__NR_kill, &[u32::MAX.into()])));
    assert!(policy.permits(&Call::new(__NR_kill, &[1])));
    let high_number = Call {
        number: 1 << 32 | u64::from(__NR_getpid),
        args: [0; 6],
    };
    assert!(!policy.permits(&high_number));
}

#[test]
fn a_denial_beats_an_allowance_and_the_rest_is_denied() {
    let policy = Policy {
        allowed: vec![
            rule("write", None),
            rule("openat", test(2, O_ACCMODE.into(), 0)),
        ],
        denied: vec![rule("write", test(0, u64::MAX, 2))],
        ..Policy::default()
    };
    let permits = |number, args: &[u64]| policy.permits(&Call::new(number, args));
    assert!(permits(__NR_write, &[1]) && !permits(__NR_write, &[2]));
    assert!(permits(__NR_openat, &[0, 0, O_CLOEXEC.into()]));
    assert!(!permits(__NR_openat, &[0, 0, O_RDWR.into()]));
    assert!(!permits(__NR_read, &[]));
    assert!(permits(__NR_getuid, &[]) && permits(__NR_close, &[]));
}

#[test]
fn some_things_need_no_rule_to_be_denied() {
    let policy = Policy::default();
    for (number, args) in [
        (__NR_execve, [0; 4]),
        (__NR_mmap, [0; 4]),
        (__NR_ptrace, [0; 4]),
        (__NR_shmget, [0; 4]),
        (__NR_socket, [AF_PACKET, SOCK_RAW, 0, 0]),
        (__NR_socket, [AF_INET, SOCK_STREAM, IPPROTO_SCTP as u32, 0]),
        (__NR_fchmod, [3, 0o4755, 0, 0]),
        (__NR_open, [0, O_ACCMODE, 0, 0]),
        (__NR_openat, [0, 0, O_CREAT, 0o2755]),
    ] {
        assert!(
            !policy.permits(&Call::new(number, &args.map(u64::from))),
            "{number}"
        );
    }
    assert!(policy.permits(&Call::new(__NR_fchmod, &[3, 0o755])));
    assert!(
        Policy {
            ipc: true,
            ..policy
        }
        .permits(&Call::new(__NR_shmget, &[]))
    );
}

#[test]
fn no_option_or_control_message_sets_a_route() {
    let sets = |level: u32, option: u32| {
        let args = [3, level.into(), option.into()];
        Policy::default().permits(&Call::new(__NR_setsockopt, &args))
    };
    assert!(sets(SOL_IP, IP_TTL) && sets(SOL_IPV6, IPV6_V6ONLY));
    assert!(!sets(SOL_IP, IP_OPTIONS));
    for option in [IPV6_RTHDR, IPV6_2292PKTOPTIONS, IPV6_FLOWLABEL_MGR] {
        assert!(!sets(SOL_IPV6, option), "{option}");
    }
    for (level, harmless, route) in [
        (SOL_IP, IP_TOS, IP_RETOPTS),
        (SOL_IPV6, IPV6_PKTINFO, IPV6_RTHDR),
        (SOL_IPV6, IPV6_HOPLIMIT, IPV6_2292RTHDR),
    ] {
        assert!(permits_control_message(level, harmless));
        assert!(!permits_control_message(level, route));
    }
    assert!(permits_control_message(SOL_SOCKET, SCM_RIGHTS));
}

#[test]
fn a_rule_that_could_have_no_effect_is_refused() {
    for (name, test, denies, cause) in [
        ("opne", None, true, "not a call"),
        ("mmap", None, true, "answered inside"),
        ("sendmmsg", None, true, "as sendmsg"),
        ("getpid", None, true, "cannot be denied"),
        ("chroot", None, false, "can never"),
        ("execve", None, true, "exec stays inside"),
        ("open", test(0, 1, 1), true, "not a number"),
        ("open", test(9, 1, 1), true, "not a number"),
        ("open", test(1, 1, 2), true, "`mask` lacks"),
    ] {
        let error = CallRule::new(name, test, denies).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn version_1_stays_readable_and_has_one_spelling() {
    let mut policy = Policy {
        system: Some(false),
        readable: vec!["/a", "/b"],
        writable: vec!["/w"],
        sockets: vec!["/s"],
        connect: vec!["10.0.0.0/8:443".parse().unwrap()],
        bind: vec!["*:1-2".parse().unwrap()],
        allowed: vec![rule("read", None)],
        denied: vec![rule("write", test(0, 3, 2))],
        granted: Vec::new(),
        ipc: true,
        processes: Some(4),
        trace: true,
        execute_only: true,
        breakpoints: vec![0x401000],
    };
    let sample: &[u8] = b"\x01\x01\x01\0\0\x02\x02\0/a\x02\x02\0/b\x03\x02\0/w\x04\x02\0/s\
        \x05\x15\0\0\0\0\x0a\xff\xff\0\0\0\0\0\0\0\0\0\0\x68\xbb\x01\xbb\x01\
        \x06\x15\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\x02\0\x07\x02\0\0\0\
        \x08\x13\0\x01\0\0\x03\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\
        \x09\0\0\x0a\x02\0\x04\0\x0b\0\0\x0c\0\0\x0d\x08\0\0\x10\x40\0\0\0\0\0";
    assert_eq!(Policy::from_bytes(sample).as_ref(), Some(&policy));
    policy.readable = vec!["/b", "/a", "/b"];
    assert_eq!(policy.to_bytes(), sample);
    assert_eq!(Policy::default().to_bytes(), []);
    assert_eq!(Policy::from_bytes(b"\x02"), None);
    assert_eq!(Policy::from_bytes(&sample[..sample.len() - 1]), None);
}

const BLKGETSIZE64: u64 = 0x8008_1272;
const BLKDISCARD: u64 = 0x1277;

/// The sample has each call and command of release 081f049.
#[test]
fn a_policy_with_no_grant_allows_nothing_that_it_once_did_not() {
    let forms = ROWS.iter().flat_map(|row| {
        let unnamed = row.all_forms().filter(|form| !form.optional);
        unnamed.map(|form| form.name)
    });
    let mut forms = Vec::from_iter(forms);
    forms.sort();
    let sample = include_str!("samples/unnamed-calls.txt");
    assert_eq!(forms, Vec::from_iter(sample.split_whitespace()));
}

#[test]
fn an_optional_call_or_command_passes_only_if_it_is_named() {
    let calls = [
        Call::new(__NR_capget, &[]),
        Call::new(__NR_ioctl, &[3, BLKGETSIZE64]),
        Call::new(__NR_ioctl, &[3, BLKDISCARD]),
        Call::new(__NR_unshare, &[CLONE_NEWUSER.into()]),
    ];
    let passing = |granted: &[&'static str], allowed: &[&str], denied: &[&str]| {
        let rules = |names: &[&str]| names.iter().map(|name| rule(name, None)).collect();
        let policy = Policy {
            granted: granted.into(),
            allowed: rules(allowed),
            denied: rules(denied),
            ..Policy::default()
        };
        let bytes = policy.to_bytes();
        calls.map(|call| Policy::from_bytes(&bytes).unwrap().permits(&call))
    };
    let grants = ["capget", "ioctl[BLKGETSIZE64]", "unshare"];
    assert_eq!(passing(&[], &[], &[]), [false; 4]);
    assert_eq!(passing(&[], &["ioctl"], &[]), [false; 4]);
    assert_eq!(
        passing(&[], &["capget", "unshare"], &[]),
        [true, false, false, false]
    );
    assert_eq!(passing(&grants, &[], &[]), [true, true, false, false]);
    assert_eq!(passing(&grants, &["read"], &[]), [true, true, false, false]);
    assert_eq!(
        passing(&grants, &[], &["ioctl"]),
        [true, false, false, false]
    );
}

#[test]
fn a_grant_that_could_have_no_effect_is_refused() {
    for grant in [
        "capget",
        "keyctl",
        "keyctl[KEYCTL_READ]",
        "setsockopt[SO_ATTACH_FILTER]",
    ] {
        assert_eq!(check_grant(grant), Ok(()));
    }
    for (grant, cause) in [
        ("capgte", "not a call"),
        ("read", "needs no grant"),
        ("ioctl[TCGETS]", "needs no grant"),
        ("ioctl", "name one command"),
        ("ioctl[NONE]", "no command"),
        ("capget[capget]", "no commands"),
        ("ioctl[TIOCSTI]", "can never"),
        ("mount", "can never"),
        ("settimeofday", "can never"),
    ] {
        let error = check_grant(grant).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
