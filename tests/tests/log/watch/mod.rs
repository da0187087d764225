//! `veilctl watch`, with real VMs and a real syslog server.

mod rsyslog;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use veil_tests::{Outcome, Project, Running, Vm, checkout, free_port, full, wait_until};

use self::rsyslog::Rsyslog;
use crate::{AUDIT_EXECVE, AUDITED, USER_TTY, equip, fields, lines_with, parse_events};

/// Makes another image of the same project.
const UPGRADE: [&str; 2] = ["--set", "log.size=8M"];
const KILLS: usize = 20;

fn digest(project: &Project, options: &[&str]) -> String {
    project
        .veilctl([&["build"], options].concat())
        .success()
        .trim()
        .into()
}

/// One VM of the fleet, through its boots.
struct Member {
    name: String,
    port: String,
    boots: usize,
    run: Option<Running>,
}

impl Member {
    /// For each line of its input, the guest runs that many commands and a very long one.
    fn boot(&mut self, project: &Project, options: &[&str]) {
        self.shut_down();
        let script = format!(
            "{AUDIT_EXECVE}; long=$(seq 3000); while read -r mark count; do \
             for it in $(seq $count); do /bin/true mark $mark.$it; done; \
             /bin/true mark $mark.0 \"$long\"; echo \"done $mark.\"; done"
        );
        let console = format!("{}.console", self.name);
        let own = [
            "--no-watch",
            "--port",
            &self.port,
            "--console",
            &console,
            "--",
            "sh",
            "-c",
            &script,
        ];
        self.run = Some(project.start([options, &own].concat()));
        self.boots += 1;
    }

    fn shut_down(&mut self) {
        if let Some(run) = self.run.take() {
            run.wait().success();
        }
    }
}

fn names(events: &[Value]) -> BTreeSet<String> {
    let from_vms = events.iter().filter(|it| it["origin"] != "collector");
    from_vms
        .map(|it| format!("{} {} {}", it["node"], it["epoch"], it["sequence"]))
        .collect()
}

fn marks(events: &[Value]) -> BTreeSet<String> {
    let marked = events.iter().filter(|it| it["argv"][1] == "mark");
    marked
        .map(|it| it["argv"][2].as_str().unwrap().into())
        .collect()
}

fn alarms(events: &[Value]) -> BTreeSet<&str> {
    let alarms = events.iter().flat_map(|it| fields(it, "VEIL_ALARM"));
    alarms.map(|it| it["alarm"].as_str().unwrap()).collect()
}

fn whole_lines(project: &Project, file: &str) -> Vec<Value> {
    let text = fs::read_to_string(project.file(file)).unwrap_or_default();
    parse_events(&text[..text.rfind('\n').unwrap_or(0)])
}

