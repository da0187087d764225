use linux_raw_sys::ptrace::*;

use super::rule::{Field, Value};
use super::*;

fn compile(bytes: impl AsRef<[u8]>) -> Result<Rules> {
    Rules::compile(Path::new("audit.rules"), bytes.as_ref())
}

#[track_caller]
fn bytes(text: impl AsRef<[u8]>) -> Vec<u8> {
    compile(text).unwrap().to_bytes()
}

#[track_caller]
fn rule(line: &str) -> Rule {
    compile(line).unwrap().entries.remove(0).rule
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, line: usize, cause: &str) {
    let message = compile(text).unwrap_err().to_string();
    let (first, _) = message.split_once('\n').unwrap();
    let place = format!("audit.rules:{line}: ");
    assert!(
        first.starts_with(&place) && first.contains(cause),
        "{message}"
    );
}

#[test]
fn a_rule_has_the_layout_of_linux() {
    let bytes = bytes("-a always,exit -F arch=b32 -S open,33 -k a -F path=/x -F key=bc");
    let (words, strings) = bytes.split_at(1040);
    let words = words.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it));
    let set = Vec::from_iter(words.enumerate().filter(|it| it.1 != 0));
    #[rustfmt::skip]
    assert_eq!(set, [
        (0, 4), (1, 2), (2, 3),
        (3, 1 << 5), (4, 1 << 1),
        (67, 11), (68, 105), (69, 210),
        (131, 0x4000_0003), (132, 2), (133, 4),
        (195, 0x4000_0000), (196, 0x4000_0000), (197, 0x4000_0000),
        (259, 6),
    ]);
    assert_eq!(strings, b"/xa\x01bc\0\0");
}

#[test]
fn values_are_read_as_auditctl_reads_them() {
    for (line, kind, operator, number) in [
        ("exit -F a1&0100", AUDIT_ARG1, AUDIT_BIT_MASK, 64),
        ("exit -F a0&=0x7C", AUDIT_ARG0, AUDIT_BIT_TEST, 0x7c),
        ("exit -F a2=-100", AUDIT_ARG2, AUDIT_EQUAL, -100_i64),
        ("exit -F exit=-EACCES", AUDIT_EXIT, AUDIT_EQUAL, -13),
        ("exit -F exit<ewouldblock", AUDIT_EXIT, AUDIT_LESS_THAN, 11),
        ("exit -F auid!=unset", AUDIT_LOGINUID, AUDIT_NOT_EQUAL, -1),
        ("exit -F AUID=4294967295", AUDIT_LOGINUID, AUDIT_EQUAL, -1),
        ("task -F egid>root", AUDIT_EGID, AUDIT_GREATER_THAN, 0),
        ("exit -F filetype=dir", AUDIT_FILETYPE, AUDIT_EQUAL, 0o40000),
        ("exit -F perm=wa", AUDIT_PERM, AUDIT_EQUAL, 10),
        (
            "exit -C euid!=uid",
            AUDIT_FIELD_COMPARE,
            AUDIT_NOT_EQUAL,
            11,
        ),
        ("exclude -F msgtype=CWD", AUDIT_MSGTYPE, AUDIT_EQUAL, 1307),
        ("user -F msgtype=UNKNOWN[9]", AUDIT_MSGTYPE, AUDIT_EQUAL, 9),
    ] {
        let value = Value::Number(number as u32);
        let expected = Field {
            kind,
            operator,
            value,
        };
        assert_eq!(rule(&format!("-a never,{line}")).fields, [expected]);
    }
}

#[test]
fn two_spellings_of_a_rule_give_the_same_bytes() {
    for (one, other) in [
        ("-w /etc//a/./ -p wa", "-a exit,always -F dir=/etc/a -p aw"),
        ("-w /", "-a always,exit -S all -F dir=/ -F perm=rwxa"),
        ("-k x -pr -w/a # why", "-w /a -p r -F key=x"),
        ("-S pread -a always,exit", "-a always,exit -S 17"),
        ("-a always,exit -S read,write", "-a always,exit -S1 -S0"),
        ("-a never,exit -F arch=i686", "-a never,exit -F arch=b32"),
        ("-a never,user -F subj_type!=a_t", "-a never,user"),
    ] {
        assert!(bytes(one) == bytes(other), "{one}");
    }
    let spaced = rule(r"-w /a\ b\\c\d");
    assert_eq!(Vec::from_iter(spaced.paths()), [r"/a b\c\d"]);
}

