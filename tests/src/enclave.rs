//! C programs for a VM, built by `veil-cc` and natively.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Outcome, Project, checkout, install_tree};

pub fn veil_cc() -> Command {
    let path = install_tree().join("bin/veil-cc");
    assert!(path.exists(), "run `cargo xtask build sdk` first");
    Command::new(path)
}

/// Debian's compiler for musl, with none of our code. It links statically, and sees Linux's headers.
pub fn native_cc() -> Command {
    let mut cc = Command::new("musl-gcc");
    cc.args(["-static", "-idirafter"]);
    cc.arg(install_tree().join("share/veil/sdk/include"));
    cc
}

impl Project {
    /// Links a program for an enclave, as `name` in the share, and returns its path outside the VM. The
    /// arguments are the compiler's, with paths from the top of the checkout.
    #[track_caller]
    pub fn share_enclave(
        &self,
        name: &str,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> PathBuf {
        compile(veil_cc(), arguments, self.share().join(name))
    }

    /// Like [`Project::share_enclave`], with [`native_cc`].
    #[track_caller]
    pub fn share_native(
        &self,
        name: &str,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> PathBuf {
        compile(native_cc(), arguments, self.share().join(name))
    }

    /// Copies a file or a folder of target/veil-test/ to `name` in the share.
    #[track_caller]
    pub fn share_fixture(&self, name: &str, fixture: impl AsRef<Path>) {
        let source = checkout().join("target/veil-test").join(fixture);
        assert!(
            source.exists(),
            "{} is missing: see docs/building.md",
            source.display()
        );
        let mut cp = Command::new("cp");
        cp.arg("-RTH").arg(source).arg(self.share().join(name));
        Outcome::of(cp).success();
    }
}

#[track_caller]
fn compile(
    mut cc: Command,
    arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    program: PathBuf,
) -> PathBuf {
    // A guest may still be running a program of that name.
    let _ = fs::remove_file(&program);
    cc.args(["-O1", "-Wall", "-Werror"]).args(arguments);
    cc.arg("-o").arg(&program).current_dir(checkout());
    Outcome::of(cc).success();
    program
}

/// The text of a manifest, changed so that its protected directories open with no owner present.
pub fn stateless(manifest: &str) -> String {
    manifest.replace("[[protected]]\n", "[[protected]]\nneeds-state = false\n")
}
