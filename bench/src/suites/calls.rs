//! The system calls of the paper's Table 3, from an enclave and from the same program outside.

use veil_tests::Parts;

use crate::Bench;
use crate::comparison::{least, worst};
use crate::report::{Section, TIMES};

/// The parts of bench/guest/calls.c, from 1.
const FORWARDED: [&str; 5] = ["open", "read", "write", "socket", "printf"];
const ANSWERED_INSIDE: [&str; 2] = ["mmap", "munmap"];
pub const NOTHING: u32 = 8;
const COUNT: u32 = 1000;

/// The environments of a program from `veil-cc`.
pub const NATIVE: &str = "VEIL_ENCLAVE=off";
pub const EXITLESS: &str = "";
pub const SYNCHRONOUS: &str = "VEIL_CALLS=sync";

pub fn run(bench: &Bench, section: &mut Section) {
    let guest = bench.boot("calls", "", "calls.enclave");
    let [native, exitless, synchronous] = bench.interleave([NATIVE, EXITLESS, SYNCHRONOUS], |it| {
        guest.measure(&format!("{it} calls.enclave {COUNT} 1 >printed"))
    });
    let each = |rounds: &[Parts], part| {
        Vec::from_iter(rounds.iter().map(|it| it.sum(part) / COUNT.into()))
    };
    let mut over_budget = Vec::new();
    for (part, call) in (1..).zip(FORWARDED) {
        let native = each(&native, part);
        section.add(call, "exitless", &each(&exitless, part), &native);
        let row = section.add(call, "synchronous", &each(&synchronous, part), &native);
        let budget = least(native.iter().map(|it| it.ns)) + 2. * bench.costs.switch_ns();
        over_budget.push(row.least(|it| it.ns) / budget);
    }
    for (part, call) in (1 + FORWARDED.len() as u32..).zip(ANSWERED_INSIDE) {
        section.add(call, "inside", &each(&exitless, part), &each(&native, part));
    }
    let [exitless, synchronous, inside] =
        ["exitless", "synchronous", "inside"].map(|it| section.time_ratios(it));
    section.at_most("Exitless, worst", worst(exitless), 1.5, TIMES);
    let what = "Synchronous, worst, over native plus two switches";
    section.at_most(what, worst(over_budget), 1.15, TIMES);
    section.at_most("mmap and munmap, worst", worst(inside), 1., TIMES);
    section.near_paper("Model: synchronous", &synchronous, [3.3, 7.1], TIMES);
}
