//! All of Linux's vCPUs make audited calls as fast as they can, under each mode and policy.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use veil_tests::{Project, Running, Vm, full, wait_until};

use crate::{AUDITED, LOAD_PAPER_RULES, boot, status, value};

/// The polling vCPU is a third.
const WORKERS: usize = 2;
/// A little more than one of the flood's events takes in the store.
const EVENT_SIZE: usize = 1100;

fn events() -> usize {
    if full() { 1_000_000 } else { 4000 }
}

fn flood(events: usize, target: &str) -> String {
    let calls = events / WORKERS;
    format!("{AUDITED} flood {WORKERS} {calls} {target}")
}

fn boot_flooded(mode: &str, when_full: &str, size: usize, options: &[&str]) -> Vm {
    let cpus = (WORKERS + usize::from(mode == "polled")).to_string();
    let memory = format!("{}M", 512 + (size >> 20));
    let settings = [
        &format!("log.mode={mode}")[..],
        &format!("log.when_full={when_full}"),
        &format!("log.size={size}"),
        // Long enough for a busy host to run the poller. The other policies keep the default.
        &format!(
            "log.spin_us={}",
            if when_full == "drop" && !full() {
                100_000
            } else {
                1000
            }
        ),
    ];
    let options = [&["--cpus", &cpus, "--memory", &memory], options].concat();
    let vm = boot(&settings, &options);
    assert_eq!(status(&vm)["mode"], mode);
    vm.sh(LOAD_PAPER_RULES).success();
    vm
}

/// Starts a `veilctl log` command whose output is added to a file, since it may be huge.
fn start_fetching(vm: &Vm, arguments: &[&str]) -> Running {
    let mut options = File::options();
    let output = options.create(true).append(true);
    let output = output.open(vm.project().file("output")).unwrap();
    let command = vm.veilctl_command([&["log"], arguments].concat());
    Running::start_with(command, |command| _ = command.stdout(output))
}

/// What the output holds of the flood.
#[derive(Debug, Default)]
struct Tally {
    entries: [usize; WORKERS],
    results: [usize; WORKERS],
    lost_events: usize,
}

impl Tally {
    /// Also checks that each worker's calls are there from its first, with no hole or repeat.
    fn of(vm: &Vm) -> Self {
        let mut tally = Self::default();
        let output = File::open(vm.project().file("output")).unwrap();
        for line in BufReader::new(output).lines().map(Result::unwrap) {
            let counts = match line.split(' ').next().unwrap() {
                "type=UNKNOWN[1390]" => &mut tally.entries,
                "type=SYSCALL" => &mut tally.results,
                "type=UNKNOWN[1291]" => {
                    assert_eq!(value(&line, "cause"), Some("full"));
                    tally.lost_events += value(&line, "events").unwrap().parse::<usize>().unwrap();
                    continue;
                }
                _ => continue,
            };
            if let Some(tag) = value(&line, "a3").unwrap().strip_prefix("f100d") {
                let tag = usize::from_str_radix(tag, 16).unwrap();
                let (worker, call) = (tag >> 32, tag & 0xffff_ffff);
                assert_eq!(call, counts[worker], "{line}");
                counts[worker] += 1;
            }
        }
        tally
    }

    fn stored(&self) -> usize {
        self.results.iter().sum()
    }
}

/// Nobody reads while the store fills to the brim and beyond.
fn drops_and_counts(mode: &str, size: usize, events: usize) -> Vm {
    let vm = boot_flooded(mode, "drop", size, &[]);
    // Every loss must be the flood's, for the sum to be exact.
    let only_the_flood = "auditctl -A never,exit -F arch=b64 -S all -F gid!=4242";
    vm.sh(&format!(
        "{only_the_flood} && {}",
        flood(events, "/dev/null")
    ))
    .success();
    let status = status(&vm);
    let number = |key: &str| status[key].as_u64().unwrap();
    assert_eq!(status["full"], true);
    assert!(number("used") + 1000 > number("capacity"), "{status}");

    let fetch = start_fetching(&vm, &["fetch", "--archive", "archive", "--trim"]);
    fetch.wait().ends_with(0, "has lost");
    let tally = Tally::of(&vm);
    assert_eq!(tally.stored() + tally.lost_events, events);
    assert_eq!(status["lost"]["events"], tally.lost_events);
    vm
}

/// The reader comes only when the store is full, and then keeps trimming.
fn blocks_and_loses_nothing(mode: &str) {
    let vm = boot_flooded(mode, "block", if full() { 16 << 20 } else { 1 << 20 }, &[]);
    vm.start(&flood(events(), "/dev/null"));
    wait_until("the store was full", || status(&vm)["full"] == true);
    let arguments = ["--archive", "archive", "--trim"];
    let follow = start_fetching(
        &vm,
        &[&["follow", "--silence", "600"], &arguments[..]].concat(),
    );
    vm.sh("auditctl -D").success();
    wait_until("all was fetched", || status(&vm)["records"] == 0);
    follow.signal(Signal::KILL);
    let tally = Tally::of(&vm);
    assert_eq!((tally.stored(), tally.lost_events), (events(), 0));
    assert_eq!(tally.entries, tally.results);
    assert_eq!(status(&vm)["lost"]["records"], 0);
}

