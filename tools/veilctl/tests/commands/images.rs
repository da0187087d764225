//! What is refused before a root disk is made or booted.

use std::fs;

use crate::{assert_fails, project, veilctl};

const CLOSED: &str = "--set=guest.host_access=false";

#[test]
fn a_closed_guest_has_an_unverified_root_only_if_that_is_meant() {
    let (folder, root) = (project(), "--set=guest.command_line=root=/dev/vda");
    for command in [&["build"][..], &["run"], &["bundle", "out"]] {
        let arguments = [command, &[CLOSED, root]].concat();
        assert_fails(&folder, &arguments, "guest.unverified_root = true");
    }
    for cure in [
        "--set=guest.unverified_root=true",
        "--set=guest.host_access=true",
    ] {
        let cured = veilctl(&folder, &["build", CLOSED, root, cure]);
        assert!(!String::from_utf8_lossy(&cured.stderr).contains("root disk"));
    }
}

#[test]
fn a_bad_disk_is_refused_and_a_lost_key_is_not_replaced() {
    let folder = project();
    let disk = |name, mount| format!("{{ name = '{name}', size = '64M', mount = '{mount}' }}");
    let data = disk("data", "/srv/a");
    for (disks, cause) in [
        (data.clone(), "needs an [image]"),
        (disk("a b", "/srv"), "a disk's name has"),
        (disk("data", "/usr/data"), "the system uses that folder"),
        (data.replace("64M", "1M"), "from 64M"),
        (
            format!("{data}, {}", disk("data", "/home")),
            "two disks are named",
        ),
        (
            format!("{data}, {}", disk("all", "/srv")),
            "would hide \"data\"",
        ),
    ] {
        assert_fails(&folder, &["build", &format!("--set=disk=[{disks}]")], cause);
    }
    assert_fails(
        &folder,
        &["disk", "key", "data", "--unchecked"],
        "--emulator or --hardware",
    );
    assert_fails(
        &folder,
        &["disk", "key", "data", "--unchecked", "--emulator"],
        "name it with --vm",
    );

    let records = folder.path().join("veil.state/emulator/web");
    fs::create_dir_all(&records).unwrap();
    fs::write(
        records.join("disks.json"),
        r#"{"version": 1, "used": ["data"]}"#,
    )
    .unwrap();
    assert_eq!(
        veilctl(&folder, &["disk", "key", "data", "--unchecked"])
            .stdout
            .len(),
        64
    );
    fs::write(folder.path().join("forged"), vec![1; 32 << 20]).unwrap();
    assert_fails(
        &folder,
        &["disk", "key", "data", "forged"],
        "holds something else",
    );
    let disks = format!("--set=disk=[{data}]");
    assert_fails(
        &folder,
        &["image", CLOSED, "--set=image.suite=trixie", &disks],
        "veil.ids is missing",
    );
    fs::remove_file(folder.path().join("keys/disk.key")).unwrap();
    assert_fails(&folder, &["init"], "has encrypted disks");
    assert!(
        veilctl(&folder, &["disk", "renew", "data"])
            .status
            .success()
    );
    assert_fails(&folder, &["disk", "renew", "data"], "has not used");
}

#[test]
fn a_bad_image_is_refused_before_anything_is_installed() {
    let folder = project();
    assert_fails(&folder, &["image"], "has no [image]");
    let open = ["image", "--set=image.packages=nginx"];
    assert_fails(&folder, &open, "guest.host_access is on");
    fs::create_dir_all(folder.path().join("files/app")).unwrap();
    let [root, copy] = ["keys/sealing.key", "files/app/data"].map(|it| folder.path().join(it));
    fs::copy(root, copy).unwrap();
    for (setting, cause) in [
        ("image.files=files", "app/data is a private key"),
        ("image.packages=['--hook=x']", "one of Debian's names"),
        ("image.packages=['a b']", "one of Debian's names"),
        ("image.suite=../x", "one of Debian's names"),
        ("image.files=missing", "image.files: cannot read"),
        ("image.files=.", "holds a private key"),
        ("image.files=keys", "holds a private key"),
    ] {
        assert_fails(&folder, &["image", CLOSED, "--set", setting], cause);
    }
    fs::write(folder.path().join("veil.root"), "mine").unwrap();
    let replacing = ["image", CLOSED, "--set=image.suite=trixie"];
    assert_fails(&folder, &replacing, "--force replaces it");
}

#[test]
fn a_disk_in_use_cannot_be_renamed_until_it_is_given_up() {
    let folder = project();
    let records = folder.path().join("veil.state/hardware/web");
    fs::create_dir_all(&records).unwrap();
    let used = r#"{"version": 1, "used": ["data"]}"#;
    fs::write(records.join("disks.json"), used).unwrap();
    let check = |command: &[&str], names: &[&str], cause| {
        let disk = |it| format!("{{ name = '{it}', size = '64M', mount = '/srv/{it}' }}");
        let disks = Vec::from_iter(names.iter().map(disk)).join(", ");
        let disks = format!("--set=disk=[{disks}]");
        let settings = [CLOSED, "--set=image.suite=trixie", &disks];
        assert_fails(&folder, &[command, &settings].concat(), cause);
    };
    let cure = "disk renew data --vm web --hardware";
    for command in [&["build"][..], &["image"], &["run"], &["bundle", "out"]] {
        check(command, &["db"], cure);
    }
    // These get as far as the root disk.
    check(&["image"], &["data", "db"], "veil.ids is missing");
    let renewed = veilctl(&folder, &Vec::from_iter(cure.split(' ')));
    assert!(renewed.status.success());
    check(&["image", "--set=image.files=none"], &["db"], "image.files");
}
