//! Ten times the work should take no more than ten times as long. The baseline is the usual size.

use veil_abi::layout;
use veil_tests::{Project, Work};

use super::boot::boot;
use crate::Bench;
use crate::guest::Guest;
use crate::report::{Section, TIMES, Unit};

const MIB: Unit = |bytes| format!("{:.1} MiB", bytes / f64::from(1 << 20));
const STORE_MIB: u64 = 256;

const RECORDS: &str = "auditctl -a always,exit -F arch=b64 -S write
    timed dd if=/dev/zero of=/dev/null bs=1 count=$size 2>/dev/null; auditctl -D >/dev/null";
/// Each waits, until all have started, for the end of its input.
const ENCLAVES: &str = r#"timed sh -ec 'mkfifo hold started; exec 3<>hold 4<>started
    for _ in $(seq $0); do grow.enclave wait <hold >started 3>&- & done
    head -n $0 <&4 >/dev/null; exec 3>&-; wait; rm hold started' $size"#;

pub fn run(bench: &Bench, section: &mut Section) {
    // The emulator's noise is small beside a factor of ten.
    let bench = &Bench {
        quick: true,
        folder: bench.folder.clone(),
        ..*bench
    };
    let mut add = |work: &str, [usual, tenfold]: [Vec<Work>; 2]| {
        let ratio = section.add(work, "tenfold", &tenfold, &usual).time_ratio();
        section.at_most(work, ratio, 10., TIMES);
    };
    let project = Project::new().with_rules("");
    let boot = |size: &&str| boot(bench, &project, &format!("--memory {size}"));
    add("Boot with 512 MiB", bench.interleave(["512M", "5G"], boot));

    let options = format!("--set log.size={STORE_MIB}M --set log.when_full=drop");
    let guest = bench.boot("scaling", &options, "grow.enclave modules");
    for (work, size, script) in [
        ("2,000 audited calls", 2000, RECORDS),
        ("4 enclaves at once", 4, ENCLAVES),
        ("20 threads", 20, "timed grow.enclave threads $size"),
        ("A heap of 16 MiB", 16, "timed grow.enclave heap $size"),
    ] {
        let run = |size: &u32| guest.measure(&format!("size={size}; {script}")).total();
        run(&1);
        add(work, bench.interleave([size, 10 * size], run));
    }
    let modules = ["medium", "large"];
    modules.iter().for_each(|name| guest.add_module(name));
    let load = |name: &&str| {
        guest
            .measure(&format!("modules {name}.ko {name} 1"))
            .total()
    };
    load(&modules[0]);
    add(
        "A module of 2,000 relocations",
        bench.interleave(modules, load),
    );
    drop(guest);

    for gib in [1_u32, 10] {
        let options = format!("--memory {gib}G --set log.size={STORE_MIB}M");
        let used = firmware_memory(&bench.boot("memory", &options, "")) - (STORE_MIB << 20);
        let limit = f64::from(16 << 20) + 0.002 * f64::from(gib) * f64::from(1 << 30);
        section.at_most(
            &format!("Fixed memory with {gib} GiB"),
            used as f64,
            limit,
            MIB,
        );
    }
}

/// The RAM that the monitor says it took, and the programs' places in the image.
fn firmware_memory(guest: &Guest) -> u64 {
    let console = guest.0.console();
    let range = console.split_once("firmware RAM ").unwrap().1;
    let range = range.lines().next().unwrap().split_once("..").unwrap();
    let address = |text: &str| u64::from_str_radix(&text.trim()[2..], 16).unwrap();
    let programs = [layout::MONITOR, layout::SERVICES, layout::GATE];
    address(range.1) - address(range.0) + programs.iter().map(|it| it.end - it.start).sum::<u64>()
}
