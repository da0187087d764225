//! The host's side: a bundle, with no project.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::Command;

use rustix::process::Signal;
use veil_tests::{Outcome, Project, Running, free_port, install_tree, time_limit, wait_until};

/// Returns the digest.
fn bundle(owner: &Project, host: &Project, script: &str) -> String {
    let mut command = owner.veilctl_command(["bundle", "--set", "guest.host_access=false"]);
    command.arg(format!("--set=guest.run={script}"));
    command.arg(host.file("bundle"));
    Outcome::of(command).success().trim().into()
}

/// A folder in which the harness can start a VM, and which is no project.
fn host() -> Project {
    let host = Project::new();
    fs::remove_dir_all(host.file("keys")).unwrap();
    fs::remove_file(host.file("veil.toml")).unwrap();
    host
}

#[test]
fn a_host_runs_it_with_its_disks_and_starts_the_next_one_after_a_reboot() {
    let (owner, host, port) = (Project::new(), host(), free_port().to_string());
    for (name, size) in [("one", 1 << 20), ("two", 2 << 20)] {
        File::create(host.file(name))
            .unwrap()
            .set_len(size)
            .unwrap();
    }
    let script = "echo disks: $(cat /sys/block/vd[ab]/size); echo kept >/dev/vdb
        until dd if=/dev/vda iflag=direct count=1 status=none | grep -q go; do sleep 1; done; reboot";
    let first = bundle(&owner, &host, script);
    let files = fs::read_dir(host.file("bundle")).unwrap();
    let mut files = Vec::from_iter(files.map(|it| it.unwrap().file_name()));
    files.sort();
    assert_eq!(files, ["initrd", "kernel", "veil.igvm"]);

    let options = format!("--bundle bundle --disk one --disk two --listen 127.0.0.2 --port {port}");
    let vm = host.start(options.split(' '));
    vm.wait_until("it had booted", || {
        host.console().contains("disks: 2048 4096")
    });
    TcpStream::connect(format!("127.0.0.1:{port}")).unwrap_err();

    let second = bundle(&owner, &host, "echo it has $(head -n 1 /dev/vdb); poweroff");
    let config = format!(
        "version = 1\narchives = 'archives'\nmetrics = false\n[vm.web]\nkey = 'keys/owner.key'\n\
         connect = '127.0.0.2:{port}'\ntrust_emulator = true\ndigests = ['{first}', '{second}']"
    );
    fs::write(owner.file("watch.toml"), config).unwrap();
    let watch = Running::start(owner.veilctl_command(["watch", "watch.toml"]));
    watch.wait_until("it archived", || watch.stderr().contains("archiving epoch"));
    fs::write(host.file("one"), "go\n".repeat(1 << 10)).unwrap();

    vm.wait()
        .ends_with(0, "the guest rebooted, and starts again");
    let console = host.console();
    assert!(console.contains("disks:") && console.contains("it has kept"));
    let verify =
        format!("log verify archives/web --trust-emulator --digest {first} --digest {second}");
    let verified = owner.veilctl(verify.split(' ')).success();
    for end in ["end        reboot", "end        power-off"] {
        assert!(verified.contains(end), "{verified}");
    }
}

#[test]
fn a_panic_a_signal_and_the_time_limit_end_the_restarts() {
    let project = Project::new();
    let closed = "--restart --no-watch --set log.enabled=false --set guest.host_access=false --set";
    let options = |last: &'static [&str]| closed.split(' ').chain(last.iter().copied());
    let panic = project.run(options(&["guest.command_line=rdinit=/bin/false"]));
    panic.ends_with(crate::FAILED, "panicked");
    assert!(!panic.stderr.contains("starts again"));

    let vm = project.start(options(&["guest.run=reboot"]));
    wait_until("it had rebooted", || {
        vm.stderr().matches("running").count() > 1
    });
    vm.signal(Signal::TERM);
    assert_eq!(vm.wait().status, 143);

    // As after boots that have taken all of the time.
    let spent = time_limit().as_millis().to_string();
    let limited = project.start_with(options(&["guest.run=poweroff"]), |command| {
        command.env("VEIL_EARLIER_BOOTS", spent);
    });
    limited.wait().ends_with(124, "timed out");
}

#[test]
fn a_bad_bundle_or_place_for_one_is_refused_and_nothing_is_lost() {
    let (owner, host) = (Project::new(), host());
    for folder in [".", "keys"] {
        let refused = owner.veilctl(["bundle", folder]);
        refused.ends_with(1, "holds a private key");
    }
    let with_key = owner.veilctl(["bundle", "out", "--initrd", "keys/owner.key"]);
    with_key.ends_with(1, "is a private key");
    fs::write(owner.file("share/kernel"), "mine").unwrap();
    owner.veilctl(["bundle", "share"]).ends_with(1, "--force");
    assert_eq!(fs::read_dir(owner.share()).unwrap().count(), 1);
    assert_eq!(fs::read(owner.file("share/kernel")).unwrap(), b"mine");
    let forced = owner.veilctl(["bundle", "share", "--force"]);
    forced.ends_with(0, "warning: guest.host_access is on");

    bundle(&owner, &host, "poweroff");
    let run = |options: &str| host.run(options.split(' '));
    run("--bundle bundle").ends_with(1, "there is no --port");
    run("--bundle bundle --set log.size=1M").ends_with(1, "cannot change a bundle");
    run("--bundle share").ends_with(1, "share/veil.igvm");
    fs::copy(owner.file("share/initrd"), host.file("bundle/initrd")).unwrap();
    run("--bundle bundle").ends_with(1, "initrd does not belong");
}

/// The tap is in a network namespace of the test's own.
#[test]
fn a_tap_gives_the_guest_a_second_card_whose_route_comes_first() {
    let project = Project::new();
    let host = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ip tuntap add tap0 mode tap
        ip address add 192.0.2.1/24 dev tap0; ip address add 198.51.100.1 dev lo
        ip link set tap0 up; exec \"$@\"";
    let guest = "ifconfig eth1 192.0.2.2; ip route add default via 192.0.2.1
        ping -c 1 -W 60 198.51.100.1 >&2; cat /sys/class/net/eth1/address";
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "sh", "-ec", host, "sh"]);
    command.arg(install_tree().join("bin/veilctl"));
    command.args([
        "run",
        "--tap",
        "tap0",
        "--mac",
        "52:54:00:00:00:07",
        "--timeout",
    ]);
    command.arg(time_limit().as_secs().to_string());
    command
        .args(["--", "sh", "-ec", guest])
        .current_dir(project.path());
    assert_eq!(Outcome::of(command).success(), "52:54:00:00:00:07\n");
}
