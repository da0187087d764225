//! Unmodified programs for the tests: Debian's own, and some in target/veil-test/.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::apt::{self, Apt};
use crate::cache::{self, Key};
use crate::project::Project;
use crate::{files, initrd, progress};

/// The two libraries are for nginx.
pub const PACKAGES: &[&str] = &[
    "golang-1.19-go",
    "libpcre2-8-0",
    "libssl3",
    "openssl",
    "python3",
    "sqlite3",
    "systemd",
];
/// rsyslog, its driver for TLS, and those of its libraries that not every Debian system has.
const RSYSLOG: &[&str] = &["rsyslog", "rsyslog-openssl", "libestr0", "libfastjson4"];
/// For the kernel's features. They run in a guest, with their own libraries.
const SERVER_TOOLS: &[&str] = &[
    "acl",
    "apparmor",
    "cryptsetup-bin",
    "iproute2",
    "libcap2-bin",
    "nftables",
    "wireguard-tools",
    "xfsprogs",
];
const POSTGRES: &[&str] = &["dash", "postgresql-15", "postgresql-client-15", "tzdata"];
const GO: &str = "/usr/lib/go-1.19/bin/go";

pub fn build(project: &Project) -> Result<()> {
    files::copy(&nginx(project)?, &project.fixture("programs/nginx"))?;
    rsyslog(project)?;
    with_libraries(project, "tools", SERVER_TOOLS, &["usr/share"])?;
    go_server(project)
}

/// Unpacks packages and their libraries as the fixture `name`, less the folders in `unused`.
fn with_libraries(project: &Project, name: &str, packages: &[&str], unused: &[&str]) -> Result<()> {
    let key = Key::new().bytes(packages.join(" "));
    let unpacked = cache::result(project, &format!("source-{name}"), &key, |out| {
        let debs = tempfile::tempdir()?;
        Apt::new(project, None)?.download_with_libraries(packages, debs.path())?;
        // PostgreSQL needs these two only to compile queries.
        let is_needed = |name: &PathBuf| {
            !["libllvm", "libz3"]
                .iter()
                .any(|it| name.to_string_lossy().starts_with(it))
        };
        let mut names = files::list(debs.path())?.into_iter().filter(is_needed);
        names.try_for_each(|name| apt::unpack(&debs.path().join(name), out))?;
        unused
            .iter()
            .try_for_each(|it| files::remove(&out.join(it)))
    })?;
    files::link(&unpacked, &project.fixture(name))
}

pub fn postgres(project: &Project) -> Result<()> {
    let unused = [
        "usr/share/doc",
        "usr/share/locale",
        "usr/lib/postgresql/15/lib/bitcode",
        "usr/lib/x86_64-linux-gnu/gconv",
    ];
    with_libraries(project, "postgres", POSTGRES, &unused)
}

/// Unpacks rsyslog into one folder, which the tests give it as its path of libraries and modules.
fn rsyslog(project: &Project) -> Result<()> {
    let key = Key::new().bytes(RSYSLOG.join(" "));
    let unpacked = cache::result(project, "source-rsyslog", &key, |out| {
        Apt::new(project, None)?.download(RSYSLOG, out)?;
        RSYSLOG
            .iter()
            .try_for_each(|name| apt::unpack(&apt::find(out, &format!("{name}_"), ".deb")?, out))
    })?;
    let out = project.fixture("rsyslog");
    files::copy(
        &initrd::locate(&unpacked, "sbin/rsyslogd")?,
        &out.join("rsyslogd"),
    )?;
    let libraries = unpacked.join("usr/lib/x86_64-linux-gnu");
    for name in files::list(&libraries)? {
        files::copy(
            &libraries.join(&name),
            &out.join(name.file_name().unwrap_or_default()),
        )?;
    }
    Ok(())
}

/// Unpacks nginx and returns its path. Installing it would start a server.
pub fn nginx(project: &Project) -> Result<PathBuf> {
    let unpacked = cache::result(project, "source-nginx", &Key::new(), |out| {
        Apt::new(project, None)?.download(&["nginx"], out)?;
        apt::unpack(&apt::find(out, "nginx_", ".deb")?, out)
    })?;
    initrd::locate(&unpacked, "sbin/nginx")
}

fn go_server(project: &Project) -> Result<()> {
    let source = project.root.join("tests/tests/programs/server.go");
    let built = cache::result(project, "go-server", &Key::new().file(&source)?, |out| {
        let mut go = Command::new(GO);
        go.env_remove("GOROOT").env("CGO_ENABLED", "0");
        go.args(["build", "-o", "server"]).arg(&source);
        progress::step("Building the Go server", go.current_dir(out))
    })?;
    files::copy(&built.join("server"), &project.fixture("programs/server"))
}
