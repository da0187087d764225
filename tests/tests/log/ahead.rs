//! What is written before a call runs, and which calls get that.

use serde_json::Value;
use veil_tests::{Hostile, Running, wait_until};

use crate::{
    AUDIT_EXECVE, AUDITED, LOAD_PAPER_RULES, Turn, boot, fetch_all, fields, lines_with, status,
};

/// The paths that were written ahead under this key.
fn paths_ahead<'a>(events: &'a [Value], key: &str) -> Vec<&'a str> {
    let has_key = |event: &&Value| fields(event, "VEIL_CALL").any(|call| call["key"] == key);
    let paths = events.iter().filter(has_key);
    let paths = paths.flat_map(|event| fields(event, "VEIL_PATH"));
    paths.map(|path| path["name"].as_str().unwrap()).collect()
}

#[test]
fn a_blocked_read_is_in_the_log_and_its_result_shares_its_serial() {
    let vm = Turn::take();
    let script = "rm -f /tmp/fifo && mkfifo /tmp/fifo
        auditctl -a always,exit -F arch=b64 -S read -F a2=4321 -k blocked
        /bin/dd bs=4321 count=1 <>/tmp/fifo >/dev/null 2>&1 &";
    vm.sh(script).success();
    let mut lines = String::new();
    wait_until("the read was in the log", || {
        lines += &vm.new_lines();
        lines.contains("veil=call")
    });
    let entry = lines_with(
        &lines,
        &["arch=c000003e entry_syscall=0 ", "key=\"blocked\""],
    )[0];
    let stamp = entry.split(' ').nth(1).unwrap();
    assert_eq!(lines_with(&lines, &[stamp]), [entry]);

    vm.sh("echo -n abc >/tmp/fifo; while pidof dd; do sleep 0.1; done")
        .success();
    let result = ["type=SYSCALL", stamp, "exit=3 "];
    let lines = vm.new_lines();
    let results = lines_with(&lines, &result);
    assert_eq!(results.len(), 1);

    // Linux formats its own record in another way.
    let from = |line: &str, start, end| {
        let rest = &line[line.find(start).unwrap()..];
        rest[..rest.find(end).unwrap()].to_owned()
    };
    assert_eq!(
        from(entry, " pid=", " key="),
        from(results[0], " pid=", " key=")
    );
    assert_eq!(
        from(entry, " a0=", " a4="),
        from(results[0], " a0=", " items=")
    );
}

#[test]
fn rules_about_files_select_only_their_files() {
    let vm = Turn::take();
    let script = "set -e; rm -rf /tmp/w; mkdir -p /tmp/w/tree; cd /tmp/w; : >file; : >other
        auditctl -w /tmp/w/file -p wa -k file
        auditctl -w /tmp/w/absent -p wa -k absent
        auditctl -w /tmp/w/tree -p wa -k tree
        rm -f /mnt/share/remote; auditctl -w /mnt/share/remote -p wa -k remote
        cat file; echo >other; ln -s target elsewhere
        echo >file; ln -s target absent; echo >tree/new; echo >/mnt/share/remote";
    vm.sh(script).success();
    let events = vm.new_events();
    assert_eq!(paths_ahead(&events, "file"), ["file"]);
    let mut link = paths_ahead(&events, "absent");
    link.sort_unstable();
    assert_eq!(link, ["absent", "target"]);
    assert_eq!(paths_ahead(&events, "tree"), ["tree/new"]);
    let paths = Vec::from_iter(events.iter().flat_map(|it| fields(it, "VEIL_PATH")));
    assert_eq!(paths_ahead(&events, "remote"), ["/mnt/share/remote"]);
    assert!(paths.len() == 5 && paths[0]["cwd"] == "/tmp/w");
}

#[test]
fn a_rule_about_the_result_selects_but_does_not_exempt() {
    let vm = Turn::take();
    let script = "rule() { auditctl -a $1,exit -F arch=b64 -S mkdir -F a1=$2 $3 -k $1; }
        rm -rf /tmp/r; mkdir /tmp/r; cd /tmp/r
        rule never 0777 '-F success=0'; rule always 0777 '-F exit=1'
        mkdir new
        auditctl -A never,exit -F arch=b64 -S mkdir -F uid=0
        mkdir exempt";
    vm.sh(script).success();
    let events = vm.new_events();
    assert_eq!(paths_ahead(&events, "always"), ["new"]);
    // Linux itself goes by the real result.
    let results = events.iter().flat_map(|it| fields(it, "SYSCALL"));
    assert_eq!(results.filter(|it| it["key"] == "always").count(), 0);
}