/// Each call adds a byte to a file on the host, which so counts the calls that took effect.
fn halts_before_any_call_goes_unrecorded(mode: &str) {
    let vm = boot_flooded(
        mode,
        "halt",
        if full() { 8 << 20 } else { 1 << 20 },
        &["--hold"],
    );
    vm.start(&flood(events(), "/mnt/share/effects"));
    let message = vm.wait_until_held();
    assert!(message.contains("log is full"), "{message}");
    start_fetching(&vm, &["fetch", "--rescue"]).wait().success();
    let effects = fs::metadata(vm.project().share().join("effects")).unwrap();
    let (effects, tally) = (effects.len() as usize, Tally::of(&vm));
    let entries: usize = tally.entries.iter().sum();
    assert!(effects > 100, "{effects}");
    // Each worker may have been stopped between its entry and its effect, or just after the effect.
    assert!(
        (effects..=effects + WORKERS).contains(&entries),
        "{effects} {tally:?}"
    );
    let accounted = tally.stored() + tally.lost_events;
    assert!(
        accounted <= effects && effects <= accounted + WORKERS,
        "{effects} {tally:?}"
    );
}

/// Level switches for each call in a burst on one vCPU. A shorter burst cancels the fixed costs.
fn switches_per_call(vm: &Vm, burst: impl Fn(u32) -> String) -> f64 {
    let calls = if full() { 20_000 } else { 1000 };
    let switches = |calls| {
        let before = vm.stats().switches;
        vm.sh(&burst(calls)).success();
        (vm.stats().switches - before) as f64
    };
    let extra = switches(100 + calls) - switches(100);
    assert_eq!(status(vm)["full"], false);
    extra / f64::from(calls)
}

/// How often a timer or a spin runs out depends on how busy the host is. So only the full run
/// holds the switches to their target, and others to a limit that tells the modes apart.
fn floods_and_drops(mode: &str, target: f64, limit: f64) -> Vm {
    let size = (events() * EVENT_SIZE * 3 / 4).next_multiple_of(1 << 20);
    let vm = drops_and_counts(mode, size - (1 << 20), events());
    let switches = switches_per_call(&vm, |calls| format!("{AUDITED} flood 1 {calls} /dev/null"));
    println!("{mode}: {switches:.4} switches for each call");
    assert!(switches < if full() { target } else { limit });
    vm
}

#[test]
fn strict_drops_and_takes_one_round_trip_and_one_for_a_path() {
    let vm = floods_and_drops("strict", 2.001, 2.2);
    vm.veilctl(["log", "fetch", "--archive", "archive", "--trim"])
        .success();
    vm.sh("auditctl -D && auditctl -a always,exit -F arch=b64 -S open,openat")
        .success();
    let opens = |calls| format!("for _ in $(seq {calls}); do : </dev/null; done");
    let switches = switches_per_call(&vm, opens);
    println!("strict: {switches:.4} switches for each call with a path");
    assert!((3.5..4.5).contains(&switches));
}

/// The processor time that the emulator has used, in hundredths of a second.
fn emulator_time(vm: &Vm) -> u64 {
    let veilctl = vm.process().id();
    let children = fs::read_to_string(format!("/proc/{veilctl}/task/{veilctl}/children")).unwrap();
    let stat = fs::read_to_string(format!("/proc/{}/stat", children.trim())).unwrap();
    let times = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11);
    times.take(2).map(|it| it.parse::<u64>().unwrap()).sum()
}

#[test]
fn polled_drops_and_does_not_switch_and_sleeps_when_idle() {
    let vm = floods_and_drops("polled", 0.01, 0.5);
    assert_eq!(vm.sh("nproc").success().trim(), WORKERS.to_string());
    assert!(vm.veilctl(["attest"]).success().contains("polled"));
    let before = emulator_time(&vm);
    thread::sleep(Duration::from_secs(2));
    // A poller that spun would take 200, or its share of that on a busy host.
    assert!(emulator_time(&vm) - before < 50);
}

#[test]
fn batched_drops_and_seldom_switches() {
    floods_and_drops("batched", 0.05, 1.0);
}

#[test]
fn a_store_can_take_several_gib() {
    let vm = boot(&["log.size=3G"], &["--memory", "6G"]);
    assert!(status(&vm)["capacity"].as_u64().unwrap() > 3_000_000_000);
    assert!(
        vm.veilctl(["log", "fetch"])
            .success()
            .starts_with("type=KERNEL")
    );
}

#[test]
fn a_small_store_with_no_reader_stalls_nobody() {
    drops_and_counts("strict", 1 << 20, if full() { 100_000 } else { 2000 });
}

#[test]
fn strict_blocks() {
    blocks_and_loses_nothing("strict");
}

#[test]
fn polled_blocks() {
    blocks_and_loses_nothing("polled");
}

#[test]
fn batched_blocks() {
    blocks_and_loses_nothing("batched");
}

#[test]
fn strict_halts() {
    halts_before_any_call_goes_unrecorded("strict");
}

#[test]
fn polled_halts() {
    halts_before_any_call_goes_unrecorded("polled");
}

#[test]
fn batched_halts() {
    halts_before_any_call_goes_unrecorded("batched");
}

#[test]
fn polling_needs_a_second_vcpu() {
    let options = ["--set", "log.mode=polled", "--cpus", "1", "--", "true"];
    let message = Project::new().run(options).failure();
    assert!(message.contains("log.mode = polled"), "{message}");
}
