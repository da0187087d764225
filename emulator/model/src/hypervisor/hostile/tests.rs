use std::collections::BTreeSet;
use std::io;

use super::*;
use crate::Machine;
use crate::hypervisor::{Exit, Pending};
use crate::testing::*;

fn machine(modes: &str, seed: u64) -> Machine {
    let settings = Settings::parse(modes, seed).unwrap();
    let (machine, _) = configured_machine(|it| it.hostile = Some((settings, Box::new(io::sink()))));
    machine.launch_vmsa(LAUNCH_VMSA, 0, &vmsa(0)).unwrap();
    machine.finish_launch(0).unwrap();
    machine.enter(0, Pending::default()).unwrap();
    machine
}

#[test]
fn a_wrong_setting_names_its_cause() {
    for (text, cause) in [
        ("rum", "'rum' is not a hostile mode; there are any, run, "),
        ("run:", "'' is not a hostile mode"),
        ("run/0", "must be at least 1"),
        ("run/often", "'often' is not a number"),
    ] {
        let message = Settings::parse(text, 0).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn two_hundred_seeds_draw_every_mode_and_start() {
    let drawn = Vec::from_iter((0..200).map(|seed| Settings::parse("any", seed).unwrap()));
    let modes = drawn.iter().flat_map(|it| &it.periods);
    let modes = BTreeSet::from_iter(modes.map(|it| it.0.name()));
    assert_eq!(modes.len(), Mode::ALL.len());
    assert_eq!(
        BTreeSet::from_iter(drawn.iter().map(|it| it.start)).len(),
        3
    );
    assert_eq!(drawn[7], Settings::parse("any", 7).unwrap());
}

#[test]
fn one_vcpus_strikes_do_not_depend_on_another() {
    let strikes = |seed, others| {
        let hypervisor = machine("pause/4", seed).hypervisor;
        Vec::from_iter((0..64).map(|_| {
            (0..others).for_each(|_| _ = hypervisor.strikes(1, Mode::Pause));
            hypervisor.strikes(0, Mode::Pause).is_some()
        }))
    };
    assert_eq!(strikes(1, 0), strikes(1, 3));
    assert_ne!(strikes(1, 0), strikes(2, 0));
}

#[test]
fn a_host_is_honest_until_its_start() {
    let range = 0..RAM;
    let told = |modes| machine(modes, 1).hypervisor.tell_memory(range.clone());
    assert_eq!(told("from-services:memory-map/1"), range);
    assert_ne!(told("memory-map/1"), range);
}

#[test]
fn a_lent_replica_runs_on_the_other_vcpu_and_comes_back() {
    let machine = machine("overlap/1", 1);
    let own = machine.processor.vmsa(0);
    let enter = |vcpu| machine.enter(vcpu, Pending::default()).map(|it| it.vmsa);
    machine.hypervisor.consider_scheduling(0);
    machine.exit(0, Exit::Kicked);
    if enter(0).is_some() {
        // Those were the single steps.
        machine.exit(0, Exit::Kicked);
    }
    assert_eq!((enter(0), enter(1)), (None, Some(own)));
    machine.hypervisor.set_ghcb_msr(1, 0x123);
    machine.exit(1, Exit::Hlt);
    assert_eq!((enter(1), enter(0)), (None, Some(own)));
    assert_eq!(machine.hypervisor.ghcb_msr(0), 0x123);
}
