//! What Debian's `ausearch` and `aureport` make of the output.

use std::fs;

use serde_json::{Value, json};
use veil_abi::call::SERVICE_LOG;
use veil_abi::log::{LOG_APPEND, LogAppend, LogEntry};
use veil_tests::{Hostile, wait_until};
use zerocopy::{FromBytes, IntoBytes};

use crate::{AUDIT_EXECVE, AUDITED, Turn, audit_tool, fields, lines_with, parse_events, value};

/// The test's own records, in whatever style is asked for.
fn fetch(vm: &Turn, options: &[&str]) -> String {
    let cursor = vm.project().file("output.cursor");
    fs::copy(vm.cursor("audit"), &cursor).unwrap();
    let command = ["log", "fetch", "--cursor", cursor.to_str().unwrap()];
    vm.veilctl(command.iter().chain(options)).success()
}

fn events(vm: &Turn) -> Vec<Value> {
    parse_events(&fetch(vm, &["--format", "jsonl"]))
}

fn search(lines: &str, options: &str) -> String {
    audit_tool("ausearch", lines, options.split(' '))
}

/// A user's session, with calls whose results differ from their entries in every honest way.
const SESSION: &str = r#"
    echo -n 1 >/proc/self/loginuid
    rm -rf /tmp/o; mkdir -p /tmp/o/d/; cd /tmp/o
    printf '#!/bin/sh\n' >script; echo junk >junk; chmod +x script junk
    ./script one 'two three'; busybox env ./junk; busybox env ./none
    /bin/mkdir d; busybox unlink none; busybox unlink d/none; /bin/mv junk 'd/a b'; /bin/cat d/../none
    /bin/ln -s script link; /bin/ln script hard; echo >>link; /bin/rmdir d/
    cp /bin/busybox rm; ./rm rm
    mount -t tmpfs none d; umount d
    busybox setsid /bin/true; busybox nc 127.0.0.1 1
    /mnt/share/audited as 1 /bin/true
    auditctl -v; veil run true
"#;

#[test]
fn aureport_gives_auditds_counts() {
    let vm = Turn::take();
    let script = "rm -f /var/log/audit/audit.log && auditd && auditctl -m first-mark
        auditctl -a always,exit -F arch=b64 -S all -F auid=1 -k session -k second
        sh /mnt/share/session 2>/dev/null
        auditctl -D && auditctl -m last-mark
        until grep -q last-mark /var/log/audit/audit.log; do sleep 0.1; done
        kill $(pidof auditd); while pidof auditd; do sleep 0.1; done
        cp /var/log/audit/audit.log /mnt/share/auditd.log";
    fs::write(vm.project().share().join("session"), SESSION).unwrap();
    vm.sh(script).success();

    let marked = |log: String| -> String {
        let lines = log.split_inclusive('\n');
        let lines = lines.skip_while(|line| !line.contains("text=first-mark"));
        lines
            .take_while(|it| !it.contains("text=last-mark"))
            .collect()
    };
    let auditd = marked(fs::read_to_string(vm.project().share().join("auditd.log")).unwrap());
    let mut ours = marked(fetch(&vm, &[]));
    // These are VMPL1's, on the enclave.
    assert!(ours.contains("type=UNKNOWN[1290]"));
    ours = (ours
        .split_inclusive('\n')
        .filter(|it| !it.starts_with("type=UNKNOWN[1290]")))
    .collect();
    assert_eq!(lines_with(&ours, &["veil=no-result"]), [""; 0]);
    assert!(lines_with(&auditd, &["type=SYSCALL"]).len() > 300);
    for report in [
        "",
        "--syscall",
        "--key",
        "--executable",
        "--file",
        "--event",
        "--failed",
    ] {
        let [ours, auditd] = [&ours, &auditd].map(|log| {
            let report = audit_tool(
                "aureport",
                log,
                format!("--summary {report}").split_whitespace(),
            );
            let mut lines: Vec<_> = report.lines().map(String::from).collect();
            // Two CPUs can pass each other on the way to either log.
            lines.retain(|line| !line.contains(" time "));
            lines.sort_unstable();
            lines
        });
        assert_eq!(ours, auditd, "{report}");
    }
    for kept in [
        "veil=config",
        "veil=argv",
        "veil=path name=\"d/none\"",
        "ENTRY_UID=0",
    ] {
        assert!(ours.contains(kept), "{kept}");
    }
    let ahead = fetch(&vm, &["--ahead"]);
    assert!(lines_with(&ahead, &["veil=call"]).len() > 300 && !ours.contains("veil=call"));

    // Debian calls user 1 daemon, but the guest may not.
    let named = |log| search(log, "-i -k session -c mkdir");
    assert!(named(&auditd).contains(" auid=daemon "));
    assert!(named(&ours).contains(" auid=1 ") && !named(&ours).contains("daemon"));

    let events = events(&vm);
    let script = json!(["./script", "one", "two three"]);
    let exec = events.iter().find(|event| event["argv"] == script).unwrap();
    assert_eq!(exec["keys"], json!(["second", "session"]));
    assert_eq!(exec["entry"]["comm"], "sh");
}

