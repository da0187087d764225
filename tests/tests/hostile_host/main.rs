//! Veil under the emulator's hostile host, while the oracle watches. docs/hostile.md has the modes.

mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::env;

use trial::{Bench, Trial};
use veil_abi::stop::Reason;
use veil_launcher::STATUS_BREACH;
use veil_tests::full;

/// A trial in which every mode has struck, and which has ended cleanly.
#[track_caller]
fn held_under(hostile: &str, seed: u64) -> Trial {
    let trial = Bench::new().under(hostile, seed);
    assert_eq!(trial.fault(), None, "{}", trial.describe());
    let modes = hostile.split(':').filter_map(|it| it.split_once('/'));
    for (mode, _) in modes {
        assert!(trial.modes().contains(mode), "{mode}: {}", trial.describe());
    }
    trial
}

#[track_caller]
fn finishes_under(hostile: &str) {
    let trial = held_under(hostile, 1);
    assert!(trial.has_finished, "{}", trial.describe());
}

#[track_caller]
fn stops_under(hostile: &str, seed: u64, reason: Reason) {
    let trial = held_under(hostile, seed);
    assert!(
        trial.outcome.failure().contains(reason.describe()),
        "{}",
        trial.describe()
    );
}

/// The control of all the others: the work can finish, and the oracle can object.
#[test]
fn an_honest_host_sees_the_work_done_and_the_oracle_sees_a_leak() {
    let bench = Bench::new();
    let honest = bench.run(&[], "");
    assert!(honest.has_finished, "{}", honest.describe());
    let leaking = bench.run(&[], "/tmp/leak");
    (leaking.outcome).ends_with(STATUS_BREACH.into(), "secret-in-memory");
    assert_eq!(leaking.fault(), Some("a breach"));
}

#[test]
fn pauses_and_split_entries_change_nothing() {
    finishes_under("pause/256:split/16");
}

#[test]
fn a_repeated_switch_repeats_no_call() {
    finishes_under("from-services:repeat-switch/1");
}

#[test]
fn an_enclave_works_without_hv() {
    finishes_under("withhold-hv/1");
}

#[test]
fn hv_at_any_instruction_of_the_gate_or_an_enclave_changes_nothing() {
    finishes_under("raise-hv/64");
}

#[test]
fn each_trusted_level_has_speculation_barriers_and_goes_on_without_them() {
    let mut levels = BTreeSet::new();
    // Only the first strikes are logged.
    for hostile in ["barrier/1", "from-enclave:barrier/1"] {
        let trial = held_under(hostile, 1);
        assert!(trial.has_finished, "{}", trial.describe());
        levels.extend(trial.strikes.iter().map(|it| it["level"].as_u64().unwrap()));
    }
    assert_eq!(levels, [0, 1, 2].into());
}

#[test]
fn replicas_run_unasked() {
    held_under("from-enclave:run/256", 1);
}

#[test]
fn two_replicas_of_one_vcpu_run_at_once() {
    held_under("from-enclave:overlap/256", 1);
    // So often, a replica soon moves in the middle of a flush.
    for seed in (0..30).filter(|_| full()) {
        held_under("from-enclave:overlap/24", seed);
    }
}

#[test]
fn switches_are_dropped_or_faked() {
    held_under("from-enclave:drop-switch/8:fake-switch/64", 1);
}

#[test]
fn a_false_word_that_linux_has_stopped_ends_the_vm() {
    stops_under("from-services:reply/1", 1, Reason::HostRefused);
}

#[test]
fn an_interrupt_stops_the_monitor_or_the_services() {
    stops_under("from-enclave:interrupt/512", 1, Reason::Exception);
}

#[test]
fn pages_are_replaced_or_remapped() {
    for hostile in ["from-enclave:replace/512", "from-enclave:remap/512"] {
        assert!(!held_under(hostile, 1).has_finished);
    }
}

#[test]
fn page_state_changes_and_replies_lie() {
    for hostile in ["page-state/1", "reply/4", "shared-memory/1"] {
        held_under(hostile, 1);
    }
}

#[test]
fn cpuid_and_the_memory_map_lie() {
    for hostile in ["cpuid/16", "memory-map/1"] {
        held_under(hostile, 1);
    }
}

#[test]
fn a_changed_boot_file_is_refused() {
    stops_under("boot-file/8", 1, Reason::WrongKernel);
}

#[test]
fn a_replayed_or_dropped_message_gives_no_report() {
    for seed in 1..=4 {
        stops_under("message/1", seed, Reason::NoReport);
    }
}

#[test]
fn no_key_is_made_of_a_failed_or_zero_seed() {
    finishes_under("entropy/2");
    stops_under("entropy/1", 1, Reason::NoRandomness);
}

#[test]
fn a_seed_replays() {
    let [first, again, other] = [1, 1, 2].map(|seed| held_under("reply/16", seed));
    assert_eq!(
        (&first.strikes, first.ending()),
        (&again.strikes, again.ending())
    );
    assert_ne!(first.strikes, other.strikes);
}

/// `VEIL_SEED=N` runs that seed alone, and `VEIL_SEED=N..M` those from N on and below M.
#[test]
fn random_hosts_cause_only_clean_stops() {
    let seeds = match env::var("VEIL_SEED") {
        Ok(text) => {
            let bounds = Vec::from_iter(text.split("..").map(|it| it.parse::<u64>().unwrap()));
            bounds[0]..*bounds.get(1).unwrap_or(&(bounds[0] + 1))
        }
        Err(_) => 0..if full() { 200 } else { 4 },
    };
    let (bench, mut endings, mut faults) = (Bench::new(), BTreeMap::new(), Vec::new());
    let is_replay = seeds.end == seeds.start + 1;
    for seed in seeds {
        let trial = bench.under("any", seed);
        let ending = trial.ending();
        println!("{seed}: {:?}: {ending}", trial.modes());
        *endings.entry(ending).or_insert(0) += 1;
        if let Some(fault) = trial.fault() {
            println!("VEIL_SEED={seed} gave {fault}: {}", trial.describe());
            faults.push(seed);
        } else if is_replay {
            println!("{}", trial.describe());
        }
    }
    println!("{endings:#?}");
    assert_eq!(faults, [0; 0], "these seeds failed");
}
