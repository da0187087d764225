//! Each of the kernel's features for a server, tried once with Debian's tools.

use std::fs::{self, File};

use veil_tests::{Project, Vm, checkout, install_tree};

use crate::disk::shell;

pub const WITH_TOOLS: &str = "set -e; t=/mnt/share/tools; mkdir -p /run/cryptsetup
    export PATH=$t/usr/sbin:$t/usr/bin:$t/sbin:$t/bin:$PATH DM_DISABLE_UDEV=1
    export LD_LIBRARY_PATH=$t/usr/lib/x86_64-linux-gnu:$t/lib/x86_64-linux-gnu";

/// A script, and what it prints last.
const FEATURES: [(&str, &str); 11] = [
    (
        "modprobe ipv6; ping6 -c 1 ::1 | grep -o '1 packets rec'",
        "1 packets rec",
    ),
    (
        "nft 'add table inet t; add chain inet t out { type nat hook output priority -100; }
            add rule inet t out ip daddr 127.0.0.9 tcp dport 1 dnat ip to 127.0.0.1:7000'
        echo translated | nc -l -p 7000 &
        until nc 127.0.0.9 1 </dev/null; do sleep 0.1; done",
        "translated",
    ),
    (
        "ip link add br0 type bridge; ip link add v0 type veth peer v1; ip link set v0 master br0
        ls /sys/class/net/br0/brif",
        "v0",
    ),
    (
        "ip link add wg0 type wireguard; wg genkey >/tmp/key; wg set wg0 private-key /tmp/key
        test $(wg show wg0 public-key) = $(wg pubkey </tmp/key); echo same",
        "same",
    ),
    (
        "cd /tmp; mkdir low up work all; echo old >low/file
        mount -t overlay -o lowerdir=low,upperdir=up,workdir=work overlay all
        echo new >all/file; cat low/file up/file | xargs",
        "old new",
    ),
    ("unshare -r cat /proc/self/uid_map | xargs", "0 0 1"),
    (
        "mount -t cgroup2 none /sys/fs/cgroup; cat /sys/fs/cgroup/cgroup.controllers",
        "cpuset cpu io memory hugetlb pids rdma misc",
    ),
    (
        "mount -t securityfs none /sys/kernel/security
        echo 'profile shut { file, deny /etc/hosts r, }' | apparmor_parser -qK
        sh -c 'echo exec shut >/proc/self/attr/exec; exec cat /etc/hosts' 2>&1 | grep -o denied",
        "denied",
    ),
    (
        "truncate -s 20M /tmp/luks; printf key >/tmp/key; modprobe -a loop aesni-intel
        cryptsetup -q luksFormat --integrity hmac-sha256 --pbkdf pbkdf2 \
            --pbkdf-force-iterations 1000 /tmp/luks /tmp/key
        cryptsetup open -d /tmp/key /tmp/luks c; echo kept >/dev/mapper/c; head -n 1 /dev/mapper/c
        grep -o -m 1 xts-aes-aesni /proc/crypto",
        "kept\nxts-aes-aesni",
    ),
    (
        "mkfs.xfs -q /dev/vda; mkdir /xfs; mount -t xfs /dev/vda /xfs; cd /xfs; touch f
        setfacl -m u:7:r f; setcap cap_net_raw+p f; getfacl -n f | grep :7; getcap f",
        "user:7:r--\nf cap_net_raw=p",
    ),
    (
        "echo 2 >/proc/sys/vm/nr_hugepages; /mnt/share/features",
        "huge pages\nroot's program ran at a tracepoint\nothers may load none",
    ),
];

pub fn project_with_tools() -> Project {
    let (project, tools) = (Project::new(), checkout().join("target/veil-test/tools"));
    shell(&project.share(), &format!("cp -aH '{}' .", tools.display()));
    project
}

pub fn each_works_with_the_kernel_locked() {
    let project = project_with_tools();
    let headers = [
        "-idirafter",
        "/usr/include",
        "-idirafter",
        "/usr/include/x86_64-linux-gnu",
    ];
    project.share_native(
        "features",
        [&headers[..], &["tests/tests/guests/features.c"]].concat(),
    );
    let disk = File::create(project.file("xfs.img")).unwrap();
    disk.set_len(320 << 20).unwrap();
    let options = ["--set", "guest.all_modules=true", "--disk", "xfs.img"];
    let vm = Vm::boot_in(project, options);
    let mut failures = String::new();
    for (script, last) in FEATURES {
        let outcome = vm.sh(&format!("{WITH_TOOLS}\n{script}"));
        let text = outcome.text();
        if outcome.status != 0 || !text.trim_end().ends_with(last) {
            failures += &format!("{script}\n{text}{}\n", outcome.stderr);
        }
    }
    assert!(failures.is_empty(), "{failures}");
    let status = vm.sh("veil status --json").success();
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    assert_eq!(status["services"]["kci"]["locked"], "true", "{status}");
    assert_eq!(status["services"]["kci"]["refused_modules"], "0");
    let log = vm.veilctl(["log", "fetch"]).success();
    assert!(log.contains("key=\"bpf\""));
    // VMPL1 shares its tables out by this uid.
    let mut starts = log.lines().filter(|it| it.contains("source=enc op=start"));
    assert!(starts.any(|it| it.contains(" uid=1000 ")), "{log}");
}

pub fn the_hardening_is_at_least_that_of_debians_cloud_kernel() {
    let kinds = "BUG_ON_DATA DEBUG_LIST DEBUG_WX FORTIFY HARDENED INIT_ON INIT_STACK KFENCE= LOCKDOWN_LSM= \
                 MITIGATION_ MMAP_MIN RANDOMIZE_ _RESTRICT= _RWX SHUFFLE SLAB_ STACKPROTECTOR \
                 STACK_END SYN_COOKIES UMIP UNPRIV VMAP_STACK YAMA";
    // These are for Intel's processors, for hosts, or for SELinux.
    let others = "_BHI CALL_DEPTH _GDS IBRS_ENTRY _ITS _L1TF _MDS _MMIO PAGE_TABLE_ISO _RFDS _SRBDS _TAA \
                  VMSCAPE LSM_MMAP PHYSICAL_PADDING";
    let has = |line: &str, words: &str| words.split_whitespace().any(|it| line.contains(it));
    let debians = fs::read_to_string(checkout().join("target/veil-test/debian/config")).unwrap();
    let ours = fs::read_to_string(install_tree().join("share/veil/linux/.config")).unwrap();
    let wanted = debians.lines().filter(|it| it.starts_with("CONFIG_"));
    let wanted = Vec::from_iter(wanted.filter(|it| has(it, kinds) && !has(it, others)));
    assert!(wanted.len() > 30, "{wanted:?}");
    let missing = wanted
        .iter()
        .filter(|it| !ours.contains(&format!("\n{it}\n")));
    assert_eq!(Vec::from_iter(missing), [] as [&&str; 0]);
}