#[test]
fn three_vms_reach_rsyslog_through_reboots_an_upgrade_an_outage_and_kills() {
    let project = Project::new();
    let mut rsyslog = Rsyslog::new(project.path());
    let digests = [digest(&project, &[]), digest(&project, &UPGRADE)];
    let mut fleet = [0, 1, 2].map(|number| Member {
        name: format!("vm{number}"),
        port: free_port().to_string(),
        boots: 0,
        run: None,
    });
    let mut config = format!(
        "version = 1\narchives = 'archives'\nrotate_size = '64K'\nmetrics = false\n\
         [sink.file]\nfile = 'events'\n[sink.tcp]\nsyslog = '127.0.0.1:{}'\n\
         [sink.tls]\nsyslog = '127.0.0.1:{1}'\n\
         tls = {{ ca = 'ca.pem', certificate = 'client.pem', key = 'client.key' }}\n\
         [sink.impostor]\nsyslog = '127.0.0.1:{1}'\n\
         tls = {{ ca = 'other.pem', certificate = 'client.pem', key = 'client.key' }}\n",
        rsyslog.tcp_port, rsyslog.tls_port
    );
    for Member { name, port, .. } in &fleet {
        config += &format!(
            "[vm.{name}]\nconnect = '127.0.0.1:{port}'\ndigests = {digests:?}\nkey = 'keys/owner.key'\n\
             trust_emulator = true\nsilence = 600\nboot_time = 600\n"
        );
    }
    fs::write(project.file("watch.toml"), config).unwrap();
    let start_watch = || Running::start(project.veilctl_command(["watch", "watch.toml"]));

    rsyslog.start();
    let mut watch = start_watch();
    fleet.iter_mut().for_each(|vm| vm.boot(&project, &[]));
    let (count, mut made) = (if full() { 40 } else { 2 }, BTreeSet::new());
    for round in 0..KILLS {
        // The short run has one round of commands for every four kills.
        let busy = if full() || round % 4 == 0 {
            &fleet[..]
        } else {
            &[]
        };
        for vm in busy {
            let mark = format!("{}.{round}", vm.name);
            vm.run
                .as_ref()
                .unwrap()
                .send(format!("{mark} {count}\n").as_bytes())
                .unwrap();
            made.extend((0..=count).map(|it| format!("{mark}.{it}")));
        }
        for vm in busy {
            vm.run
                .as_ref()
                .unwrap()
                .wait_for_output(&format!("done {}.{round}.", vm.name));
        }
        let working = || lines_with(&watch.stderr(), &["archiving epoch"]).len() > round % 2;
        watch.wait_until("it was at work", working);
        drop(watch);
        watch = start_watch();
        match round {
            // What it has not read by its death is in flight.
            3 => rsyslog.process().signal(Signal::STOP),
            5 => rsyslog.kill(),
            8 => {
                let is_told = || watch.stderr().contains("the sink tcp is down");
                watch.wait_until("the alarm was raised", is_told);
                rsyslog.start();
            }
            9 => fleet[0].boot(&project, &UPGRADE),
            12 | 14 | 16 if full() => fleet[round % 3].boot(&project, &UPGRADE),
            6 if full() => fleet.iter_mut().for_each(|vm| vm.boot(&project, &[])),
            _ => {}
        }
    }

    let mut archived = Vec::new();
    for vm in &mut fleet {
        vm.shut_down();
        let folder = format!("archives/{}", vm.name);
        let offline = [
            &folder,
            "--trust-emulator",
            "--digest",
            &digests[0],
            "--digest",
            &digests[1],
        ];
        let report = project
            .veilctl([&["log", "verify", "--json"], &offline[..]].concat())
            .success();
        let report: Value = serde_json::from_str(&report).unwrap();
        let boots = report["boots"].as_array().unwrap();
        assert!(
            boots.len() == vm.boots && report["files"].as_u64().unwrap() > vm.boots as u64,
            "{report}"
        );
        assert!(
            boots
                .iter()
                .all(|it| it["first"] == 0 && it["end"] == "power-off"),
            "{report}"
        );
        let show = ["log", "show", "--format", "jsonl", "--node", &vm.name];
        archived.extend(parse_events(
            &project.veilctl([&show, &offline[..]].concat()).success(),
        ));
    }
    assert_eq!(marks(&archived), made);
    println!("{} events, of which {} marks", archived.len(), made.len());
    for sink in ["file", "tcp", "tls"] {
        let mut events = Vec::new();
        watch.wait_until(&format!("the sink {sink} had every event"), || {
            events = if sink == "file" {
                whole_lines(&project, "events")
            } else {
                rsyslog.events(sink)
            };
            names(&events).is_superset(&names(&archived)) && marks(&events) == made
        });
        println!("{sink}: {} with repeats", events.len());
        assert_eq!(alarms(&events), ["sink"].into());
    }
    let place = |sink: &str| {
        let cursor = fs::read(project.file(format!("archives/.cursors/{sink}.json")));
        serde_json::from_slice::<Value>(&cursor.unwrap_or_default()).ok()
    };
    let is_settled = || place("tcp") == place("file") && place("tls") == place("file");
    watch.wait_until("rsyslog was known to have stored all", is_settled);
    let refused = || {
        !lines_with(
            &watch.stderr(),
            &["the sink impostor is down", "certificate"],
        )
        .is_empty()
    };
    watch.wait_until("a server of another authority was refused", refused);
}

