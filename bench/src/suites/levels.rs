//! The least that each level can be asked to do.

use veil_tests::Work;

use super::calls::NOTHING;
use crate::Bench;
use crate::report::{COUNT, Section};

const CALLS: u32 = 500;

pub fn run(bench: &Bench, section: &mut Section) {
    let guest = bench.boot("levels", "", "levels calls.enclave");
    guest.0.load_conduit();
    let [upper] = bench.interleave([()], |()| guest.measure(&format!("levels {CALLS}")));
    let each = |part| Vec::from_iter(upper.iter().map(|it| it.sum(part) / CALLS.into()));
    // An interrupt takes a thread out of its enclave, so most single calls meet none.
    let enclave = guest.measure("VEIL_CALLS=sync calls.enclave 1 101 >/dev/null");
    let enclave = enclave.each(NOTHING).to_vec();

    for (level, samples) in [each(1), each(2), enclave].iter().enumerate() {
        let name = format!("VMPL{level}");
        let row = section.add("One call", &name, samples, &[]);
        let instructions = |it: &Work| it.levels[level].supervisor_instructions;
        let switches = row.median(|it| it.switches);
        section.at_most(&format!("{name}, switches"), switches, 2., COUNT);
        let what = format!("{name}, firmware instructions");
        section.at_most(&what, row.median(instructions), 300., COUNT);
    }
}
