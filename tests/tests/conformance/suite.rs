//! The three suites: their jobs, and which cases a job's output shows to have passed.

use std::collections::BTreeSet;

#[derive(Clone, Copy)]
pub enum Suite {
    Selftests,
    StressNg,
    Cpython,
}

/// One run of a program, which has one case or many.
#[derive(Clone)]
pub struct Job {
    pub suite: Suite,
    pub name: String,
    pub command: String,
}

const CPYTHON_MODULES: &str = "test_os\ntest_mmap\ntest_io\ntest_signal\ntest_threading
test_subprocess\ntest_socket\ntest_multiprocessing_fork";

impl Suite {
    pub fn jobs(self) -> Vec<Job> {
        let list = match self {
            Self::Selftests => include_str!("selftests.txt"),
            Self::StressNg => include_str!("stress-ng.txt"),
            Self::Cpython => CPYTHON_MODULES,
        };
        let is_job = |line: &&str| !line.is_empty() && !line.starts_with('#');
        list.lines().filter(is_job).map(|it| self.job(it)).collect()
    }

    /// From a line of its list.
    pub fn job(self, line: &str) -> Job {
        let (name, rest) = line.split_once(' ').unwrap_or((line, ""));
        let command = match self {
            Self::Selftests => format!("/selftests/{rest}"),
            Self::StressNg => {
                format!(
                    "stress-ng --verify --metrics-brief --timeout 20 --{name} 1 --{name}-ops {rest}"
                )
            }
            Self::Cpython => format!("python3.11 -I /usr/bin/cpython.py test.{name}"),
        };
        Job {
            suite: self,
            name: name.into(),
            command,
        }
    }

    pub fn named(self, names: &str) -> Vec<Job> {
        let jobs = self.jobs();
        let find = |name| jobs.iter().find(|it| it.name == name).expect(name).clone();
        names.split_whitespace().map(find).collect()
    }
}

impl Job {
    /// A case that is skipped has not passed.
    pub fn passed(&self, status: i32, output: &str) -> BTreeSet<String> {
        let is_result = |line: &&str| line.starts_with("ok ") || line.starts_with("not ok ");
        let results = Vec::from_iter(output.lines().filter(is_result));
        let cases = results.iter().filter(|it| !it.contains("# SKIP"));
        let cases = cases.filter_map(|it| it.strip_prefix("ok ")?.split(' ').next());
        let whole = |passed: bool| BTreeSet::from_iter(passed.then(|| self.name.clone()));
        match self.suite {
            Suite::Selftests if results.is_empty() => whole(status == 0),
            Suite::Selftests => cases.map(|it| format!("{}/{it}", self.name)).collect(),
            Suite::StressNg => whole(status == 0 && self.has_worked(output)),
            Suite::Cpython => cases.map(|it| it.replacen("test.", "", 1)).collect(),
        }
    }

    /// stress-ng succeeds even if it skips the stressor. Its table then counts no operation.
    fn has_worked(&self, output: &str) -> bool {
        let mut rows = output.lines().filter_map(|it| it.split_once("] "));
        rows.any(|(_, row)| {
            let mut words = row.split_whitespace();
            words.next() == Some(&self.name)
                && words.next().and_then(|it| it.parse::<u64>().ok()) > Some(0)
        })
    }
}

#[test]
fn only_a_case_that_ran_and_passed_counts() {
    let selftest = Suite::Selftests.job("a a");
    let output = "ok 1 one\nnot ok 2 two\nok 3 # SKIP three\n# ok 4";
    assert_eq!(selftest.passed(0, output), ["a/1".into()].into());
    assert!(selftest.passed(139, "").is_empty());

    let stressor = Suite::StressNg.job("brk 1");
    let passes = |status, row| !stressor.passed(status, row).is_empty();
    assert!(passes(0, "stress-ng: metrc: [2] brk  7  0.01"));
    assert!(!passes(2, "stress-ng: metrc: [2] brk  7  0.01"));
    assert!(!passes(0, "stress-ng: metrc: [2] brk  0  0.01"));
    assert!(!passes(
        0,
        "stress-ng: info: [2] brk stressor will be skipped"
    ));
}
