//! The launch digest: what `veilctl` predicts, what sev-snp-measure does, and what a VM reports.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use veil_tests::{Outcome, Project, checkout, install_tree};
use veil_verifier::Report;

const GET_REPORT: &str = "mount -t configfs none /sys/kernel/config
    mkdir /sys/kernel/config/tsm/report/test && cd /sys/kernel/config/tsm/report/test &&
    cat privlevel_floor >privlevel && head -c 64 /dev/zero >inblob && cat outblob";

fn build(project: &Project, options: &[&str]) -> String {
    project
        .veilctl([&["build"], options].concat())
        .success()
        .trim_end()
        .into()
}

fn oracle(project: &Project) -> String {
    let mut python = Command::new(checkout().join("target/veil-test/venv/bin/python"));
    python.arg(checkout().join("tests/tests/measure/oracle.py"));
    python.arg(project.file("veil.igvm"));
    Outcome::of(python).success().trim_end().into()
}

fn reported(project: &Project, options: &[&str]) -> String {
    let outcome = project.run([options, &["--", "sh", "-c", GET_REPORT]].concat());
    outcome.ends_with(0, "");
    hex::encode(Report::parse(&outcome.stdout).unwrap().launch_digest())
}

#[test]
fn the_three_digests_agree_whatever_the_vcpu_count_and_command_line() {
    let project = Project::new();
    let variants: [(&[&str], &[&str]); 3] = [
        (&[], &["--cpus", "1"]),
        (
            &["--set", "guest.command_line=loglevel=3"],
            &[
                "--cpus",
                "3",
                "--memory",
                "512M",
                "--emulator-option",
                "chip=b",
            ],
        ),
        // Its VMSA has other SEV features.
        (&["--no-monitor"], &["--cpus", "1"]),
    ];
    for (image, machine) in variants {
        let digest = build(&project, image);
        assert_eq!(
            project
                .veilctl(["measure", "veil.igvm"])
                .success()
                .trim_end(),
            digest
        );
        assert_eq!(oracle(&project), digest, "{image:?}");
        assert_eq!(
            reported(&project, &[image, machine].concat()),
            digest,
            "{image:?}"
        );
    }
}

#[test]
fn a_run_with_overrides_leaves_the_projects_image_alone() {
    let project = Project::new();
    build(&project, &[]);
    let before = fs::read(project.file("veil.igvm")).unwrap();
    // The project is fully built before the launcher finds that this folder is missing.
    let run = |options: &[&str]| {
        let outcome = project.veilctl([&["run", "--share", "missing"], options].concat());
        outcome.ends_with(1, "--share");
    };
    run(&["--set", "log.mode=batched"]);
    run(&["--no-monitor"]);
    assert!(fs::read(project.file("veil.igvm")).unwrap() == before);

    fs::write(project.file("veil.igvm"), "").unwrap();
    run(&[]);
    assert!(fs::read(project.file("veil.igvm")).unwrap() == before);
}

#[test]
fn everything_that_decides_security_changes_the_digest() {
    let project = Project::new();
    project.veilctl(["key", "new", "other.key"]).success();
    let guest = install_tree().join("share/veil/guest");
    for name in ["bzImage", "initrd.img"] {
        let mut bytes = fs::read(guest.join(name)).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(project.file(name), bytes).unwrap();
    }
    let services = install_tree().join("share/veil/examples/counter-services.elf");
    let other = Project::new();
    let stranger = other.file("keys/module.crt");
    let changes = [
        "guest.host_access=false",
        "guest.run=true",
        "guest.run=false",
        "guest.kernel=bzImage",
        "guest.initrd=initrd.img",
        "guest.command_line=a",
        "keys.owner=other.pub",
        "keys.readers=other.pub",
        "log.enabled=false",
        "log.size=1M",
        "log.mode=batched",
        "log.when_full=halt",
        "log.batch_delay_ms=11",
        "log.strict_calls=read",
        "kci.enabled=false",
        "kci.add_modules=false",
        &format!("kci.certificates=keys/module.crt,{}", stranger.display()),
        &format!("kci.deny={}", "ab".repeat(48)),
        "firmware.memory=1M",
        "firmware.settings.a.b=1",
        &format!("firmware.services={}", services.display()),
    ];
    let mut digests = HashSet::from([build(&project, &[])]);
    for change in changes {
        assert!(
            digests.insert(build(&project, &["--set", change])),
            "{change}"
        );
    }
}

#[test]
fn a_copy_of_the_public_files_from_windows_gives_the_same_digest() {
    let (owner, third_party) = (Project::new(), Project::new());
    let config = "version = 1\n[guest]\nrun = '''\necho 1\necho 2\n'''\n";
    fs::write(owner.file("veil.toml"), config).unwrap();
    let digest = build(&owner, &[]);
    for name in ["keys/owner.key", "keys/module.key"] {
        fs::remove_file(third_party.file(name)).unwrap();
    }
    for name in [
        "veil.toml",
        "veil.signatures",
        "keys/owner.pub",
        "keys/module.crt",
    ] {
        let text = fs::read_to_string(owner.file(name)).unwrap();
        fs::write(
            third_party.file(name),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        )
        .unwrap();
    }
    assert_eq!(build(&third_party, &[]), digest);
}

#[test]
fn a_wrong_file_is_named_and_the_last_image_is_kept() {
    let project = Project::new();
    let digest = build(&project, &[]);
    let kernel = fs::read(install_tree().join("share/veil/guest/bzImage")).unwrap();
    fs::write(project.file("cut"), &kernel[..100_000]).unwrap();
    fs::write(
        project.file("cut.igvm"),
        &fs::read(project.file("veil.igvm")).unwrap()[..9000],
    )
    .unwrap();
    let loader = install_tree().join("share/veil/firmware/loader.elf");
    for (change, cause) in [
        (
            "guest.kernel=cut",
            "cut: the kernel is cut short: it ends at byte 100000",
        ),
        ("guest.initrd=keys", "keys: Is a directory"),
        ("keys.readers=gone.pub", "keys.readers: cannot read"),
        ("firmware.services=cut", "cut: not an ELF file"),
        (
            &format!("firmware.services={}", loader.display()),
            "loader.elf: its entry point",
        ),
        (
            &format!("guest.command_line={}", "a".repeat(2000)),
            "guest.command_line: too long",
        ),
    ] {
        project
            .veilctl(["build", "--set", change])
            .ends_with(1, cause);
    }
    let cut_image = project.veilctl(["run", "--igvm", "cut.igvm"]);
    cut_image.ends_with(
        1,
        "cut.igvm: the IGVM file is cut short: it ends at byte 9000",
    );
    assert_eq!(project.veilctl(["measure"]).success().trim_end(), digest);
}
