//! What a bad host can do to an enclave: end it or the VM, and nothing else.

use std::thread;

use veil_abi::enc::END_MEMORY_TAMPERED;
use veil_abi::enc::gate::EXIT_INTERRUPTED;
use veil_abi::layout::PAGE_SIZE;
use veil_tests::{BadHost, wait_until};

use crate::by_hand::{Enclave, Kernel};
use crate::numbers::*;
use crate::small_vm;

const VECTOR_PAGE_FAULT: u8 = 14;
const VECTOR_HV: u8 = 28;
const LINUX_TIMER_VECTOR: u8 = 0xec;

fn boot() -> BadHost {
    BadHost::boot(small_vm(&["--cpus", "1"]))
}

#[test]
fn a_replaced_page_ends_its_enclave_and_replaced_registers_stop_the_vm() {
    let host = boot();
    let kernel = Kernel::seize(&host.vm);
    let swap = |frame: u64| host.meddle(&format!("swap {frame:#x}"));
    let (mut first, mut second) = (Enclave::new(&kernel), Enclave::new(&kernel));

    // Pages that are back before they are used do no harm.
    for frame in [first.code, first.code, first.thread, first.thread] {
        swap(frame);
    }
    assert_eq!(first.run(0), Ok(0));

    swap(first.code);
    assert_eq!(first.run(0), Err(END_MEMORY_TAMPERED));
    assert_eq!(second.run(0), Ok(0));

    swap(second.thread);
    let outcome = kernel.die_entering(second.handle, second.thread);
    outcome.ends_with(123, "VMPL2 stopped the VM");
}

/// The hostile kernel masks its interrupts, so that the host's are the only ones.
#[test]
fn the_host_cannot_deliver_linuxs_interrupts_inside() {
    let host = boot();
    let kernel = Kernel::seize(&host.vm);
    let mut enclave = Enclave::new(&kernel);
    let flag = PAGE_SIZE / 2;
    kernel.module.write(enclave.window + flag, &[1]);
    assert_eq!(enclave.order(&[ORDER_AWAIT, WINDOW + flag, 7]), Ok(7));
    kernel.module.write(enclave.window + flag, &[0]);

    let is_inside = || {
        let switches = &host.vm.stats().json["switches_from_to"];
        switches[3][2].as_u64() > switches[2][3].as_u64()
    };
    let (handle, thread) = (enclave.handle, enclave.thread);
    thread::scope(|scope| {
        let enter = || scope.spawn(|| kernel.enter_once(handle, thread, WINDOW)[0]);
        let mut stay = enter();
        wait_until("the thread stayed inside", || {
            // An interrupt that came before the mask ends a stay at once.
            if stay.is_finished() {
                stay = enter();
            }
            is_inside() && is_inside() && !stay.is_finished()
        });

        for vector in [LINUX_TIMER_VECTOR, VECTOR_PAGE_FAULT] {
            host.meddle(&format!("inject 0 {vector}"));
            assert!(is_inside() && !stay.is_finished(), "{vector} arrived");
        }
        host.meddle(&format!("inject 0 {VECTOR_HV}"));
        assert_eq!(stay.join().unwrap(), EXIT_INTERRUPTED);
    });

    // Nor does a gate that nobody asked for do anything.
    host.meddle("run 0 2");
    kernel.module.write(enclave.window + flag, &[1]);
    assert_eq!(enclave.run(0), Ok(7));
}
