//! PostgreSQL as Debian ships it, pinned, on a protected directory.

use veil_tests::{Project, Vm, postgres, wait_until};

#[test]
fn postgresql_passes_pgbench_and_a_kill() {
    let project = Project::new().with_rules("");
    postgres::prepare(&project);
    let vm = Vm::boot_watched(project, ["--memory", "1G", "--timeout", "1800"]);
    let sh = |script: &str| vm.sh(&format!("{}\n{script}", postgres::FUNCTIONS));
    let start = || {
        let session = sh("pinned_server").success();
        wait_until("it took connections", || {
            sh(&format!(
                "kill -0 {} || cat /tmp/server.log >&2",
                session.trim()
            ))
            .success();
            assert_eq!(sh("grep 'could not\\|PANIC' /tmp/server.log").text(), "");
            sh("client pg_isready").status == 0
        });
        session
    };
    let ask = |query: &str| sh(&format!("client psql -Atc '{query}'")).success();
    sh("mount_root; pinned initdb").success();
    let session = start();
    sh("client pgbench -iq").success();
    let report = sh("client pgbench -c 3 -t 30").success();
    assert!(report.contains("actually processed: 90/90"), "{report}");

    sh("client pgbench -nc 2 -T 600 >/dev/null 2>&1 &").success();
    let done = || {
        ask("select count(*) from pgbench_history")
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    wait_until("more had been done", || done() > 120);
    let before = done();
    sh(&format!(
        "kill -9 {} $(pidof postgres); while pidof postgres; do sleep 0.1; done",
        session.trim()
    ))
    .success();
    start();
    assert!(done() >= before);
    let balanced = "select (select sum(abalance) from pgbench_accounts) = (select sum(delta) from pgbench_history)";
    assert_eq!(ask(balanced), "t\n");
    sh("grep -q 'automatic recovery' /tmp/server.log").success();
    assert_eq!(sh("grep -rl pgbench_history /tmp/root/data").text(), "");
}
