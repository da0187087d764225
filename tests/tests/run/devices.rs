use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use rustix::process::Signal;
use tempfile::TempDir;
use veil_tests::{Outcome, Project, Vm, free_port};

use crate::noise;

/// Where the guest finds the host's loopback.
const HOST: &str = "10.0.2.2";

/// A server on loopback that greets each client.
fn greeter() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut clients = listener.incoming();
        clients.try_for_each(|client| client?.write_all(b"greetings"))
    });
    port
}

#[test]
fn a_disk_keeps_what_was_never_synced_even_after_ctrl_c() {
    let project = Project::in_folder(TempDir::with_prefix("veil test, a=b ").unwrap());
    let disk = project.file("my disk,format=qcow2:1");
    File::create(&disk).unwrap().set_len(32 << 20).unwrap();
    let data = noise(1 << 20);
    fs::write(project.share().join("data"), &data).unwrap();
    let (disk, stats) = (disk.to_str().unwrap(), project.file("stats.json"));
    let options = ["--disk", disk, "--stats", stats.to_str().unwrap()];

    let script = "set -e; mke2fs /dev/vda; mount /dev/vda /run; cp /mnt/share/data /run";
    project.run_script(options, script).success();
    assert!(project.stats().pvalidate > 0);
    let superblock_state = || fs::read(disk).unwrap()[1024 + 58];
    assert_eq!(superblock_state(), 1, "unmounted cleanly");

    let script = "mount /dev/vda /run; cd /run; cat data; trap 'echo last words >note' INT
        echo ready; while :; do sleep 1; done";
    let veilctl = project.start(options.iter().chain(&["--", "sh", "-c", script]));
    veilctl.wait_for_output("ready\n");
    project.run(options).ends_with(crate::FAILED, "lock");
    veilctl.signal(Signal::INT);
    let outcome = veilctl.wait();
    assert_eq!(outcome.status, 130);
    assert!(outcome.stdout.starts_with(&data));
    assert_eq!(superblock_state(), 1, "unmounted cleanly");
    let image = fs::read(disk).unwrap();
    assert!(image.windows(10).any(|it| it == b"last words"));
}

#[test]
fn folders_are_shared_and_the_network_is_open_when_asked() {
    let vm = Vm::boot(["--host-root", "--network"]);
    let (share, data) = (vm.project().share(), noise(2 << 20));
    fs::write(share.join("from host"), &data).unwrap();
    vm.sh("cd /mnt/share; mkdir new; cp 'from host' new/copy; ln -s copy new/link")
        .success();
    assert!(fs::read(share.join("new/link")).unwrap() == data);

    let inside = "test -e /proc/self/status && test -d /sys/kernel && echo x >/dev/null \
                  && echo x >/tmp/x && cat /etc/os-release";
    let release = vm
        .sh(&format!("chroot /mnt/host /bin/sh -c '{inside}'"))
        .success();
    assert_eq!(release, fs::read_to_string("/etc/os-release").unwrap());

    // The same folder is writable as the share.
    let script = format!(
        "umount /mnt/host/tmp; mount -o remount,rw /mnt/host; cd '/mnt/host{}' && touch refused",
        share.display()
    );
    vm.sh(&script).ends_with(1, "Read-only");
    assert!(!share.join("refused").exists());

    assert_eq!(
        vm.sh(&format!("nc {HOST} {}", greeter())).success(),
        "greetings"
    );
}

#[test]
fn forwarded_ports_lead_in_from_loopback_and_nothing_leads_out() {
    let port = free_port();
    let vm = Vm::boot(["--forward", &format!("{port}:80")]);
    let data = noise(2 << 20);
    vm.sh_with_input("cat >/tmp/data; httpd -h /tmp", &data)
        .success();
    let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    client.write_all(b"GET /data HTTP/1.0\r\n\r\n").unwrap();
    let mut response = Vec::new();
    client.read_to_end(&mut response).unwrap();
    assert!(response.ends_with(&data));

    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    for port in [port, vm.port()] {
        assert!(sockets.contains(&format!(" 0100007F:{port:04X} 00000000:0000 0A")));
    }
    let outcome = vm.sh(&format!("nc -w 5 {HOST} {}", greeter()));
    outcome.failure();
    assert_eq!(outcome.text(), "");

    let mut idle = TcpStream::connect((Ipv4Addr::LOCALHOST, vm.port())).unwrap();
    vm.veilctl(["attest"]).success();
    idle.write_all(&u32::MAX.to_le_bytes()).unwrap();
    assert_eq!(io::read_to_string(idle).unwrap(), "");
}

#[test]
fn gdb_sees_the_first_instruction_and_lets_the_vm_go_on() {
    let (project, port) = (Project::new(), free_port().to_string());
    let veilctl = project.start(["--gdb", &port, "--gdb-wait", "--", "echo", "went on"]);
    let target = format!("target remote 127.0.0.1:{port}");
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch"]);
    for line in [
        "set tcp connect-timeout 300",
        "set remotetimeout 300",
        &target,
        "stepi",
        "p/x (long) $pc & ~0xf",
        "x/s 0xff700000",
        "detach",
    ] {
        gdb.args(["-ex", line]);
    }
    let seen = Outcome::of(gdb).success();
    let entry = format!("= {:#x}\n", veil_abi::layout::MONITOR.start);
    assert!(seen.contains(&entry) && seen.contains("VEILCONF"), "{seen}");
    assert_eq!(veilctl.wait().success(), "went on\n");
}

#[test]
fn bad_options_are_named_before_any_vm_starts() {
    let project = Project::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap().port().to_string();
    let (forward, free) = (format!("{taken}:80"), free_port().to_string());
    fs::write(project.file("empty"), "").unwrap();
    fs::write(project.file("disk"), "blank").unwrap();
    for (options, cause) in [
        (&["--port", &taken][..], "in use"),
        (&["--forward", &forward], "in use"),
        (&["--port", &free, "--gdb", &free], "--gdb: cannot listen"),
        (&["--disk", "missing"], "missing: there is no such file"),
        (&["--disk", "empty"], "empty: it is empty"),
        (&["--disk", "share"], "Is a directory"),
        (&["--disk", "disk", "--disk", "./disk"], "given twice"),
        (&["--tap", "veil-missing"], "--tap: cannot find"),
        (&["--share", "missing"], "--share: cannot use missing"),
        (&["--share", "empty"], "Not a directory"),
        (&["--stats", "missing/stats"], "--stats: cannot use"),
        (&["--stats", "share"], "not a regular file"),
        (&["--console", "missing/console"], "--console: cannot write"),
    ] {
        project.run(options).ends_with(1, cause);
    }
    let unknown = project.run(["--emulator-option", "colour=red"]);
    unknown.ends_with(crate::FAILED, "colour");
}
