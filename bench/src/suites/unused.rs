//! What Veil costs a guest that uses none of its services.

use veil_tests::Work;

use super::servers;
use crate::Bench;
use crate::comparison::worst;
use crate::report::{COUNT, PERCENT_MORE, Section};

fn compress(hundredths: u32) -> String {
    format!(
        "head -c $(($(wc -c <corpus) * {hundredths} / 100)) corpus >part
        timed /usr/bin/gzip -9 <part >/dev/null"
    )
}

pub fn run(bench: &Bench, section: &mut Section) {
    let programs = format!("gzip {}", servers::PROGRAMS);
    // With a second vCPU, chance would decide how many instructions go to waking it.
    let guests =
        [("plain", "--cpus 1 --no-monitor"), ("unused", "--cpus 1")].map(|(name, options)| {
            let guest = bench.boot(name, options, &programs);
            guest.sh(&format!("{}{}", servers::MAKE_PAGE, servers::START));
            guest
        });
    for (work, size, script) in [
        ("gzip", 50, compress as fn(u32) -> String),
        ("memcached", 3000, servers::memcached),
        ("nginx", 500, servers::fetch_pages),
    ] {
        let [plain, veil] = bench.compare(size, guests.each_ref(), |guest, size| {
            guest.measure(&script(size)).total()
        });
        section.add(work, "Veil", &veil, &plain);
    }
    let rows = section.rows.clone();
    let switches = rows
        .iter()
        .flat_map(|row| &row.samples)
        .map(|it| it.switches);
    section.at_most("Switches, in any round", worst(switches), 0., COUNT);
    let instructions = rows.iter().map(|row| row.ratios(Work::instructions)[1]);
    section.at_most(
        "Instructions, worst",
        worst(instructions),
        1.005,
        PERCENT_MORE,
    );
}
