//! From the launch until init starts, under Veil and as a plain SNP guest.

use veil_tests::{Project, Work};

use crate::Bench;
use crate::guest::kit;
use crate::report::{PERCENT_MORE, Section};

pub fn boot(bench: &Bench, project: &Project, options: &str) -> Work {
    let marker = "--set guest.command_line=rdinit=/timed --set guest.host_access=false";
    // This guest has no relay, so no owner could trim its log.
    let alone = "--no-watch --no-hold --set log.when_full=drop";
    let mut options = bench.options("boot", &format!("{marker} {alone} {options}"));
    options.extend(["--initrd".into(), kit("initrd.img").display().to_string()]);
    project.run(options).success();
    project.work_until_first_mark()
}

pub fn run(bench: &Bench, section: &mut Section) {
    let project = Project::new().with_rules("");
    for (work, backing) in [
        ("1 GiB in 2 MiB pages", "--memory 1G"),
        (
            "256 MiB in 4 KiB pages",
            "--memory 256M --emulator-option small-pages=on",
        ),
    ] {
        let [plain, veil] = bench.interleave(["--no-monitor", ""], |monitor| {
            boot(bench, &project, &format!("{backing} {monitor}"))
        });
        section.add(work, "plain", &plain, &[]);
        let ratio = section.add(work, "Veil", &veil, &plain).time_ratio();
        section.at_most(work, ratio, 1.05, PERCENT_MORE);
    }
    let small_pages = &section.time_ratios("Veil")[1..];
    section.near_paper("Model: 4 KiB pages", small_pages, [1.13; 2], PERCENT_MORE);
}
