//! A server from `veilctl image`: made, bundled, watched and reached by OpenSSH.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use veil_tests::{Outcome, Project, Running, free_port, install_tree, wait_until};

use crate::disk::shell;

const SECRET: &str = "a planted secret";
const CONFIG: &str = r#"version = 1
[image]
packages = ["openssh-server", "ssl-cert"]
files = "files"
setup = "systemctl enable app"
[[secret]]
name = "app"
linux = true
emulator_file = "keys/trial"
"#;
const UNIT: &str = "[Unit]
Requires=veil-secret@app.service
After=veil-secret@app.service
[Service]
DynamicUser=yes
LoadCredential=key:/run/veil/secrets/app
RuntimeDirectory=app
RemainAfterExit=yes
ExecStart=cp %d/key %t/app/
[Install]
WantedBy=multi-user.target
";

fn project() -> Project {
    let project = Project::new();
    let script = "mkdir -p files/root/.ssh files/lib/systemd/system
        ssh-keygen -q -t ed25519 -N '' -f keys/admin; cp keys/admin.pub files/root/.ssh/authorized_keys";
    shell(project.path(), script);
    fs::write(project.file("files/lib/systemd/system/app.service"), UNIT).unwrap();
    fs::write(project.file("keys/trial"), SECRET).unwrap();
    fs::write(project.file("veil.toml"), CONFIG).unwrap();
    project
}

fn ssh(project: &Project, [channel, port]: [u16; 2], script: &str) -> Outcome {
    let known_hosts = format!(
        "KnownHostsCommand={} known-hosts %H --connect 127.0.0.1:{channel} --trust-emulator",
        install_tree().join("bin/veilctl").display()
    );
    let mut ssh = Command::new("ssh");
    ssh.args(["-F", "none", "-i", "keys/admin", "-p", &port.to_string()]);
    for option in [
        &known_hosts,
        "UserKnownHostsFile=none",
        "StrictHostKeyChecking=yes",
    ] {
        ssh.args(["-o", option]);
    }
    ssh.args(["-o", "BatchMode=yes", "root@127.0.0.1", script]);
    ssh.current_dir(project.path());
    Outcome::of(ssh)
}

pub fn it_is_reproducible_and_serves_ssh_with_no_secret_on_the_host() {
    let project = project();
    let digest = project.veilctl(["image"]).success();
    assert_eq!(project.copy().veilctl(["image"]).success(), digest);
    assert_eq!(project.veilctl(["bundle", "host"]).success(), digest);

    let ports @ [channel, port] = [free_port(), free_port()];
    let options = format!("--bundle host --port {channel} --forward {port}:22");
    let vm = project.start(options.split(' '));
    vm.wait_until("it waited for its owner", || {
        project.console().contains("to deliver \"app\"")
    });
    let config = format!(
        "version = 1\narchives = 'archives'\nmetrics = false\n[vm.web]\nproject = '.'\n\
         connect = '127.0.0.1:{channel}'\ntrust_emulator = true\nsilence = 600"
    );
    fs::write(project.file("watch.toml"), config).unwrap();
    let watch = Running::start(project.veilctl_command(["watch", "watch.toml"]));
    let sh = |script: &str| ssh(&project, ports, script);
    let boot = || {
        let probe = "test ! -e /etc/note && systemctl is-system-running --wait";
        vm.wait_until("it had booted", || !sh(probe).stdout.is_empty());
        assert_eq!(sh("systemctl --failed --no-legend").success(), "");
        wait_until("the unit had its secret", || {
            sh("cat /run/app/key").text() == SECRET
        });
        sh("cat /run/veil/ssh/host-key.pub /etc/ssl/certs/ssl-cert-snakeoil.pem").success()
    };
    let keys = boot();
    sh("touch /usr/note").ends_with(1, "Read-only");
    sh("veil take app").ends_with(1, "taken once");
    sh("touch /etc/note; modprobe tun; systemctl reload ssh").success();
    wait_until("sshd listened again", || sh("true").status == 0);
    // As `cp` replaces a file: it empties it first.
    shell(project.path(), ": >host/veil.root");
    sh("echo 3 >/proc/sys/vm/drop_caches; perl -e 1").success();
    shell(project.path(), "cp veil.root host/");
    let _ = sh("reboot");
    assert_ne!(boot(), keys);
    let _ = sh("poweroff");
    vm.wait().ends_with(0, "starts again");
    assert!(!watch.stderr().contains("ALARM"), "{}", watch.stderr());

    let console = project.console();
    assert!(!console.contains("login:") && !console.contains(SECRET));
    // OpenSSH's programs hold the first line of a key, so keys are looked for in text alone.
    let search = format!(
        "rdsquashfs -q -u / -p root -D -S -F host/veil.root
        (grep -rls '{SECRET}' host root keys; grep -rlsI '^-----BEGIN .*PRIVATE KEY' host root keys)"
    );
    let found = shell(project.path(), &format!("{search} | cut -d / -f 1 | uniq"));
    assert_eq!(found, "keys\n");

    fs::write(project.file("files/new"), "").unwrap();
    (project.veilctl(["bundle", "host"])).ends_with(1, "have changed since");
    shell(
        project.path(),
        "mkdir files/app; sed 's/^/  /' keys/admin >files/app/config",
    );
    let refused = project.veilctl(["image"]);
    refused.ends_with(1, "/app/config holds a private key");

    // A build that is stopped leaves no process to write a file, and no file.
    fs::create_dir(project.file("tmp")).unwrap();
    let mut command = project.veilctl_command(["image"]);
    command.env("TMPDIR", project.file("tmp"));
    let build = Running::start(command);
    build.wait_until("it unpacked", || build.stderr().contains("extracting"));
    build.signal(Signal::TERM);
    build.wait().ends_with(1, "stopped by a signal");
    let left = "ls -A tmp; find . -maxdepth 1 -name '.tmp*'; cmp veil.root host/veil.root";
    assert_eq!(shell(project.path(), left), "");
}
