//! The guide in docs/servers.md, run as it is printed but for the ports' numbers.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use tempfile::TempDir;
use veil_tests::{Outcome, Running, free_port, install_tree, time_limit};

use crate::features::{WITH_TOOLS, project_with_tools};
use crate::fixture;
use crate::manual::Page;

const SECRET: &str = "a-planted-secret";
const DISK: &str = "host.disks/data.img";

struct Guide {
    folder: TempDir,
    page: Page,
}

impl Guide {
    fn new() -> Self {
        let mut page = Page::read("servers.md");
        for port in ["7411", "2222"] {
            page.text = page.text.replace(port, &free_port().to_string());
        }
        Self {
            folder: TempDir::with_prefix("veil-test-").unwrap(),
            page,
        }
    }

    fn command(&self, script: &str) -> Command {
        let tree = install_tree();
        let path = format!("PATH='{}/bin':$PATH:/usr/sbin:/sbin", tree.display());
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{path}\n{script}")]);
        shell.current_dir(&self.folder);
        shell
    }

    fn sh(&self, script: &str) -> Outcome {
        Outcome::of(self.command(script))
    }

    fn start(&self, line: &str) -> Running {
        Running::start(self.command(&format!("exec {line}")))
    }

    fn ssh_line(script: &str) -> String {
        format!("ssh -F db/ssh.config -i admin -o BatchMode=yes db \"{script}\"")
    }

    fn ssh(&self, script: &str) -> Outcome {
        self.sh(&Self::ssh_line(script))
    }

    fn sql(&self, query: &str) -> String {
        let script = format!("cd /; runuser -u postgres -- psql -qAt -c \\\"{query}\\\"");
        self.ssh(&script).success()
    }

    /// Waits for a boot that has not been waited for yet.
    fn await_boot(&self, vm: &Running) {
        let probe = "test ! -e /run/seen && systemctl is-system-running --wait";
        vm.wait_until("it had booted", || !self.ssh(probe).stdout.is_empty());
        let failed = self.ssh("touch /run/seen; systemctl --failed --no-legend");
        assert_eq!(failed.success(), "");
    }

    fn console(&self) -> String {
        self.sh("cat console.log").text()
    }

    fn flip(&self, file: &str, place: u64) {
        let (path, mut byte) = (self.folder.path().join(file), [0]);
        let disk = File::options().read(true).write(true).open(path).unwrap();
        disk.read_exact_at(&mut byte, place).unwrap();
        disk.write_all_at(&[byte[0] ^ 1], place).unwrap();
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- console\n{}", self.sh("tail -n 60 console.log").text());
        }
    }
}

