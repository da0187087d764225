//! Programs that veil-cc built, against root, the kernel, the host, and a lack of memory.

use std::array;
use std::fs::File;

use serde_json::Value;
use veil_abi::layout::PAGE_SIZE;
use veil_tests::{BadHost, Hostile, Project, Vm, full, wait_until};

use crate::{SOURCES, expect_nothing_left, holdings, install, small_vm, status};

fn install_program(vm: &Vm) {
    install(vm, "probe");
    if !vm.project().share().join("program").exists() {
        let source = format!("{SOURCES}/program.c");
        vm.project().share_enclave("program", [source]);
        vm.sh("cp /mnt/share/program /tmp").success();
    }
}

/// As guest/program.c makes it.
fn secret(mut state: u64) -> [u64; 3] {
    array::from_fn(|_| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    })
}

/// Leaves the program running.
fn keep_secret(vm: &Vm, environment: &str, seed: u64) {
    let said = vm.project().share().join(seed.to_string());
    let command = format!("{environment} /tmp/program secret {seed} > /mnt/share/{seed}");
    vm.sh(&format!("sleep 1d | {command} &")).success();
    wait_until("the program had its secret", || {
        said.metadata().is_ok_and(|it| it.len() > 0)
    });
}

#[test]
fn neither_the_kernel_nor_the_host_finds_a_secret_in_memory() {
    let [inside, outside, shared] = [0x5eed_0001, 0x5eed_0002, 0x5eed_0003];
    let host = BadHost::boot(small_vm(&["--cpus", "1"]));
    let kernel = Hostile::load(&host.vm);
    install_program(&host.vm);
    keep_secret(&host.vm, "", inside);
    keep_secret(&host.vm, "VEIL_ENCLAVE=off", outside);
    assert_eq!(holdings(&host.vm)[0], 1);

    let search = |seed| kernel.ask("search", &secret(seed).map(|word| !word))[0];
    assert!(search(outside) >= 3, "in its data, heap and stack");
    assert_eq!(search(inside), 0);

    let page = kernel.ask("pointer", &[kernel.own])[0];
    kernel.ask("call", &[kernel.symbol("set_memory_decrypted"), page, 1]);
    kernel.write(kernel.own, &secret(shared));
    let dump = host.dump(256 << 20);
    // Unoptimised, a search of all the zeros would take long.
    let pages = dump.chunks(PAGE_SIZE as usize);
    let pages = Vec::from_iter(pages.filter(|page| *page != [0; PAGE_SIZE as usize]));
    let is_dumped = |seed| {
        let needle = secret(seed)[0].to_le_bytes();
        pages
            .iter()
            .any(|page| page.windows(8).any(|it| it == needle))
    };
    assert_eq!([shared, inside].map(is_dumped), [true, false]);

    // What an enclave leaves behind is wiped.
    host.vm.sh("kill -9 $(pidof program)").success();
    expect_nothing_left(&host.vm);
    assert_eq!(search(inside), 0);
}

#[test]
fn ptrace_proc_mem_and_core_dumps_show_nothing() {
    let vm = Vm::shared();
    install_program(&vm);
    let pry = |environment| {
        let script = format!("cd /tmp; ulimit -c unlimited; {environment} /tmp/probe pry");
        vm.sh(&script).success()
    };
    let all_ways = "process_vm_readv\nptrace\nmem\nchanged\ncore\n";
    assert_eq!(pry("VEIL_ENCLAVE=off"), all_ways);
    assert_eq!(pry(""), "");
    expect_nothing_left(&vm);
}

#[test]
fn a_hundred_enclaves_run_at_once() {
    let vm = Vm::shared();
    install_program(&vm);
    let status: Value = serde_json::from_str(&vm.sh("/tmp/probe crowd 100").success()).unwrap();
    let enclaves = status["services"]["enc"]["enclaves"].to_string();
    assert_eq!(enclaves.trim_matches('"'), "100");
    expect_nothing_left(&vm);
}

#[test]
fn killing_a_program_at_any_moment_leaks_no_frame() {
    let vm = Vm::shared();
    install_program(&vm);
    let before = status(&vm, ["created"]);
    let kills = if full() { 500 } else { 16 };
    vm.sh(&format!("/tmp/probe kill_programs {kills}"))
        .success();
    assert!(status(&vm, ["created"]) > before);
    expect_nothing_left(&vm);
}

#[test]
fn a_heap_larger_than_free_memory_is_killed_without_swap_and_works_with_it() {
    let (free, heap) = if full() { (64, 160) } else { (12, 24) };
    let project = Project::new();
    let disk = File::create(project.file("swap")).unwrap();
    disk.set_len(256 << 20).unwrap();
    let vm = Vm::boot_in(project, small_vm(&["--disk", "swap"]));
    install_program(&vm);
    vm.sh(&format!("/tmp/probe take_memory {free}")).success();

    let run = |megabytes| vm.sh(&format!("/tmp/program heap {megabytes}"));
    run(free / 4).success();
    assert_eq!(run(heap).status, 128 + 9);
    assert_eq!(vm.console().matches("Killed process").count(), 1);
    assert_eq!(status(&vm, ["evictions"]), [0]);

    vm.sh("mkswap /dev/vda && swapon /dev/vda").success();
    run(heap).success();
    assert!(status(&vm, ["evictions"])[0] > (heap - free) << 7);
    expect_nothing_left(&vm);
}
