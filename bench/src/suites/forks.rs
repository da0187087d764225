//! A fork whose child exits at once, and the wait for it.

use veil_tests::Parts;

use super::calls::{EXITLESS, NATIVE};
use crate::Bench;
use crate::guest::PART_WORK;
use crate::report::{Section, TIMES};

const FORKS: u32 = 20;

pub fn run(bench: &Bench, section: &mut Section) {
    let guest = bench.boot("forks", "", "grow.enclave");
    for mib in [1, 256] {
        let rounds = bench.interleave([NATIVE, EXITLESS], |with| {
            guest.measure(&format!("{with} grow.enclave forks {mib} {FORKS}"))
        });
        let each = |parts: &Parts| parts.sum(PART_WORK) / FORKS.into();
        let [native, inside] = rounds.map(|it| Vec::from_iter(it.iter().map(each)));
        let work = format!("With {mib} MiB in use");
        let ratio = section.add(&work, "enclave", &inside, &native).time_ratio();
        section.at_most(&work, ratio, 3., TIMES);
    }
}
