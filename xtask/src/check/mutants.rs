//! Tries each mutant that cargo-mutants makes of the firmware's checks. Its own runner can neither
//! build firmware nor boot it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::cache::{self, Key};
use crate::process::CommandExt;
use crate::project::Project;
use crate::workshop::Test::{self, Host, Vm};
use crate::workshop::Workshop;
use crate::{files, progress, rust};

const VERSION: &str = "27.1.0";
const SURVIVORS: &str = "tests/mutants.txt";

const BOOT: Test = Vm("boot", "one_vcpu_and_512m");
const REQUESTS: Test = Vm("guards", "--skip stops_the_vm --skip foundations");
const ENCLAVES: Test = Vm("enclave_guards", "kernel:: --skip stops_the_vm");
const RESCUE: Test = Vm("log", "a_call_that_panics strict_halts");
const POLLING: Test = Vm("log", "switches::polled");

/// The first start of a path that fits gives a file's tests, which run until one fails.
const TESTS: &[(&str, &[Test])] = &[
    (
        "monitor/",
        &[BOOT, REQUESTS, Vm("guards", "before_linux_makes_it")],
    ),
    ("services/host/src/gate.rs", &[ENCLAVES]),
    (
        "services/host/src/keeper.rs",
        &[BOOT, Vm("kci", "requests:: executing_data")],
    ),
    ("services/host/src/snp/poller.rs", &[POLLING]),
    ("services/host/src/snp/rescue.rs", &[RESCUE]),
    ("services/host/src/snp", &[BOOT, POLLING, RESCUE]),
    (
        "services/host/",
        &[Host("veil-service-host"), BOOT, REQUESTS, RESCUE],
    ),
    ("platform/", &[Host("veil-platform")]),
    ("services/api/", &[Host("veil-service"), Host("veil-kci")]),
    ("services/channel/", &[Host("veil-channel-client")]),
    ("services/enc/gate/src/main.rs", &[ENCLAVES]),
    (
        "services/enc/space/",
        &[Host("veil-enc"), Host("veil-space")],
    ),
    ("services/enc/", &[Host("veil-enc")]),
    (
        "services/kci/module/",
        &[Host("veil-module"), Host("veil-kci")],
    ),
    ("services/kci/", &[Host("veil-kci")]),
    ("services/handover/", &[Host("veil-handover")]),
    ("services/formats/", &[Host("veil-log"), Host("veil-enc")]),
    ("services/log/", &[Host("veil-log")]),
];

#[derive(clap::Args)]
pub struct Options {
    /// Only the files whose paths start so
    paths: Vec<String>,
}

#[derive(Deserialize)]
struct Mutant {
    /// The file, line and column, and then the change.
    name: String,
    file: String,
    genre: String,
    span: Span,
    replacement: String,
}

#[derive(Deserialize)]
struct Span {
    start: Place,
    end: Place,
}

/// Both count from 1, in characters.
#[derive(Deserialize)]
struct Place {
    line: usize,
    column: usize,
}

impl Place {
    fn offset_in(&self, text: &str) -> usize {
        let lines = text.split_inclusive('\n').take(self.line - 1);
        let start: usize = lines.map(str::len).sum();
        let before = text[start..].chars().take(self.column - 1);
        start + before.map(char::len_utf8).sum::<usize>()
    }
}

impl Mutant {
    fn apply(&self, text: &str) -> String {
        let [start, end] = [&self.span.start, &self.span.end].map(|it| it.offset_in(text));
        [&text[..start], &self.replacement, &text[end..]].concat()
    }

