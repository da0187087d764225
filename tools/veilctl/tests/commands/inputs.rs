//! Inputs that are too large, or are another user's.

use std::fs::File;
use std::os::unix::fs::{FileExt, chown};

use super::*;

/// With 100 MB for its data, so that reading a large input whole would end it.
fn refusal_in_little_memory(folder: &TempDir, command: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -d 97000 && exec \"$@\"", "sh"]);
    shell.arg(env!("CARGO_BIN_EXE_veilctl"));
    let output = shell.args(command.split(' ')).current_dir(folder).output();
    let output = output.unwrap();
    assert_eq!(output.status.code(), Some(1), "{command}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn an_input_past_its_limit_is_refused_unread() {
    let folder = project();
    let huge = File::create(folder.path().join("huge")).unwrap();
    huge.set_len(2 << 30).unwrap();
    huge.write_all_at(b"\x7fELF", 0).unwrap();
    fs::create_dir(folder.path().join("other")).unwrap();
    fs::hard_link(
        folder.path().join("huge"),
        folder.path().join("other/veil.toml"),
    )
    .unwrap();
    for (command, mebibytes) in [
        ("key public huge", 1),
        ("key public /dev/zero", 1),
        ("-C other build", 16),
        ("build --set log.rules=huge", 1),
        ("build --kernel huge", 512),
        ("measure huge", 512),
        ("measure /dev/zero", 64),
        ("module sign huge", 1024),
        ("module sign --key huge m.ko", 1),
        ("module sign --cert huge m.ko", 16),
        ("enclave measure huge", 2000),
        ("enclave measure --manifest huge", 64),
        ("enclave measure --manifest /dev/zero", 64),
        ("enclave sign --key keys/owner.key huge", 2000),
        ("enclave manifest ./huge", 2000),
        ("watch huge", 16),
    ] {
        let message = refusal_in_little_memory(&folder, command);
        let cause = format!("it is over {mebibytes} MiB, the limit for ");
        assert!(message.contains(&cause), "{command}: {message}");
    }
}

#[test]
fn a_bad_line_is_quoted_in_part_and_without_control_codes() {
    let folder = project();
    let long = "é".repeat(200_000);
    for line in [
        long.clone(),
        format!("\"\\u001b{long}\" = 1"),
        format!("\"{}\" = 1", "\\n".repeat(200_000)),
        format!("log.mode = \"{long}\""),
        format!("log.rules = \"{long}\""),
    ] {
        let text = format!("version = 1\n{line}\n");
        fs::write(folder.path().join("veil.toml"), text).unwrap();
        for command in [
            "build",
            "watch veil.toml",
            "enclave measure --manifest veil.toml",
        ] {
            let message = refusal_in_little_memory(&folder, command);
            assert!(message.len() < 3000, "{command}: {} bytes", message.len());
            let has_place = message.contains("veil.toml:2:") || message.contains("log.rules: ");
            assert!(has_place && !message.contains('\x1b'), "{message}");
        }
    }
}

#[test]
fn another_users_project_is_used_only_when_it_is_named() {
    let folder = project();
    fs::write(folder.path().join("veil.igvm"), "no image").unwrap();
    let inner = TempDir::new_in(&folder).unwrap();
    assert_fails(&inner, &["measure"], "not an IGVM file");
    if chown(folder.path().join("veil.toml"), Some(4321), None).is_err() {
        return eprintln!("skipped: only root can give a file away");
    }
    for place in [&inner, &folder] {
        assert_fails(place, &["measure"], "another user (uid 4321)");
    }
    assert_fails(&inner, &["-C", "..", "measure"], "not an IGVM file");
}
