//! What changes a program's measurement, and what does not.

use std::collections::BTreeSet;
use std::process::Command;

use veil_tests::{Outcome, Project};

use crate::{c_file, predicted};

#[test]
fn code_and_settings_are_measured_but_symbols_are_not() {
    let project = Project::new();
    let source = &c_file("libc");
    let variants = [
        "-g",
        "-O2",
        "--veil-debug",
        "--veil-threads=8",
        "-Wl,--gc-sections",
    ];
    let measurements = variants.map(|option| {
        let program = project.share_enclave("program", [source, option]);
        let before = predicted(&program);
        let mut strip = Command::new("strip");
        strip.arg(&program);
        Outcome::of(strip).success();
        assert_eq!(predicted(&program), before, "{option}");
        before
    });
    assert_eq!(BTreeSet::from_iter(&measurements).len(), variants.len());
    assert_eq!(
        predicted(&project.share_enclave("again", [source, "-s"])),
        measurements[0]
    );
}
