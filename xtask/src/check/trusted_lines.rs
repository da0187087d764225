//! Counts what each trusted program is made of: our own lines, but for tests, and others' crates.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, rust};

/// A package's name, and then any flags for its features.
pub type Package = &'static [&'static str];

pub const MONITOR: Package = &["veil-monitor"];
pub const SERVICES: Package = &[rust::SERVICES, "--no-default-features"];
pub const GATE: Package = &["veil-gate"];

/// Each program's limits, of lines and of crates.
const LIMITS: [(&str, Package, usize, usize); 3] = [
    ("at VMPL0", MONITOR, 5000, 28),
    ("at VMPL1", SERVICES, 12_300, 63),
    ("in the gate", GATE, 2900, 1),
];

pub fn check(project: &Project) -> Result<()> {
    for (place, package, most_lines, most_crates) in LIMITS {
        let (code, crates) = of(project, package)?;
        let (lines, crates) = (code.len(), crates.len());
        eprintln!(
            "Trusted {place}: {lines} lines of at most {most_lines}, {crates} crates of at most {most_crates}"
        );
        ensure!(
            lines <= most_lines && crates <= most_crates,
            "too much code runs {place}; `cargo xtask census` names the crates"
        );
    }
    Ok(())
}

/// The lines of all our crates that a program depends on, and the names of the other crates.
/// Procedural macros do not count, since they leave no code of their own.
pub fn of(project: &Project, package: Package) -> Result<(Vec<String>, BTreeSet<String>)> {
    let mut tree = rust::cargo(project);
    tree.args(["tree", "--edges=normal,no-proc-macro", "--prefix=none"]);
    tree.args(["--no-dedupe", "--features=bare-metal", "--target"]);
    tree.arg(rust::target_of(package[0]));
    let tree = tree.arg("--package").args(package).read()?;
    let (mut code, mut others) = (Vec::new(), BTreeSet::new());
    for line in BTreeSet::from_iter(tree.lines()) {
        match line.split_once(" (") {
            Some((_, folder)) => {
                let folder = Path::new(folder.trim_end_matches(')'));
                code.extend(code_in(&folder.join("src"))?);
            }
            None => _ = others.insert(line.into()),
        }
    }
    Ok((code, others))
}

/// The lines of code of all modules in a folder.
fn code_in(folder: &Path) -> Result<Vec<String>> {
    let mut modules = Vec::new();
    let mut test_modules = Vec::new();
    for name in files::list(folder)? {
        let text = files::read_text(&folder.join(&name))?;
        let (lines, declared) = code(&text);
        let children = match name.file_stem().and_then(|stem| stem.to_str()) {
            Some("lib" | "main" | "mod") => name.with_file_name(""),
            _ => name.with_extension(""),
        };
        test_modules.extend(declared.iter().map(|module| children.join(module)));
        let lines = Vec::from_iter(lines.into_iter().map(String::from));
        modules.push((name.with_extension(""), lines));
    }
    modules.retain(|(name, _)| !test_modules.iter().any(|module| name.starts_with(module)));
    Ok(modules.into_iter().flat_map(|(_, lines)| lines).collect())
}

/// The lines of code in `text`, and the modules in other files that it declares for tests only.
/// This leans on rustfmt: an item ends with the first `;` or `}` at its own indentation.
fn code(text: &str) -> (Vec<&str>, Vec<&str>) {
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let (mut code, mut test_modules) = (Vec::new(), Vec::new());
    let mut lines = text.lines().filter(|line| {
        let line = line.trim();
        !line.is_empty() && !line.starts_with("//")
    });
    while let Some(line) = lines.next() {
        if line.trim() != "#[cfg(test)]" {
            code.push(line);
            continue;
        }
        let ends_item =
            |next: &&str| indentation(next) <= indentation(line) && next.ends_with([';', '}', ',']);
        let last = lines.find(ends_item).unwrap_or_default();
        let declaration = last
            .strip_suffix(';')
            .and_then(|rest| rest.split_once("mod "));
        test_modules.extend(declaration.map(|(_, name)| name));
    }
    (code, test_modules)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_blanks_and_tests_do_not_count_but_code_after_a_test_does() {
        let text = "//! About\n\nfn one() {}\n#[cfg(test)]\nmod tests {\n    fn inner() {\n    }\n}\n\
                    fn two() {\n    // Why\n}\n";
        assert_eq!(code(text), (vec!["fn one() {}", "fn two() {", "}"], vec![]));
    }

    #[test]
    fn a_file_is_left_out_only_if_it_is_declared_for_tests() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let write = |name, text| files::write(&folder.path().join(name), text);
        write("lib.rs", "mod tests;\n#[cfg(test)]\nmod fake;\n")?;
        write("tests.rs", "fn counted() {}\n")?;
        write("fake.rs", "mod deeper;\n")?;
        write("fake/deeper.rs", "fn ignored() {}\n")?;
        assert_eq!(code_in(folder.path())?.len(), 2);
        Ok(())
    }
}