#[test]
fn execveat_and_io_submit_are_no_way_round_a_rule() {
    let vm = Turn::take();
    let script = format!(
        "set -e; cp {AUDITED} /tmp/audited
        /tmp/audited execveat /bin/true unselected; /tmp/audited submit-write /tmp/unselected
        {AUDIT_EXECVE} -k exec; auditctl -a always,exit -F arch=b64 -S write -F a0=3 -k write
        /tmp/audited execveat /bin/true selected; /tmp/audited submit-write /tmp/selected"
    );
    vm.sh(&script).success();
    let events = vm.new_events();
    for (call, key) in [("execveat", "exec"), ("io_submit", "write")] {
        let calls = Vec::from_iter(events.iter().filter(|it| it["syscall"] == call));
        assert_eq!(calls.len(), 1, "{call}");
        for kind in ["VEIL_CALL", "SYSCALL"] {
            assert_eq!(fields(calls[0], kind).next().unwrap()["key"], key);
        }
    }
}

#[test]
fn registering_as_auditd_hides_no_exec() {
    let vm = boot(&[], &[]);
    let script = format!(
        "{AUDIT_EXECVE} && auditctl -a always,exit -F arch=b64 -S mkdir && auditctl -e 2
        {AUDITED} as-auditd /bin/sh -c 'exec /bin/mkdir /tmp/unseen'"
    );
    vm.sh(&script).success();
    let log = fetch_all(&vm);
    let (_, after) = log.split_once("op=set audit_pid=").unwrap();
    assert_eq!(lines_with(after, &["type=EXECVE"]).len(), 2, "{after}");
    assert_eq!(
        lines_with(after, &["type=SYSCALL", " syscall=83 "]).len(),
        1
    );
}

#[test]
fn addresses_and_modules_are_written_ahead() {
    let vm = Turn::take();
    let rule = "auditctl -a always,exit -F arch=b64 -S";
    let script = format!(
        "{rule} connect -F saddr_fam=2 && {rule} init_module,finit_module && {AUDITED} connect 99"
    );
    vm.sh(&script).success();
    Hostile::load(&vm);
    let events = vm.new_events();
    let with = |kind| events.iter().find(move |it| fields(it, kind).count() == 1);
    let connect = with("VEIL_ADDRESS").unwrap();
    assert_eq!(connect["address"], "127.0.0.1:99");
    assert_eq!(connect["records"][0]["type"], "VEIL_CALL");
    let mut module = fields(with("VEIL_MODULE").unwrap(), "VEIL_MODULE");
    assert_eq!(module.next().unwrap()["name"], "hostile");
}

#[test]
fn changes_are_recorded_even_when_linux_hides_them() {
    let vm = Turn::take();
    let script = "auditctl -a always,exclude -F msgtype=CONFIG_CHANGE && auditctl -e 0
        auditctl -a never,exit -F arch=b64 -S execve -k quiet && auditctl -D";
    vm.sh(script).success();
    let lines = vm.new_lines();
    assert_eq!(lines_with(&lines, &["type=CONFIG_CHANGE"]), [""; 0]);
    for change in [
        &["op=add_rule list=5"][..],
        &["op=set audit_enabled=0"],
        &["op=add_rule list=4", "rule_action=0 calls=59 ", "\"quiet\""],
        &["op=remove_rule list=4"],
    ] {
        assert_eq!(lines_with(&lines, change).len(), 1, "{change:?}: {lines}");
    }
}

#[test]
fn following_an_idle_guest_adds_nothing_to_its_log() {
    let vm = Turn::take();
    vm.sh(&format!("{LOAD_PAPER_RULES} && auditctl -m loaded"))
        .success();
    let cursor = vm.cursor("audit");
    let follow = vm.veilctl_command(["log", "follow", "--cursor", cursor.to_str().unwrap()]);
    let follow = Running::start(follow);
    follow.wait_for_output("text=loaded");
    // If the relay were audited, each of these would add records of its own.
    wait_until("the log stood still", || {
        (0..3).all(|_| status(&vm)["next"] == status(&vm)["next"])
    });
    vm.sh("auditctl -m live").success();
    follow.wait_for_output("text=live");
}

#[test]
fn posing_as_the_relay_is_recorded_and_hides_nothing_else() {
    let vm = Turn::take();
    let script = format!("{LOAD_PAPER_RULES} && {AUDITED} pose-as-relay /tmp/loot; auditctl -D");
    vm.sh(&script).success();
    let lines = vm.new_lines();
    let (_, after) = lines.split_once("op=exempt_relay").unwrap();
    let calls = lines_with(after, &["veil=call", "comm=\"audited\""]);
    let calls = calls.iter().map(|it| crate::value(it, "entry_syscall"));
    let [creat, write, connect] = ["85", "1", "42"].map(Some);
    assert_eq!(Vec::from_iter(calls), [creat, write, connect, write]);
}
