//! Debian's server software as it is shipped, on an image with kci locked.

use std::fs;

use veil_tests::{Project, checkout};

use crate::disk::shell;

const CONFIG: &str = r#"version = 1
[image]
packages = ["apparmor", "bpftrace", "busybox-static", "curl", "dkms", "iptables", "nftables",
    "nginx", "podman", "redis-server"]
files = "files"
setup = "dkms add greeter/1; systemctl enable nftables"
[[disk]]
name = "containers"
size = "64M"
mount = "/var/lib/containers"
"#;
const DKMS: &str = "PACKAGE_NAME=greeter\nPACKAGE_VERSION=1\nBUILT_MODULE_NAME[0]=greeter\n\
                    DEST_MODULE_LOCATION[0]=/updates\nAUTOINSTALL=yes\n";
/// As if an earlier image had had other packages.
const IDS: &str = "group:redis:334\nuser:gone:100\nuser:redis:333\n";

const SCRIPT: &str = r#"set -ex
    systemctl is-system-running --wait || systemctl --failed
    for address in 127.0.0.1 '[::1]'; do curl -sf "http://$address/" | grep -o -m 1 'Welcome to nginx'; done
    redis-cli set a b; redis-cli save; stat -c '%u %g %U' /var/lib/redis
    nft add rule inet filter input tcp dport 80 reject
    curl -s http://127.0.0.1/ || echo rejected
    nft flush chain inet filter input
    echo 'profile shut { file, deny /etc/hosts r, }' | apparmor_parser -qK
    aa-exec -p shut cat /etc/hosts || echo confined
    systemd-run -qP -p IPAddressDeny=any curl -sm 5 http://127.0.0.1/ || echo filtered
    systemd-run -qP -p DevicePolicy=closed head -c 1 /dev/vda || echo closed
    modprobe greeter whom=dkms; cat /proc/greeter

    mkdir /tmp/c; cp /bin/busybox /tmp/c; echo contained >/tmp/c/index.html
    tar -C /tmp/c -c . | podman import -q - page >&2
    podman run -d -p 8080:80 page /busybox httpd -f >&2
    curl -sf --retry 20 --retry-all-errors http://10.0.2.15:8080/
    podman info -f '{{.Store.GraphDriverName}}'
    podman rm -f -t 0 -l >&2

    bpftrace -q -c /bin/true -e \
        'tracepoint:syscalls:sys_enter_exit_group /pid == cpid/ { printf("%s ends\n", comm); }' | grep .
    veil status | grep -E 'locked|refused_modules' | xargs -L 1"#;
const EXPECTED: &str = "running\nWelcome to nginx\nWelcome to nginx\nOK\nOK\n333 334 redis\nrejected\n\
                        confined\nfiltered\nclosed\nHello, dkms (1)\ncontained\noverlay\ntrue ends\n\
                        locked true\nrefused_modules 0\n";

pub fn it_works_as_debian_ships_it() {
    let (project, module) = (Project::new(), checkout().join("examples/module"));
    let copy = format!(
        "mkdir -p files/usr/src; cp -r '{}' files/usr/src/greeter-1",
        module.display()
    );
    shell(project.path(), &copy);
    fs::write(project.file("files/usr/src/greeter-1/dkms.conf"), DKMS).unwrap();
    fs::write(project.file("veil.toml"), CONFIG).unwrap();
    fs::write(project.file("veil.ids"), IDS).unwrap();
    project.veilctl(["image"]).success();
    let ids = fs::read_to_string(project.file("veil.ids")).unwrap();
    let at_100 = ids
        .lines()
        .filter(|it| it.starts_with("user:") && it.ends_with(":100"));
    assert!(
        at_100.eq(["user:gone:100"]) && ids.contains("user:messagebus:"),
        "{ids}"
    );

    let options = ["--set", "guest.host_access=true", "--memory", "2G"];
    assert_eq!(project.run_script(options, SCRIPT).success(), EXPECTED);
}
