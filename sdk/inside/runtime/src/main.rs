//! The runtime as the program that an enclave starts with.

#![no_std]
#![no_main]

use core::panic::PanicInfo;

use veil_memory_functions as _;

#[global_allocator]
static HEAP: veil_runtime::Heap = veil_runtime::Heap;

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    veil_runtime::panicked(info)
}
