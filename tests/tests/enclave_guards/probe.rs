//! The scenarios of the probe in guest/, which drives /dev/veil as any process can.

use veil_tests::{Vm, full};

use crate::{eventually, expect_nothing_left, install, status};

/// Swap on a RAM disk is quick, and a control group cannot tell.
const PREPARE: &str = "[ -d /tmp/groups ] || {
    mkdir /tmp/groups && mount -t cgroup2 none /tmp/groups &&
    echo +memory > /tmp/groups/cgroup.subtree_control &&
    modprobe brd rd_nr=2 rd_size=65536 && mkswap /dev/ram0 && swapon /dev/ram0
}";

fn prepare(vm: &Vm) {
    install(vm, "probe");
    vm.sh(PREPARE).success();
}

#[track_caller]
fn run(vm: &Vm, arguments: &str) {
    prepare(vm);
    vm.sh(&format!("/tmp/probe {arguments}")).success();
    expect_nothing_left(vm);
}

macro_rules! scenarios {
    ($($name:ident $(($quick:literal, $full:literal))?,)+) => {$(
        #[test]
        fn $name() {
            let words = [stringify!($name) $(, if full() { $full } else { $quick })?];
            run(&Vm::shared(), &words.join(" "));
        }
    )+};
}

scenarios! {
    an_enclave_grows_and_keeps_its_memory,
    time_inside_is_the_tasks_user_time,
    a_signal_interrupts_a_run_and_is_passed_on_once,
    many_threads_share_two_cpus_and_keep_their_registers,
    a_loan_follows_the_processs_mapping,
    a_fork_copies_private_memory_and_outlives_its_parent,
    limits_bind_an_enclave_and_its_forks,

    a_family_shares_its_area_and_a_stranger_sees_nothing,
    no_member_reaches_a_discarded_frame,
    a_holder_no_longer_counts_once_it_is_a_zombie,
    a_vaults_fork_shares_nothing_that_it_can_write,
    a_move_takes_loans_along,
    page_tables_go_with_their_last_page("500", "5000"),
    a_limit_is_not_used_up_by_what_relatives_free,
    a_kill_waits_for_the_lock_to_be_released_but_not_for_ever,
    running_out_of_memory_leaves_no_lock_held,
    a_run_without_its_last_field_still_works,

    any_user_has_enclaves_and_only_root_has_calls,
    each_wrong_step_gets_its_error_and_spoils_nothing,
    a_thread_runs_only_through_its_own_file_and_process,
    an_enclave_ends_with_its_process_whoever_has_its_file,
    seeded_wrong_driving_by_racing_tasks("150", "5000"),

    privileged_instructions_are_the_threads_own_fault,
    vmgexit_asks_the_host_for_nothing_new,
    a_single_step_into_the_gate_harms_nobody,
    the_gate_and_all_frames_are_out_of_reach,
    an_enclave_sees_nothing_of_another,
    linuxs_memory_is_never_executed_inside,
    a_fault_with_no_private_stack_ends_only_that_enclave,
    seeded_wild_operations("4", "200"),

    frames_are_charged_to_the_process_and_its_group,
    the_last_fork_pays_for_shared_frames,
    whoever_holds_an_orphaned_fork_pays_for_it,
    a_fork_that_cannot_get_its_copies_ends_alone,
    pages_that_forks_share_are_evicted_and_can_be_moved,
    without_swap_a_group_kills_the_enclave_that_outgrows_it,
    with_swap_a_fork_need_not_fit_in_memory,
    evicted_pages_survive_a_fork_and_go_with_an_unmap,
}

#[test]
fn writes_to_a_lent_file_reach_the_disk() {
    let vm = Vm::shared();
    prepare(&vm);
    let script = "set -e; modprobe ext4; mke2fs /dev/ram1 4096; mkdir /tmp/disk
        mount -t ext4 /dev/ram1 /tmp/disk
        (cd /tmp/disk; /tmp/probe writes_to_a_lent_file_reach_the_disk)
        umount /tmp/disk";
    vm.sh(script).success();
    expect_nothing_left(&vm);
}

/// Also checks that the control group, which paid for all of the driver's memory, has it back.
fn under_pressure(scenario: &str, size: u32) {
    let vm = Vm::shared();
    let before = status(&vm, ["evictions"]);
    run(&vm, &format!("{scenario} {size}"));
    assert!(status(&vm, ["evictions"]) > before);

    // This brings any page that was forgotten in swap back to the group.
    vm.sh("swapoff /dev/ram0 && swapon /dev/ram0").success();
    eventually(|| {
        let group = vm.sh("cat /tmp/groups/probe/memory.stat").success();
        let bytes = |key: &str| -> u64 {
            let mut lines = group.lines().filter_map(|line| line.split_once(' '));
            lines.find(|it| it.0 == key).unwrap().1.parse().unwrap()
        };
        // Linux keeps a few kernel stacks for its next tasks.
        match bytes("shmem") == 0 && bytes("kernel") < 128 << 10 {
            true => Ok(()),
            false => Err(group),
        }
    });
}

#[test]
fn threads_keep_their_memory_under_pressure() {
    let rounds = if full() { 60 } else { 3 };
    under_pressure("threads_keep_their_memory_under_pressure", rounds);
}

#[test]
fn a_kill_at_any_moment_leaks_no_frame() {
    under_pressure("kill_under_pressure", if full() { 500 } else { 16 });
}
