//! How the kernel judges the measured rules, apart from root's.

use std::fs;

use serde_json::Value;
use veil_tests::{Vm, checkout, full};

use crate::{AUDITED, boot_with_rules, fetch_all, fields, lines_with, parse_events, status};

fn events(vm: &Vm) -> Vec<Value> {
    let fetch = ["log", "fetch", "--ahead", "--format", "jsonl"];
    parse_events(&vm.veilctl(fetch).success())
}

/// The first path of each call that was written ahead with this key, and then had a result.
fn paths<'a>(events: &'a [Value], key: &str) -> Vec<&'a str> {
    let has_key = |event, kind| fields(event, kind).any(|record| record["key"] == key);
    let selected = events.iter().filter(|it| has_key(it, "VEIL_CALL"));
    let paths = selected.map(|event| {
        assert!(has_key(event, "SYSCALL"), "{event}");
        fields(event, "VEIL_PATH").next().unwrap()["name"].as_str()
    });
    paths.map(Option::unwrap).collect()
}

#[test]
fn they_hold_from_the_first_process_whatever_root_sets() {
    let rules = "-a never,exit -F arch=b64 -S mkdir -F exe=/tmp/mkdir
        -a always,exit -F arch=b64 -S mkdir,execve -k measured
        -a always,exclude -F msgtype=CWD";
    let vm = boot_with_rules(rules, &[], &[]);
    let ways = [
        ("deleted", "-D"),
        ("never", "-A never,exit -S all"),
        ("task", "-a never,task"),
        ("excluded", "-a always,exclude -F msgtype>=1000"),
        ("disabled", "-e 0"),
    ];
    let mut script = String::from(
        "set -e; auditd; cp /bin/busybox /tmp/mkdir; /tmp/mkdir /tmp/exempt
        rule() { auditctl -a always,exit -F arch=b64 -S mkdir,rmdir -k roots; }
        rule; mkdir /tmp/both; rmdir /tmp/both\n",
    );
    for (name, option) in ways {
        let option = option.replace('>', "\\>");
        script += &format!(
            "auditctl -D; rule; auditctl {option}
            sh -c 'mkdir /tmp/{name}; rmdir /tmp/{name}'; auditctl -m said-{name}\n"
        );
    }
    script += "auditctl -D; auditctl -e 1; auditctl -m auditd-end
        until grep -q auditd-end /var/log/audit/audit.log; do sleep 0.1; done
        cp /var/log/audit/audit.log /mnt/share/auditd.log";
    vm.sh(&script).success();

    let log = fetch_all(&vm);
    let auditd = fs::read_to_string(vm.project().share().join("auditd.log")).unwrap();
    let results = |log, path: &str| {
        let name = format!("name=\"/tmp/{path}\"");
        ["CREATE", "DELETE"].map(|kind| lines_with(log, &["type=PATH", &name, kind]).len())
    };
    assert_eq!(
        [results(&log, "both"), results(&auditd, "both")],
        [[1; 2]; 2]
    );
    for (name, _) in ways {
        assert_eq!(results(&log, name), [1, 0], "{name}");
        assert_eq!(results(&auditd, name), [0, 0], "{name}");
        assert!(log.contains(&format!("text=said-{name}")), "{name}");
    }
    assert!(!auditd.contains("said-disabled") && !auditd.contains("said-excluded"));
    assert_eq!(results(&log, "exempt"), [0, 0]);

    // Each reader has its own rule's key, and its own exclusions.
    let both_keys = format!("key={}", hex::encode_upper("measured\x01roots"));
    let both = lines_with(&log, &["type=SYSCALL", &both_keys])[0];
    assert!(auditd.contains("key=\"roots\"") && !auditd.contains("measured"));
    let directory = ["type=CWD", both.split(' ').nth(1).unwrap()];
    let counts = [&log, &auditd].map(|log| lines_with(log, &directory).len());
    assert_eq!(counts, [0, 1]);

    let first = lines_with(&log, &["veil=call"])[0];
    assert!(
        first.contains(" pid=1 ") || first.contains(" ppid=1 "),
        "{first}"
    );
}

#[test]
fn a_watch_waits_for_its_path_and_follows_it() {
    let rules = "-w /srv/deep/file -p w -k file\n-w /opt/tree -p w -k tree
        -w /link/program -p w -k linked";
    let vm = boot_with_rules(rules, &[], &[]);
    let script = "set -e; mkdir -p /srv/deep /opt/tree/mounted /tmp/deep; cd /srv/deep
        : >other; : >/tmp/deep/file; : >/opt/beside
        : >file; cat file; ln file /root/link; : >/root/link
        : >new; mv new file; : >/root/link; : >./file
        mv /srv/deep /srv/away; : >/srv/away/file
        mkdir /srv/deep /root/back; mount --bind /srv /root/back; mount -t tmpfs tmpfs /srv/deep
        : >/srv/deep/file; : >/root/back/deep/file; umount /srv/deep
        mkdir /opt/real; ln -s /opt/real /link; mv /opt/real /opt/old
        mkdir /opt/real; : >/opt/real/program
        : >/opt/tree/plain; mount -t tmpfs tmpfs /opt/tree/mounted; : >/opt/tree/mounted/below";
    vm.sh(script).success();
    let events = events(&vm);
    // A link and a rename name their new path first.
    let file = paths(&events, "file");
    let expected = [
        "file",
        "/root/link",
        "/root/link",
        "file",
        "./file",
        "/srv/away",
    ];
    let moved = ["/srv/away/file", "/srv/deep/file", "/root/back/deep/file"];
    assert_eq!(file, [&expected[..], &moved].concat());
    assert_eq!(paths(&events, "linked"), ["/opt/old", "/opt/real/program"]);
    let tree = paths(&events, "tree");
    assert!(tree.ends_with(&["/opt/tree/plain", "/opt/tree/mounted/below"]));
    assert!(
        tree.iter().all(|it| it.starts_with("/opt/tree")),
        "{tree:?}"
    );
}

#[test]
fn a_rule_on_failures_costs_nothing_for_successes() {
    let stig = checkout().join("target/veil-test/audit-rules/30-stig.rules");
    // With this delay, only a record that was handed over at once can be there.
    let batched = ["log.mode=batched", "log.batch_delay_ms=60000"];
    let vm = boot_with_rules(&fs::read_to_string(stig).unwrap(), &batched, &["--hold"]);
    let opens = if full() { 35_000 } else { 3500 };
    let script = format!(
        "cp {AUDITED} /tmp; : >/tmp/public; : >/tmp/private; chmod 600 /tmp/private
        /tmp/audited as 1000 /bin/true"
    );
    vm.sh(&script).success();
    let before = status(&vm)["next"].as_u64().unwrap();
    let open = |file, times| format!("/tmp/audited as 1000 /tmp/audited open /tmp/{file} {times}");
    vm.sh(&open("public", opens)).success();
    assert!(status(&vm)["next"].as_u64().unwrap() < before + 20);

    vm.sh(&open("private", 1)).ends_with(1, "Permission denied");
    // A rescue stops Linux before it can hand anything over.
    let log = vm.veilctl(["log", "fetch", "--ahead", "--rescue"]).stdout;
    let log = String::from_utf8_lossy(&log);
    let denials = lines_with(&log, &["key=\"access\""]);
    assert_eq!(denials.len(), 1, "{log}");
    assert!(denials[0].starts_with("type=SYSCALL") && denials[0].contains(" exit=-13 "));
}
