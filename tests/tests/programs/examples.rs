//! The examples, run as their comments say.

use std::env;
use std::process::Command;

use veil_tests::{Outcome, Project, checkout, free_port, install_tree};

fn run(example: &str) -> Outcome {
    let project = Project::new();
    let path = env::var("PATH").unwrap();
    let mut script = Command::new(checkout().join("examples").join(example).join("run.sh"));
    script.env("PATH", format!("{}/bin:{path}", install_tree().display()));
    script.env("PORT", free_port().to_string());
    script.current_dir(project.path());
    Outcome::of(script)
}

#[test]
fn sqlite_answers_from_encrypted_files() {
    let expected = "design,2,75000.0\nsupport,1,52000.0\n";
    assert_eq!(run("enclave").success().replace('\r', ""), expected);
}

#[test]
fn a_two_way_program_proves_its_result() {
    let outcome = run("two-way");
    let expected = "connect: Operation not permitted\nruns: 1\n3 words\nthe register covers";
    assert!(outcome.success().starts_with(expected), "{outcome:?}");
}
