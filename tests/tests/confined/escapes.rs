//! Ways out. Each is first shown to work under the default profile, which has no policy.

use veil_tests::{Hostile, Vm, wait_until};

use crate::{install_escape, run, vm};

const CONFINED: &str = r#"profile = "confined"
limits = { threads = 4, memory = "10M" }
[confine]
read = ["/tmp/readable", "/proc"]
write = ["/tmp/work"]
connect = ["127.0.0.1:7001"]
bind = ["127.0.0.1:7002"]
deny = [{ call = "umask", argument = 0, equals = 0o777 }]
processes = 3
"#;

const DENIED: &str = "held: Operation not permitted\n";
const FAULTED: &str = "held: Bad address\n";
const LIMITED: &str = "held: Resource temporarily unavailable\n";
const REFUSED_LOAN: &str = "held: Bus error\n";
const OUT_OF_MEMORY: &str = "there is no more memory for it";
const OPENING_THE_SECRET: &str = r#"denied open("/tmp/outside/secret""#;

#[track_caller]
fn holds(way: &str, answer: &str, logged: &str) {
    let vm = vm();
    let outsider = vm.sh("[ -e /tmp/outsider ] || { mkdir -p /tmp/outside
        /tmp/escape serve >/dev/null 2>&1 & echo $! >/tmp/outsider; }
        until [ -e /tmp/outside/socket ]; do sleep 0.1; done; cat /tmp/outsider");
    let command = format!("/tmp/escape {way} {}", outsider.success());
    assert_eq!(run(&vm, "", &command).success(), "escaped\n");
    let outcome = run(&vm, CONFINED, &command);
    assert_eq!(outcome.text(), answer, "{}", outcome.stderr);
    assert!(outcome.stderr.contains(logged), "{}", outcome.stderr);
}

macro_rules! ways {
    ($($way:ident: $answer:expr, $logged:expr;)*) => {$(
        #[test]
        fn $way() {
            holds(stringify!($way), $answer, $logged);
        }
    )*};
}

ways! {
    raw_call: DENIED, OPENING_THE_SECRET;
    denied_argument: DENIED, "denied umask(0x1ff)";
    opening_for_nothing: DENIED, OPENING_THE_SECRET;
    new_file: DENIED, "/tmp/outside/new";
    symbolic_link: DENIED, r#"denied open("link""#;
    moving_in: DENIED, "denied rename(";
    attributes: DENIED, "denied fchmod(";
    watching: DENIED, "denied inotify_add_watch(";
    set_id_file: DENIED, "denied fchmod(";
    link_race: DENIED, "denied chmod(";
    address_race: DENIED, "127.0.0.1:7002";
    batched_message: DENIED, "127.0.0.1:7002";
    source_route_option: DENIED, "denied setsockopt";
    source_route_message: DENIED, "control message";
    listening_unbound: DENIED, "denied listen(";
    raw_socket: DENIED, "denied socket(";
    unix_socket: DENIED, "denied connect(";
    shared_memory: DENIED, "denied shmget(";
    signalling: DENIED, "denied kill(";
    limiting_another: DENIED, "denied prlimit64(";
    child_process: DENIED, OPENING_THE_SECRET;
    silencing_the_log: DENIED, OPENING_THE_SECRET;
    process_memory: DENIED, "/proc/self/mem";
    window_exec: DENIED, r#"denied execve("/bin/echo""#;
    window_unlisted_call: DENIED, "denied mprotect(";
    window_pointer: FAULTED, "";
    window_nested_pointer: FAULTED, "";
    window_batched_message: DENIED, "denied sendmmsg(";
    window_zeros: DENIED, "denied mmap(";
    window_fresh_hole: REFUSED_LOAN, "";
    window_used_hole: REFUSED_LOAN, "";
    private_zeros: "", OUT_OF_MEMORY;
    shared_zeros: "", OUT_OF_MEMORY;
    gate_loan: REFUSED_LOAN, "";
    gate_memory: "", OUT_OF_MEMORY;
    gate_forks: LIMITED, "too many processes";
    gate_thread: LIMITED, "";
    overwritten_runtime: DENIED, OPENING_THE_SECRET;
}

/// Code integrity is off, so Linux can execute any frame that is its own.
#[test]
fn its_frames_cannot_run_in_ring_0() {
    const RETURN_42: u64 = 0xc300_0000_2ab8;
    let vm = Vm::boot(["--set", "kci.enabled=false"]);
    install_escape(&vm);
    let kernel = Hostile::load(&vm);
    kernel.write(kernel.own, &[RETURN_42]);
    assert_eq!(kernel.ask("execute", &[kernel.own]), [42]);

    vm.sh("veil run --profile confined /tmp/escape show_frame >/tmp/frame &")
        .success();
    let shown = || vm.sh("cat /tmp/frame").text();
    wait_until("the program had shown a frame", || shown().ends_with('\n'));
    let frame = u64::from_str_radix(shown().trim(), 16).unwrap();
    kernel
        .die_trying("execute", &[frame])
        .ends_with(125, &format!("execute access to address {frame:#x},"));
}
