//! Downloads from the machine's own Debian mirror. Apt gets private lists, so this needs no root
//! and leaves the machine's package state alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::cache::{self, Key};
use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, progress};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// A folder with the files of a source package from `suite`, which the machine need not follow.
pub fn source_package(project: &Project, suite: &str, package: &str) -> Result<PathBuf> {
    let key = Key::new().bytes(suite);
    cache::result(project, &format!("source-{package}"), &key, |out| {
        let apt = Apt::of_suite(project, "deb-src", suite)?;
        let mut get = apt.command("apt-get");
        get.args(["source", "--download-only", "--only-source", package]);
        let title = format!("Downloading the source of {package} from {suite}");
        progress::step(&title, get.current_dir(out))
    })
}

/// The release whose source packages go into the SDK and its tests.
pub const SUITE: &str = "bookworm";

/// A downloaded source package of [`SUITE`], by its .dsc file.
pub struct Source(PathBuf);

impl Source {
    pub fn get(project: &Project, package: &str) -> Result<Self> {
        find(&source_package(project, SUITE, package)?, package, ".dsc").map(Self)
    }

    pub fn add_to(&self, key: Key) -> Result<Key> {
        key.file(&self.0)
    }

    /// Creates the folder `out`, with Debian's patches applied. Apt has checked the files.
    pub fn unpack(&self, out: &Path) -> Result<()> {
        let mut dpkg = Command::new("dpkg-source");
        dpkg.args(["--no-check", "--no-copy", "--extract"]);
        dpkg.arg(&self.0).arg(out).read().map(drop)
    }
}

/// Apt with lists of its own, fresh from the mirror, and with no package counted as installed.
pub struct Apt {
    state: PathBuf,
    own_sources: bool,
    _lock: cache::Lock,
}

impl Apt {
    /// Follows the given line of sources.list, or else the machine's sources.
    pub fn new(project: &Project, source: Option<&str>) -> Result<Self> {
        let name = Key::new().bytes(source.unwrap_or_default()).name();
        let apt = Self {
            state: project.cache.join("apt").join(name),
            own_sources: source.is_some(),
            _lock: cache::lock(project, "apt")?,
        };
        for folder in ["lists/partial", "cache/archives/partial", "none"] {
            files::create_folder(&apt.state.join(folder))?;
        }
        files::write(&apt.state.join("status"), "")?;
        files::write(&apt.state.join("sources.list"), source.unwrap_or_default())?;
        // Apt's exit status here is no guide: one unreachable third-party source makes it fail.
        let updated = progress::step(
            "Reading package lists",
            apt.command("apt-get").arg("update"),
        );
        let mut targets = apt.command("apt-get");
        let targets = targets
            .args(["indextargets", "--format=$(ORIGIN)"])
            .read()?;
        if !targets.contains("Debian") {
            updated?;
            bail!("apt could not read a package list from a Debian mirror");
        }
        Ok(apt)
    }

    /// Follows one suite of the machine's mirror. `kind` is `deb` or `deb-src`.
    pub fn of_suite(project: &Project, kind: &str, suite: &str) -> Result<Self> {
        let line = format!("{kind} [signed-by={KEYRING}] {} {suite} main", mirror()?);
        Self::new(project, Some(&line))
    }

    /// Downloads exactly these binary packages into `out`.
    pub fn download(&self, packages: &[&str], out: &Path) -> Result<()> {
        let mut get = self.command("apt-get");
        get.arg("download").args(packages).current_dir(out);
        let title = match packages {
            [one] => format!("Downloading {one}"),
            many => format!("Downloading {} packages for the guest", many.len()),
        };
        progress::step(&title, &mut get)
    }

    /// Leaves out the other dependencies, which are there for installation scripts.
    pub fn download_with_libraries(&self, packages: &[&str], out: &Path) -> Result<()> {
        let needed = self.with_dependencies(packages)?;
        let is_script = |name: &str| name.contains("perl") || name.contains("python");
        let is_library = |name: &&str| name.starts_with("lib") && !is_script(name);
        let libraries = needed.iter().map(String::as_str);
        let libraries = libraries.filter(|it| is_library(it) || *it == "zlib1g");
        self.download(
            &Vec::from_iter(libraries.chain(packages.iter().copied())),
            out,
        )
    }

    /// `packages` and all that they need.
    pub fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let mut get = self.command("apt-get");
        get.args(["install", "--simulate", "--no-install-recommends"]);
        let plan = get.args(packages).read()?;
        let steps = plan.lines().filter_map(|line| line.strip_prefix("Inst "));
        let names = steps.filter_map(|step| step.split(' ').next());
        Ok(names.map(str::to_owned).collect())
    }

    pub fn command(&self, program: &str) -> Command {
        let mut places = vec![
            ("Dir::State::Lists", "lists"),
            ("Dir::State::status", "status"),
            ("Dir::Cache", "cache"),
        ];
        if self.own_sources {
            places.push(("Dir::Etc::SourceList", "sources.list"));
            places.push(("Dir::Etc::SourceParts", "none"));
        }
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").arg("-oAcquire::Languages=none");
        for (option, place) in places {
            command.arg(format!("-o{option}={}", self.state.join(place).display()));
        }
        command
    }
}

/// The address from which this machine gets its own Debian release.
pub fn mirror() -> Result<String> {
    let mut get = Command::new("apt-get");
    get.args(["indextargets", "--no-release-info"]);
    let targets = get.arg("--format=$(RELEASE) $(REPO_URI)").read()?;
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    find_mirror(&targets, &os_release)
        .map(str::to_owned)
        .context("apt's configuration names no Debian mirror")
}

fn find_mirror<'a>(targets: &'a str, os_release: &str) -> Option<&'a str> {
    let mut settings = os_release.lines();
    let codename = settings.find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    let aliases = ["stable", "oldstable", "testing", "unstable", "sid"];
    let mut sources = targets.lines().filter_map(|line| line.split_once(' '));
    let (_, address) =
        sources.find(|(release, _)| Some(*release) == codename || aliases[..].contains(release))?;
    Some(address)
}

/// The one file in `folder` whose name starts and ends so.
pub fn find(folder: &Path, start: &str, end: &str) -> Result<PathBuf> {
    let matches = |name: &PathBuf| {
        let name = name.to_string_lossy();
        name.starts_with(start) && name.ends_with(end)
    };
    let name = files::list(folder)?.into_iter().find(matches);
    let name = name.with_context(|| format!("{} has no {start}*{end}", folder.display()))?;
    Ok(folder.join(name))
}

/// Unpacks a .deb file into `out`, running none of its scripts.
pub fn unpack(package: &Path, out: &Path) -> Result<()> {
    let mut dpkg = Command::new("dpkg-deb");
    dpkg.arg("--extract").arg(package).arg(out).read().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mirror_is_the_source_of_the_machines_own_release() {
        let targets = "tools file:/vendor/\n\
                       bookworm-security file:/security/\n\
                       bookworm file:/debian/\n";
        let release = "ID=debian\nVERSION_CODENAME=bookworm\n";
        assert_eq!(find_mirror(targets, release), Some("file:/debian/"));
        assert_eq!(find_mirror(targets, "VERSION_CODENAME=other\n"), None);
    }
}