pub fn it_leads_to_a_server_whose_data_and_log_outlast_every_change() {
    let guide = Guide::new();
    let [init, image, bundle, run, watch] = guide.page.commands("In five commands")[..] else {
        panic!("the guide no longer has five commands");
    };
    let run = &format!("{run} --timeout {}", time_limit().as_secs());
    guide.sh(init).success();
    for (_, text) in guide.page.blocks("In five commands") {
        if let Some(name) = text.lines().next().unwrap().strip_prefix("# ") {
            fs::write(guide.folder.path().join(name), text).unwrap();
        }
    }
    // An emulator beside other tests can be slow to answer.
    let set_up =
        "echo 'silence = 600' >>db/watch.toml; sed -i '/^version/a metrics = false' db/watch.toml
        ssh-keygen -q -t ed25519 -N '' -f admin
        install -D -m 600 admin.pub db/files/root/.ssh/authorized_keys";
    guide.sh(set_up).success();
    let first = guide.sh(image).success();
    assert_eq!(guide.sh(image).success(), first);
    guide.sh(bundle).success();
    let (vm, collector) = (guide.start(run), guide.start(watch));
    guide.await_boot(&vm);
    // The secret is no argument of a program, since those are in the log.
    let insert = format!(
        "echo \"create table t as select '{SECRET}'::text\" | {}",
        Guide::ssh_line("cd /; runuser -u postgres psql")
    );
    guide.sh(&insert).success();
    let check_data = || assert_eq!(guide.sql("table t").trim_end(), SECRET);
    check_data();

    let _ = guide.ssh("reboot");
    guide.await_boot(&vm);
    check_data();

    // Another kernel, by the steps under "Upgrading".
    let session = guide.start(&Guide::ssh_line("echo in; read line; reboot"));
    session.wait_for_output("in");
    let change = format!(
        "printf '[guest]\\nkernel = \"%s\"\\n' '{}' >>db/veil.toml; {bundle}",
        fixture("next-kernel/bzImage").display()
    );
    let second = guide.sh(&change).success();
    let both = format!("{:?}", [first.trim(), second.trim()]);
    let list =
        format!("printf 'digests = %s\\ndeliver_to = %s\\n' '{both}' '{both}' >>db/watch.toml");
    guide.sh(&list).success();
    assert!(
        !collector.stderr().contains("ALARM"),
        "{}",
        collector.stderr()
    );
    drop(collector);
    let collector = guide.start(watch);
    session.send(b"\n").unwrap();
    guide.await_boot(&vm);
    assert!(guide.ssh("uname -r").success().ends_with("-next\n"));
    check_data();
    let _ = guide.ssh("poweroff");
    vm.wait().ends_with(0, "starts again");
    assert!(
        !collector.stderr().contains("ALARM"),
        "{}",
        collector.stderr()
    );
    drop(collector);

    // A new owner's key, on another host, which has changed a block that is not in use.
    let script = guide.page.commands("A new owner's key").join("\n");
    let third = guide.sh(&script).success();
    let all = [&first, &second, &third].map(|it| it.trim());
    let list = format!("sed -i -e /^deliver_to/d -e '/^digests/c digests = {all:?}' db/watch.toml");
    guide.sh(&list).success();
    let moved = "mkdir new; cp -r host host.disks new/; rm -r host host.disks; mv new/* .";
    guide.sh(moved).success();
    let size = fs::metadata(guide.folder.path().join(DISK)).unwrap().len();
    guide.flip(DISK, size - (4 << 20));
    let (vm, collector) = (guide.start(run), guide.start(watch));
    guide.await_boot(&vm);
    check_data();
    (guide.ssh("tail -c 8M /dev/mapper/data >/dev/null")).ends_with(1, "error reading");
    let _ = guide.ssh("poweroff");
    vm.wait().success();
    let verify = format!(
        "veilctl log verify db/archives/db --trust-emulator --digest {}",
        all.join(" --digest ")
    );
    let report = guide.sh(&verify).success();
    assert_eq!(report.matches("lost       nothing").count(), 4, "{report}");

    let key = guide
        .sh(&format!("veilctl -C db disk key data {DISK}"))
        .success();
    let search =
        format!("grep -rlas -e {SECRET} -e {key} host host.disks console.log db/archives -");
    assert_eq!(
        guide.sh(&format!("echo {SECRET} | {search}")).text(),
        "(standard input)\n"
    );
    check_plain_cryptsetup(&guide, &key);

    let check_refused = |cause: &str| {
        let before = guide.sh(&format!("cksum {DISK}")).success();
        guide.start(run).wait().ends_with(1, cause);
        collector.wait_until("the owner heard why", || collector.stderr().contains(cause));
        assert_eq!(guide.sh(&format!("cksum {DISK}")).success(), before);
    };
    guide.flip(DISK, 4200);
    check_refused("its header has been changed");
    guide.sh(&format!("rm {DISK}")).success();
    guide.start(run).wait().ends_with(1, "did not format");
    assert!(
        guide
            .console()
            .contains("the owner's records say that it is in use")
    );
    let foreign = format!("veilctl -C db disk renew data; test ! -e {DISK}; mke2fs -q {DISK} 256M");
    guide.sh(&foreign).success();
    check_refused("it holds something else");
    drop(collector);
}

/// Device-mapper needs root, so the owner's machine is a VM too.
fn check_plain_cryptsetup(guide: &Guide, key: &str) {
    let (project, disk) = (project_with_tools(), guide.folder.path().join(DISK));
    fs::copy(disk, project.file("copy.img")).unwrap();
    let script = format!(
        "{WITH_TOOLS}\nprintf {key} | cryptsetup open --key-file - /dev/vda data
        mount -t ext4 /dev/mapper/data /mnt/host; grep -rl {SECRET} /mnt/host/*/main/base"
    );
    let options = ["--set", "guest.all_modules=true", "--disk", "copy.img"];
    project.run_script(options, &script).success();
}
