//! The owner's commands that need no VM.

use std::fs;
use std::os::unix::fs::symlink;

use veil_tests::{Outcome, Project, checkout};

use crate::{compile, write_manifest};

fn veilctl(project: &Project, command: &str) -> Outcome {
    project.veilctl(command.split_whitespace())
}

#[test]
fn a_manifest_pins_what_the_loader_will_open() {
    let project = Project::new();
    let manifest = write_manifest(&project, "m.toml", "sqlite3");
    let mut ldd = std::process::Command::new("ldd");
    ldd.arg("/usr/bin/sqlite3");
    let loaded = Outcome::of(ldd).success();
    let loaded = loaded.split_whitespace().filter(|it| it.starts_with('/'));
    let mut expected = Vec::from_iter(loaded.chain(["/usr/bin/sqlite3"]));
    let real = |path: &&str| fs::canonicalize(path).unwrap().display().to_string();
    let real = Vec::from_iter(expected.iter().map(real));
    expected.extend(real.iter().map(String::as_str));
    expected.sort_unstable();
    expected.dedup();
    let pinned = manifest.split_once("[pinned]\n").unwrap().1.lines();
    let pinned = Vec::from_iter(pinned.map(|line| line.split('"').nth(1).unwrap()));
    assert_eq!(pinned, expected);
}

#[test]
fn a_manifest_is_made_from_the_guests_root_alone() {
    let project = Project::new();
    let root = project.file("root");
    fs::create_dir_all(root.join("usr/bin")).unwrap();
    symlink("/usr/bin", root.join("bin")).unwrap();
    compile("starter.c", &root.join("usr/bin/sh"), &["-static"]);
    compile("starter.c", &root.join("usr/bin/dynamic"), &[]);
    fs::write(root.join("script"), "#!/bin/sh -e\n").unwrap();
    fs::write(root.join("text"), "text").unwrap();
    let manifest = |rest| veilctl(&project, &format!("enclave manifest --root root {rest}"));

    let hash = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(
        fs::read(root.join("usr/bin/sh")).unwrap(),
    ));
    let text = manifest("root/script").success();
    assert!(text.contains(&format!("\"/bin/sh\" = \"{hash}\"\n\"/script\" = ")));
    for (rest, words) in [
        ("dynamic", "root/lib64/ld-linux-x86-64.so.2"),
        ("/text", "neither an x86-64 ELF file nor a script"),
        ("none", "cannot find none"),
        ("sh --protect /data=tpm", "unknown variant `tpm`"),
        ("sh --read elsewhere", "outside --root and --share"),
    ] {
        manifest(rest).ends_with(1, words);
    }
}

#[test]
fn the_owner_encrypts_and_reads_files() {
    let project = Project::new();
    let files = |command: &str| veilctl(&project, &format!("files {command} --key k --state s"));
    veilctl(&project, "files new-key k").success();
    veilctl(&project, "files new-key k").ends_with(1, "cannot create k");
    let large = Vec::from_iter((0..700_000_u32).map(|it| (it % 251) as u8));
    fs::create_dir_all(project.file("docs/empty")).unwrap();
    fs::write(project.file("docs/large"), &large).unwrap();
    fs::write(project.file("note"), "first").unwrap();

    files("put box docs").success();
    files("put box note a/b").success();
    let listing = files("list box").success();
    let expected = "0 a/ 5 a/b 0 docs/ 0 docs/empty/ 700000 docs/large";
    assert_eq!(
        Vec::from_iter(listing.split_whitespace()).join(" "),
        expected
    );
    files("get box docs copy").success();
    assert!(fs::read(project.file("copy/large")).unwrap() == large);

    files("put box note docs").ends_with(1, "docs: Is a directory");
    files("remove box docs").ends_with(1, "docs: Directory not empty");
    files("get box none").ends_with(1, "none: No such file");
    assert_eq!(files("list box").success(), listing);

    let mut copy = std::process::Command::new("cp");
    copy.args(["-R", "box", "old"]).current_dir(project.path());
    Outcome::of(copy).success();
    files("remove box a/b").success();
    files("get old a/b").ends_with(1, "rolled back");
    let with_no_state = veilctl(&project, "files get old a/b --key k");
    assert_eq!(with_no_state.success(), "first");

    veilctl(&project, "files new-key other").success();
    veilctl(&project, "files put box note --key other").ends_with(1, "under another key");
    veilctl(&project, "files list box --key note").ends_with(1, "note is not a key");
    assert!(files("get box docs/large").stdout == large);
}

#[test]
fn a_directory_and_a_state_file_of_the_first_format_still_open() {
    let project = Project::new();
    let mut copy = std::process::Command::new("cp");
    copy.args(["-R", "sdk/shared/files/tests/samples/directory-1"]);
    copy.arg("tests/samples/directory-1.state");
    copy.arg(project.path()).current_dir(checkout());
    Outcome::of(copy).success();
    fs::write(project.file("k"), [7; 32]).unwrap();
    let get = |name: &str| {
        let command = format!("files get directory-1 {name} --key k --state directory-1.state");
        veilctl(&project, &command)
    };
    assert_eq!(get("folder/stored").success(), "from a checkpoint");
    assert_eq!(get("recent").success(), "from the journal");

    fs::remove_file(project.file("directory-1/veil.journal")).unwrap();
    get("folder/stored").ends_with(1, "rolled back");
}
