//! The audit log on a Debian root disk, under the STIG rules that Debian ships.

use std::fs;
use std::process::Command;

use veil_tests::{Outcome, Project, Running, Vm, checkout, wait_until};

use crate::disk::DISK;
use crate::{ENDED_FIRST, fixture};

const ROOT: &str = "guest.command_line=root=/dev/vda rw";
/// Gives auditd the same rules, and makes a user who can log in over ssh.
const SET_UP: &str = r#"set -e
    cp /mnt/share/*.rules /etc/audit/rules.d/ && { augenrules --load >/dev/null 2>&1 || true; }
    useradd -m -u 1000 -p '*' user && ssh-keygen -q -N '' -f /root/key
    install -D -o user -m 600 /root/key.pub /home/user/.ssh/authorized_keys
    systemctl start ssh"#;
const SSH: &str = "ssh -q -o StrictHostKeyChecking=no -i /root/key user@127.0.0.1";

fn debians_rules(name: &str) -> String {
    fs::read_to_string(checkout().join("target/veil-test/audit-rules").join(name)).unwrap()
}

fn boot(project: Project, rules: &str) -> Vm {
    let project = project.with_rules(rules);
    fs::copy(fixture(DISK), project.file(DISK)).unwrap();
    // Some of the watched paths are not on Debian, and the first file has auditctl go on.
    for name in ["12-cont-fail.rules", "30-stig.rules"] {
        fs::write(project.share().join(name), debians_rules(name)).unwrap();
    }
    let vm = Vm::boot_watched(project, ["--disk", DISK, "--set", ROOT]);
    vm.sh(SET_UP).success();
    vm
}

pub fn an_intruder_hides_nothing_behind_a_flood() {
    let project = Project::new();
    let defaults = fs::read_to_string(project.file("audit.rules")).unwrap();
    let vm = boot(project, &(defaults + &debians_rules("30-stig.rules")));
    let config = format!(
        "version = 1\narchives = 'archives'\nmetrics = false\n[vm.server]\nproject = '.'\n\
         connect = '127.0.0.1:{}'\ntrust_emulator = true\nallow_unverified_root = true\n\
         set = ['{ROOT}']",
        vm.port()
    );
    fs::write(vm.project().file("watch.toml"), config).unwrap();
    let _watch = Running::start(vm.project().veilctl_command(["watch", "watch.toml"]));
    let wait_for_alarm = |words: &[&str]| {
        wait_until(&format!("an alarm had said {words:?}"), || {
            let alarms = fs::read_to_string(vm.project().file("archives/alarms.jsonl"));
            let has_all = |line: &str| words.iter().all(|word| line.contains(word));
            alarms.unwrap_or_default().lines().any(has_all)
        });
    };

    let flood = "while :; do true </etc/shadow; done 2>/dev/null";
    vm.sh(&format!("{SSH} 'touch /tmp/began; {flood}' &"))
        .success();
    vm.sh("until [ -e /tmp/began ]; do sleep 1; done").success();
    wait_until("watch had archived", || {
        vm.project().file("archives/server").exists()
    });
    vm.sh("systemctl stop auditd veil-relay.socket veil-relay.service && auditctl -D")
        .success();
    wait_until("the flood had used its share up", || {
        vm.console().contains("no more room for uid 1000")
    });
    wait_for_alarm(&["silence"]);
    vm.start("for it in $(seq 50); do /bin/true deed-$it; done; reboot -f");
    vm.wait().ends_with(ENDED_FIRST, "rebooted");
    wait_for_alarm(&["unclean-end", "forced-reboot"]);
    wait_for_alarm(&["rules", "auditctl"]);

    let offline = |command| {
        let arguments = [
            "log",
            command,
            "archives/server",
            "--trust-emulator",
            "--set",
            ROOT,
        ];
        vm.project().veilctl(arguments).success()
    };
    assert!(offline("verify").contains("lost       nothing"));
    let log = offline("show");
    let deeds = log.lines().filter(|it| it.starts_with("type=EXECVE"));
    let deeds = deeds.filter_map(|it| it.split_once(" a1=\"deed-")?.1.strip_suffix('"'));
    assert!(deeds.eq((1..=50).map(|it| it.to_string())));
    // This watch's path exists only on the disk, so it has followed the switch.
    assert!(log.contains("key=\"identity\"") && log.contains("name=\"/etc/shadow\""));
}

/// What aureport counts between the two marks of a log, and the bytes there.
fn summary(vm: &Vm, log: &str) -> (Vec<String>, usize) {
    let lines = log.split_inclusive('\n');
    let lines = lines.skip_while(|it| !it.contains("text=first-mark"));
    let part = String::from_iter(lines.take_while(|it| !it.contains("text=last-mark")));
    let file = vm.project().file("part.log");
    fs::write(&file, &part).unwrap();
    let mut aureport = Command::new(checkout().join("target/veil-test/bin/aureport"));
    aureport.arg("-if").arg(file);
    let report = Outcome::of(aureport).success();
    let counts = report.lines().filter(|it| it.starts_with("Number of"));
    (counts.map(String::from).collect(), part.len())
}

pub fn a_login_and_a_tar_count_as_in_auditds_log() {
    let vm = boot(Project::new(), &debians_rules("30-stig.rules"));
    let used = || {
        let status = vm.veilctl(["log", "status", "--json"]).success();
        let status: serde_json::Value = serde_json::from_str(&status).unwrap();
        status["used"].as_u64().unwrap() as usize
    };
    let before = used();
    let script = format!(
        "set -e; auditctl -m first-mark
        {SSH} -tt 'tar -cf /tmp/doc.tar /usr/share/doc && chmod 600 /tmp/doc.tar && ! cat /etc/shadow'
        while grep -qsx 1000 /proc/[0-9]*/loginuid; do sleep 0.2; done
        auditctl -m last-mark
        until grep -q last-mark /var/log/audit/audit.log; do sleep 0.2; done
        cat /var/log/audit/audit.log"
    );
    let auditd = vm.sh(&script).success();
    let stored = used() - before;

    let (theirs, bytes) = summary(&vm, &auditd);
    let (ours, _) = summary(&vm, &vm.veilctl(["log", "fetch"]).success());
    println!("{theirs:#?}\nauditd's file: {bytes} bytes; the store: {stored}");
    assert!(theirs.len() > 10 && auditd.contains("key=\"access\""));
    assert_eq!(ours, theirs);
    assert!(stored <= 2 * bytes);
}
