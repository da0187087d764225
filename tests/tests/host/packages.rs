//! Installs Veil in each way, and uses it as someone who has neither root nor the checkout.

use std::fs;
use std::process::Command;

use veil_tests::{User, checkout, free_port, full, install_tree, time_limit};

use crate::fixture;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Without VEIL_ENCLAVE=off, what veil-cc links runs in an enclave or not at all.
const HELLO: &str = "#include <stdio.h>\nint main(void) { puts(\"from an enclave\"); }\n";

fn uses_a_vm(user: &User) {
    let hidden = format!("id -u; ls -A '{}'", checkout().display());
    assert_eq!(user.sh(&hidden).text(), format!("{}\n", User::ID));
    fs::write(user.file("hello.c"), HELLO).unwrap();
    user.sh("veilctl init demo; mkdir demo/share; veil-cc hello.c -o demo/share/hello")
        .success();

    let (port, limit) = (free_port(), time_limit().as_secs());
    let vm = user.start(&format!(
        "cd demo; exec veilctl run --accel emulator --timeout {limit} --port {port} \
         --share share -- sh -ec 'veil status; /mnt/share/hello; \
         auditctl -m packaged; echo ready; cat'"
    ));
    vm.wait_for_output("ready");
    let fetch = format!("veilctl -C demo log fetch --connect 127.0.0.1:{port} --trust-emulator");
    let records = user.sh(&fetch).success();
    assert!(records.contains("packaged"), "{records}");
    let status = vm.wait().success();
    for words in ["kci", "log", "from an enclave"] {
        assert!(status.contains(words), "{status}");
    }
}

fn finds_the_documents(user: &User) {
    let page = user.sh("zcat -f $PREFIX/share/man/man1/veilctl-run.1*");
    assert!(page.success().contains(r"\-\-accel"));
    let completion = ". $PREFIX/share/bash-completion/completions/veilctl; \
        COMP_WORDS=(veilctl doc) COMP_CWORD=1; _veilctl veilctl doc veilctl; echo $COMPREPLY";
    let completed = user.sh(&format!("bash -c '{completion}'"));
    assert_eq!(completed.success(), "doctor\n");

    let notices = user.sh("cd $PREFIX/share/doc/veil
        ls LICENSE-MIT LICENSE-APACHE LICENSE-GPL-2.0 rust-crates.txt debian/auditd/copyright
        ls source/guest-linux/0001* source/kvm/0001* source/qemu/0001*
        cat copyright");
    let notices = notices.success();
    for source in ["Linux 6.12.", "QEMU: ", "busybox-static: busybox="] {
        assert!(notices.contains(source), "{notices}");
    }
}

/// All that a veilctl without its install tree can do.
fn has_only_the_owners_commands(user: &User) {
    user.sh("veilctl init demo").success();
    let run = user.sh("veilctl -C demo run -- true");
    run.ends_with(1, "install Veil's .deb or tarball");
    let doctor = user.sh("veilctl doctor");
    assert!(doctor.text().contains("cannot start a VM"), "{doctor:?}");

    let vm = veil_tests::Vm::boot_default();
    vm.sh("auditctl -m remote").success();
    vm.project().veilctl(["build"]).success();
    user.receive(&vm.project().file("veil.igvm"), "veil.igvm");
    let key = vm.project().file("keys/owner.key");
    fs::write(user.file("key"), fs::read(key).unwrap()).unwrap();
    let records = user.sh(&format!(
        "install -m 600 key owner.key
        set -- --connect 127.0.0.1:{} --trust-emulator --key owner.key
        veilctl attest $* --digest $(veilctl measure veil.igvm)
        veilctl log fetch $* --digest $(veilctl measure veil.igvm)",
        vm.port()
    ));
    assert!(records.success().contains("remote"), "{records:?}");
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}:\n{messages}");
}

/// What has been committed in the checkout.
fn git_url() -> String {
    format!("file://{}", checkout().display())
}

#[test]
fn the_tarball_works_wherever_it_is_unpacked() {
    let user = User::new(&format!("veil-{VERSION}"));
    let tarball = fixture(&format!("dist/veil-{VERSION}-x86_64.tar.gz"));
    user.receive(&tarball, "veil.tar.gz");
    user.sh("tar -xf veil.tar.gz").success();
    uses_a_vm(&user);
    finds_the_documents(&user);
}

/// Dpkg installs it below a root folder of its own, and apt finds its dependencies on this machine.
#[test]
fn the_debian_package_works() {
    let user = User::new("root/usr");
    let package = fixture(&format!("dist/veil_{VERSION}_amd64.deb"));
    run(Command::new("apt-get")
        .args(["install", "--simulate", "--no-install-recommends"])
        .arg(&package));
    user.receive(&package, "veil.deb");
    let dpkg = "dpkg --root=root --log=dpkg.log --force-not-root --force-depends";
    user.sh(&format!("mkdir root; {dpkg} --install veil.deb"))
        .success();
    uses_a_vm(&user);
    finds_the_documents(&user);
    let left = user.sh(&format!("{dpkg} --purge veil >&2; ls root"));
    assert_eq!(left.success(), "var\n");
}

/// Only `--full` compiles it with `cargo install --git`. Otherwise the checkout's is copied.
#[test]
fn veilctl_alone_has_the_owners_commands_and_says_what_run_lacks() {
    let user = User::new("cargo");
    if full() {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["install", "--locked", "--git", &git_url(), "veilctl"]);
        run(cargo.arg("--root").arg(&user.prefix));
    } else {
        fs::create_dir_all(user.prefix.join("bin")).unwrap();
        user.receive(&install_tree().join("bin/veilctl"), "cargo/bin/veilctl");
    }
    has_only_the_owners_commands(&user);
}

/// Only `--full` builds everything again in a clone. Otherwise it is the checkout's installation.
#[test]
fn an_installation_outlives_its_source_and_gives_the_tour() {
    let user = User::new("prefix");
    if full() {
        let clone = tempfile::tempdir().unwrap();
        let mut git = Command::new("git");
        run(git.args(["clone", &git_url()]).arg(clone.path()));
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(&clone).env_remove("CARGO_TARGET_DIR");
        run(cargo
            .args(["xtask", "install", "--prefix"])
            .arg(&user.prefix));
    } else {
        let mut copy = Command::new("cp");
        run(copy.arg("-a").arg(fixture("prefix")).arg(&user.prefix));
    }
    let tour = user.sh("veilctl tour").success();
    assert!(tour.contains("Every protection held"), "{tour}");
    assert!(tour.lines().count() <= 120, "{tour}");
    finds_the_documents(&user);
}
