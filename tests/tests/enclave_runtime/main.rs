//! The runtime of enclaves: memory, threads, signals, processes, debugging and switch counts.
//!
//! The cases are C functions that check what they see. Most run natively first, which shows that
//! what they expect is what Linux does. They then run in an enclave twice: from `veil-cc`, which calls
//! the runtime directly, and with glibc under `veil run`.

use std::process::Command;
use std::sync::Once;
use std::thread;

use veil_tests::{Outcome, SharedVm, Vm, checkout, full};

const SOURCES: [&str; 6] = [
    "cases",
    "family",
    "memory",
    "processes",
    "signals",
    "threads",
];

/// The shared VM, with the cases built in each way as /tmp/{native,glibc,enclave,debug}. The last
/// has a limit of 8 threads, and Linux's shared memory.
fn vm() -> SharedVm {
    static BUILT: Once = Once::new();
    let vm = Vm::shared();
    BUILT.call_once(|| {
        let sources = SOURCES.map(|name| format!("tests/tests/enclave_runtime/{name}.c"));
        let debug = ["--veil-debug", "--veil-threads=8", "--veil-shared-memory"].map(String::from);
        let project = vm.project();
        thread::scope(|scope| {
            scope.spawn(|| project.share_native("native", &sources));
            scope.spawn(|| {
                let mut gcc = Command::new("gcc");
                gcc.args(["-static", "-O1"]).args(&sources).arg("-lm");
                gcc.arg("-o").arg(project.share().join("glibc"));
                gcc.current_dir(checkout());
                Outcome::of(gcc).success();
            });
            project.share_enclave("enclave", &sources);
            project.share_enclave("debug", sources.iter().chain(&debug));
        });
        vm.sh("cd /mnt/share && cp native glibc enclave debug /tmp")
            .success();
    });
    vm
}

macro_rules! as_on_linux {
    ($($case:ident)*) => {$(
        #[test]
        fn $case() {
            let vm = vm();
            let run = |program| vm.sh(&format!("{program} {}", stringify!($case))).success();
            let natively = run("/tmp/native");
            assert_eq!(run("/tmp/enclave"), natively);
            assert_eq!(run("veil run /tmp/glibc"), natively);
        }
    )*};
}

as_on_linux! {
    mappings_can_be_split_and_protected
    a_huge_reservation_costs_nothing
    code_can_be_written_and_run
    the_break_moves
    mremap_keeps_contents
    a_private_mapping_is_a_copy
    a_shared_mapping_is_the_file
    a_system_v_segment_is_shared
    bad_pointers_give_efault
    discarded_pages_of_a_file_are_the_files_again
    the_first_stack_is_found_in_proc
    memory_that_is_not_in_use_costs_nothing
    a_program_can_forbid_itself_new_code
    smaps_and_pagemap_describe_the_program

    channels_work_with_poll_and_epoll_and_can_be_passed
    splice_and_tee_move_all_that_fits
    writers_that_are_killed_tear_no_record
    pipes_go_on_working_in_another_program
    a_memfd_goes_on_working_after_it_has_crossed_a_named_socket
    named_memory_and_semaphores_are_shared_with_children

    sixty_four_threads_share_a_lock
    priority_inheriting_locks_exclude
    futexes_requeue_and_match_bits
    a_requeued_waiter_wakes_with_the_lock
    timed_waits_are_never_short
    robust_locks_outlive_their_owners
    threads_can_be_cancelled
    the_first_thread_leaves_first
    exec_ends_the_other_threads
    a_fork_among_busy_threads_can_start_threads

    signals_queue_and_carry_their_information
    waits_swap_the_mask_atomically
    sa_restart_decides_on_eintr
    no_byte_is_lost_with_sa_restart
    no_byte_is_lost_without_sa_restart
    a_running_thread_is_interrupted_and_keeps_its_registers
    a_handler_can_change_the_context_of_a_fault
    an_overflow_is_caught_on_the_alternate_stack
    a_broken_pipe_signals_the_writer

    a_fork_copies_private_memory_and_shares_the_rest
    processes_wait_on_shared_memory_and_on_files
    a_death_by_signal_reaches_the_parent
    vfork_waits_and_reports_through_the_stack
    other_programs_can_be_run
    all_descriptors_are_the_programs
    unknown_calls_give_enosys
    the_processor_and_the_first_stack_are_described
    clocks_follow_linux_and_never_go_back
    calls_lose_privileges_with_their_thread
    a_thread_opens_its_own_status
}

#[test]
fn thread_slots_run_out_and_are_reused() {
    let threads = if full() { 10_000 } else { 500 };
    let case = format!("thread_slots_run_out_and_are_reused {threads}");
    vm().sh(&format!("/tmp/debug {case}")).success();
}

