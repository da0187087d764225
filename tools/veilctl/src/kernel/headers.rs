//! A Debian package of the tree for building modules, as dkms looks for it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use veil_kbuild::run;

use super::Kernel;
use crate::debian::EPOCH;

impl Kernel {
    /// What the tree's programs need.
    pub const BUILD_PACKAGES: [&str; 4] = ["gcc", "libc6-dev", "libelf1", "make"];

    pub fn package_headers(&self, package: &Path) -> Result<()> {
        let (release, folder) = (self.release()?, tempfile::tempdir()?);
        let (name, root) = (format!("linux-headers-{release}"), folder.path());
        let modules = root.join("lib/modules").join(&release);
        for folder in [&root.join("DEBIAN"), &root.join("usr/src"), &modules] {
            fs::create_dir_all(folder)?;
        }
        let tree = root.join("usr/src").join(&name);
        run(Command::new("cp").arg("-rT").args([self.headers()?, tree]))?;
        symlink(format!("/usr/src/{name}"), modules.join("build"))?;
        let control = format!(
            "Package: {}\nVersion: {}\nArchitecture: amd64\nMaintainer: The Veil developers\n\
             Section: kernel\nDepends: {}\nRecommends: libssl3\nProvides: linux-headers\n\
             Description: headers for building modules for Veil's Linux {release}\n",
            name.to_lowercase().replace('_', "-"),
            env!("CARGO_PKG_VERSION"),
            Self::BUILD_PACKAGES.join(", "),
        );
        fs::write(root.join("DEBIAN/control"), control)?;
        let script = root.join("DEBIAN/postinst");
        let hooks = "/etc/kernel/header_postinst.d";
        let text = format!(
            "#!/bin/sh\n[ ! -d {hooks} ] || run-parts --exit-on-error --arg='{release}' {hooks}\n"
        );
        fs::write(&script, text)?;
        fs::set_permissions(script, Permissions::from_mode(0o755))?;
        run(Command::new("chmod")
            .args(["-R", "a+rX,go-w,ug-s"])
            .arg(root))?;

        let mut dpkg = Command::new("dpkg-deb");
        dpkg.env("SOURCE_DATE_EPOCH", EPOCH);
        dpkg.args(["--root-owner-group", "-Zgzip", "-z1", "--build"]);
        run(dpkg.args([root, package])).map(drop)
    }
}
