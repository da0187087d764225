//! Counts our own lines, but for tests, that run at VMPL0 and in ring 0 of VMPL2.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::files;
use crate::project::Project;

/// Each program's limit, and the crates that count towards it.
const PROGRAMS: [(&str, usize, &[&str]); 2] = [
    ("at VMPL0", 5000, &["monitor", "platform", "abi"]),
    (
        "in the gate",
        1500,
        &["services/enc/gate", "services/enc/space"],
    ),
];

pub fn check(project: &Project) -> Result<()> {
    for (place, limit, crates) in PROGRAMS {
        let mut total = 0;
        let mut shares = Vec::new();
        for name in crates {
            let lines = count_module_folder(&project.root.join(name).join("src"))?;
            shares.push(format!("{name} {lines}"));
            total += lines;
        }
        let shares = shares.join(", ");
        eprintln!("Lines {place}: {total} of at most {limit} ({shares})");
        ensure!(total <= limit, "too much code runs {place}");
    }
    Ok(())
}

fn count_module_folder(folder: &Path) -> Result<usize> {
    let mut counts = Vec::new();
    let mut test_modules = Vec::new();
    for name in files::list(folder)? {
        let text = files::read_text(&folder.join(&name))?;
        let (lines, declared) = count(&text);
        let children = match name.file_stem().and_then(|stem| stem.to_str()) {
            Some("lib" | "main" | "mod") => name.with_file_name(""),
            _ => name.with_extension(""),
        };
        test_modules.extend(declared.iter().map(|module| children.join(module)));
        counts.push((name.with_extension(""), lines));
    }
    counts.retain(|(name, _)| !test_modules.iter().any(|module| name.starts_with(module)));
    Ok(counts.iter().map(|(_, lines)| lines).sum())
}

/// The lines of code in `text`, and the modules in other files that it declares for tests only.
/// This leans on rustfmt: an item ends with the first `;` or `}` at its own indentation.
fn count(text: &str) -> (usize, Vec<&str>) {
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let (mut code, mut test_modules) = (0, Vec::new());
    let mut lines = text.lines().filter(|line| {
        let line = line.trim();
        !line.is_empty() && !line.starts_with("//")
    });
    while let Some(line) = lines.next() {
        if line.trim() != "#[cfg(test)]" {
            code += 1;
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
        assert_eq!(count(text), (3, vec![]));
    }

    #[test]
    fn a_file_is_left_out_only_if_it_is_declared_for_tests() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let write = |name, text| files::write(&folder.path().join(name), text);
        write("lib.rs", "mod tests;\n#[cfg(test)]\nmod fake;\n")?;
        write("tests.rs", "fn counted() {}\n")?;
        write("fake.rs", "mod deeper;\n")?;
        write("fake/deeper.rs", "fn ignored() {}\n")?;
        assert_eq!(count_module_folder(folder.path())?, 2);
        Ok(())
    }
}
