//! The programs of the paper's Table 5, under the paper's audit rules.

use super::servers;
use crate::Bench;
use crate::comparison::{geometric_mean, worst};
use crate::guest::Guest;
use crate::report::{PERCENT_MORE, Section};

const RULES_ON: &str = "auditctl -R /mnt/share/kit/audit-paper.rules >/dev/null";
const RULES_OFF: &str = "auditctl -D >/dev/null";

/// With no auditd and no limit, Linux holds every record for the day when one comes.
const IN_MEMORY: &str =
    "--set log.enabled=false --set guest.command_line=audit=1|audit_backlog_limit=0";
const WITH_AUDITD: &str =
    "--set log.enabled=false --set guest.command_line=audit=1|audit_backlog_limit=8192";
const STORE: &str = "--set log.size=512M --set log.when_full=halt";

fn openssl(files: u32) -> String {
    format!(
        "timed sh -ec 'for _ in $(seq {files}); do
            openssl dgst -sha256 -sign /mnt/share/kit/rsa.key -out signature corpus
        done'"
    )
}

fn seven_zip(kib: u32) -> String {
    format!("rm -f packed.7z; head -c {kib}k corpus >part; timed 7zz a packed.7z part >/dev/null")
}

fn sqlite(size: u32) -> String {
    format!("rm -f db; timed speedtest1 --size {size} db >/dev/null")
}

fn start(bench: &Bench, name: &str, options: &str) -> Guest {
    let programs = format!("openssl 7zz speedtest1 {}", servers::PROGRAMS);
    let guest = bench.boot(name, &format!("--memory 2G {options}"), &programs);
    guest.sh(&format!("{}{}", servers::MAKE_PAGE, servers::START));
    // Linux keeps its first records for an auditd that may come. The steady state lies beyond.
    let flood = "dd if=/dev/zero of=/dev/null bs=1 count=1500";
    guest.sh(&format!("{RULES_ON}; {flood}; {RULES_OFF}"));
    guest
}

pub fn run(bench: &Bench, section: &mut Section) {
    let in_memory = start(bench, "in-memory", IN_MEMORY);
    let auditd = start(bench, "auditd", WITH_AUDITD);
    auditd.sh("auditd; until auditctl -s | grep -q '^pid [1-9]'; do sleep 0.1; done");
    let [strict, polled, batched] = ["strict", "polled", "batched"]
        .map(|mode| start(bench, mode, &format!("{STORE} --set log.mode={mode}")));
    let each_record = format!("{STORE} --set guest.command_line=veil.append_each=1");
    let each_record = start(bench, "each-record", &each_record);
    let settings = [
        ("in memory", &in_memory, RULES_ON),
        ("no auditing", &in_memory, RULES_OFF),
        ("auditd", &auditd, RULES_ON),
        ("`strict`", &strict, RULES_ON),
        ("`polled`", &polled, RULES_ON),
        ("`batched`", &batched, RULES_ON),
        ("paper-style", &each_record, RULES_ON),
    ];

    let mut paper_style = Vec::new();
    for (work, size, script) in [
        ("OpenSSL", 1, openssl as fn(u32) -> String),
        ("7-Zip", 400, seven_zip),
        ("memcached", 1000, servers::memcached),
        ("SQLite", 2, sqlite),
        ("nginx", 200, servers::fetch_pages),
    ] {
        let results = bench.compare(size, settings, |(_, guest, rules), size| {
            let script = format!("{rules}\n{}\n{RULES_OFF}", script(size));
            guest.measure(&script).total()
        });
        let rows = settings.iter().zip(&results).skip(1);
        let rows = rows.map(|((name, ..), it)| section.add(work, name, it, &results[0]));
        let ratios = Vec::from_iter(rows.map(|row| row.time_ratio()));
        paper_style.push(ratios[ratios.len() - 1] / ratios[0]);
    }

    let mean = |setting| geometric_mean(section.time_ratios(setting));
    let [auditd, strict, polled, batched] =
        ["auditd", "`strict`", "`polled`", "`batched`"].map(mean);
    let best = if strict < polled {
        "`strict`"
    } else {
        "`polled`"
    };
    let worst = worst(section.time_ratios(best));
    let what = format!("{best}, the faster mode that writes ahead: geometric mean");
    section.at_most(&what, strict.min(polled), 1.02, PERCENT_MORE);
    section.at_most(&format!("{best}: worst"), worst, 1.05, PERCENT_MORE);
    section.at_most("`polled` over auditd", polled / auditd, 1., PERCENT_MORE);
    section.at_most("`batched` over auditd", batched / auditd, 1., PERCENT_MORE);
    let what = "Model: paper-style over no auditing";
    section.near_paper(what, &paper_style, [1.014, 1.187], PERCENT_MORE);
}
