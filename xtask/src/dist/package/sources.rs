//! Says where each outside part of the install tree came from, and how to get its source.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::CommandExt;
use crate::project::Project;
use crate::work_tree::Tarball;
use crate::{apt, files, initrd, linux, qemu, series};

pub fn write(project: &Project, documents: &Path) -> Result<()> {
    let source = documents.join("source");
    series::export(project, &source)?;

    let mut text = files::read_text(&project.root.join("packaging/copyright"))?;
    text += "\nThis package was built from:\n\n";
    text += &own_source(project, &source)?;
    let origin = files::read_text(&linux::module_tree(project).join(veil_kbuild::ORIGIN))?;
    let version = origin.lines().find_map(|it| it.strip_prefix("version: "));
    let linux = format!("Linux {}", version.unwrap_or_default());
    text += &describe(&linux, &linux::tarball(project)?);
    text += &describe("QEMU", &qemu::tarball(project)?);
    text += &guest_packages(project, &documents.join("debian"))?;
    files::write(&documents.join("copyright"), text)
}

fn describe(what: &str, tarball: &Tarball) -> String {
    let name = tarball.path.file_name().unwrap_or_default().display();
    format!("  {what}: {name}\n    SHA-256 {}\n", tarball.sha256)
}

/// Packs the files that git tracks, and no others: a checkout may hold a project's private keys.
fn own_source(project: &Project, out: &Path) -> Result<String> {
    if !project.root.join(".git").exists() {
        let version = super::VERSION;
        return Ok(format!("  Veil {version}, from a copy of its source\n"));
    }
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.current_dir(&project.root).args(arguments).read()
    };
    let tracked = git(&["ls-files", "-z"])?;
    let names = tracked.split_terminator('\0');
    let mut tar = super::tar(&project.root, &out.join("veil.tar.gz"));
    tar.args(["--transform=s,^,veil/,S", "--"]);
    tar.args(names.filter(|name| project.root.join(name).exists()));
    tar.read()?;
    let commit = git(&["describe", "--always", "--dirty", "--abbrev=40"])?;
    Ok(format!("  Veil: source/veil.tar.gz\n    commit {commit}"))
}

/// Lists the Debian packages behind the default guest, and copies their copyright files to `out`.
fn guest_packages(project: &Project, out: &Path) -> Result<String> {
    let debs = match &project.sources.debs {
        Some(folder) => folder.clone(),
        None => initrd::download(project)?,
    };
    let mut text = "  These Debian packages (binary: source=version):\n".to_owned();
    let unpacked = tempfile::tempdir()?;
    for name in files::list(&debs)? {
        let text_of_name = name.to_string_lossy();
        if !text_of_name.ends_with(".deb") || text_of_name.starts_with("linux-image-") {
            continue;
        }
        let mut show = Command::new("dpkg-deb");
        show.arg("--showformat=${Package}: ${source:Package}=${source:Version}");
        let line = show.arg("--show").arg(debs.join(&name)).read()?;
        writeln!(text, "    {line}")?;
        apt::unpack(&debs.join(name), unpacked.path())?;
    }
    let folder = unpacked.path().join("usr/share/doc");
    for name in files::list(&folder)? {
        if name.ends_with("copyright") && folder.join(&name).is_file() {
            files::copy(&folder.join(&name), &out.join(name))?;
        }
    }
    Ok(text)
}
