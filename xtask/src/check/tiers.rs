//! `cargo xtask test`: what each tier builds, lints and tests.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::jobs::{Job, Record};
use crate::journal::Snapshot;
use crate::lint::{self, Linter};
use crate::parts::{self, BUILDS_AT_ONCE, INSTALL_TREE, Part};
use crate::project::Project;
use crate::rust::{self, Company};
use crate::session::Session;
use crate::suite::{self, Suite};
use crate::{attacks, progress, series_check, setup};

const FULL_ONLY: &str = include_str!("../../../tests/full-only.txt");

/// These can be named as suites are: the linters with the examples in comments, and check-patches.
const LINT: &str = "lint";
const PATCHES: &str = "patches";

/// What tests that need no VM run.
const PACKAGES: &[&str] = &["curl", "openssl"];

#[derive(clap::Args)]
pub struct Options {
    /// Only Rust's linters and the tests that need no VM; builds neither Linux nor QEMU
    #[arg(long, conflicts_with = "full")]
    quick: bool,
    /// Every test, at full size. A test that has passed on the same sources is not repeated
    #[arg(long)]
    full: bool,
    /// Only these: a program of tests/tests/, a package, `lint` or `patches`
    #[arg(value_name = "SUITE")]
    names: Vec<String>,
}

impl Options {
    fn names(&self, name: &str) -> bool {
        self.names.iter().any(|it| it == name)
    }

    fn includes(&self, suite: &Suite) -> bool {
        let is_named = self.names(&suite.name) || self.names(&suite.package);
        is_named || self.names.is_empty() && !(self.quick && suite.needs_vm)
    }

    fn linters(&self) -> Vec<Linter> {
        let mut linters = Linter::value_variants().to_vec();
        linters.retain(|it| {
            (self.names.is_empty() || self.names(LINT)) && (it.is_quick() || !self.quick)
        });
        linters
    }

    /// What must be built before the tests.
    fn parts(&self, project: &Project) -> Result<Vec<Part>> {
        if self.names.is_empty() {
            let all = || [vec![Part::Image], parts_for(|_| true, self.full)].concat();
            return Ok(if self.quick { Vec::new() } else { all() });
        }
        let mut suites = suite::all(project)?;
        let known = suites.iter().flat_map(|it| [&*it.name, &*it.package]);
        let known = BTreeSet::from_iter(known.chain([LINT, PATCHES]));
        for name in &self.names {
            ensure!(
                known.contains(&**name),
                "there is no suite {name}; these are known: {}",
                Vec::from_iter(known).join(" ")
            );
        }
        suites.retain(|it| it.needs_vm && self.includes(it));
        let Some(first) = suites.first() else {
            return Ok(Vec::new());
        };
        ensure!(!self.quick, "{} needs a VM: leave out --quick", first.name);
        let runs = |name: &str| suites.iter().any(|it| it.name == name);
        Ok(parts_for(runs, self.full))
    }
}

/// What the suites of tests/tests/ need, of which `runs` says which take part.
fn parts_for(runs: impl Fn(&str) -> bool, full: bool) -> Vec<Part> {
    let extras = [
        (Part::Fixtures, true),
        (Part::Workloads, true),
        (Part::Modules, true),
        (Part::PosixSample, runs("workloads") && !full),
        (Part::PosixAll, runs("workloads") && full),
        (Part::Conformance, runs("conformance")),
        (Part::Postgres, runs("programs") && full),
        (Part::GuestTools, runs("host") || runs("guests")),
        (Part::Ovmf, runs("guests") && full),
        (Part::Debian, runs("guests") && full),
        (Part::HostLinux, runs("host") || runs("kvm")),
        (Part::Host, runs("kvm")),
        (Part::DebugHost, runs("kvm") && full),
        (Part::Packages, runs("host")),
    ];
    let extras = extras.into_iter().filter(|it| it.1).map(|it| it.0);
    INSTALL_TREE.into_iter().chain(extras).collect()
}

