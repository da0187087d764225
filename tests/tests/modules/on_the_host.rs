use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use veil_tests::{Project, checkout, install_tree};

use crate::workshop::{HASHES, P384, Workshop, greeter};

fn files_below(folder: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    entries
        .flat_map(|it| {
            if it.is_dir() {
                files_below(it)
            } else {
                vec![it]
            }
        })
        .collect()
}

#[test]
fn the_install_tree_has_unsigned_modules_and_no_private_key() {
    let project = Project::new();
    let mut signed = Vec::new();
    for path in files_below(install_tree().join("share")) {
        let bytes = fs::read(&path).unwrap();
        let is_key =
            bytes.starts_with(b"-----BEGIN") || path.extension().is_some_and(|it| it == "key");
        assert!(!is_key, "{}", path.display());
        if path.extension().is_some_and(|it| it == "ko") {
            assert!(!bytes.ends_with(b"~Module signature appended~\n"));
            let name = path.file_name().unwrap().to_str().unwrap();
            project.put(name, &bytes);
            signed.push(format!("share/{name}"));
        }
    }
    assert!(signed.len() >= 20, "{signed:?}");
    let signed = || signed.iter().map(String::as_str);
    project
        .veilctl(["module", "sign"].into_iter().chain(signed()))
        .success();
    let verdicts = project
        .veilctl(["module", "verify"].into_iter().chain(signed()))
        .success();
    assert_eq!(verdicts.matches(": approved\n").count(), signed().count());
    let needs = project.verdict("ext4.ko", &[])["needs"].clone();
    assert!(
        needs.as_array().unwrap().contains(&"jbd2".into()),
        "{needs}"
    );
}

#[test]
fn sign_writes_what_sign_file_writes() {
    let project = Project::new();
    project.make_key("rsa", "rsa:2048");
    project.host("openssl pkey -traditional -in ../keys/rsa.key -out ../keys/pkcs1.key");
    for (hash, key) in HASHES
        .into_iter()
        .zip(["keys/rsa.key", "keys/pkcs1.key"].iter().cycle())
    {
        project.host(&format!(
            "cp greeter.ko theirs.ko; sign theirs.ko rsa {hash}"
        ));
        let options = [
            "--key",
            key,
            "--cert",
            "keys/rsa.crt",
            "--hash",
            hash,
            "-o",
            "share/ours.ko",
        ];
        project
            .veilctl(
                ["module", "sign", "share/greeter.ko"]
                    .iter()
                    .chain(&options),
            )
            .success();
        assert!(project.get("ours.ko") == project.get("theirs.ko"), "{hash}");
        assert!(project.get("greeter.ko") == greeter());
    }
}

#[test]
fn signing_again_replaces_the_signature_and_openssl_accepts_it() {
    let project = Project::new();
    project.make_key("other", P384);
    project.host("cp greeter.ko again.ko; sign again.ko other; ln -s again.ko link.ko");
    for name in ["share/greeter.ko", "share/link.ko"] {
        project.veilctl(["module", "sign", name]).success();
    }
    let signed = project.get("again.ko");
    assert!(signed == project.get("greeter.ko"));
    project.put("message", &signed[greeter().len()..signed.len() - 40]);
    let facts = project.host(
        "openssl cms -verify -binary -noverify -inform DER -in message -content greeter.ko \
             -certfile ../keys/module.crt -out /dev/null
         sha384sum greeter.ko; openssl x509 -in ../keys/module.crt -outform DER | sha256sum",
    );
    let verdict = project.verdict("again.ko", &[]);
    for key in ["hash", "signer"] {
        assert!(
            facts.contains(verdict[key].as_str().unwrap()),
            "{verdict}\n{facts}"
        );
    }
}

