//! A server with a data disk, made and run by a user with no root.

use std::fs;

use veil_tests::{Outcome, User, time_limit};

use crate::manual::Page;
use crate::service::{UNIT, packaged};

const CONFIG: &str = r#"version = 1
[image]
setup = """
useradd --system app
odd=$(printf '/etc/app \\134\\n.conf'); install -m 600 /dev/null "$odd"; setfacl -m u:app:rw "$odd"
mkdir -m 700 /srv/data; setfacl -m u:app:rwx,d:g:app:r /srv/data
"""
[[disk]]
name = "data"
size = "64M"
mount = "/srv/data"
"#;

/// The image would give `app` another number than that of veil.ids.
const ACLS: (&str, &str) = (
    "getfacl -cnp /etc/app*.conf /srv/data | grep -e 777 -e ^group:: | xargs",
    "user:777:rw- group::--- user:777:rwx group::--- default:group:777:r--",
);
/// Without the rule, udev does read the host's disk.
const UDEV: (&str, &str) = (
    "udevadm settle; udevadm info /dev/vd? /dev/mapper/data_dif | grep -c ID_FS_ || true
    rm /etc/udev/rules.d/10-veil-disks.rules; udevadm control --reload
    udevadm trigger --settle /dev/vdb; ls /dev/disk/by-label",
    "0\nplanted",
);
/// The guest is no SEV-SNP host, so the unit gets as far as saying that, and is not started again.
const SERVICE: (&str, &str) = (
    "show() { systemctl show --value -p $1 veil-vm@web; }
    while [ $(show ActiveState) = active ]; do sleep 1; done
    show ActiveState; show ExecMainStatus; stat -c %U /var/lib/veil-vm/web /var/log/veil-vm/web
    journalctl --sync; journalctl -t veilctl | grep -o -e '--accel kvm: this host cannot'",
    "failed\n1\nveil-vm\nveil-vm\n--accel kvm: this host cannot",
);
/// Stands in for the package, whose veilctl finds the rest of its tree from its own place.
const INSTALL: &str = "cd /mnt/share; sudo() { \"$@\"; }
    mkdir /etc/sysusers.d; cp veil-vm.sysusers /etc/sysusers.d/veil-vm.conf
    cp veil-vm@.service /etc/systemd/system/
    mount -t tmpfs none /usr/local; cp -R bin libexec /usr/local/";

fn veilctl(user: &User, arguments: &str) -> Outcome {
    user.sh(&format!("cd db; exec veilctl {arguments}"))
}

fn run(user: &User, arguments: &str) -> Outcome {
    let limit = time_limit().as_secs();
    veilctl(
        user,
        &format!("run --accel emulator --timeout {limit} {arguments}"),
    )
}

pub fn a_plain_user_makes_one_that_keeps_acls_and_trusts_no_raw_disk() {
    let user = User::owner();
    user.sh("test $(id -u) != 0; veilctl init db; printf '%s:app:777\\n' user group >db/veil.ids")
        .success();
    fs::write(user.file("db/veil.toml"), CONFIG).unwrap();
    veilctl(&user, "image").success();

    let set_up = "veilctl init web; mkdir -p share/libexec/veil; cp -R $PREFIX/bin share/
        touch share/libexec/veil/qemu-system-x86_64
        veilctl -C web bundle share/host --set guest.host_access=false
        /sbin/mke2fs -q -L planted plain 8M";
    user.sh(set_up).success();
    for name in [UNIT, "veil-vm.sysusers"] {
        user.receive(&packaged(name), &format!("share/{name}"));
    }
    let manual = Page::read("servers.md").commands("On the host").join("\n");
    let script = [ACLS.0, UDEV.0, INSTALL, &manual, SERVICE.0].join("\n");
    fs::write(user.file("share/script"), script).unwrap();
    let open = "--set guest.host_access=true --share ../share --disk ../plain";
    let said = run(&user, &format!("{open} -- sh -ex /mnt/share/script"));
    let expected = format!("{}\n{}\n{}\n", ACLS.1, UDEV.1, SERVICE.1);
    assert_eq!(said.success(), expected, "{said:?}");

    let disk = "db/veil.disks/default/data.img";
    user.sh(&format!(
        "cp {disk} kept; printf x | dd of={disk} bs=1 seek=4200 conv=notrunc"
    ))
    .success();
    let checksum = || {
        user.sh(&format!("cksum {disk}; ls db/veil.disks/default"))
            .success()
    };
    let before = checksum();
    let with_disk = |name, size| {
        let table = format!("name = '{name}', size = '{size}', mount = '/srv/data'");
        run(&user, &format!("--set \"disk=[{{ {table} }}]\""))
    };
    with_disk("db", "64M").ends_with(1, "A disk cannot be renamed");
    with_disk("data", "1G").ends_with(1, "keeps its first size");
    let refusal = "gave up its boot: cannot open the disk \"data\": its header has been changed";
    with_disk("data", "64M").ends_with(1, refusal);
    assert_eq!(checksum(), before);

    user.sh(&format!("mv kept {disk}")).success();
    let early = run(&user, "--set guest.run=false --set guest.run_early=true");
    early.ends_with(1, "gave up its boot: guest.run did not succeed");
}
