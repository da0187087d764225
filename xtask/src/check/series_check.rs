//! Tries the exported series for Linux on two point releases, as a kernel maintainer would.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use veil_kbuild::{Kbuild, Options};

use crate::cache::{self, Key};
use crate::overlay::Overlay;
use crate::process::{CommandExt, jobs};
use crate::project::Project;
use crate::work_tree::{Tarball, WorkTree};
use crate::{files, kvm, linux, series, setup};

/// Its Linux 6.12 is older than that of Debian 12's security updates.
const OTHER_SUITE: &str = "bookworm-backports";

struct Series {
    exported: PathBuf,
    overlay: Overlay,
    /// A configuration in which all of it is built.
    options: Options,
}

pub fn run(project: &Project) -> Result<()> {
    setup::packages(&[setup::BASE_PACKAGES, linux::PACKAGES].concat())?;
    let folder = tempfile::tempdir()?;
    series::export(project, folder.path())?;
    let host = [kvm::SMALL_CONFIG, kvm::HOST_CONFIG, kvm::KUNIT_TEST_CONFIG];
    let all = [
        Series {
            exported: folder.path().join("kvm"),
            overlay: kvm::overlay(project)?,
            options: linux::options(project, &host)?,
        },
        Series {
            exported: folder.path().join("guest-linux"),
            overlay: linux::overlay(project)?,
            options: linux::options(project, &linux::CONFIGS)?,
        },
    ];
    let older = linux::debian_tarball(project, Some(OTHER_SUITE))?;
    let mut versions = BTreeSet::new();
    for series in &all {
        for tarball in [&linux::tarball(project)?, &older] {
            let name = series.exported.file_name().unwrap_or_default().display();
            let outcome = check(project, series, tarball);
            let (version, objects) = outcome.with_context(|| {
                format!("the {name} series fails on {}", tarball.path.display())
            })?;
            println!(
                "{name} on Linux {version}: git am applies it, checkpatch passes it, and W=1 adds \
                 no warning to {objects} objects"
            );
            versions.insert(version);
        }
    }
    ensure!(versions.len() == 2, "both tarballs hold the same release");
    Ok(())
}

/// Gives the release's version, and how many objects were built. A success is remembered.
fn check(project: &Project, series: &Series, tarball: &Tarball) -> Result<(String, usize)> {
    let key = Key::new().bytes(include_str!("series_check.rs"));
    let key = key.bytes(&tarball.sha256).bytes(series.options.text());
    let key = key.folder(&series.exported)?;
    let passed = cache::result(project, "series-check", &key, |out| {
        let tree = WorkTree::open(project, "series", tarball)?;
        let kbuild = tree.kbuild(tree.build());
        let version = kbuild.version(&tarball.path)?;
        eprintln!("Checking a series on Linux {version}");
        series::check_with_git_am(&tree, &series.overlay, &series.exported)?;
        tree.sync(&series.overlay)?;
        checkpatch(&tree, &series.exported)?;

        kbuild.configure(None, &series.options)?;
        let objects = objects(&tree.source(), &series.overlay)?;
        ensure_no_new_warning(&tree, &kbuild, &series.overlay, &objects)?;
        files::write(&out.join("version"), version)?;
        files::write(&out.join("objects"), objects.len().to_string())
    })?;
    let read = |name| files::read_text(&passed.join(name));
    Ok((read("version")?, read("objects")?.parse()?))
}

fn checkpatch(tree: &WorkTree, exported: &Path) -> Result<()> {
    let mut perl = Command::new("perl");
    perl.current_dir(tree.source()).arg("scripts/checkpatch.pl");
    // Whoever sends a series upstream signs it off, and adds it to MAINTAINERS.
    perl.args(["--no-signoff", "--ignore=FILE_PATH_CHANGES"]);
    perl.args(["--quiet", "--show-types", "--patch"]);
    perl.args(series::patches(exported)?).read().map(drop)
}

/// The objects of the touched C files. A file that no Makefile names is included by another.
fn objects(source: &Path, overlay: &Overlay) -> Result<Vec<PathBuf>> {
    let is_named = |object: &PathBuf| {
        object.ancestors().skip(1).take(2).any(|folder| {
            let name = object.strip_prefix(folder).ok().and_then(Path::to_str);
            let makefile = files::read_text(&source.join(folder).join("Makefile"));
            makefile.is_ok_and(|text| text.split_whitespace().any(|word| Some(word) == name))
        })
    };
    let touched = overlay.touched()?.into_iter();
    let c_files = touched.filter(|path| path.extension() == Some("c".as_ref()));
    let objects = c_files.map(|path| path.with_extension("o"));
    // KVM's common files are named by a variable.
    let built = |object: &PathBuf| is_named(object) || object.starts_with("virt/kvm");
    Ok(objects.filter(built).collect())
}

/// Upstream's files are built for comparison only if ours give a warning at all.
fn ensure_no_new_warning(
    tree: &WorkTree,
    kbuild: &Kbuild,
    overlay: &Overlay,
    objects: &[PathBuf],
) -> Result<()> {
    let ours = warnings(kbuild, objects)?;
    if ours.is_empty() {
        return Ok(());
    }
    let is_old = |object: &&PathBuf| !overlay.files.contains_key(&object.with_extension("c"));
    let old_objects = Vec::from_iter(objects.iter().filter(is_old).cloned());
    tree.sync(&Overlay::default())?;
    files::remove(&kbuild.output.join(".options"))?;
    kbuild.make().arg("olddefconfig").read()?;
    let upstream = warnings(kbuild, &old_objects)?;
    let new = Vec::from_iter(ours.difference(&upstream).cloned());
    ensure!(new.is_empty(), "W=1 has new warnings:\n{}", new.join("\n"));
    Ok(())
}

fn warnings(kbuild: &Kbuild, objects: &[PathBuf]) -> Result<BTreeSet<String>> {
    // An object that is up to date would print nothing.
    for object in objects {
        files::remove(&kbuild.output.join(object))?;
    }
    let mut make = kbuild.make();
    make.args(["-s", "W=1", &jobs()]).env("LC_ALL", "C");
    make.args(objects.iter().map(|object| target_of(object)));
    let output = make.output()?;
    let messages = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "it does not build:\n{messages}");
    Ok(messages.lines().filter_map(without_position).collect())
}

/// Kbuild reaches KVM's common files only from the architecture's folder.
fn target_of(object: &Path) -> PathBuf {
    match object.starts_with("virt/kvm") {
        true => Path::new("arch/x86/kvm/../../..").join(object),
        false => object.to_owned(),
    }
}

/// A warning's file and text. Our patches move upstream's lines.
fn without_position(line: &str) -> Option<String> {
    let (place, text) = line.split_once("warning: ")?;
    let file = place.split(':').next()?;
    Some(format!("{file}: {text}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_that_has_only_moved_is_the_same() {
        let before = without_position("a.c:10:5: warning: unused 'x'");
        assert_eq!(before, without_position("a.c:14:5: warning: unused 'x'"));
        assert_ne!(before, without_position("b.c:10:5: warning: unused 'x'"));
        assert_eq!(without_position("   10 | int x;"), None);
    }
}
