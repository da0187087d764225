//! What Veil's own Debian packages need beyond their files.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use veil_deb::Deb;

use crate::files;
use crate::process::CommandExt;

pub fn build(package: &Deb, root: &Path, out: &Path) -> Result<()> {
    for page in files::list(&root.join("usr/share/man"))? {
        let mut gzip = Command::new("gzip");
        gzip.args(["--no-name", "--best"]);
        gzip.arg(root.join("usr/share/man").join(page)).read()?;
    }
    let built = tempfile::NamedTempFile::new()?;
    package.build(root, built.path())?;
    files::write(out, files::read(built.path())?)
}

/// The `Depends` line for the shared libraries that these programs need.
pub fn dependencies(programs: &[PathBuf]) -> Result<String> {
    let folder = tempfile::tempdir()?;
    files::write(&folder.path().join("debian/control"), "")?;
    let mut tool = Command::new("dpkg-shlibdeps");
    tool.current_dir(folder.path()).arg("-O").args(programs);
    let line = tool.read()?;
    let list = line.trim().strip_prefix("shlibs:Depends=");
    let list = list.context("dpkg-shlibdeps named no libraries")?;
    Ok(format!("Depends: {list}"))
}
