//! What the enclave's runtime does in Linux's place: pinned files and protected files.

use std::fs::{self, File};

use veil_tests::{Work, postgres, stateless};

use crate::Bench;
use crate::comparison::least;
use crate::guest::{Guest, PART_WORK};
use crate::report::{Section, TIMES};

const PINNED: &str = "veil run --manifest /mnt/share/runtime.toml";
const STREAMED_MIB: u32 = 32;
const CONNECTIONS: u32 = 10;
const JAVA_HOME: &str = "/usr/lib/jvm/java-17-openjdk-amd64";

pub fn run(bench: &Bench, section: &mut Section) {
    let guest = bench.boot("runtime", "--host-root --memory 2G", "runtime work");
    let share = guest.0.project().share();
    for (name, size) in [("small", 1 << 20), ("large", 1 << 30)] {
        File::create(share.join(name))
            .and_then(|it| it.set_len(size))
            .unwrap();
    }
    guest.owner(
        "enclave manifest --share share share/kit/bin/runtime --pin share/small --pin share/large \
         --protect /tmp/protected=sealed --allow-open-arguments -o share/runtime.toml -- ...",
    );
    do_without_an_owner(&guest, "runtime.toml");
    let time = |command: &String| guest.measure(&format!("timed {command}")).sum(PART_WORK);

    let commands = ["small", "large"].map(|it| format!("{PINNED} runtime map /mnt/share/{it}"));
    let [small, large] = bench.interleave(commands, time);
    let ratio = section
        .add(
            "A page of a pinned file",
            "1 GiB, against 1 MiB",
            &large,
            &small,
        )
        .time_ratio();
    section.at_most("A page of 1 GiB, against 1 MiB", ratio, 2., TIMES);

    let fastest = |rounds: &[Work]| least(rounds.iter().map(|it| it.ns));
    let [cipher] = bench.interleave([format!("work cipher {STREAMED_MIB}")], time);
    section.add("OpenSSL's AES-GCM", "native", &cipher, &[]);
    for (work, verb, size) in [
        ("Writing a file", "write", STREAMED_MIB.to_string()),
        ("Reading a file", "read", String::new()),
    ] {
        let places = [("", "plain"), (PINNED, "protected/file")];
        let [plain, protected] = bench.interleave(
            places.map(|(run, file)| format!("{run} runtime {verb} /tmp/{file} {size}")),
            time,
        );
        section.add(work, "protected", &protected, &plain);
        let ratio = fastest(&protected) / (fastest(&plain) + fastest(&cipher));
        section.at_most(
            &format!("{work}, against a plain one and OpenSSL"),
            ratio,
            2.,
            TIMES,
        );
    }
    guest.sh("rm -r plain protected");
    connections(bench, &guest, section);
    java(&guest, section);
}

/// A watching owner would take time from the work.
fn do_without_an_owner(guest: &Guest, manifest: &str) {
    let path = guest.0.project().share().join(manifest);
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, stateless(&text)).unwrap();
}

fn connections(bench: &Bench, guest: &Guest, section: &mut Section) {
    postgres::prepare(guest.0.project());
    do_without_an_owner(guest, "postgres.toml");
    let script = |text: &str| format!("{}\n{text}", postgres::FUNCTIONS);
    guest.sh(&script(
        "mount_root; echo ';' >root/empty; native initdb; pinned initdb; native_server; pinned_server
        for port in 5433 5432; do until client pg_isready -p $port; do sleep 1; done; done",
    ));
    let [native, pinned] = bench.compare(CONNECTIONS, [5433, 5432], |port, count| {
        let connect = format!(
            "timed -{PART_WORK}; client pgbench -nC -f /empty -t {count} -p {port}; timed -0"
        );
        guest.measure(&script(&connect)).sum(PART_WORK)
    });
    guest.sh("kill -9 $(pidof postgres)");
    let ratio = section
        .add(
            "Ten connections to PostgreSQL",
            "pinned, protected",
            &pinned,
            &native,
        )
        .time_ratio();
    section.at_most("A connection to PostgreSQL", ratio, 3., TIMES);
}

/// Compares the resident sizes of a JVM that has just started. An enclave's frames count there.
fn java(guest: &Guest, section: &mut Section) {
    let share = guest.0.project().share();
    fs::copy(share.join("kit/Idle.class"), share.join("Idle.class")).unwrap();
    let arguments = "-Xmx256m -cp /mnt/share Idle";
    guest.owner(&format!(
        "enclave manifest --share share {JAVA_HOME}/bin/java --pin {JAVA_HOME}/lib --pin {JAVA_HOME}/conf \
         --pin share/Idle.class -o share/java.toml -- {arguments}"
    ));
    guest.sh(
        "cp /usr/bin/veil /tmp; mount -t tmpfs none /mnt/host/mnt; mkdir /mnt/host/mnt/share
        mount --bind /mnt/share /mnt/host/mnt/share",
    );
    let [native, pinned] = ["", "/tmp/veil run --manifest /mnt/share/java.toml"].map(|run| {
        let kib = guest.sh(&format!(
            "chroot /mnt/host {run} {JAVA_HOME}/bin/java {arguments} >said 2>&1 &
            until grep -q started said; do kill -0 $! || {{ cat said >&2; exit 1; }}; sleep 1; done
            awk '/VmRSS/ {{ print $2 }}' /proc/$!/status; kill -9 $!; rm said"
        ));
        kib.trim().parse::<f64>().unwrap()
    });
    section.at_most("Memory of pinned Java", pinned / native, 1.5, TIMES);
}
