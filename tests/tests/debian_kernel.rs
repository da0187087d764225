//! Debian's own kernel knows nothing of Veil. It checks the monitor and the emulator against code
//! that neither was written with.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use sev::certs::snp::{Chain, Verifiable};
use sev::firmware::guest::AttestationReport;
use sev::parser::ByteParser;
use sha2::{Digest, Sha512};
use veil_tests::{Outcome, Project, checkout};

const NONCE: [u8; 64] = [0x5a; 64];

// What a derived key is to depend on.
const POLICY: u64 = 1 << 0;
const MEASUREMENT: u64 = 1 << 3;

fn image_options(extra: &[&str]) -> Vec<OsString> {
    let folder = checkout().join("target/veil-test/debian");
    assert!(folder.exists(), "run `cargo xtask build fixtures` first");
    let mut options = vec![
        "--kernel".into(),
        folder.join("vmlinuz").into(),
        "--initrd".into(),
        folder.join("initrd.img").into(),
    ];
    options.extend(extra.iter().map(OsString::from));
    options
}

/// This kernel has no 9p, so results leave on standard output, each as a line `NAME VALUE`.
struct Boot(String);

impl Boot {
    fn new(project: &Project, options: &[&str], script: &str) -> Self {
        let script = format!(
            "set -e
            cat >derived_key; chmod +x derived_key
            show() {{ echo \"$1 $(xxd -p \"$2\" | tr -d '\\n')\"; }}
            echo \"release $(uname -r)\"
            echo \"online $(cat /sys/devices/system/cpu/online)\"
            echo \"level $(cat /sys/devices/system/cpu/sev/vmpl)\"
            mount -t configfs none /sys/kernel/config
            request() {{
                mkdir /sys/kernel/config/tsm/report/$1; cd /sys/kernel/config/tsm/report/$1
                printf {nonce} >inblob
            }}
            {script}",
            nonce = str::from_utf8(&NONCE).unwrap()
        );
        let mut arguments = image_options(options);
        arguments.extend(["--", "sh", "-c", &script].map(OsString::from));
        let running = project.start(arguments);
        // If the VM has ended, waiting says how.
        let _ = running.send(&derived_key_program(project));
        let boot = Self(running.wait().success());
        let release = boot.text("release");
        assert!(release.starts_with("6.12.") && release.ends_with("-cloud-amd64"));
        boot
    }

    fn text(&self, name: &str) -> &str {
        let prefix = format!("{name} ");
        let value = self.0.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap_or_else(|| panic!("no {name} in:\n{}", self.0))
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        hex::decode(self.text(name)).unwrap()
    }

    /// The report, once the `sev` crate has verified it against the emulator's test chain.
    fn report(&self, name: &str) -> AttestationReport {
        let certificate = |name| fs::read(checkout().join("emulator/certs").join(name)).unwrap();
        let [ark, ask, vcek] = ["ark.der", "ask.der", "vcek-a.der"].map(certificate);
        let chain = Chain::from_der(&ark, &ask, &vcek).unwrap();
        let report = AttestationReport::from_bytes(&self.bytes(name)).unwrap();
        (&chain, &report).verify().unwrap();

        let mut forged = report;
        forged.vmpl ^= 1;
        assert!((&chain, &forged).verify().is_err());
        report
    }

    fn has_test_chain(&self, name: &str) -> bool {
        let vcek = fs::read(checkout().join("emulator/certs/vcek-a.der")).unwrap();
        self.text(name).contains(&hex::encode(vcek))
    }
}

fn derived_key_program(project: &Project) -> Vec<u8> {
    let program = project.file("derived_key");
    let mut gcc = Command::new("gcc");
    gcc.args(["-static", "-s", "-Wall", "-Werror", "-o"]);
    gcc.arg(&program);
    gcc.arg(checkout().join("tests/tests/debian_kernel/derived_key.c"));
    Outcome::of(gcc).success();
    fs::read(program).unwrap()
}

fn launch_digest(project: &Project, options: &[&str]) -> String {
    let mut build = project.veilctl_command(["build"]);
    build.args(image_options(options));
    Outcome::of(build).success().trim().to_owned()
}

#[test]
fn it_runs_at_vmpl3_and_gets_reports_and_lasting_keys() {
    let project = Project::new();
    let fields = POLICY | MEASUREMENT;
    let key = format!("echo \"key $(/root/derived_key 3 {fields})\"");
    let script = format!(
        "for cpu in 0 1 2; do
            echo \"cpu$cpu $(taskset -c $cpu cut -d' ' -f39 /proc/self/stat)\"
        done
        {key}
        echo \"other-key $(./derived_key 3 {POLICY})\"
        echo \"services-key $(./derived_key 1 {fields} 2>&1)\"
        request own; echo 3 >privlevel
        show own outblob; show own-certificates auxblob
        request monitor; echo svsm >service_provider
        show monitor outblob; show manifest manifestblob; show monitor-certificates auxblob"
    );
    let boot = Boot::new(&project, &["--cpus", "3"], &script);
    assert_eq!((boot.text("level"), boot.text("online")), ("3", "0-2"));
    for cpu in ["0", "1", "2"] {
        assert_eq!(boot.text(&format!("cpu{cpu}")), cpu);
    }

    let own = boot.report("own");
    assert_eq!((own.vmpl, own.report_data), (3, NONCE));
    assert_eq!(hex::encode(own.measurement), launch_digest(&project, &[]));
    assert!(boot.has_test_chain("own-certificates"));

    // Through the SVSM's attestation protocol, the monitor signs for the nonce and its manifest.
    let monitor = boot.report("monitor");
    let bound = Sha512::digest([&NONCE[..], &boot.bytes("manifest")].concat());
    assert_eq!((monitor.vmpl, &monitor.report_data[..]), (0, &bound[..]));
    assert_eq!(monitor.measurement, own.measurement);
    assert!(boot.has_test_chain("monitor-certificates"));

    assert_eq!(boot.bytes("key").len(), 32);
    assert_eq!(boot.bytes("other-key").len(), 32);
    assert_ne!(boot.text("other-key"), boot.text("key"));
    assert!(boot.text("services-key").starts_with("refused"));
    let second_boot = Boot::new(&project, &["--cpus", "1"], &key);
    assert_eq!(second_boot.text("key"), boot.text("key"));
}

#[test]
fn it_runs_at_vmpl0_with_no_monitor() {
    let project = Project::new();
    let script = "request own; show own outblob";
    let boot = Boot::new(&project, &["--no-monitor"], script);
    assert_eq!((boot.text("level"), boot.text("online")), ("0", "0-1"));
    assert_eq!(project.stats().switches, 0);

    let report = boot.report("own");
    assert_eq!((report.vmpl, report.report_data), (0, NONCE));
    let digest = launch_digest(&project, &["--no-monitor"]);
    assert_eq!(hex::encode(report.measurement), digest);
}
