//! The commands that need neither an install tree nor a VM.

mod images;
mod inputs;
mod keys_and_git;
mod manifests;
mod outputs;
mod sealed_data;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use p384::pkcs8::{EncodePrivateKey, EncodePublicKey, LineEnding};
use tempfile::TempDir;
use veilctl::keys;

fn veilctl(folder: &TempDir, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_veilctl"));
    command
        .current_dir(folder)
        .args(arguments)
        .output()
        .unwrap()
}

#[track_caller]
fn succeed(folder: &TempDir, arguments: &[&str]) -> String {
    let output = veilctl(folder, arguments);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(folder: &TempDir, arguments: &[&str], cause: &str) {
    let output = veilctl(folder, arguments);
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && message.contains(cause),
        "{message}"
    );
    assert!(output.stdout.is_empty());
}

fn project() -> TempDir {
    let folder = TempDir::new().unwrap();
    succeed(&folder, &["init", "."]);
    folder
}

fn read(folder: &TempDir, name: &str) -> String {
    fs::read_to_string(folder.path().join(name)).unwrap()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_deny_list_that_nothing_would_apply_is_refused() {
    let folder = project();
    let deny = format!("--set=kci.deny={}", "ab".repeat(48));
    for off in ["--set=kci.enabled=false", "--no-monitor"] {
        for command in ["build", "run"] {
            assert_fails(&folder, &[command, &deny, off], "kci.deny would load");
        }
        let cured = veilctl(&folder, &["build", &deny, off, "--set=kci.deny=[]"]);
        assert!(!String::from_utf8_lossy(&cured.stderr).contains("kci.deny"));
    }
}

#[test]
fn init_makes_private_keys_that_only_their_user_can_read() {
    let folder = TempDir::new().unwrap();
    succeed(&folder, &["init", "a b/c"]);
    let key_files =
        ["owner", "module"].map(|name| folder.path().join(format!("a b/c/keys/{name}.key")));
    assert_eq!(key_files.each_ref().map(|path| mode(path)), [0o600; 2]);
    let [owner, module] = key_files.map(|path| keys::read_private(&path).unwrap());
    assert_ne!(owner, module);

    let certificates =
        veil_verifier::read_certificates(read(&folder, "a b/c/keys/module.crt").as_bytes())
            .unwrap();
    let certified = &certificates[0]
        .tbs_certificate
        .subject_public_key_info
        .subject_public_key;
    assert_eq!(certified.raw_bytes(), keys::to_point(&module.public_key()));
}

#[test]
fn init_overwrites_nothing_and_finishes_what_is_missing() {
    let folder = project();
    fs::write(folder.path().join("veil.toml"), "version = 1 # mine").unwrap();
    let names = [
        "veil.toml",
        "keys/owner.key",
        "keys/owner.pub",
        "keys/module.key",
        "keys/module.crt",
    ];
    let before = names.map(|name| read(&folder, name));
    for lost in ["keys/owner.pub", "keys/module.crt"] {
        fs::remove_file(folder.path().join(lost)).unwrap();
    }
    succeed(&folder, &["init"]);
    assert_eq!(names.map(|name| read(&folder, name)), before);

    // In a reader's copy of a project, a new private key would match nothing.
    fs::remove_file(folder.path().join("keys/owner.key")).unwrap();
    succeed(&folder, &["init"]);
    assert!(!folder.path().join("keys/owner.key").exists());
    assert_eq!(read(&folder, "keys/owner.pub"), before[2]);
}

#[test]
fn init_makes_no_new_root_for_vms_that_had_the_missing_one() {
    for (machine, has_emulator_root, is_refused) in [
        ("hardware", false, true),
        ("hardware", true, true),
        ("emulator", false, true),
        ("emulator", true, false),
    ] {
        let folder = project();
        let file = |name: &str| folder.path().join(name);
        fs::create_dir_all(file(&format!("veil.state/{machine}/web"))).unwrap();
        let place = if has_emulator_root {
            "keys/emulator-sealing.key"
        } else {
            "elsewhere"
        };
        fs::rename(file("keys/sealing.key"), file(place)).unwrap();
        let mut command = vec!["init"];
        if is_refused {
            assert_fails(&folder, &command, "sealing.key is missing");
            assert!(!file("keys/sealing.key").exists());
            command.push("--replace-lost-keys");
        }
        succeed(&folder, &command);
        assert_ne!(read(&folder, "keys/sealing.key"), read(&folder, place));
    }
}

#[test]
fn key_new_makes_a_pair_once() {
    let folder = TempDir::new().unwrap();
    succeed(&folder, &["key", "new", "siem.key"]);
    assert_fails(
        &folder,
        &["key", "new", "siem.key"],
        "siem.key already exists",
    );
    assert_eq!(
        succeed(&folder, &["key", "public", "siem.key"]),
        read(&folder, "siem.pub")
    );
    assert_eq!(mode(&folder.path().join("siem.key")), 0o600);
}

#[test]
fn a_key_is_read_as_windows_or_openssl_would_save_it() {
    let folder = project();
    let key = keys::read_private(&folder.path().join("keys/owner.key")).unwrap();
    let curve = "-----BEGIN EC PARAMETERS-----\nBgUrgQQAIg==\n-----END EC PARAMETERS-----\n";
    for text in [
        format!(
            "\u{feff}{}\r\n",
            read(&folder, "keys/owner.key").replace('\n', " \r\n")
        ),
        format!("{curve}{}", *key.to_sec1_pem(LineEnding::LF).unwrap()),
    ] {
        fs::write(folder.path().join("saved.key"), text).unwrap();
        assert_eq!(
            succeed(&folder, &["key", "public", "saved.key"]),
            read(&folder, "keys/owner.pub")
        );
    }
}

#[test]
fn a_key_is_read_from_der_and_from_a_bundle() {
    let folder = project();
    let key = keys::read_private(&folder.path().join("keys/owner.key")).unwrap();
    let bundle = ["module.crt", "owner.pub", "owner.key"];
    let bundle = bundle.map(|name| read(&folder, &format!("keys/{name}")));
    let path = folder.path().join("saved.key");
    for bytes in [
        key.to_pkcs8_der().unwrap().as_bytes(),
        &key.to_sec1_der().unwrap(),
        bundle.concat().as_bytes(),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(keys::read_private(&path).unwrap(), key);
    }
    let public = key.public_key().to_public_key_der().unwrap();
    fs::write(&path, public.as_bytes()).unwrap();
    assert_eq!(keys::read_public(&path).unwrap(), key.public_key());
    fs::write(&path, &public.as_bytes()[..60]).unwrap();
    assert_fails(&folder, &["key", "public", "saved.key"], "is damaged");
}

#[test]
fn a_wrong_key_is_named_with_its_place_and_cause() {
    let folder = project();
    let good = read(&folder, "keys/owner.key");
    let ed25519 = "-----BEGIN PUBLIC KEY-----\n\
                   MCowBQYDK2VwAyEAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=\n\
                   -----END PUBLIC KEY-----\n";
    for (text, cause) in [
        (String::new(), "owner.key: not a key in PEM"),
        (
            read(&folder, "keys/module.crt"),
            "owner.key: not a key in PEM",
        ),
        (
            format!("\n{}", &good[..100]),
            "owner.key:2: the key that starts here is cut short",
        ),
        (
            good.replacen("MI", "M!", 1),
            "owner.key:1: the key is damaged",
        ),
        (
            good.replace("PRIVATE", "ENCRYPTED PRIVATE"),
            "owner.key:1: the key has a password",
        ),
        (ed25519.into(), "not on the curve P-384"),
        (
            read(&folder, "keys/owner.pub"),
            "owner.key: this is a public key",
        ),
        (
            read(&folder, "keys/module.key"),
            "owner.pub does not hold the public half",
        ),
    ] {
        fs::write(folder.path().join("keys/owner.key"), text).unwrap();
        assert_fails(&folder, &["build"], cause);
    }
}

#[test]
fn a_missing_project_or_a_wrong_file_is_named() {
    let empty = TempDir::new().unwrap();
    assert_fails(&empty, &["build"], "there is no veil.toml in");
    assert_fails(&empty, &["-C", "nowhere", "run"], "nowhere is not a folder");
    assert_fails(&empty, &["measure", "gone.igvm"], "cannot read gone.igvm");

    let folder = project();
    assert_fails(
        &folder,
        &["measure", "veil.toml"],
        "veil.toml: not an IGVM file",
    );
    assert_fails(
        &folder,
        &["run", "--kernel", "veil.toml"],
        "veil.toml: not a bzImage",
    );
    assert_fails(&folder, &["attest"], "--connect HOST:PORT");
    assert!(!folder.path().join("veil.igvm").exists());
}

#[test]
fn overrides_count_before_and_after_the_command() {
    let folder = project();
    for (first, second) in [
        ("log.size=0", "log.mode=polled"),
        ("log.mode=polled", "log.size=0"),
    ] {
        assert_fails(
            &folder,
            &["--set", first, "build", "--set", second],
            "--set log.size=0: ",
        );
        assert_fails(
            &folder,
            &["log", "--set", first, "fetch", "--set", second],
            "--set log.size=0: ",
        );
    }
}
