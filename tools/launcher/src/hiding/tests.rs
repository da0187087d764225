use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::options::tests::parse;

const KEY: &str = "the private key";

/// A project in `top/project`, with one key in `keys` and another behind a link there.
fn project() -> (TempDir, Private) {
    let top = TempDir::with_prefix("a b").unwrap();
    let at = |name: &str| top.path().join(name);
    for folder in ["project/keys", "project/share", "drive"] {
        fs::create_dir_all(at(folder)).unwrap();
    }
    for file in ["project/keys/owner.key", "drive/key"] {
        fs::write(at(file), KEY).unwrap();
    }
    fs::write(at("project/veil.toml"), "settings\n").unwrap();
    symlink(at("drive/key"), at("project/keys/linked.key")).unwrap();
    let keys = ["keys", "keys/owner.key", "keys/linked.key", "missing.key"];
    let private = Private {
        keys: keys.map(|name| at("project").join(name)).into(),
        read_only: vec![at("project/veil.toml")],
    };
    (top, private)
}

fn views(share: &Path, more: &[&str], private: &Private) -> Result<Views> {
    let words = [&["--share", share.to_str().unwrap()], more].concat();
    Views::new(&parse(&words).unwrap(), private)
}

/// What a script prints when it runs where QEMU would, in the share.
fn in_views(views: &Views, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("cd {} || exit; {script}", Namespace::SHARE)]);
    Namespace::new(views).confine(&mut shell);
    String::from_utf8(shell.output().unwrap().stdout).unwrap()
}

#[test]
fn a_share_without_keys_needs_no_view_and_one_of_keys_is_refused() {
    let (top, private) = project();
    let [share, keys] = ["share", "keys"].map(|it| top.path().join("project").join(it));
    assert!(views(&share, &[], &private).unwrap().is_empty());
    for folder in [&keys, Path::new("/proc/self")] {
        let error = format!("{:#}", views(folder, &[], &private).unwrap_err());
        assert!(error.contains("a place of private keys"), "{error}");
    }
    let allowed = views(&keys, &["--host-root", "--allow-key-access"], &private);
    assert!(allowed.unwrap().is_empty());
}

#[test]
fn no_key_can_be_read_or_moved_and_all_else_works() {
    let (top, private) = project();
    let views = views(top.path(), &["--host-root"], &private).unwrap();
    let root = Namespace::HOST_ROOT;
    let seen_from_root = format!("'{root}{}'", top.path().display());
    let script = format!(
        "for move in project/keys project drive/key drive project/veil.toml; do mv $move moved; \
         rm -rf moved; done; ln drive/key link; echo more >>project/veil.toml; \
         grep -rl private . {seen_from_root}; ls -A {root}/proc; \
         [ project/keys -ef {root}/proc ] && echo one folder; \
         echo made >project/new; cat project/new {seen_from_root}/project/veil.toml"
    );
    assert_eq!(in_views(&views, &script), "made\nsettings\n");
    for file in ["project/keys/owner.key", "drive/key"] {
        assert_eq!(fs::read_to_string(top.path().join(file)).unwrap(), KEY);
    }

    let no_keys = Private {
        keys: Vec::new(),
        ..private
    };
    let open = self::views(top.path(), &[], &no_keys).unwrap();
    assert_eq!(in_views(&open, "cat drive/key"), KEY);
}

#[test]
fn a_hard_link_is_hidden_in_a_share_and_refused_under_the_root() {
    let (top, private) = project();
    let share = top.path().join("project/share");
    fs::create_dir(share.join("deep")).unwrap();
    fs::hard_link(top.path().join("drive/key"), share.join("deep/link")).unwrap();
    let shown = views(&share, &[], &private).unwrap();
    assert_eq!(in_views(&shown, "wc -c deep/link"), "0 deep/link\n");
    let error = format!(
        "{:#}",
        views(&share, &["--host-root"], &private).unwrap_err()
    );
    assert!(error.contains("has a hard link elsewhere"), "{error}");
}

/// A hard link stands in for the second mount, which only root could make.
#[test]
fn another_mount_of_the_same_files_is_found() {
    let (top, _) = project();
    let top = top.path().canonicalize().unwrap();
    let (key, other) = (top.join("drive/key"), top.join("project/share/key"));
    fs::hard_link(&key, &other).unwrap();
    let ways = |device: &str| {
        let top = top.to_str().unwrap().replace(' ', "\\040");
        let table = format!(
            "1 0 8:1 /volume {top} rw shared:1 - ext4 /dev/a rw\n\
             2 1 {device} /volume/drive {top}/project/share rw - ext4 /dev/a rw\n"
        );
        Mounts::parse(table.as_bytes()).ways_to(std::slice::from_ref(&key))
    };
    assert_eq!(ways("8:1"), [key.clone(), other].into());
    assert_eq!(ways("8:2"), [key.clone()].into());
}
