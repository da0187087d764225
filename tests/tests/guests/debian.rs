//! Debian as debootstrap leaves it, with systemd and auditd, and with the guest tools installed.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use veil_tests::{Hostile, Project, Vm, checkout, install_tree};

use crate::disk::{self, DISK};
use crate::{ENDED_FIRST, attest, fixture};

const GUEST_TOOLS: &str = "share/veil/guest/veil-guest-tools.deb";
/// Also makes the places that a read-only root cannot make later.
const INSTALL: &str = "set -e
    dpkg -i /mnt/share/tools.deb
    echo 'tmpfs /var/log/audit tmpfs mode=0750' >>/etc/fstab
    echo 'tmpfs /tmp tmpfs mode=1777' >>/etc/fstab
    echo 'tmpfs /var/tmp tmpfs mode=1777' >>/etc/fstab
    echo '-a always,exit -F arch=b64 -S mkdir -k from-the-disk' >/etc/audit/rules.d/test.rules
    augenrules";

struct Sealed {
    disk: PathBuf,
    command_line: String,
}

/// One boot with a writable root sets the disk up for all others, and for later runs.
static SEALED: LazyLock<Sealed> = LazyLock::new(|| {
    let folder = checkout().join("target/veil-test/debian/sealed");
    let (disk, stamp) = (folder.join(DISK), folder.join("made-from"));
    let package = fs::read(install_tree().join(GUEST_TOOLS)).unwrap();
    let source = fixture(DISK).canonicalize().unwrap();
    let inputs = [
        format!("{}{INSTALL}", source.display()).as_bytes(),
        &package,
    ]
    .concat();
    if !fs::read(&stamp).is_ok_and(|old| old == inputs) {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        fs::copy(source, &disk).unwrap();
        let project = Project::new();
        fs::write(project.share().join("tools.deb"), package).unwrap();
        let writable = "guest.command_line=root=/dev/vda rw";
        let options = ["--set", writable, "--disk", disk.to_str().unwrap()];
        project.run_script(options, INSTALL).success();
        fs::write(folder.join("words"), disk::seal(&folder)).unwrap();
        fs::write(stamp, inputs).unwrap();
    }
    let words = fs::read_to_string(folder.join("words")).unwrap();
    let command_line = format!("guest.command_line={words}");
    Sealed { disk, command_line }
});

fn project_with_disk() -> Project {
    let project = Project::new();
    fs::copy(&SEALED.disk, project.file(DISK)).unwrap();
    project
}

fn options(ovmf: &str) -> [&str; 8] {
    let run = "guest.run=touch /run/guest-run-ran";
    let words = &SEALED.command_line;
    ["--disk", DISK, "--set", words, "--set", ovmf, "--set", run]
}

fn boots_with_every_service(ovmf: &str, boot: &str) {
    let vm = Vm::boot_in(project_with_disk(), options(ovmf));
    vm.sh("systemctl is-active auditd veil-relay").success();
    let failed = vm.sh("systemctl --failed --no-legend").success();
    assert_eq!(failed, "");
    vm.sh("until [ -e /run/guest-run-ran ]; do sleep 1; done")
        .success();
    let root = vm.sh("findmnt -no SOURCE,VFS-OPTIONS /").success();
    assert!(root.contains(" ro,") && !root.contains("vda"), "{root}");

    let report = attest(&vm);
    assert_eq!(report["services"]["host"]["boot"], boot);
    assert_eq!(report["locked"], true);
    assert!(!report["warnings"].to_string().contains("OVMF"));

    // The disk's own rule reaches both its auditd and the protected log.
    vm.sh("mkdir /tmp/seen-twice").success();
    let log = vm.veilctl(["log", "fetch"]).success();
    assert!(log.contains("key=\"from-the-disk\"") && log.contains("/tmp/seen-twice"));
    vm.sh("until grep -q seen-twice /var/log/audit/audit.log; do sleep 1; done")
        .success();

    vm.project()
        .share_enclave("keeper", ["tests/tests/owners/keeper.c"]);
    let sealed = "echo kept | /mnt/share/keeper seal 0 | /mnt/share/keeper unseal";
    assert_eq!(vm.sh(sealed).success(), "kept\n");
    assert_eq!(vm.sh("veil run echo inside").success(), "inside\n");

    vm.sh("modprobe tun").success();
    let unsigned = checkout().join("target/veil-test/subject.ko");
    fs::copy(unsigned, vm.project().share().join("unsigned.ko")).unwrap();
    vm.sh("insmod /mnt/share/unsigned.ko").failure();
    // Loading this module is the control for both guards.
    let kernel = Hostile::load(&vm);
    kernel.write(kernel.own, &[0xc3]);
    let outcome = kernel.die_trying("execute", &[kernel.own]);
    outcome.ends_with(125, "violation at VMPL3");
}

pub fn boots_directly_with_every_service() {
    boots_with_every_service("guest.ovmf=false", "direct");
}

pub fn boots_through_ovmf_with_every_service() {
    boots_with_every_service("guest.ovmf=true", "ovmf");
}

pub fn a_changed_block_of_systemd_is_refused() {
    let project = project_with_disk();
    disk::damage(&project, "/usr/lib/systemd/systemd");
    for ovmf in ["guest.ovmf=false", "guest.ovmf=true"] {
        let outcome = project.run_script(options(ovmf), "true");
        outcome.ends_with(ENDED_FIRST, "");
        assert!(project.console().contains("is corrupted"));
    }
}
