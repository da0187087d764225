//! The same crates at VMPL1 and in a Linux process, where they find the SHA and AES instructions.

use crate::Bench;
use crate::report::{Section, TIMES};

pub fn run(bench: &Bench, section: &mut Section) {
    let options = "--set firmware.services=share/kit/crypto-services.elf \
        --set log.enabled=false --set kci.enabled=false --set enc.enabled=false";
    let guest = bench.boot("crypto", options, "crypto");
    for (algorithm, pages) in [("SHA-256", 8192), ("SHA-384", 8192), ("AES-256-GCM", 4096)] {
        let commands = ["crypto", "veil call crypto 0"];
        let [linux, service] = bench.compare(pages, commands, |command, pages| {
            let script = format!("echo {algorithm} {pages} | timed {command}");
            guest.measure(&script).total()
        });
        let ratio = section
            .add(algorithm, "VMPL1", &service, &linux)
            .time_ratio();
        section.at_most(algorithm, ratio, 1. / 0.8, TIMES);
    }
}
