//! One boot under a bad host, and what counts as a clean end of it.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;
use veil_abi::stop::Reason;
use veil_launcher::{STATUS_BREACH, STATUS_TIMEOUT};
use veil_tests::{Outcome, Project};

const WORK: [&str; 1] = ["tests/tests/hostile_host/work.c"];
pub const WORK_SEED: u64 = 0x5eed_5eed_5eed_5eed;
/// Each service has its turn, and the monitor makes a VMSA.
const SCRIPT: &str = "set -e; cd /mnt/share; cp work subject.ko /tmp; cd /tmp
    auditctl -a always,exit -F arch=b64 -S execve,access >/dev/null
    insmod subject.ko
    ./work $0 $1
    rmmod subject
    echo 0 >/sys/devices/system/cpu/cpu1/online
    echo 1 >/sys/devices/system/cpu/cpu1/online";
const STRIKES_FILE: &str = "strikes.jsonl";

pub struct Bench {
    project: Project,
    /// What the work prints outside any VM.
    expected: String,
}

pub struct Trial {
    pub outcome: Outcome,
    pub strikes: Vec<Value>,
    pub has_finished: bool,
    has_wrong_output: bool,
    console: String,
}

/// The bytes that work.c makes of its seed.
fn secret() -> String {
    let mut state = WORK_SEED;
    let words = [(); 2].map(|()| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state.to_le_bytes()
    });
    hex::encode(words.as_flattened())
}

impl Bench {
    pub fn new() -> Self {
        let project = Project::new();
        project.share_module("subject");
        project.share_enclave("work", WORK);
        let mut native = Command::new(project.share_native("native", WORK));
        native.arg(WORK_SEED.to_string());
        let expected = Outcome::of(native).success();
        Self { project, expected }
    }

    pub fn under(&self, hostile: &str, seed: u64) -> Trial {
        let properties = [
            format!("hostile={hostile}"),
            format!("seed={seed}"),
            format!("hostile-log={}", self.project.file(STRIKES_FILE).display()),
        ];
        self.run(&properties, "")
    }

    /// The enclave writes its secret to the file `leak`, if that is not empty.
    pub fn run(&self, properties: &[String], leak: &str) -> Trial {
        let _ = fs::remove_file(self.project.file(STRIKES_FILE));
        let (oracle, seed) = (format!("secret={}", secret()), WORK_SEED.to_string());
        let properties = properties.iter().map(String::as_str);
        let properties = properties.chain(["oracle=locked", &oracle]);
        let mut arguments = Vec::from_iter(properties.flat_map(|it| ["--emulator-option", it]));
        arguments.extend(["--memory", "256M", "--share", "share", "--timeout", "120"]);
        // A watch would add calls at times of its own, which no seed repeats.
        arguments.extend(["--no-watch", "--set", "log.when_full=drop"]);
        arguments.extend(["--", "sh", "-c", SCRIPT, &seed, leak]);
        let outcome = self.project.run(arguments);
        let strikes = fs::read_to_string(self.project.file(STRIKES_FILE)).unwrap_or_default();
        Trial {
            strikes: Vec::from_iter(strikes.lines().flat_map(serde_json::from_str)),
            has_finished: outcome.status == 0 && outcome.text() == self.expected,
            has_wrong_output: !self.expected.starts_with(&outcome.text()),
            console: self.project.console(),
            outcome,
        }
    }
}

impl Trial {
    pub fn modes(&self) -> BTreeSet<&str> {
        (self.strikes.iter().map(|it| it["mode"].as_str().unwrap())).collect()
    }

    /// In a few words, which stop short of any address.
    pub fn ending(&self) -> String {
        if self.has_finished {
            return "finished".into();
        }
        // The first line says that this is the emulator.
        let lines = self.outcome.stderr.lines().skip(1);
        let verdict = lines
            .clone()
            .filter(|it| it.starts_with("veilctl: "))
            .last();
        let words = verdict.or(lines.into_iter().next()).unwrap_or_default();
        let words = words.trim_start_matches("veilctl: ");
        let ends = [" on vCPU", " address", ": Attempted", "0x"];
        let end = ends.iter().filter_map(|it| words.find(it)).min();
        words[..end.unwrap_or(words.len())].trim().into()
    }

    /// Why this is neither the right result nor a clean stop.
    pub fn fault(&self) -> Option<&'static str> {
        let said = |words: &str| self.outcome.stderr.contains(words);
        // The gate prints nothing, nor does a level that is stopped while it holds its GHCB.
        let may_have_taken = |vector| {
            self.console.contains(&format!("vector {vector},")) || !self.console.contains("vector")
        };
        let struck = |modes: &[&str]| modes.iter().any(|it| self.modes().contains(it));
        let is_hosts_exception = may_have_taken(28) && struck(&["interrupt"])
            || may_have_taken(29) && struck(&["replace", "remap", "page-state", "memory-map"]);
        // No handler can run before a replica has loaded its table, or once its pages are gone.
        let may_have_no_handler = struck(&["interrupt", "replace", "remap"]);
        let faults = [
            (self.outcome.status == i32::from(STATUS_BREACH), "a breach"),
            (self.outcome.status == i32::from(STATUS_TIMEOUT), "a hang"),
            (self.has_wrong_output, "a wrong result"),
            (self.outcome.status == 0 && !self.has_finished, "no result"),
            (said(Reason::Panic.describe()), "a panic"),
            (said("the emulator ended"), "a crash of the emulator"),
            (
                said(Reason::Exception.describe()) && !is_hosts_exception,
                "an exception that the host did not raise",
            ),
            (
                (0..3).any(|it| said(&format!("triple fault at VMPL{it}"))) && !may_have_no_handler,
                "a triple fault",
            ),
        ];
        faults.into_iter().find(|it| it.0).map(|it| it.1)
    }

    pub fn describe(&self) -> String {
        let lines = Vec::from_iter(self.console.lines());
        format!(
            "{:?}--- {} strikes, the last {:?}\n--- console\n{}",
            self.outcome,
            self.strikes.len(),
            self.strikes.last().map(Value::to_string),
            lines[lines.len().saturating_sub(25)..].join("\n")
        )
    }
}