#[test]
fn shared_memory_is_linuxs_only_when_that_is_asked_for() {
    let vm = vm();
    let left = |program| {
        vm.sh(&format!(
            "{program} leaves_a_note_in_shared_memory && cat /dev/shm/note; rm -f /dev/shm/note"
        ))
        .text()
    };
    let programs = ["/tmp/enclave", "veil run /tmp/glibc", "/tmp/debug"];
    assert_eq!(programs.map(left), ["", "", "note"]);
}

#[test]
fn thirty_thousand_mappings_take_no_switch() {
    let vm = vm();
    let before = vm.stats().switches;
    vm.sh("/tmp/enclave makes_many_mappings 30000").success();
    assert!(vm.stats().switches - before < 10_000);
}

#[test]
fn a_fork_needs_a_free_descriptor() {
    vm().sh("ulimit -n 20; /tmp/enclave a_fork_needs_a_free_descriptor")
        .success();
}

#[test]
fn the_first_stack_follows_ulimit() {
    let vm = vm();
    let run = |limit| {
        vm.sh(&format!(
            "ulimit -s {limit}; /tmp/enclave uses_32_mib_of_stack"
        ))
    };
    run("unlimited").success();
    assert_eq!(run("8192").status, 139);
}

#[test]
fn linux_cannot_forge_a_fault() {
    const SI_QUEUE: i32 = -1;
    const SEGV_MAPERR: i32 = 1;
    let vm = vm();
    let send = |program, code| {
        vm.sh(&format!(
            "/tmp/{program} linux_sends_sigsegv_with_this_code {code}"
        ))
    };
    let forged = send("native", SEGV_MAPERR).success();
    assert_eq!(forged, "code 1, address 0x1234");
    assert_eq!(send("enclave", SI_QUEUE).success(), "code 0, address 0");
    send("enclave", SEGV_MAPERR).ends_with(137, "enclave: its enclave ended: Linux forged a fault");
}

#[test]
fn linux_does_not_supply_randomness() {
    let vm = vm();
    let with_zeros = |program| {
        vm.sh(&format!(
            "unshare -m sh -c 'mount -o bind /dev/zero /dev/urandom &&
             mount -o bind /dev/zero /dev/random && /tmp/{program} reads_the_random_devices'"
        ))
    };
    with_zeros("native").ends_with(1, "one && other");
    with_zeros("enclave").success();
}

#[test]
fn only_a_debug_enclave_shows_its_calls_and_its_crash() {
    let vm = vm();
    // The shell's own word on the crash goes elsewhere.
    let crash = |program, how| {
        let outcome = vm.sh(&format!(
            "(VEIL_TRACE=1 exec /tmp/{program} crashes {how} 2>&1)"
        ));
        (outcome.status, outcome.text())
    };
    for (how, status, cause) in [
        (0, 139, "signal 11, at address 0x1234"),
        (1, 134, "signal 6"),
    ] {
        assert_eq!(crash("enclave", how), (status, String::new()));
        let (debug_status, text) = crash("debug", how);
        assert_eq!(debug_status, status);
        let mut rest = &text[..];
        for words in [
            "set_tid_address(",
            cause,
            " innermost+",
            " its_caller+",
            " main+",
        ] {
            rest = rest.split_once(words).unwrap_or_else(|| panic!("{text}")).1;
        }
    }
}

#[test]
fn the_worker_polls_only_while_it_is_of_use() {
    let vm = vm();
    let mode = |prefix| {
        vm.sh(&format!("{prefix} /tmp/enclave looks_for_the_worker"))
            .success()
    };
    assert_eq!(mode(""), "polled");
    assert_eq!(mode("taskset 1"), "synchronous");
    assert_eq!(mode("VEIL_CALLS=sync"), "synchronous");
}

/// Switches for each round of a case. A shorter run cancels the fixed costs.
fn switches_per_round(vm: &Vm, command: &str, rounds: u32) -> f64 {
    let switches = |rounds| {
        let before = vm.stats().switches;
        vm.sh(&format!("{command} {rounds}")).success();
        (vm.stats().switches - before) as f64
    };
    let each = (switches(1000 + rounds) - switches(1000)) / f64::from(rounds);
    println!("{command}: {each:.4} switches for each round");
    each
}

/// Each of the timer's interrupts adds two switches, and their number depends on how busy the host
/// is. The worker also needs both vCPUs to run at once, and gives up otherwise. So only the full run
/// holds the counts to their targets.
#[test]
fn calls_take_few_switches() {
    let vm = vm();
    let limit = |target, loose| if full() { target } else { loose };
    let synchronous = switches_per_round(&vm, "VEIL_CALLS=sync /tmp/enclave writes", 10_000);
    assert!((1.9..limit(2.05, 2.5)).contains(&synchronous));
    assert!(switches_per_round(&vm, "/tmp/enclave stays_inside", 20_000) < limit(0.05, 0.5));
    let exitless = switches_per_round(&vm, "/tmp/enclave writes", limit(500e3, 20e3) as u32);
    assert!(exitless < limit(0.01, 2.5));
}