#[test]
fn lines_add_move_and_delete_rules() {
    let text = "-w /a -k one\n-D\n-w /b\n-A never,exit -S 0\n-w /a/ -k one\n\
                -w /c -k two -k three\n-a never,task\n-W /b\n-d task,never\n-D -k three\n\
                -b 8192\n-e 2\n-f 1 -r 0\n--backlog_wait_time=60000\n--loginuid-immutable\n-i\n-c";
    let rules = compile(text).unwrap();
    assert_eq!(rules.lines(), ["-A never,exit -S 0", "-w /a -k one"]);
    assert!(rules.to_bytes() == bytes("-a never,exit -S 0\n-w /a -k one"));
}

#[test]
fn what_will_not_work_as_it_reads_gets_a_warning() {
    let text = "-a never,exit -F uid=chrony -F subj_type=chronyd_t\n-w /home";
    let rules = compile(text).unwrap();
    assert_eq!(rules.lines(), ["-w /home"]);
    assert!(rules.warnings[0].starts_with("audit.rules:1: this rule is left out"));
    let rules = compile("-a never,user -F subj_type!=a_t").unwrap();
    assert!(rules.warnings[0].contains("label is ignored"));
}

#[test]
fn a_wrong_rule_is_named_with_its_line_and_cause() {
    for (line, cause) in [
        ("-a always,exit -S opne", "x86-64 has no system call `opne`"),
        ("-a always,exit -S stime", "x86-64 has no system call"),
        ("-a always,exit -F arch=b32 -S newfstatat", "i386 has no"),
        ("-a always,exit -S 2040", "no system call `2040`"),
        ("-a always,exit -S ,", "names no system call"),
        ("-a always,exit -S read, write", "`write` belongs to no"),
        ("-a always,exit -S read -F arch=b32", "must come before -S"),
        ("-a always,exit -F arch=aarch64", "one of b64, x86_64, b32"),
        ("-a always,io_uring", "one of exit, task, user"),
        ("-a possible,exit", "always or never"),
        ("-a always,task -S read", "only the list exit takes -S"),
        ("-a always,task -F path=/a", "task takes no field path"),
        ("-a always,exit -F msgtype=1", "exit takes no field msgtype"),
        ("-a always,exit -F fstype=1", "exit takes no field fstype"),
        ("-a never,filesystem -F uid=0", "takes no field uid"),
        ("-a never,exclude -F euid=0", "takes no field euid"),
        ("-a never,exclude -F msgtype=NO", "no such type of record"),
        ("-a always,exit -F uid=daemon", "number that daemon has"),
        ("-a always,exit -F uid=-1", "only auid can be unset"),
        ("-a always,exit -F auid<unset", "only auid can be unset"),
        ("-a always,exit -F uid&1", "neither & nor &="),
        ("-a always,exit -F uid=10x", "expected a number"),
        ("-a always,exit -F a0=08", "expected a number"),
        ("-a always,exit -F a0=0x100000000", "at most 32 bits"),
        ("-a always,exit -F exit=-EOOPS", "no such error"),
        ("-a always,exit -F saddr_fam=46", "below 46"),
        ("-a always,exit -F uid", "an operator and a value"),
        ("-a always,exit -F uid=", "the value is missing"),
        ("-a always,exit -F 'uid=0'", "no field `'uid`"),
        ("-a always,exit -F dir!=/a", "dir takes only ="),
        ("-a always,exit -F inode>1", "only = and !="),
        ("-a always,exit -F path=//", "must name a file"),
        ("-a always,exit -F exe=/a -F exe!=/b", "only one exe"),
        ("-a always,exit -C uid=gid", "two different user IDs"),
        ("-a always,exit -C uid>euid", "only = and !="),
        ("-w /a -F inode=2", "only one of -w, path, dir and inode"),
        ("-w etc", "must start with /"),
        ("-w /a/../b", "must not hold .."),
        ("-w /home/*/.ssh", "audit has no wildcards"),
        ("-a always,exit -F exe=/bin/?sh", "audit has no wildcards"),
        ("-w /a -p rz", "r, w, x and a"),
        ("-w /a -k", "-k needs a value"),
        ("-w /a -k a\x01b", "control character"),
        ("-w /a -w /b", "only one of"),
        ("-W /a", "no earlier line adds"),
        ("-S read", "needs one of -a"),
        ("-D -S read", "-D takes nothing but"),
        ("-e 3", "from 0 to 2"),
        ("-R more.rules", "takes no option -R"),
        ("auditctl -D", "`auditctl` belongs to no option"),
        ("é", "`é` belongs to no option"),
    ] {
        assert_refused(format!("-i\n\n{line}\n"), 3, cause);
    }
}