#[test]
fn what_cannot_be_signed_is_left_as_it_was() {
    let project = Project::new();
    project.make_key("other", P384);
    project.host("xz -k greeter.ko");
    let files = || {
        ["share/greeter.ko", "share/greeter.ko.xz", "veil.toml"]
            .map(|it| fs::read(project.file(it)).unwrap())
    };
    let before = files();
    for (arguments, words) in [
        ("share/greeter.ko.xz", "compressed with xz"),
        ("veil.toml", "veil.toml: not a module"),
        ("gone.ko", "cannot read gone.ko"),
        (
            "share/greeter.ko --key keys/other.key",
            "kci.certificates has no certificate for keys/other.key",
        ),
        (
            "share/greeter.ko --cert keys/other.crt",
            "keys/other.crt has no certificate for",
        ),
        (
            "share/greeter.ko --key keys/owner.pub",
            "is not a private key",
        ),
        (
            "share/greeter.ko share/greeter.ko -o veil.toml",
            "--output takes one module",
        ),
    ] {
        project
            .veilctl(["module", "sign"].into_iter().chain(arguments.split(' ')))
            .ends_with(1, words);
    }
    assert!(files() == before);
}

#[test]
fn a_certificate_that_cannot_be_used_is_named() {
    let project = Project::new();
    project.make_key("small", "rsa:1024");
    project.make_key("p256", "ec -pkeyopt ec_paramgen_curve:prime256v1");
    project.make_key("other", P384);
    project.host("head -c 300 ../keys/module.crt >../keys/cut.crt");
    for (file, words) in [
        ("keys/gone.crt", "kci.certificates: cannot read"),
        ("keys/small.crt", "small.crt: its RSA key has 1024 bits"),
        ("keys/p256.crt", "p256.crt: its key is neither"),
        ("keys/cut.crt", "cut.crt: bad certificate: not X.509"),
        ("keys/module.key", "module.key: this is a key"),
        ("keys/other.crt", "kci.certificates has no certificate for"),
    ] {
        project
            .veilctl(["build", "--set", &format!("kci.certificates={file}")])
            .ends_with(1, words);
    }
    let hashes: Vec<_> = (0..140).map(|number| format!("'{number:096x}'")).collect();
    let deny = format!("kci.deny=[{}]", hashes.join(","));
    project
        .veilctl(["build", "--set", &deny])
        .ends_with(1, "kci.deny and firmware.settings: too long");
}

#[test]
fn the_digest_needs_no_private_key_once_the_signatures_are_saved() {
    let project = Project::new();
    let digest = project.veilctl(["build"]).success();
    let signatures = fs::read(project.file("veil.signatures")).unwrap();
    fs::remove_file(project.file("veil.signatures")).unwrap();
    assert_eq!(project.veilctl(["build"]).success(), digest);
    assert_eq!(
        fs::read(project.file("veil.signatures")).unwrap(),
        signatures
    );

    let again = ["build", "--initrd", "veil.initrd", "-o", "again.igvm"];
    assert_eq!(project.veilctl(again).success(), digest);

    fs::remove_file(project.file("keys/module.key")).unwrap();
    assert_eq!(project.veilctl(["build"]).success(), digest);

    let mut stale: Value = serde_json::from_slice(&signatures).unwrap();
    stale["trailers"].as_object_mut().unwrap().clear();
    fs::write(project.file("veil.signatures"), stale.to_string()).unwrap();
    project
        .veilctl(["build"])
        .ends_with(1, "veil.signatures lacks this lib/modules/");
    fs::remove_file(project.file("veil.signatures")).unwrap();
    project.veilctl(["build"]).ends_with(1, "use --digest");
    project
        .veilctl(["build", "--set", "kci.add_modules=false"])
        .success();
}

#[test]
fn verify_knows_the_release_of_another_kernel() {
    let project = Project::new();
    project.host("cp greeter.ko good.ko; sign good.ko");
    let debian = checkout().join("target/veil-test/debian/vmlinuz");
    let verdict = project.verdict("good.ko", &["--kernel", debian.to_str().unwrap()]);
    assert_eq!(verdict["verdict"], "wrong-kernel");

    let mut rebuilt = fs::read(install_tree().join("share/veil/guest/bzImage")).unwrap();
    rebuilt.push(0);
    project.put("bzImage", &rebuilt);
    let verdict = project.verdict("good.ko", &["--kernel", "share/bzImage"]);
    assert_eq!(verdict["verdict"], "approved");
}
