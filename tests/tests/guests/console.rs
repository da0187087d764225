//! The serial console of a Debian disk, on which the host can type.

use std::fs;

use veil_tests::Project;

use crate::disk::DISK;
use crate::fixture;

const PROBE: &str = "systemctl start serial-getty@ttyS0
    login=$(systemctl is-active serial-getty@ttyS0)
    shells=$(systemctl show -P ExecStart emergency.service rescue.service | grep -c sulogin)
    echo login $login, $shells shells";

pub fn systemd_gives_the_host_no_login_without_host_access() {
    let project = Project::new();
    fs::copy(fixture(DISK), project.file(DISK)).unwrap();
    let words = "guest.command_line=root=/dev/vda rw";
    let disk = ["--disk", DISK, "--set", words];
    let control = project.run_script(disk, PROBE).success();
    assert_eq!(control, "login active, 2 shells\n");

    let run = format!("guest.run=exec >/dev/console; {PROBE}; poweroff");
    let closed = [
        "guest.host_access=false",
        "guest.unverified_root=true",
        &run,
    ];
    let closed = closed.into_iter().flat_map(|it| ["--set", it]);
    project.run(disk.into_iter().chain(closed)).success();
    let console = project.console();
    assert!(console.contains("login inactive, 0 shells"), "{console}");
}
