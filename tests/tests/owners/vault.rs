use std::fmt::Write;
use std::fs;

use veil_tests::{Outcome, Project, Running, Vm, free_port, full, time_limit, wait_until};
use veil_verifier::{Expectations, Vault};

use crate::words;

/// A VM with one vault, which clients reach from this machine.
struct Served {
    vm: Vm,
    address: String,
    digest: String,
    measurement: String,
}

impl Served {
    /// `manifest` is the arguments of `veilctl enclave manifest`, and `more` is added to its result.
    fn start(project: Project, manifest: &str, more: &str, command: &str) -> Self {
        let manifest = format!("enclave manifest --profile vault --share share {manifest}");
        let manifest = project.veilctl(words(&manifest)).success() + more;
        fs::write(project.file("share/vault.toml"), manifest).unwrap();
        let said = |command| project.veilctl(words(command)).success().trim().to_owned();
        let (digest, measurement) = (
            said("build"),
            said("enclave measure --manifest share/vault.toml"),
        );
        let port = free_port();
        let vm = Vm::boot_in(project, ["--forward", &format!("{port}:7000")]);
        let serve = "veil run --manifest /mnt/share/vault.toml --listen 0.0.0.0:7000";
        vm.sh(&format!(
            "{serve} {command} 2>/tmp/said & echo $! >/tmp/template"
        ))
        .success();
        wait_until("the vault listened", || {
            vm.sh("netstat -ltn; cat /tmp/said >&2; kill -0 $(cat /tmp/template)")
                .success()
                .contains(":7000")
        });
        Self {
            vm,
            address: format!("127.0.0.1:{port}"),
            digest,
            measurement,
        }
    }

    /// As a client with no project and no key.
    fn start_call(&self, measurement: &str, input: &str) -> Running {
        let (
            Self {
                address, digest, ..
            },
            seconds,
        ) = (self, time_limit().as_secs());
        let call = format!(
            "sandbox call --connect {address} --digest {digest} --measurement {measurement} --trust-emulator --timeout {seconds}"
        );
        let folder = self.vm.project().share();
        fs::write(folder.join("input"), input).unwrap();
        let mut command = self.vm.project().veilctl_command(words(&call));
        command.current_dir(&folder);
        Running::start_with(command, |it| {
            _ = it.stdin(fs::File::open(folder.join("input")).unwrap())
        })
    }

    fn call(&self, input: &str) -> Outcome {
        self.start_call(&self.measurement, input).wait()
    }

    fn count(&self, key: &str) -> u64 {
        let status = self.vm.sh("veil call host 0").success();
        let mut lines = status.lines();
        lines
            .find_map(|it| it.strip_prefix(&format!("enc.{key}=")))
            .unwrap()
            .parse()
            .unwrap()
    }

    fn await_only_the_template(&self) {
        wait_until("the sandboxes were gone", || self.count("enclaves") == 1);
    }
}

/// How Linux would learn of each attempt. Where nothing is named, the program's word counts.
const WAYS_OUT: [(&str, &str); 16] = [
    ("file", "rm /tmp/leak"),
    ("socket", "rm /tmp/leak"),
    ("child", "rm /tmp/leak"),
    ("exec", "rm /tmp/leak"),
    ("path-of-an-exec", EXEC_CLAIMED),
    ("standard-error", "grep secret /tmp/said"),
    ("window", "grep secret /tmp/said"),
    ("raw-call", "grep 424242 /proc/sysvipc/msg"),
    ("signal", "sleep 1; rm /tmp/leak"),
    ("exit-status", EXITED_WITH_42),
    ("reason-for-the-end", EXITED_WITH_42),
    ("fault-address", ""),
    ("new-thread", ""),
    ("register", ""),
    ("state", ""),
    ("memory-use", ""),
];
/// These two are looked for in the protected log.
const EXITED_WITH_42: &str = "a0=2a ";
const EXEC_CLAIMED: &str = "claim=enclave";

