//! Programs that run to their end.

use veil_tests::Vm;

use crate::same_output;

#[test]
fn gzip_compresses_files_and_pipes() {
    let script = r#"
        cp /bin/busybox input; touch -d '2020-01-01 00:00:00' input
        "$program" -k input
        sha256sum input.gz; stat -c '%a %Y' input.gz
        cat input.gz | "$program" -d | cmp - input
        busybox gunzip -c input.gz | cmp - input
        head -c 5000 input.gz | "$program" -t 2>/dev/null || echo "truncated: $?"
    "#;
    let output = same_output(&Vm::shared(), "gzip", script);
    assert!(output.ends_with("truncated: 1\n"), "{output}");
}

const FILL: &str = "
    CREATE TABLE t(n INTEGER PRIMARY KEY, text TEXT);
    WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 3000)
        INSERT INTO t SELECT n, printf('%0*d', n % 300, n * n) FROM c;
    CREATE INDEX by_text ON t(text);
    BEGIN; DELETE FROM t; ROLLBACK;
    DELETE FROM t WHERE n % 3 = 0;";
const CHECK: &str = "SELECT count(*), sum(length(text)) FROM t; PRAGMA integrity_check;";

#[test]
fn sqlite_writes_the_same_database() {
    let script = format!(
        r#""$program" db "{FILL} VACUUM;"
        "$program" db "{CHECK}"; sha256sum db"#
    );
    let output = same_output(&Vm::shared(), "sqlite3", &script);
    assert!(
        output.starts_with("2000|") && output.contains("\nok\n"),
        "{output}"
    );
}

/// The second process finds the first's commits through the shared mapping of the log's index.
#[test]
fn sqlite_shares_a_write_ahead_log_between_processes() {
    let script = format!(
        r#""$program" db "PRAGMA journal_mode=WAL; PRAGMA mmap_size=8000000; {FILL}" \
            ".shell test -s db-wal && $program db 'SELECT count(*) FROM t; DELETE FROM t WHERE n > 1500'" \
            "{CHECK} PRAGMA wal_checkpoint(TRUNCATE); {CHECK}" | sort"#
    );
    let output = same_output(&Vm::shared(), "sqlite3", &script);
    let count = |start| {
        output
            .lines()
            .filter(|line| line.starts_with(start))
            .count()
    };
    assert_eq!(
        ["wal", "2000", "1000|", "ok"].map(count),
        [1, 1, 2, 2],
        "{output}"
    );
}

#[test]
fn unqlite_stores_and_runs_a_script() {
    let script = r#""$program" db write; "$program" db read"#;
    let output = same_output(&Vm::shared(), "unqlite", script);
    assert!(
        output.starts_with("2000 records") && output.ends_with("\n50 2401\n"),
        "{output}"
    );
}

/// Its test of timers fails on a busy machine, natively too.
#[test]
fn the_mbed_tls_self_test_passes() {
    let output = same_output(
        &Vm::shared(),
        "mbedtls-selftest",
        r#""$program" --exclude timing"#,
    );
    assert!(output.contains("[ All tests PASS ]"), "{output}");
    assert!(output.matches("passed").count() > 200, "{output}");
}
