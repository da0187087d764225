//! A VM with the disk of suites.

use std::collections::BTreeSet;
use std::fs;

use veil_tests::{Project, Vm};

use crate::suite::{Job, Suite};

pub struct Guest(Vm);

impl Guest {
    pub fn boot() -> Self {
        // Nobody trims the log, so the rules would fill it.
        let project = Project::new().with_rules("");
        project.share_fixture("disk", "conformance.img");
        project.share_native("posix_runner", ["tests/src/posix_runner.c"]);
        fs::write(
            project.share().join("cpython.py"),
            include_str!("cpython.py"),
        )
        .unwrap();
        fs::rename(project.share().join("disk"), project.file("disk")).unwrap();
        let vm = Vm::boot_in(project, ["--disk", "disk", "--memory", "1G"]);
        vm.sh(include_str!("prepare.sh")).success();
        Self(vm)
    }

    /// Runs `job` as nobody, behind the words `run`. Gives the cases that passed, and the output.
    pub fn run(&self, job: &Job, run: &str) -> (BTreeSet<String>, String) {
        let seconds = match job.suite {
            Suite::StressNg => 240,
            Suite::Selftests | Suite::Cpython => veil_tests::time_limit().as_secs() / 3,
        };
        // The selftests of futexes that lend priorities start real-time threads.
        let script = format!(
            "ulimit -r 99
            cat >/suites/jobs/job
            echo /jobs/job | chroot /suites posix_runner 1 {seconds} /logs | cat
            cat /suites/logs/job"
        );
        let program = format!("#!/bin/sh\nexec {run} {}\n", job.command);
        let report = self.0.sh_with_input(&script, program.as_bytes()).success();
        let (status, output) = report.split_once('\n').unwrap();
        let status = status.strip_prefix("job ").unwrap().parse().unwrap();
        (
            job.passed(status, output),
            format!("{output}status {status}"),
        )
    }
}
