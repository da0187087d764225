//! A small signed module, with kernel code integrity and without.

use veil_tests::Parts;

use crate::Bench;
use crate::report::{PERCENT_MORE, Section};

pub fn run(bench: &Bench, section: &mut Section) {
    for (setting, backing) in [
        ("2 MiB pages", ""),
        ("4 KiB pages", "--emulator-option small-pages=on"),
    ] {
        let guests = [false, true].map(|kci| {
            let options = format!("--memory 256M --set kci.enabled={kci} {backing}");
            let guest = bench.boot(&format!("kci-{kci}"), &options, "modules");
            guest.add_module("small");
            guest
        });
        let [off, on] = bench.compare(10, guests.each_ref(), |guest, count| {
            guest.measure(&format!("modules small.ko small {count}"))
        });
        for (part, work) in [(1, "Load"), (2, "Unload")] {
            let mean = |it: &Parts| it.sum(part) / it.each(part).len() as f64;
            let [off, on] = [&off, &on].map(|it| Vec::from_iter(it.iter().map(mean)));
            let ratio = section.add(work, setting, &on, &off).time_ratio();
            section.at_most(&format!("{work}, {setting}"), ratio, 1.03, PERCENT_MORE);
        }
    }
}
