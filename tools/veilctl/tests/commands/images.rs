//! What is refused before a root disk is made or booted.

use std::fs;

use crate::{assert_fails, project, veilctl};

const CLOSED: &str = "--set=guest.host_access=false";

#[test]
fn a_closed_guest_has_an_unverified_root_only_if_that_is_meant() {
    let (folder, root) = (project(), "--set=guest.command_line=root=/dev/vda");
    for command in [&["build"][..], &["run"], &["bundle", "out"]] {
        let arguments = [command, &[CLOSED, root]].concat();
        assert_fails(&folder, &arguments, "guest.unverified_root = true");
    }
    for cure in [
        "--set=guest.unverified_root=true",
        "--set=guest.host_access=true",
    ] {
        let cured = veilctl(&folder, &["build", CLOSED, root, cure]);
        assert!(!String::from_utf8_lossy(&cured.stderr).contains("root disk"));
    }
}

#[test]
fn a_bad_image_is_refused_before_anything_is_installed() {
    let folder = project();
    assert_fails(&folder, &["image"], "has no [image]");
    let open = ["image", "--set=image.packages=nginx"];
    assert_fails(&folder, &open, "guest.host_access is on");
    fs::create_dir_all(folder.path().join("files/app")).unwrap();
    let [root, copy] = ["keys/sealing.key", "files/app/data"].map(|it| folder.path().join(it));
    fs::copy(root, copy).unwrap();
    for (setting, cause) in [
        ("image.files=files", "app/data is a private key"),
        ("image.packages=['--hook=x']", "one of Debian's names"),
        ("image.packages=['a b']", "one of Debian's names"),
        ("image.suite=../x", "one of Debian's names"),
        ("image.files=missing", "image.files: cannot read"),
        ("image.files=.", "holds a private key"),
        ("image.files=keys", "holds a private key"),
    ] {
        assert_fails(&folder, &["image", CLOSED, "--set", setting], cause);
    }
    fs::write(folder.path().join("veil.root"), "mine").unwrap();
    let replacing = ["image", CLOSED, "--set=image.suite=trixie"];
    assert_fails(&folder, &replacing, "--force replaces it");
}
