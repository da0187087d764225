//! Unmodified programs under `veil run`. Each one's own work is timed apart from its start.

use std::fs;

use veil_tests::{Parts, Running, Work, free_port, stateless};

use crate::Bench;
use crate::comparison::{Row, geometric_mean};
use crate::guest::{Guest, PART_START, PART_WORK};
use crate::report::{PERCENT_MORE, Section};

const CONFINED: &str = "veil run --profile confined";
const TWO_WAY: &str = "veil run --manifest two-way.toml";
const LOOKUPS: u32 = 500_000;
const TABLE_ROWS: u32 = 1 << 18;

struct Trial<'a> {
    bench: &'a Bench,
    guest: &'a Guest,
    section: &'a mut Section,
}

fn part(rounds: &[Parts], part: u32) -> Vec<Work> {
    rounds.iter().map(|it| it.sum(part)).collect()
}

impl Trial<'_> {
    /// `script` runs `$run PROGRAM`, with `$size`. `run` is empty for the baseline.
    fn compare(&mut self, [work, setting, run]: [&str; 3], size: u32, script: &str) -> [Row; 2] {
        let [native, shielded] = self.bench.compare(size, ["", run], |run, size| {
            // The emulator must translate each new enclave's code. New copies make that fair.
            let renew =
                "for it in /usr/bin/work /usr/bin/*.marked; do cp $it new; mv new $it; done";
            (self.guest).measure(&format!("run='{run}' size={size}; {renew}\n{script}"))
        });
        let [start, work] = [("Start", PART_START), (work, PART_WORK)]
            .map(|(name, it)| Row::new(name, setting, &part(&shielded, it), &part(&native, it)));
        self.section.rows.push(work.clone());
        [start, work]
    }

    fn ratio(&mut self, names: [&str; 3], size: u32, script: &str) -> f64 {
        self.compare(names, size, script)[1].time_ratio()
    }

    fn add_start(
        &mut self,
        Row {
            setting, samples, ..
        }: &Row,
    ) {
        self.section.add("Start", setting, samples, &[]);
    }

    fn confined(&mut self) {
        let mut mean = |programs: &[(&str, u32, &str)]| {
            geometric_mean(programs.iter().map(|&(work, size, command)| {
                let script = format!("cat corpus | timed $run {command} >/dev/null");
                self.ratio([work, "`confined`", CONFINED], size, &script)
            }))
        };
        let compute = mean(&[
            ("gzip", 1, "gzip.marked -9"),
            (
                "SQLite in memory",
                3,
                "speedtest1.marked --memdb --size $size",
            ),
            ("UnQLite in memory", 100_000, "unqlite.marked :mem: $size"),
        ]);
        let cryptography = mean(&[
            ("AES-256-GCM", 128, "work cipher $size"),
            ("ECDSA", 1500, "work sign $size"),
        ]);
        (self.section).at_most("`confined`, CPU suite", compute, 1.01, PERCENT_MORE);
        (self.section).at_most("`confined`, cryptography", cryptography, 1.02, PERCENT_MORE);
    }

    fn two_way(&mut self) {
        let manifest = self.guest.owner(
            "enclave manifest --profile two-way --root share/kit/root /usr/bin/work \
             --protect /tmp/protected=sealed --stdin --allow-open-arguments -- ...",
        );
        let manifest = stateless(&manifest) + "[confine]\nbind = [\"127.0.0.1:4433\"]\n";
        fs::write(self.guest.0.project().file("share/two-way.toml"), manifest).unwrap();
        self.guest
            .sh("cp /mnt/share/two-way.toml .; mkdir -p plain protected");
        let names = |work| [work, "`two-way`", TWO_WAY];

        let [start, hash] = self.compare(names("SHA-256"), 64, "timed $run work hash $size");
        let zlib = r#"folder=/tmp/$([ "$run" ] && echo protected || echo plain)
            head -c ${size}k corpus | $run work fill $folder/input
            timed $run work zlib $folder/input $folder/packed"#;
        self.ratio(names("zlib on files"), 1024, zlib);
        let connections = "work connect $size & timed $run work serve $size; wait $!";
        let tls = self.ratio(names("TLS connections"), 50, connections);
        self.add_start(&start);
        (self.section).at_most("`two-way`, hashing", hash.time_ratio(), 1.01, PERCENT_MORE);
        (self.section).at_most("`two-way`, TLS", tls, 1.05, PERCENT_MORE);
    }

    fn vault(&mut self, port: u16) {
        let (guest, project) = (self.guest, self.guest.0.project());
        let table = String::from_iter((0..TABLE_ROWS).map(|row| format!("{row:063}\n")));
        fs::write(project.file("share/kit/root/usr/table"), table).unwrap();
        let lookups = format!("work lookups {LOOKUPS} /usr/table");
        let manifest = guest.owner(&format!(
            "enclave manifest --profile vault --root share/kit/root /usr/bin/work \
             --pin /usr/table -- lookups {LOOKUPS} /usr/table"
        )) + "[limits]\nthreads = 2\n";
        fs::write(project.file("share/vault.toml"), manifest).unwrap();
        let call = format!(
            "sandbox call --connect 127.0.0.1:{port} --trust-emulator --digest {} --measurement {}",
            guest.owner("build"),
            guest.owner("enclave measure --manifest share/vault.toml")
        );
        let call = |input: &str| {
            let client = Running::start(project.veilctl_command(call.split_whitespace()));
            client.send(input.as_bytes()).unwrap();
            client.wait().success();
        };
        guest.sh("cp /mnt/share/kit/root/usr/table /usr; cp /mnt/share/vault.toml .");
        let answer_after = |script: &str| {
            let parts = guest.0.parts(|| {
                guest.sh(&format!("timed -1; {script}"));
                call("");
                guest.sh("timed -0");
            });
            parts.total()
        };
        let first = answer_after(&format!(
            "veil run --manifest vault.toml --listen 0.0.0.0:7000 {lookups} >/dev/null &
            listens 7000"
        ));

        let [native, vault] = self.bench.interleave([false, true], |&in_vault| {
            let parts = match in_vault {
                true => guest.0.parts(|| call("go")),
                false => guest.measure(&format!("echo go | {lookups}")),
            };
            parts.sum(PART_WORK)
        });
        let row = self.section.add("Lookups", "`vault`", &vault, &native);
        (self.section).at_most("`vault`, lookups", row.time_ratio(), 1.03, PERCENT_MORE);
        (self.section).add("Start and first empty call", "`vault`", &[first], &[]);
        let [later] = self.bench.interleave([""], |script| answer_after(script));
        (self.section).add("A later empty call", "`vault`", &later, &[]);
    }
}

pub fn run(bench: &Bench, section: &mut Section) {
    let port = free_port();
    let programs = "work gzip.marked speedtest1.marked unqlite.marked";
    let guest = &bench.boot("profiles", &format!("--forward {port}:7000"), programs);
    let mut trial = Trial {
        bench,
        guest,
        section,
    };
    trial.confined();
    trial.two_way();
    trial.vault(port);
}
