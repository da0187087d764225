//! Git takes no private key that veilctl has made.

use super::*;

fn git(folder: &TempDir, arguments: &[&str]) -> String {
    let mut git = Command::new("git");
    git.env("GIT_CONFIG_GLOBAL", "/dev/null");
    let output = git.current_dir(folder).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn added(folder: &TempDir) -> String {
    git(folder, &["init"]);
    git(folder, &["add", "-A"]);
    git(folder, &["ls-files"])
}

#[test]
fn init_keeps_keys_out_whatever_the_repository_ignores() {
    for rules in ["", "target", "target\r\n", "*.key\n!keys/*\n!*.key\n"] {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("keys")).unwrap();
        for name in [".gitignore", "keys/.gitignore"] {
            fs::write(folder.path().join(name), rules).unwrap();
        }
        fs::write(folder.path().join("veil.igvm"), "").unwrap();
        succeed(&folder, &["init"]);
        let expected = ".gitignore\naudit.rules\nkeys/.gitignore\nkeys/module.crt\nkeys/owner.pub\nveil.toml\n";
        assert_eq!(added(&folder), expected, "{rules:?}");

        let both = || [".gitignore", "keys/.gitignore"].map(|name| read(&folder, name));
        let first = both();
        assert!(first.iter().all(|it| it.starts_with(rules)), "{first:?}");
        succeed(&folder, &["init"]);
        assert_eq!(both(), first);
    }
}

#[test]
fn init_covers_the_keys_of_an_older_project() {
    let folder = project();
    fs::remove_file(folder.path().join("keys/.gitignore")).unwrap();
    assert!(added(&folder).contains("keys/owner.key"));
    git(&folder, &["rm", "-rq", "--cached", "keys"]);
    succeed(&folder, &["init"]);
    assert!(!added(&folder).contains(".key"));
}

#[test]
fn a_new_key_of_any_name_is_left_out() {
    let folder = project();
    let before = added(&folder);
    for name in ["signer.key", "keys/siem.pem", "#a [b]*\\.pem "] {
        succeed(&folder, &["key", "new", name]);
    }
    let after = added(&folder);
    let new = Vec::from_iter(after.lines().filter(|it| !before.contains(it)));
    let is_public = |name: &&str| name.trim_end_matches('"').ends_with(".pub");
    assert!(new.len() == 3 && new.iter().all(is_public), "{new:?}");
}
