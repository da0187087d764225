//! Real guests: root disks, dm-verity and OVMF. Most need what only `--full` builds, and are
//! reported as ignored without it.

mod audit;
mod console;
mod debian;
mod disk;
mod features;
mod guide;
mod image;
mod kernel;
mod manual;
mod ovmf;
mod relay;
mod server;
mod service;
mod software;
mod units;
mod verdict;

use std::path::PathBuf;

use libtest_mimic::{Arguments, Trial};
use serde_json::Value;
use veil_tests::{Vm, checkout};

/// The status of `veilctl run` when the VM ends before its command.
const ENDED_FIRST: i32 = 123;

macro_rules! trials {
    ($($module:ident::$test:ident,)*) => {
        [$(Trial::test(concat!(stringify!($module), "::", stringify!($test)), || {
            $module::$test();
            Ok(())
        }),)*]
    };
}

fn main() {
    let quick = trials![
        disk::a_root_disk_boots_under_dm_verity_and_a_changed_block_is_refused,
        features::each_works_with_the_kernel_locked,
        features::the_hardening_is_at_least_that_of_debians_cloud_kernel,
        kernel::a_configuration_that_drops_kci_or_bypasses_the_log_is_refused_by_name,
        kernel::the_headers_package_has_the_tree_where_dkms_looks,
        service::its_command_runs_a_bundle_for_a_plain_user_until_it_is_stopped,
        service::systemd_finds_no_fault_in_the_unit,
        verdict::a_root_disk_without_dm_verity_is_refused_by_every_command_but_the_logs,
    ];
    let long = trials![
        audit::an_intruder_hides_nothing_behind_a_flood,
        audit::a_login_and_a_tar_count_as_in_auditds_log,
        console::systemd_gives_the_host_no_login_without_host_access,
        debian::boots_directly_with_every_service,
        debian::boots_through_ovmf_with_every_service,
        debian::a_changed_block_of_systemd_is_refused,
        guide::it_leads_to_a_server_whose_data_and_log_outlast_every_change,
        server::a_plain_user_makes_one_that_keeps_acls_and_trusts_no_raw_disk,
        software::it_works_as_debian_ships_it,
        image::it_is_reproducible_and_serves_ssh_with_no_secret_on_the_host,
        kernel::a_user_compiles_one_as_the_manual_says_and_it_boots_and_locks,
        units::its_modules_load_beside_veils_and_no_unit_holds_the_boot_up,
        relay::systemd_keeps_it_without_the_guest_tools_and_ends_the_boot_cleanly,
        relay::it_serves_while_systemd_shuts_down,
        ovmf::linux_gets_only_the_loaders_tables_and_every_vcpu_and_all_memory,
        ovmf::only_the_measured_kernel_initrd_and_command_line_boot,
        ovmf::a_boot_file_of_another_name_is_refused,
        ovmf::it_also_starts_a_guest_without_the_monitor,
        ovmf::debians_own_starts_linux_at_vmpl3_and_attest_refuses_it,
    ];
    let long = long.map(|trial| trial.with_ignored_flag(!veil_tests::full()));
    let all = quick.into_iter().chain(long).collect();
    libtest_mimic::run(&Arguments::from_args(), all).exit();
}

fn fixture(name: &str) -> PathBuf {
    let path = checkout().join("target/veil-test/debian").join(name);
    assert!(path.exists(), "run `cargo xtask build debian` first");
    path
}

fn attest(vm: &Vm) -> Value {
    attest_with(vm, &[])
}

fn attest_with(vm: &Vm, options: &[&str]) -> Value {
    let outcome = vm.veilctl([&["attest", "--json"], options].concat());
    serde_json::from_str(&outcome.success()).unwrap()
}