    /// The file and the changed line: a name that outlasts changes elsewhere.
    fn lasting_name(&self, text: &str) -> String {
        let change = self.name.split_once(": ").unwrap_or_default().1;
        let change = match change.rsplit_once(" in ") {
            Some(_) => {
                let mutated = self.apply(text);
                let line = mutated.lines().nth(self.span.start.line - 1);
                let function = change.rsplit([' ', ':']).next().unwrap_or_default();
                format!("{function}: {}", line.unwrap_or_default().trim())
            }
            None => change.into(),
        };
        format!("{}: {change}", self.file)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Caught,
    DoesNotCompile,
    /// As `SURVIVORS` explains.
    Harmless,
    Missed,
}

/// `build_for_vms` is called before the first test that needs one.
pub fn try_all(
    project: &Project,
    workshop: &Workshop,
    options: &Options,
    build_for_vms: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut list = Command::new(install(project)?);
    list.args(["mutants", "--workspace", "--list", "--json"]);
    let mut mutants: Vec<Mutant> =
        serde_json::from_str(&list.current_dir(&workshop.source).read()?)?;
    let is_chosen = |it: &Mutant| options.paths.iter().any(|path| it.file.starts_with(path));
    // cargo-mutants lists those that drop a field of a literal whatever its filters say.
    mutants.retain(|it| it.genre != "StructField");
    mutants.retain(|it| options.paths.is_empty() || is_chosen(it));
    ensure!(!mutants.is_empty(), "no such file has mutants");
    let tests = Vec::from_iter(mutants.iter().map(|it| tests_of(&it.file)));
    let tests = Result::<Vec<_>>::from_iter(tests)?;
    if tests.concat().iter().any(|test| matches!(test, Vm(..))) {
        build_for_vms()?;
    }

    let survivors = files::read_text(&project.root.join(SURVIVORS))?;
    let mut fates = BTreeMap::<Fate, usize>::new();
    for (mutant, tests) in mutants.iter().zip(tests) {
        let text = files::read_text(&workshop.source.join(&mutant.file))?;
        let name = mutant.lasting_name(&text);
        let key = Key::new().bytes(mutant.apply(&text));
        let record = project.target("workshop/caught").join(key.name());
        let fate = if record.exists() {
            Fate::Caught
        } else if survivors.lines().any(|line| line == name) {
            Fate::Harmless
        } else {
            try_one(workshop, mutant, tests)?
        };
        match fate {
            Fate::Caught => files::write(&record, &name)?,
            Fate::Missed => println!("missed, at line {}: {name}", mutant.span.start.line),
            Fate::DoesNotCompile | Fate::Harmless => (),
        }
        *fates.entry(fate).or_default() += 1;
    }
    println!("{} mutants: {fates:?}", mutants.len());
    ensure!(
        !fates.contains_key(&Fate::Missed),
        "give each missed mutant a test, or a reason in {SURVIVORS}"
    );
    Ok(())
}

fn tests_of(file: &str) -> Result<&'static [Test]> {
    let row = TESTS.iter().find(|(start, _)| file.starts_with(start));
    Ok(row.with_context(|| format!("{file} has no tests"))?.1)
}

fn try_one(workshop: &Workshop, mutant: &Mutant, tests: &[Test]) -> Result<Fate> {
    let file = &mutant.file;
    let limits = tests.iter().map(|&test| workshop.try_sound(file, test));
    let limits = Result::<Vec<_>>::from_iter(limits)?;
    let judge = || {
        for (&test, limit) in tests.iter().zip(limits) {
            if workshop.build(file, test).is_err() {
                return Ok(Fate::DoesNotCompile);
            }
            let verdict = workshop.run(test, limit)?;
            if !verdict.has_passed {
                let how = if verdict.time < limit {
                    "fails"
                } else {
                    "hangs"
                };
                eprintln!("{test:?} {how}: {}", mutant.name);
                return Ok(Fate::Caught);
            }
        }
        Ok(Fate::Missed)
    };
    workshop.with_change(file, |text| mutant.apply(text), judge)?
}

fn install(project: &Project) -> Result<PathBuf> {
    let key = Key::new().bytes(VERSION);
    let root = cache::result(project, "cargo-mutants", &key, |out| {
        let mut cargo = rust::cargo(project);
        cargo.args(["install", "--locked", "--debug", "cargo-mutants"]);
        cargo.args(["--version", VERSION, "--root"]).arg(out);
        progress::step("Building cargo-mutants", &mut cargo)
    })?;
    Ok(root.join("bin/cargo-mutants"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mutant_is_placed_by_characters_and_named_by_its_line() {
        let place = |column| Place { line: 2, column };
        let mutant = Mutant {
            name: "a.rs:2:9: replace && with || in Type::check".into(),
            file: "a.rs".into(),
            genre: "BinaryOperator".into(),
            span: Span {
                start: place(9),
                end: place(11),
            },
            replacement: "||".into(),
        };
        let text = "// é\n    'é' && b\n";
        assert_eq!(mutant.apply(text), "// é\n    'é' || b\n");
        assert_eq!(mutant.lasting_name(text), "a.rs: check: 'é' || b");
    }
}
