//! The service believes the kernel until the lock, so no process may run before it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use veil_tests::{Outcome, Project, install_tree};

use crate::WITHOUT_KCI;

/// Init mounts /proc before anything else.
const MODPROBE: &str = "#!/bin/busybox sh\n[ -e /proc/self ] || echo \"$*\" >> /before-init\n";

#[test]
fn no_user_mode_helper_runs_before_the_lock() {
    let project = Project::new();
    let modprobe = project.file("sbin/modprobe");
    fs::create_dir(project.file("sbin")).unwrap();
    fs::write(&modprobe, MODPROBE).unwrap();
    fs::set_permissions(&modprobe, Permissions::from_mode(0o755)).unwrap();
    let mut append = Command::new("sh");
    append.current_dir(project.path()).args([
        "-c",
        r#"{ cat "$0" && echo sbin/modprobe | cpio -o -H newc; } > initrd"#,
    ]);
    append.arg(install_tree().join("share/veil/guest/initrd.img"));
    Outcome::of(append).success();

    let early_requests = |options: &[&str]| {
        let script = ["--", "sh", "-c", "touch /before-init; cat /before-init"];
        let arguments = [&["--initrd", "initrd"], options, &script].concat();
        project.run(arguments).success()
    };
    // The sev-guest driver's initcall asks for its cipher.
    assert!(early_requests(&WITHOUT_KCI).contains("crypto-"));
    assert_eq!(early_requests(&[]), "");
}
