//! Makes modules, keys and signatures with the tools that an administrator would use.

use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;
use tempfile::TempDir;
use veil_tests::{Outcome, Project, checkout, install_tree};

pub const P384: &str = "ec -pkeyopt ec_paramgen_curve:secp384r1";
pub const HASHES: [&str; 3] = ["sha256", "sha384", "sha512"];

/// examples/module, unsigned.
pub fn greeter() -> &'static [u8] {
    static BUILT: OnceLock<Vec<u8>> = OnceLock::new();
    BUILT.get_or_init(|| {
        let folder = TempDir::new().unwrap();
        for name in ["Kbuild", "greeter.c"] {
            let source = checkout().join("examples/module").join(name);
            fs::copy(source, folder.path().join(name)).unwrap();
        }
        let mut make = Command::new("make");
        make.arg("-C").arg(install_tree().join("share/veil/linux"));
        make.arg(format!("M={}", folder.path().display()));
        Outcome::of(make).success();
        fs::read(folder.path().join("greeter.ko")).unwrap()
    })
}

/// With each `old` replaced by a text of the same length.
pub fn edited(module: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut edited = module.to_vec();
    for (offset, window) in module.windows(old.len()).enumerate() {
        if window == old.as_bytes() {
            edited[offset..][..old.len()].copy_from_slice(new.as_bytes());
        }
    }
    assert_ne!(edited, module, "{old}");
    edited
}

/// Files are named from the project's shared folder.
pub trait Workshop {
    /// Runs a script in that folder, with `greeter.ko` there. Its `sign FILE [KEY [HASH [OPTION]]]`
    /// runs Linux's sign-file, by default with the project's key.
    fn host(&self, script: &str) -> String;
    fn put(&self, name: &str, bytes: &[u8]);
    fn get(&self, name: &str) -> Vec<u8>;
    /// Makes keys/NAME.key and keys/NAME.crt. `kind` is for `openssl req -newkey`.
    fn make_key(&self, name: &str, kind: &str);
    /// What `veilctl module verify` says.
    fn verdict(&self, name: &str, options: &[&str]) -> Value;
}

impl Workshop for Project {
    #[track_caller]
    fn host(&self, script: &str) -> String {
        self.put("greeter.ko", greeter());
        let sign = r#"sign() {
            "$SIGN_FILE" $4 "${3:-sha384}" "../keys/${2:-module}.key" "../keys/${2:-module}.crt" "$1"
        }"#;
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{sign}\n{script}")]);
        shell.env(
            "SIGN_FILE",
            install_tree().join("share/veil/linux/scripts/sign-file"),
        );
        shell.current_dir(self.share());
        Outcome::of(shell).success()
    }

    fn put(&self, name: &str, bytes: &[u8]) {
        fs::write(self.share().join(name), bytes).unwrap();
    }

    fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.share().join(name)).unwrap()
    }

    fn make_key(&self, name: &str, kind: &str) {
        self.host(&format!(
            "openssl req -x509 -nodes -newkey {kind} -subj /CN={name} \
             -keyout ../keys/{name}.key -out ../keys/{name}.crt"
        ));
    }

    #[track_caller]
    fn verdict(&self, name: &str, options: &[&str]) -> Value {
        let file = format!("share/{name}");
        let outcome = self.veilctl(["module", "verify", "--json", &file].iter().chain(options));
        let verdict: Value = serde_json::from_slice(&outcome.stdout).expect(&outcome.stderr);
        assert_eq!(outcome.status, i32::from(verdict["verdict"] != "approved"));
        verdict
    }
}
