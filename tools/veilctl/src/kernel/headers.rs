//! A Debian package of the tree for building modules, as dkms looks for it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use veil_deb::Deb;
use veil_kbuild::run;

use super::Kernel;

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
        let script = root.join("DEBIAN/postinst");
        let hooks = "/etc/kernel/header_postinst.d";
        let text = format!(
            "#!/bin/sh\n[ ! -d {hooks} ] || run-parts --exit-on-error --arg='{release}' {hooks}\n"
        );
        fs::write(&script, text)?;
        fs::set_permissions(script, Permissions::from_mode(0o755))?;
        let deb = Deb {
            name: &name.to_lowercase().replace('_', "-"),
            section: "kernel",
            description: &[&format!(
                "headers for building modules for Veil's Linux {release}"
            )],
            fields: &[
                format!("Depends: {}", Self::BUILD_PACKAGES.join(", ")),
                "Recommends: libssl3".into(),
                "Provides: linux-headers".into(),
            ],
        };
        deb.build(root, package)
    }
}