pub fn full_only() -> BTreeSet<&'static str> {
    let is_name = |line: &&str| !line.is_empty() && !line.starts_with('#');
    FULL_ONLY.lines().filter(is_name).collect()
}

pub fn test(project: &Project, options: &Options) -> Result<()> {
    let (started, mut record) = (Instant::now(), Record::default());
    let snapshot = options.full.then(|| Snapshot::take(project)).transpose()?;
    let parts = options.parts(project)?;
    let result = build_and_test(project, options, &parts, snapshot, &mut record);
    println!("\nTimes of the steps, which overlap:");
    record.print_times();
    println!("{:6} s  in all", started.elapsed().as_secs());
    result.and(record.check())
}

fn build_and_test(
    project: &Project,
    options: &Options,
    parts: &[Part],
    snapshot: Option<Snapshot>,
    record: &mut Record,
) -> Result<()> {
    let linters = options.linters();
    record.run(
        vec![Job::new("setup", || set_up(project, parts, &linters))],
        1,
    );
    record.check()?;

    let mut jobs = parts::jobs(project, parts, Company::WithTests);
    let compile = Job::new("build tests", || suite::all(project).map(drop));
    jobs.push(compile.after([Part::Tools.job_name()]));
    jobs.extend(lint::jobs(project, &linters));
    if !linters.is_empty() {
        jobs.push(Job::new("doc tests", || doc_tests(project)).after(["build tests".into()]));
    }
    if options.names(PATCHES) || options.full && options.names.is_empty() {
        let patches = Job::new(PATCHES, || series_check::run(project));
        jobs.push(patches.after([Part::Linux.job_name()]));
    }
    record.run(jobs, BUILDS_AT_ONCE);
    // After a linter's failure the tests still run, so that one run shows everything.
    if record.has_failed("build tests") || parts.iter().any(|it| record.has_failed(&it.job_name()))
    {
        return record.check();
    }

    let (chosen, others): (Vec<_>, _) =
        (suite::all(project)?.into_iter()).partition(|it| options.includes(it));
    let (session, full_only) = (Session::new(project, snapshot), full_only());
    let is_wanted = |test: &str| options.full || !full_only.contains(test);
    session.run(&chosen, &is_wanted, record);
    let tally = session.finish();
    tally.print();
    if options.quick && options.names.is_empty() {
        println!("Skipped {} suites that need a VM", others.len());
    } else if options.names.is_empty() {
        attacks::report(&tally.passed, None)?;
        let unknown = Vec::from_iter(full_only.iter().filter(|it| !tally.knows(it)));
        ensure!(
            unknown.is_empty(),
            "tests/full-only.txt: there are no tests {unknown:?}"
        );
    }
    Ok(())
}

fn set_up(project: &Project, parts: &[Part], linters: &[Linter]) -> Result<()> {
    parts::set_up(project, parts)?;
    lint::set_up(linters)?;
    setup::packages(PACKAGES)
}

fn doc_tests(project: &Project) -> Result<()> {
    let mut cargo = rust::cargo(project);
    cargo.args(["test", "--workspace", "--doc"]);
    progress::step("Testing the examples in comments", &mut cargo)
}

/// Builds what the guard tests need.
pub fn build_for_guards(project: &Project) -> Result<()> {
    let programs = attacks::programs()?;
    let parts = parts_for(|name| programs.contains(name), false);
    parts::build(project, &parts, Company::WithTests)
}

/// `cargo xtask attacks`: only the guard tests and their controls.
pub fn attack(project: &Project, json: Option<&Path>) -> Result<()> {
    build_for_guards(project)?;
    let (tests, session) = (attacks::tests()?, Session::new(project, None));
    let is_wanted = |test: &str| tests.contains(test);
    session.run(&suite::all(project)?, &is_wanted, &mut Record::default());
    attacks::report(&session.finish().passed, json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_guard_and_its_control_run_in_ci() -> Result<()> {
        let guards = attacks::tests()?;
        assert_eq!(guards.intersection(&full_only()).next(), None);
        Ok(())
    }
}