#[test]
fn a_program_has_no_way_to_tell_linux_what_its_client_sent() {
    let project = Project::new();
    project.share_native("escape", ["tests/tests/owners/escape.c"]);
    fs::write(project.file("share/data"), "data").unwrap();
    let pin = "enclave manifest --share share share/escape --stdin -o share/pinned.toml";
    project.veilctl(words(pin)).success();
    let served = Served::start(
        project,
        "share/escape --pin share/data",
        "[vault]\noutput = \"20K\"\ninput = \"40K\"\n",
        "/mnt/share/escape",
    );
    let vm = &served.vm;
    for rule in ["exit_group -F a0=42", "execve"] {
        vm.sh(&format!("auditctl -a always,exit -F arch=b64 -S {rule}"))
            .success();
    }
    let listener = vm.sh("sh -c 'trap \"touch /tmp/leak\" USR1; while :; do sleep 1000 & wait; done' >/dev/null 2>&1 & echo $!").success();
    let logged = |words| {
        vm.veilctl(["log", "fetch"])
            .success()
            .matches(words)
            .count()
    };

    for (way, witness) in WAYS_OUT {
        let input = format!("{way} {listener}");
        let escapes = |attempt: &dyn Fn() -> Outcome| {
            let before = [EXITED_WITH_42, EXEC_CLAIMED]
                .contains(&witness)
                .then(|| logged(witness));
            let outcome = attempt();
            served.await_only_the_template();
            match before {
                Some(before) => logged(witness) > before,
                None if witness.is_empty() => outcome.text() == "done\n",
                None => vm.sh(witness).status == 0,
            }
        };
        let in_the_vault = || {
            let outcome = served.call(&input);
            let has_run = outcome.stderr.is_empty() || outcome.stderr.contains(" ended: ");
            assert!(has_run, "{way}: {}", outcome.stderr);
            outcome
        };
        assert!(!escapes(&in_the_vault), "{way}");
        // An unpinned enclave has no states either.
        let run = match way {
            "state" => "veil run --manifest /mnt/share/pinned.toml",
            _ => "veil run",
        };
        let script = format!("{run} /mnt/share/escape 2>>/tmp/said");
        let control = || vm.sh_with_input(&script, input.as_bytes());
        assert!(escapes(&control), "the control of {way}");
        vm.sh(": >/tmp/said").success();
    }
    // Each new sandbox finds the data as it was.
    assert_eq!(served.call("shared-data").status, 128 + 11);
    assert_eq!(served.call("own-copy-of-data").success(), "done\n");

    assert_eq!(
        served
            .call(&format!("files-inside{}", " ".repeat(32756)))
            .success(),
        "done\n"
    );
    assert_eq!(served.call("exit-status").status, 42);
    assert_eq!(served.call("flood").stdout.len(), 20 << 10);
    assert_eq!(served.call("calls-inside").success(), "done\n");
    assert_eq!(served.call("raw-call").success(), "refused\n");
    served.call("window").ends_with(1, "needed Linux");
    served
        .call(&" ".repeat(50 << 10))
        .ends_with(1, "takes 40960 at most");
    served
        .start_call(&"00".repeat(32), "")
        .wait()
        .ends_with(1, "measurement is");

    served.await_only_the_template();
    let leaving = served.start_call(&served.measurement, "spin");
    wait_until("the sandbox was there", || served.count("enclaves") == 2);
    drop(leaving);
    served.await_only_the_template();

    vm.sh("echo changed >/mnt/share/data; veil run --manifest /mnt/share/vault.toml --listen 0.0.0.0:7001 /mnt/share/escape")
        .ends_with(126, "refused /mnt/share/data");
    vm.sh("veil run --manifest /mnt/share/vault.toml /mnt/share/escape")
        .ends_with(126, "--listen");
    vm.sh("veil run --profile vault --listen 0.0.0.0:7001 /mnt/share/escape")
        .ends_with(126, "pins its `program`");
}

#[test]
fn eight_sandboxes_share_one_table() {
    let size: u64 = if full() { 256 << 20 } else { 64 << 20 };
    let row = |number: u64| format!("{number:015} {:047}\n", number * 7);
    let project = Project::new();
    project.share_native("lookup", ["examples/vault/lookup.c"]);
    let mut table = String::new();
    (0..size / 64).for_each(|number| table.write_str(&row(number)).unwrap());
    fs::write(project.file("share/table"), table).unwrap();
    let more =
        "[limits]\nthreads = 2\n[vault]\ninput = \"4K\"\noutput = \"4K\"\nmemory = \"512K\"\n";
    let served = Served::start(
        project,
        "share/lookup --pin share/table -- /mnt/share/table",
        more,
        "/mnt/share/lookup /mnt/share/table",
    );

    let digest = hex::FromHex::from_hex(&served.digest).unwrap();
    let expected = Expectations {
        trust_emulator: true,
        ..Expectations::new(digest)
    };
    let measurement = hex::FromHex::from_hex(&served.measurement).unwrap();
    let vaults = [(); 8]
        .map(|()| Vault::open(&served.address, &expected, &measurement, time_limit()).unwrap());
    // A sandbox that has made its offer never gets another frame.
    let used = served.count("frames") * 4096;
    println!("eight sandboxes over {size} bytes use {used}");
    assert_eq!(served.count("enclaves"), 9);
    assert!(size < used && used < 8 * size / 5, "{used}");

    for (client, vault) in (0..).zip(vaults) {
        let numbers = [client, size / 64 - 1 - client, size / 128 + client];
        let output = vault
            .call(numbers.map(|it| format!("{it:015}\n")).concat().as_bytes())
            .unwrap();
        assert_eq!(output.bytes.len(), 8 + 4096);
        assert_eq!(
            output.bytes[8..][..3 * 64],
            *numbers.map(row).concat().as_bytes()
        );
    }
    assert_eq!(served.call("no such key\n").status, 1);
    served.await_only_the_template();
}
