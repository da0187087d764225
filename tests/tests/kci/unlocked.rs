//! Debian's kernel knows nothing of kci.

use veil_tests::{Outcome, Project, checkout, free_port};

fn attest_debians_kernel(enabled: bool) -> Outcome {
    let folder = checkout().join("target/veil-test/debian");
    let [kernel, initrd] = ["vmlinuz", "initrd.img"].map(|it| folder.join(it));
    let [kernel, initrd] = [&kernel, &initrd].map(|it| it.to_str().unwrap());
    let setting = format!("kci.enabled={enabled}");
    let image = ["--kernel", kernel, "--initrd", initrd, "--set", &setting];

    let (project, port) = (Project::new(), free_port().to_string());
    // Nor can it relay the owner's channel.
    let run = [
        "--hold",
        "--rescue-port",
        &port,
        "--",
        "sh",
        "-c",
        "echo up; cat",
    ];
    let vm = project.start(image.iter().chain(&run));
    vm.wait_for_output("up");
    let address = format!("127.0.0.1:{port}");
    let attest = [
        "attest",
        "--rescue",
        "--connect",
        &address,
        "--trust-emulator",
    ];
    project.veilctl(attest.iter().chain(&image))
}

#[test]
fn a_kernel_that_never_locks_boots_but_is_attested_only_with_kci_off() {
    let message = attest_debians_kernel(true).failure();
    assert!(message.contains("not locked"), "{message}");
    attest_debians_kernel(false).success();
}
