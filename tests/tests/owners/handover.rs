//! Secrets for Linux, and what Linux publishes.

use std::fs;

use serde_json::{Value, json};
use veil_tests::{Project, Running, Vm, wait_until};

const SECRET: &str = "a planted secret";
const AS_USER: &str = "grep -q ^user: /etc/passwd || echo user:x:1000:1000::/:/bin/sh >>/etc/passwd
    su user -c";

fn project() -> Project {
    let project = Project::new();
    let table = |name| {
        format!(
            "[[secret]]\nname = '{name}'\nlinux = true\nfile = 'keys/real'\n\
             emulator_file = 'keys/trial'\n"
        )
    };
    let config = fs::read_to_string(project.file("veil.toml")).unwrap();
    fs::write(
        project.file("veil.toml"),
        config + &table("db") + &table("tls"),
    )
    .unwrap();
    fs::write(project.file("keys/real"), "for hardware").unwrap();
    fs::write(project.file("keys/trial"), SECRET).unwrap();
    project
}

#[test]
fn only_roots_first_use_gets_a_secret_or_names_the_host_key() {
    let vm = Vm::boot_watched(project(), [""; 0]);
    vm.sh(&format!("{AS_USER} 'veil take db'"))
        .ends_with(1, "only root may");
    assert_eq!(vm.sh("veil take db").success(), SECRET);
    vm.sh("veil take db").ends_with(1, "taken once");
    vm.sh("veil take other").ends_with(1, "no such [[secret]]");

    // A file that cannot be written costs no secret.
    vm.sh("veil take tls -o /missing/key")
        .ends_with(1, "cannot write /missing/key");
    vm.sh("veil take tls -o /init").ends_with(1, "exists");
    let to_file = "cd /run; veil take tls -o key; stat -c '%n %a' key*; cat key";
    assert_eq!(vm.sh(to_file).success(), format!("key 400\n{SECRET}"));

    let known_hosts = || vm.veilctl(["known-hosts", "[db]:2222"]);
    let publish = |key| format!("echo ssh-ed25519 {key} root@veil | veil publish ssh-host-key");
    vm.sh(&format!("{AS_USER} '{}'", publish("USER")))
        .ends_with(1, "only root may");
    known_hosts().ends_with(1, "has published no ssh host key");
    vm.sh(&publish("FIRST")).success();
    vm.sh(&publish("LATER")).ends_with(1, "another value");
    assert_eq!(known_hosts().success(), "[db]:2222 ssh-ed25519 FIRST\n");
    let named = |name| vm.veilctl(["known-hosts", "db", "--name", name]);
    named("default").success();
    named("other").ends_with(1, "not been given the name other");
    let impostor = vm.veilctl(["known-hosts", "db", "--digest", &"ab".repeat(48)]);
    impostor.ends_with(1, "digest");
    assert!(impostor.stdout.is_empty());

    let log = vm.veilctl(["log", "fetch"]).success();
    for record in ["take name=db", "take name=tls", "publish name=ssh-host-key"] {
        let record = format!("op={record} uid=0 pid=");
        assert_eq!(log.matches(&record).count(), 1, "{record}");
    }
    assert!(!log.contains(SECRET) && !vm.console().contains(SECRET));

    // As `watch` notes it when the host shows another boot and hides this one.
    let file = vm.project().file("veil.state/emulator/default/boots.json");
    let mut boots: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    boots["replaced"] = json!([boots["current"].take()]);
    fs::write(file, boots.to_string()).unwrap();
    known_hosts().ends_with(1, "a later one has the name default");
}

#[test]
fn linux_waits_for_its_owner_who_gives_a_secret_once_even_without_enclaves() {
    let vm = Vm::boot_in(project(), ["--set", "enc.enabled=false"]);
    vm.sh("veil take db -o /run/db &").success();
    wait_until("the console told of the wait", || {
        (vm.console()).contains("waiting for the owner's `veilctl watch` to deliver \"db\"")
    });
    let watch = || {
        let config = format!(
            "version = 1\narchives = 'archives'\nmetrics = false\n[vm.web]\nproject = '.'\n\
             connect = '127.0.0.1:{}'\ntrust_emulator = true\nset = ['enc.enabled=false']",
            vm.port()
        );
        fs::write(vm.project().file("watch.toml"), config).unwrap();
        Running::start(vm.project().veilctl_command(["watch", "watch.toml"]))
    };
    let first = watch();
    first.wait_until("it had delivered", || vm.sh("cat /run/db").text() == SECRET);
    assert!(!first.stderr().contains("ALARM"), "{}", first.stderr());
    drop(first);

    // The new secret comes last, and so shows that the others have been given again.
    let config = fs::read_to_string(vm.project().file("veil.toml")).unwrap();
    let new = "[[secret]]\nname = 'new'\nlinux = true\nemulator_file = 'keys/trial'";
    fs::write(vm.project().file("veil.toml"), config + new).unwrap();
    let second = watch();
    second.wait_until("it had delivered", || vm.sh("veil take new").status == 0);
    vm.sh("veil take db").ends_with(1, "taken once");
}
