//! Runs Debian's PostgreSQL in a guest, natively or pinned, for the tests and the benchmarks.

use std::fs;

use crate::Project;

const PROGRAMS: &str = "/usr/lib/postgresql/15/bin";

/// For the guest's scripts. `pinned` and `native` take `initdb` or `postgres`. The servers run in the
/// background, and print their process.
pub const FUNCTIONS: &str = r#"
mount_root() {
    cp -a /mnt/share/postgres /tmp/root; cd /tmp/root; mkdir -p dev proc tmp data plain
    mount --rbind /dev dev; mount --bind /proc proc; cp /usr/bin/veil /bin/busybox /mnt/share/postgres.toml* .
    chown 65534 data plain; chmod 1777 tmp; cd /tmp
}
in_root() { chroot /tmp/root /busybox start-stop-daemon -S -c 65534:65534 -p /none -x "$@"; }
pinned() { in_root /veil -- run --manifest /postgres.toml /bin/sh /start "$1" /data/cluster 5432; }
native() { in_root /bin/sh -- /start "$1" /plain/cluster 5433; }
pinned_server() { pinned postgres >/tmp/server.log 2>&1 & echo $!; }
native_server() { native postgres >/tmp/native.log 2>&1 & echo $!; }
client() { it=$1; shift; PGHOST=127.0.0.1 PGUSER=nobody PGDATABASE=postgres chroot /tmp/root /usr/lib/postgresql/15/bin/$it "$@"; }
"#;

/// No setting is changed but where it listens.
const START: &str = r#"export PGDATA=$2 PGPORT=$3
case $1 in
initdb) exec /usr/lib/postgresql/15/bin/initdb --no-sync ;;
postgres) exec /usr/lib/postgresql/15/bin/postgres -k '' -h 127.0.0.1 ;;
esac
"#;

/// Puts a root folder with PostgreSQL in the share, and a manifest for it.
pub fn prepare(project: &Project) {
    project.share_fixture("postgres", "postgres");
    let root = project.share().join("postgres");
    fs::write(root.join("start"), START).unwrap();
    fs::write(
        root.join("etc/passwd"),
        "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
    )
    .unwrap();
    let command = format!(
        "enclave manifest --root share/postgres /bin/sh --runs {PROGRAMS}/initdb --runs {PROGRAMS}/postgres \
         --pin /start --pin /etc/passwd --pin /usr/share/postgresql --pin /usr/share/zoneinfo \
         --pin /usr/lib/postgresql/15/lib --protect /data=sealed --allow-open-arguments \
         -o share/postgres.toml -- /start * /data/cluster 5432"
    );
    project.veilctl(command.split_whitespace()).success();
}
