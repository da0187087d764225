//! An output takes the place only of its own kind.

use std::os::unix::fs::symlink;

use super::*;

fn manifest<'a>(rest: &[&'a str]) -> Vec<&'a str> {
    [&["enclave", "manifest", "/bin/sh"], rest].concat()
}

#[test]
fn a_manifest_is_replaced_until_it_is_edited() {
    let folder = project();
    let path = folder.path().join("m.toml");
    let printed = succeed(&folder, &manifest(&[]));
    // As git may check it out.
    fs::write(&path, printed.replace('\n', "\r\n")).unwrap();
    succeed(&folder, &manifest(&["-o", "m.toml", "--env", "A=1"]));
    succeed(&folder, &manifest(&["-o", "m.toml"]));
    assert_eq!(read(&folder, "m.toml"), printed);

    fs::write(&path, printed.clone() + "# mine\n").unwrap();
    for name in ["m.toml", "veil.toml", "keys/owner.key"] {
        let before = read(&folder, name);
        assert_fails(&folder, &manifest(&["-o", name]), "--force replaces it");
        assert_eq!(read(&folder, name), before);
    }
    succeed(&folder, &manifest(&["-o", "m.toml", "--force"]));
    assert_eq!(read(&folder, "m.toml"), printed);
}

#[test]
fn a_link_a_mode_and_a_pipe_stay() {
    let folder = project();
    let [file, link, pipe] = ["file", "link", "pipe"].map(|name| folder.path().join(name));
    symlink("file", &link).unwrap();
    assert_fails(&folder, &manifest(&["-o", "link"]), "leads nowhere");
    fs::write(&file, "").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o660)).unwrap();
    succeed(&folder, &manifest(&["-o", "link"]));
    assert!(link.is_symlink() && read(&folder, "file").contains("[pinned]"));
    assert_eq!(mode(&file), 0o660);

    assert!(Command::new("mkfifo").arg(pipe).status().unwrap().success());
    for name in ["pipe", "keys"] {
        let forced = manifest(&["-o", name, "--force"]);
        assert_fails(&folder, &forced, "not a regular file");
    }
}

#[test]
fn pinned_data_is_hashed_whole() {
    use sha2::{Digest, Sha256};

    let folder = project();
    let data = Vec::from_iter((0..200_001_u32).map(|it| (it % 251) as u8));
    for data in [&data[..], b"", b"#!"] {
        fs::write(folder.path().join("data"), data).unwrap();
        let line = format!("/data\" = \"{}\"", hex::encode(Sha256::digest(data)));
        assert!(succeed(&folder, &manifest(&["--pin", "data"])).contains(&line));
    }
}
