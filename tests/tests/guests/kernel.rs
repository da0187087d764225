//! `veilctl kernel`.

use std::time::{Duration, Instant};
use std::{fs, thread};

use veil_tests::{Project, User, checkout, time_limit};

use crate::manual::Page;

pub fn a_configuration_that_drops_kci_or_bypasses_the_log_is_refused_by_name() {
    let project = Project::new();
    let build = |files: &[&str]| project.veilctl([&["kernel", "--source=none"], files].concat());
    let cloud = checkout().join("target/veil-test/debian/config");
    fs::copy(cloud, project.file("cloud")).unwrap();
    let message = build(&["cloud"]).failure();
    for option in ["BPF_JIT", "FUNCTION_TRACER", "IA32_EMULATION", "IO_URING"] {
        assert!(
            message.contains(&format!("\n# CONFIG_{option} is not set")),
            "{message}"
        );
    }
    // With the lines that it asks for, it goes on to look for the source.
    fs::write(project.file("mend"), message.split_once('\n').unwrap().1).unwrap();
    build(&["cloud", "mend"]).ends_with(1, "linux-source-6.12");
    build(&["mend", "cloud"]).ends_with(1, "name it first");

    for (fragment, cause) in [
        (
            "\u{feff}CONFIG_KPROBES=y\r\n",
            "# CONFIG_KPROBES is not set",
        ),
        ("# CONFIG_VEIL_KCI is not set", "CONFIG_VEIL_KCI=y"),
        ("CONFIG_CMDLINE_BOOL=y", "# CONFIG_CMDLINE_BOOL is not set"),
        ("CONFIG_AUDITSYSCALL=n", "CONFIG_AUDITSYSCALL=y"),
        ("\nBTRFS_FS=m", "fragment:2: expected CONFIG_NAME=VALUE"),
        ("CONFIG_BTRFS_FS=m", "linux-source-6.12"),
    ] {
        fs::write(project.file("fragment"), fragment).unwrap();
        build(&["fragment"]).ends_with(1, cause);
    }
    build(&["fragment", "--output=keys"]).ends_with(1, "no kernel that veilctl built");
    assert!(!project.file("kernel.work").exists());
}

pub fn the_headers_package_has_the_tree_where_dkms_looks() {
    let project = Project::new();
    let package = project.veilctl(["module", "headers"]).success();
    let script = format!(
        "dpkg-deb -x {} root; cd root
        link=$(readlink lib/modules/*/build); test -x .$link/scripts/sign-file
        test $(cat .$link/include/config/kernel.release) = $(ls lib/modules)",
        package.trim_end()
    );
    crate::disk::shell(project.path(), &script);
}

pub fn a_user_compiles_one_as_the_manual_says_and_it_boots_and_locks() {
    let page = Page::read("kernel.md");
    let [_install, write, compile] = page.commands("A kernel of your own")[..] else {
        panic!("the manual no longer has three commands");
    };
    let user = User::owner();
    // Without these the build is a few minutes shorter.
    let drop = "printf '# CONFIG_%s is not set\\n' XFS_FS NETFILTER BRIDGE WIREGUARD";
    let build = user.start(&format!(
        "veilctl init db; cd db; {write}; {drop} | tee -a *.config; exec {compile}"
    ));
    let started = Instant::now();
    while !build.has_ended() && started.elapsed() < 3 * time_limit() {
        thread::sleep(Duration::from_secs(1));
    }
    let setting = r#"kernel = "kernel/bzImage""#;
    build.wait().ends_with(0, setting);

    let said = user.sh(&format!(
        "cd db; sed -i '/^\\[guest]/a {setting}' veil.toml
        exec veilctl run --accel emulator --timeout {} -- sh -ec \\
            'uname -r; modprobe isofs; cat /proc/filesystems; modprobe xfs || echo no xfs; veil status --json'",
        time_limit().as_secs()
    ));
    let said = said.success();
    for words in ["-veil-", "iso9660", "no xfs", r#""locked": "true""#] {
        assert!(said.contains(words), "{said}");
    }
}
