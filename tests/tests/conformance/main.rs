//! Suites that others wrote, natively and under `veil run`. Only what passes natively counts.

mod guest;
mod suite;

use std::collections::BTreeSet;

use guest::Guest;
use suite::{Job, Suite};

/// Its last table lists the cases that are known to fail.
const MANUAL: &str = include_str!("../../../docs/conformance.md");

#[derive(Default)]
struct Tally {
    native: usize,
    /// Those that pass natively, and not inside.
    failed: BTreeSet<String>,
}

impl Tally {
    fn add(&mut self, guest: &Guest, job: &Job) {
        let (native, _) = guest.run(job, "");
        let mut failed = native.clone();
        // Some cases have races of their own, which a busy machine upsets.
        for _ in 0..2 {
            if failed.is_empty() {
                break;
            }
            let (passed, output) = guest.run(job, "veil run");
            failed.retain(|it| !passed.contains(it));
            if failed.iter().all(|it| is_known(it)) {
                break;
            }
            println!("{}:\n{output}", job.name);
        }
        let (name, count) = (&job.name, native.len());
        println!("{name}: {} of {count} {failed:?}", count - failed.len());
        self.native += count;
        self.failed.extend(failed);
    }

    fn of(jobs: &[Job]) -> Self {
        let (mut tally, guest) = (Self::default(), Guest::boot());
        jobs.iter().for_each(|job| tally.add(&guest, job));
        tally
    }

    /// `native` is a floor, so that a guest in which nothing runs cannot pass.
    #[track_caller]
    fn require_no_surprise(&self, native: usize) {
        let passed = self.native - self.failed.len();
        println!("{passed} of {} pass inside", self.native);
        assert!(self.native >= native, "too few cases pass natively");
        let unknown = Vec::from_iter(self.failed.iter().filter(|it| !is_known(it)));
        assert!(unknown.is_empty(), "docs/conformance.md lacks {unknown:?}");
    }
}

/// The first column has names in backquotes. One that ends with `*` stands for all that start so.
fn is_known(case: &str) -> bool {
    let (_, table) = MANUAL.split_once("## Cases that fail").unwrap();
    let cells = table.lines().filter_map(|row| row.split('|').nth(1));
    let mut names = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    names.any(|name| match name.strip_suffix('*') {
        Some(start) => case.starts_with(start),
        None => case == name,
    })
}

/// None of these depends on how fast it runs.
#[test]
fn a_sample_of_each_suite_passes() {
    let selftests = "futex_wait_wouldblock map_fixed_noreplace map_populate";
    let stressors = "brk fcntl mremap pipe sigsegv";
    let jobs = [
        Suite::Selftests.named(selftests),
        Suite::StressNg.named(stressors),
        Suite::Cpython.named("test_mmap"),
    ];
    Tally::of(&jobs.concat()).require_no_surprise(45);
}

#[test]
fn the_kernels_selftests_pass() {
    Tally::of(&Suite::Selftests.jobs()).require_no_surprise(350);
}

#[test]
fn stress_ng_passes() {
    Tally::of(&Suite::StressNg.jobs()).require_no_surprise(130);
}

#[test]
fn cpythons_tests_pass() {
    let mut tally = Tally::default();
    // One VM would reach its time limit.
    for job in Suite::Cpython.jobs() {
        tally.add(&Guest::boot(), &job);
    }
    tally.require_no_surprise(2000);
}