/// Adds a record to the log, as a kernel that has fallen can.
fn forge(hostile: &Hostile<'_>, kind: u16, text: &str) {
    let text = format!("{text:0$}", text.len().next_multiple_of(8));
    let (size, flags, reserved) = (text.len() as u32, 0, 0);
    #[rustfmt::skip]
    let entry = LogEntry { size, kind, flags, reserved };
    let request = [
        LogAppend::default().as_bytes(),
        entry.as_bytes(),
        text.as_bytes(),
    ]
    .concat();
    let mut words = hostile
        .symbols(["veil_call_begin", "veil_call_end"])
        .to_vec();
    words.extend([SERVICE_LOG, LOG_APPEND].map(u64::from));
    words.extend(
        request
            .chunks(8)
            .map(|it| u64::read_from_bytes(it).unwrap()),
    );
    assert_eq!(hostile.ask("service", &words)[0], 0);
}

#[test]
fn ausearch_finds_a_call_that_has_no_result_or_a_forged_one() {
    let vm = Turn::take();
    let hostile = Hostile::load(&vm);
    let script = "rm -f /tmp/fifo && mkfifo /tmp/fifo && cp /bin/busybox /tmp/cat
        auditctl -a always,exit -F arch=b64 -S openat -F exe=/tmp/cat -k blocked
        /tmp/cat /tmp/fifo >/dev/null 2>&1 &";
    vm.sh(script).success();
    let fetch = || fetch(&vm, &["--node", "web"]);
    wait_until("the call was in the log", || {
        fetch().contains("name=\"/tmp/fifo\"")
    });
    let find = |log: &str| {
        let options = "-k blocked -sc openat -x /tmp/cat -c cat -f /tmp/fifo -n web --raw";
        let found = search(log, options);
        assert_eq!(found.lines().count(), 2, "{found}");
        assert!(found.contains(" veil=no-result "));
        found
    };
    let log = fetch();
    let entry = find(&log);
    for outcome in ["--success", "--failed"] {
        let report = audit_tool("aureport", &entry, ["--summary", outcome]);
        assert!(report.contains("Number of events: 0"), "{report}");
    }
    assert!(audit_tool("aureport", &entry, ["--summary"]).contains("Number of events: 1"));

    let (time, _) = value(&entry, "msg").unwrap().split_once(':').unwrap();
    let stamp = format!("{time}:{}):", value(&entry, "serial").unwrap());
    let result =
        "arch=c000003e syscall=39 success=yes exit=0 a0=0 a1=0 comm=\"x\" exe=\"/x\" key=\"x\"";
    forge(&hostile, 1300, &format!("{stamp} {result}"));
    forge(&hostile, 1327, &format!("{stamp} proctitle=\"x\""));
    let log = fetch();
    assert!(find(&log).contains(" contradicted=yes"));
    assert!(search(&log, "-sc getpid --raw").contains(&stamp));
    vm.sh("auditctl -D; : >/tmp/fifo; while pidof cat; do sleep 0.1; done")
        .success();
}

#[test]
fn a_programs_message_is_decoded_as_ausearch_decodes_it() {
    const USER_CMD: u16 = 1123;
    let vm = Turn::take();
    let message = br#"cwd="/a b" cmd=6C73202D6C terminal=4142 res=success"#;
    let script = format!("{AUDITED} message {USER_CMD} 1");
    vm.sh_with_input(&script, message).success();
    let decoded = search(&fetch(&vm, &[]), "-i -m USER_CMD");
    assert!(decoded.contains("cwd=/a b cmd=ls -l terminal=4142 res=success"));
    let events = events(&vm);
    let mut records = events.iter().map(|event| &event["records"][0]);
    let record = records.find(|it| it["type"] == "USER_CMD").unwrap();
    let expected = json!({ "cwd": "/a b", "cmd": "ls -l", "terminal": "4142", "res": "success" });
    assert_eq!(record["message"], expected);
}

#[test]
fn an_exec_inside_an_enclave_is_recorded_by_its_path_alone() {
    let vm = Turn::take();
    // The first runs in a fork, the second fails, and the third replaces the shell.
    let commands = "/bin/echo private; /bin/none; cd /tmp; exec ./true private";
    let policy = "version = 1\nprofile = \"confined\"\n[confine]\nread = [\"/tmp/true\"]\n";
    fs::write(vm.project().share().join("true.toml"), policy).unwrap();
    vm.sh(&format!(
        "cp /bin/busybox /tmp/true && {AUDIT_EXECVE} -k commands"
    ))
    .success();
    for options in ["", "--manifest /mnt/share/true.toml"] {
        let script = format!("veil run {options} sh");
        let outcome = vm.sh_with_input(&script, commands.as_bytes());
        assert_eq!(outcome.success(), "private\n");
    }
    let log = fetch(&vm, &[]);
    assert!(!log.contains("private") && !log.contains(&hex::encode_upper("private")));
    for program in ["/bin/echo", "/tmp/true"] {
        let found = search(
            &log,
            &format!("-k commands -sc execve -w -x {program} --raw"),
        );
        assert_eq!(
            lines_with(&found, &["type=SYSCALL", "claim=enclave"]).len(),
            2
        );
    }
    let events = events(&vm);
    let is_claim = |event: &&Value| fields(event, "VEIL_CALL").any(|it| it["claim"] == "enclave");
    let paths = events
        .iter()
        .filter(is_claim)
        .flat_map(|it| fields(it, "VEIL_PATH"));
    let paths: Vec<_> = paths.map(|path| &path["name"]).collect();
    assert_eq!(paths, ["/bin/echo", "/tmp/true"].repeat(2));
}
