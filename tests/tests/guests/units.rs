//! What the initrd does for a Debian disk that its owner has changed.

use std::fs;

use veil_tests::{Project, Vm, install_tree};

use crate::disk::DISK;
use crate::fixture;

/// Adds a module as dkms does, a unit that never starts, and one that needs the early script.
const SET_UP: &str = r#"set -e
    install -D /mnt/share/subject.ko /lib/modules/$(uname -r)/updates/dkms/subject.ko
    cd /etc/systemd/system
    printf '[Unit]\nStartLimitIntervalSec=0\n[Service]\nType=notify\nRestart=always
        RestartSec=0\nExecStart=sleep 1\n' >never.service
    printf '[Service]\nType=oneshot\nExecStart=cp /run/early /run/seen\n' >later.service
    ln -s ../never.service ../later.service multi-user.target.wants/

    systemctl stop veil-relay.socket veil-relay.service
    dpkg -i /mnt/share/tools.deb >&2
    systemctl is-active veil-relay.service"#;
const BOTH_LOAD: &str = "modprobe subject && modprobe tun";

pub fn its_modules_load_beside_veils_and_no_unit_holds_the_boot_up() {
    let project = Project::new();
    fs::copy(fixture(DISK), project.file(DISK)).unwrap();
    let tools = install_tree().join("share/veil/guest/veil-guest-tools.deb");
    fs::copy(tools, project.share().join("tools.deb")).unwrap();
    project.share_module("subject");
    let options = |access: &str, more: &[&str]| {
        let root = format!("guest.command_line=root=/dev/vda {access}");
        let settings = [&[&*root], more].concat();
        let settings = settings.into_iter().flat_map(|it| ["--set", it]);
        Vec::from_iter(settings.chain(["--disk", DISK]).map(String::from))
    };
    let set_up = project.run_script(options("rw", &[]), SET_UP);
    assert_eq!(set_up.success(), "active\n");

    let early = [
        "guest.run=sleep 5; echo first >/run/early",
        "guest.run_early=true",
    ];
    let script = format!("{BOTH_LOAD} && cat /run/seen");
    let outcome = project.run_script(options("ro", &early), &script);
    assert_eq!(outcome.success(), "first\n");

    let vm = Vm::boot_in(project, options("rw", &["guest.run=touch /run/ran"]));
    vm.sh(BOTH_LOAD).success();
    vm.sh("until [ -e /run/ran ]; do sleep 1; done").success();
    vm.wait().ends_with(0, "going on without never.service");
}