#[test]
fn each_limit_is_reached_and_not_passed() {
    let limit = |most: usize, cause: &str, text: &dyn Fn(usize) -> String| {
        compile(text(most)).unwrap();
        let over = text(most + 1);
        assert_refused(&over, over.lines().count(), cause);
    };
    let lines = |start: &'static str| {
        move |count| String::from_iter((0..count).map(|it| format!("{start}{it}\n")))
    };
    let repeated = |start: &'static str, more: &'static str| {
        move |count| format!("{start}{}", more.repeat(count))
    };
    limit(1024, "1024 rules", &lines("-a never,exit -F pid="));
    limit(512, "512 paths", &lines("-w /"));
    limit(64, "64 fields", &repeated("-a never,exit", " -F pid=1"));
    limit(254, "256 bytes", &repeated("-w /a -k a -k ", "k"));
    limit(255, "255 bytes", &repeated("-w /", "n"));
    limit(2047, "4096 bytes", &repeated("-w ", "/n"));
}

#[test]
fn a_file_is_read_as_people_save_it() {
    let clean = bytes(TEMPLATE);
    assert_eq!(compile(TEMPLATE).unwrap().entries.len(), 5);
    for saved in [
        format!("\u{feff}{}", TEMPLATE.replace('\n', "\r\n")).into_bytes(),
        TEMPLATE.replace('\n', "\r").into_bytes(),
        TEMPLATE.replace('\n', "\n\u{feff}").into_bytes(),
        TEMPLATE.replace(' ', "\t ").trim_end().into(),
        TEMPLATE.replace(' ', "\u{a0}").into_bytes(),
        [b"# caf\xe9\n", TEMPLATE.as_bytes()].concat(),
    ] {
        assert!(bytes(saved) == clean);
    }
    let utf16 = TEMPLATE.encode_utf16().flat_map(u16::to_le_bytes);
    assert_refused(Vec::from_iter(utf16), 1, "not UTF-8 text");
    assert_refused(b"\r\n-w /caf\xe9", 2, "not UTF-8 text");
}

#[test]
fn the_settings_give_size_count_and_the_hash_of_the_file() {
    let empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    let none = ["log.rules_size=0", "log.rules_count=0"];
    assert_eq!(Rules::default().settings(), none);
    assert_eq!(
        compile("").unwrap().settings(),
        [none[0], none[1], &format!("log.rules_sha256={empty}")]
    );
    assert_eq!(
        compile("-w /a").unwrap().settings()[..2],
        ["log.rules_size=1044", "log.rules_count=1"]
    );
}

#[test]
fn an_editors_marks_do_not_change_the_digest() {
    let [clean, marked, other] =
        ["-w /a\n", "\u{feff}-w /a\r\n", "-w /a\n#\n"].map(|it| compile(it).unwrap().sha256);
    assert!(clean == marked && clean != other);
}
