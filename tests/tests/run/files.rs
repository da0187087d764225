//! What `build` and `run` do to the owner's files, and what a guest can do to them.

use std::fs;

use veil_tests::{Project, checkout};

#[test]
fn an_output_replaces_only_its_own_kind() {
    let project = Project::new();
    let veilctl = |command: &str| project.veilctl(command.split(' '));
    fs::write(
        project.file("m.toml"),
        veilctl("enclave manifest sh").success(),
    )
    .unwrap();
    let module = checkout().join("target/veil-test/hostile.ko");
    fs::copy(module, project.file("m.ko")).unwrap();
    let sign = "enclave sign --key keys/owner.key --manifest m.toml";
    for (command, names) in [
        (
            "build -o x.igvm",
            &["x.igvm", "x.initrd", "veil.signatures"][..],
        ),
        ("module sign m.ko -o signed.ko", &["signed.ko"]),
        (sign, &["m.toml.sig"]),
    ] {
        for name in names {
            fs::write(project.file(name), "mine").unwrap();
            veilctl(command).ends_with(1, &format!("{name}: it exists, and is not "));
            assert_eq!(fs::read(project.file(name)).unwrap(), b"mine");
            fs::remove_file(project.file(name)).unwrap();
        }
        assert!(names.iter().all(|name| !project.file(name).exists()));
        fs::write(project.file(names[0]), "mine").unwrap();
        veilctl(&format!("{command} --force")).success();
        veilctl(&format!("{command} --set guest.run=true")).success();
    }
}
