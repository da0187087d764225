//! Someone who has neither root nor the checkout.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Outcome, Running, checkout, install_tree};

/// Covers each folder before `--` with an empty one, then runs the rest.
const HIDE: &str = r#"
    until [ "$1" = -- ]; do
        if [ -d "$1" ]; then mount -t tmpfs none "$1" || exit; fi
        shift
    done
    shift; exec "$@""#;
/// Gives the user a range of numbers as `adduser` does, but only in this mount namespace.
const GIVE_RANGE: &str = "echo nobody:100000:65536 >.range; chmod 644 .range
    mount --bind .range /etc/subuid && mount --bind .range /etc/subgid || exit";

pub struct User {
    pub home: TempDir,
    /// Where Veil is installed.
    pub prefix: PathBuf,
    is_owner: bool,
}

impl User {
    pub const ID: &str = "65534";

    /// One who has yet to install Veil, in that folder of the home.
    pub fn new(prefix: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o777)).unwrap();
        Self {
            prefix: home.path().join(prefix),
            home,
            is_owner: false,
        }
    }

    /// One with a copy of the install tree, and with subordinate IDs.
    pub fn owner() -> Self {
        let mut user = Self::new("prefix");
        let mut copy = Command::new("cp");
        copy.arg("-RH").arg(install_tree()).arg(&user.prefix);
        Outcome::of(copy).success();
        user.is_owner = true;
        user
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn receive(&self, file: &Path, name: &str) {
        fs::copy(file, self.file(name)).unwrap();
    }

    /// Runs in a mount namespace of its own, where the checkout and the build cache are empty.
    pub fn start(&self, script: &str) -> Running {
        let cache = env::var_os("VEIL_CACHE").map(PathBuf::from);
        let cache = cache.unwrap_or(env::home_dir().unwrap().join(".cache/veil"));
        let hidden = [checkout(), &cache, "--".as_ref()];
        let mut command = Command::new("env");
        if rustix::process::geteuid().is_root() {
            let range = if self.is_owner { GIVE_RANGE } else { "" };
            command.args(["unshare", "--mount", "sh", "-c"]);
            command.arg([range, HIDE].concat()).arg("sh").args(hidden);
            command.args(["setpriv", "--reuid", Self::ID, "--regid", Self::ID]);
            command.args(["--clear-groups", "--pdeathsig=keep"]);
        } else if !self.is_owner {
            // An owner's subordinate IDs would be lost in a user namespace.
            command.args(["unshare", "--map-root-user", "--mount", "sh", "-c"]);
            command.args([HIDE, "sh"]).args(hidden);
            command.args(["unshare", "--map-user", Self::ID, "--map-group", Self::ID]);
        }
        command.args(["sh", "-ec", script]).current_dir(&self.home);
        // Dpkg looks for root's programs, and Veil must not need them in the path.
        let more = if self.is_owner {
            ""
        } else {
            ":/usr/sbin:/sbin"
        };
        let path = format!("{}/bin:/usr/bin:/bin{more}", self.prefix.display());
        command.env_clear().env("PATH", path);
        command.env("HOME", self.home.path());
        command.env("PREFIX", &self.prefix);
        Running::start(command)
    }

    pub fn sh(&self, script: &str) -> Outcome {
        self.start(script).wait()
    }
}
