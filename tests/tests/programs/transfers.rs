//! `veilctl files put` and `get` lose nothing of the owner's.

use std::fs;
use std::process::Command;

use veil_tests::{Outcome, Project};

/// A project with the key `k`, and the protected directory `box` with its state `s`.
struct Owner(Project);

impl Owner {
    fn new() -> Self {
        let owner = Self(Project::new());
        owner.0.veilctl(["files", "new-key", "k"]).success();
        owner.sh("mkdir -p docs/sub; echo one >docs/a; echo two >docs/sub/b");
        owner.files("put box docs --state s").success();
        owner
    }

    fn files(&self, command: &str) -> Outcome {
        self.0
            .veilctl(format!("files {command} --key k").split(' '))
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.0.path());
        Outcome::of(shell).success()
    }

    fn stored(&self) -> String {
        self.sh("sha256sum box/* s")
    }
}

#[test]
fn get_replaces_only_regular_files_and_only_by_force() {
    let owner = Owner::new();
    owner.sh(
        "echo mine >file; ln -s file link; ln -s none dangling; mkfifo pipe
        mkdir -p out/sub linked elsewhere; echo mine >out/sub/b; ln -s ../elsewhere linked/sub",
    );
    for (rest, words) in [
        ("docs/a file", "file: it exists; --force"),
        ("docs/a link", "file: it exists; --force"),
        ("docs out", "out/sub/b: it exists; --force"),
        ("docs/a dangling --force", "it is a symbolic link"),
        ("docs linked --force", "linked/sub: it is a symbolic link"),
        ("docs/a pipe --force", "it is not a regular file"),
        ("docs/a out --force", "it is not a regular file"),
        ("docs file --force", "is not a directory"),
    ] {
        owner.files(&format!("get box {rest}")).ends_with(1, words);
    }
    let left = "test -p pipe; cat file out/sub/b; find out linked elsewhere -type f";
    assert_eq!(owner.sh(left), "mine\nmine\nout/sub/b\n");

    owner.files("get box docs/a link --force").success();
    owner.files("get box docs out --force").success();
    let replaced = owner.sh("test -L link; cat file out/a out/sub/b");
    assert_eq!(replaced, "one\none\ntwo\n");
}

#[test]
fn permissions_come_back_as_they_went_in() {
    let owner = Owner::new();
    owner.sh("chmod 4700 docs/a; chmod 400 docs/sub/b; chmod 500 docs/sub");
    owner.files("put box docs again").success();
    owner.files("get box again out").success();
    let modes = owner.sh("stat -c %a out/a out/sub/b out/sub; chmod 700 out/sub docs/sub");
    assert_eq!(modes, "700\n400\n500\n");
}

#[test]
fn symbolic_links_are_copied_and_never_followed() {
    let owner = Owner::new();
    owner.sh("mkdir outside; ln -s ../../k docs/sub/key; ln -s ../outside docs/away");
    owner.files("put box docs").success();
    let listing = owner.files("list box").success();
    assert!(
        listing.contains(" 7 docs/sub/key -> ../../k\n"),
        "{listing}"
    );
    let json = owner.files("list box --json").success();
    assert!(json.contains(r#""target": "../outside""#), "{json}");
    for (command, words) in [
        ("get box docs/sub/key", "is a symbolic link to ../../k"),
        ("put box k docs/away/k", "docs/away is a symbolic link"),
        ("get box docs/away outside", "it is not a regular file"),
        ("get box docs/away k", "it exists; --force"),
    ] {
        owner.files(command).ends_with(1, words);
    }
    owner.files("get box docs out").success();
    owner.files("get box docs out --force").success();
    let targets = owner.sh("readlink out/away out/sub/key");
    assert_eq!(targets, "../outside\n../../k\n");

    // The program puts a directory where an earlier copy has its link.
    owner.files("remove box docs/away").success();
    owner.files("put box docs/a docs/away/planted").success();
    let refused = owner.files("get box docs out --force");
    refused.ends_with(1, "out/away: it is a symbolic link");
    assert_eq!(owner.sh("ls outside"), "");
}

#[test]
fn put_refuses_by_name_what_it_cannot_store_as_it_is() {
    let owner = Owner::new();
    let before = owner.stored();
    for (make, words) in [
        ("mkfifo odd", "a pipe"),
        ("truncate -s 1025G odd", "over 1 TiB"),
    ] {
        owner.sh(&format!("cd docs/sub; rm -f odd; {make}"));
        let refused = owner.files("put box docs --state s");
        refused.ends_with(1, &format!("docs/sub/odd: it is {words}"));
    }
    owner.sh("rm docs/sub/odd");
    (owner.files("put box . all")).ends_with(1, "box: it is the protected directory itself");
    let reserved = owner.files("put box k .veilctl-unfinished-8c1f5b7e03d94a62");
    reserved.ends_with(1, "keeps the name");
    assert_eq!(owner.stored(), before);

    owner.sh("ln -s docs/a link");
    owner.files("put box link .veilctl-unfinished").success();
    owner.files("put box docs").success();
    assert_eq!(
        owner.files("get box .veilctl-unfinished").success(),
        "one\n"
    );
}

#[test]
fn a_folder_with_no_index_is_an_error_and_stays_as_it_is() {
    for damage in [": >box/veil.index", "rm box/veil.index", "rm box/veil.*"] {
        let owner = Owner::new();
        owner.sh(damage);
        let before = owner.stored();
        for command in ["list box", "put box k", "remove box docs/a"] {
            (owner.files(command)).ends_with(1, "index was changed or removed");
        }
        assert_eq!(owner.stored(), before);
    }
}

#[test]
fn a_mistyped_state_file_or_folder_skips_no_check() {
    let owner = Owner::new();
    let before = owner.stored();
    for (command, words) in [
        ("put box k --state typo", "--new-state"),
        ("remove box docs/a --state typo", "--new-state"),
        ("list box --state typo", "cannot read typo"),
        (
            "put box k --state docs/a --new-state",
            "not a directory's state",
        ),
        ("put typo k --state s", "cannot open typo"),
        ("remove typo docs/a", "cannot open typo"),
    ] {
        owner.files(command).ends_with(1, words);
    }
    assert_eq!(owner.stored(), before);
    assert!(!owner.0.file("typo").exists());

    owner.sh("cp -R box old");
    owner.files("put box k --state new --new-state").success();
    owner.files("list box --state new").success();
    owner
        .files("list old --state new")
        .ends_with(1, "rolled back");
}

#[test]
fn a_huge_input_is_refused_with_its_limit() {
    let owner = Owner::new();
    let huge = fs::File::create(owner.0.file("huge")).unwrap();
    huge.set_len(2 << 30).unwrap();
    for (command, limit) in [
        ("list box --key huge", "1 MiB"),
        ("list box --key k --state huge", "1 MiB"),
        ("rekey box --from-key k --to-key huge", "1 MiB"),
        (
            "rekey huge --from-key k --to-key k",
            "the limit for sealed data",
        ),
    ] {
        let refused = owner.0.veilctl(format!("files {command}").split(' '));
        refused.ends_with(1, limit);
    }
}