/// `watch` gets a small file system of its own, whose files the test reaches through /proc.
#[test]
fn a_full_disk_raises_the_alarm_and_nothing_is_trimmed() {
    let vm = Vm::boot(["--no-watch"]);
    equip(&vm);
    let project = vm.project();
    let config = format!(
        "version = 1\narchives = 'disk/archives'\nmetrics = false\n[sink.file]\nfile = 'events'\n\
         [vm.one]\nconnect = '127.0.0.1:{}'\nproject = '.'\ntrust_emulator = true\nsilence = 600\n",
        vm.port()
    );
    fs::write(project.file("watch.toml"), config).unwrap();
    let mut command = Command::new("unshare");
    let script =
        "mkdir disk && mount -t tmpfs -o size=2m none disk && exec \"$0\" watch watch.toml";
    command.args(["--map-root-user", "--mount", "sh", "-c", script]);
    command
        .arg(project.veilctl_command([""; 0]).get_program())
        .current_dir(project.path());
    let watch = Running::start(command);
    watch.wait_until("it was at work", || {
        watch.stderr().contains("archiving epoch")
    });

    let disk = format!("/proc/{}/cwd/disk", watch.id());
    assert!(fs::write(format!("{disk}/filler"), vec![0; 2 << 20]).is_err());
    vm.sh_with_input(&format!("{AUDITED} message {USER_TTY} 10"), &[b' '; 16_000])
        .success();
    let is_told = || alarms(&whole_lines(project, "events")).contains("disk-full");
    watch.wait_until("the sink had the alarm", is_told);
    watch.wait_until("it had tried", || {
        watch.stderr().contains("ALARM: one: disk-full")
    });
    let stored = || lines_with(&vm.veilctl(["log", "fetch"]).success(), &["type=USER_TTY"]).len();
    assert_eq!(stored(), 10);

    fs::remove_file(format!("{disk}/filler")).unwrap();
    wait_until("it had trimmed", || stored() == 0);
    let log = vm.veilctl(["log", "show", &format!("{disk}/archives/one")]);
    assert_eq!(
        (
            lines_with(&log.success(), &["type=USER_TTY"]).len(),
            &*log.stderr
        ),
        (10, "")
    );
}

fn check(project: &Project, config: impl AsRef<[u8]>) -> Outcome {
    fs::write(project.file("watch.toml"), config).unwrap();
    project.veilctl(["watch", "--check", "watch.toml"])
}

#[test]
fn the_example_config_is_read_however_it_is_saved_and_each_mistake_is_named() {
    let project = Project::new();
    fs::copy(project.file("keys/owner.key"), project.file("web.key")).unwrap();
    let good = fs::read_to_string(checkout().join("packaging/watch.toml")).unwrap();
    let digests = check(&project, &good).success();
    assert_eq!(digests, format!("web {}\n", "0".repeat(96)));
    let from_windows = format!("\u{feff}{}", good.trim_end().replace('\n', "\r\n"));
    assert_eq!(check(&project, from_windows).success(), digests);
    let wide = Vec::from_iter(
        format!("\u{feff}{good}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    assert!(check(&project, wide).failure().contains("UTF-"));

    for (old, new, words) in [
        ("version = 1", "version = 2\nother = 1", "reads version 1"),
        (
            "connect =",
            "conect =",
            "watch.toml:6:1: unknown field `conect`",
        ),
        (":7411", "", "watch.toml:6:11: expected HOST:PORT"),
        ("[vm.web]", "[vm.'../web']", "only ASCII letters"),
        ("web.key", "lost.key", "lost.key: No such file"),
        ("key = \"web.key\"", "", "[vm.web]: give `project`, or both"),
        (
            "[sink.local]",
            "[vm.db]\nconnect = '127.0.0.1:7411'\n[sink.local]",
            "the same address",
        ),
        (
            "# syslog",
            "syslog",
            "[sink.local]: give either `file` or `syslog`",
        ),
        (
            "# [sink.siem]",
            "[sink.a]\nsyslog = 'a:1'\ntls = { ca = 'web.key' }",
            "no certificate in PEM",
        ),
    ] {
        let complaint = check(&project, good.replace(old, new)).failure();
        assert!(complaint.contains(words), "{complaint}");
    }
}
