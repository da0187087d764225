//! The package for a guest's own root disk: `veil`, and the relay as a service.

use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::Result;
use veil_deb::{Deb, EPOCH};

use super::{deb, licences};
use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, rust};

/// The package's place in the install tree.
pub const FILE: &str = "share/veil/guest/veil-guest-tools.deb";

pub const DEB: Deb = Deb {
    name: "veil-guest-tools",
    section: "admin",
    description: &[
        "tools for Linux under the Veil security monitor",
        "The veil command reaches the monitor's services from inside the guest.",
        "A systemd unit runs the relay through which the VM's owner attests it",
        "and fetches its audit log.",
    ],
    fields: &[],
};

const UNIT: &str = "veil-relay.service";
const SOCKET: &str = "veil-relay.socket";

pub fn build(project: &Project) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (root, usr) = (folder.path(), folder.path().join("usr"));
    let program = usr.join("bin/veil");
    files::copy(&rust::build_guest_command(project)?, &program)?;

    // A link in the package enables the unit even where no installation script can run.
    let units = usr.join("lib/systemd/system");
    let wanted = units.join("sysinit.target.wants");
    for name in [UNIT, SOCKET] {
        let unit = project.root.join("guest/root/etc/veil").join(name);
        files::copy(&unit, &units.join(name))?;
    }
    files::create_folder(&wanted)?;
    symlink(format!("../{UNIT}"), wanted.join(UNIT))?;

    let script = project.root.join("packaging/guest-tools.postinst");
    files::copy(&script, &root.join("DEBIAN/postinst"))?;

    let mut help = Command::new("help2man");
    help.env("SOURCE_DATE_EPOCH", EPOCH);
    help.args(["--no-info", "--name=reach Veil from inside the guest"]);
    let page = help.arg(&program).read()?;
    files::write(&usr.join("share/man/man1/veil.1"), page)?;

    let documents = usr.join("share/doc").join(DEB.name);
    licences::write(project, &["veil"], &documents)?;
    let copyright = project.root.join("packaging/guest-tools.copyright");
    files::copy(&copyright, &documents.join("copyright"))?;
    deb::build(&DEB, root, &project.installed(FILE))
}
