//! The layout and the orders of the bare enclave in guest/inside.c, and the header that tells C.

use veil_abi::enc::{self, gate, inside};
use veil_abi::layout;

pub const CODE: u64 = 0x1_0000;
pub const DATA: u64 = 0x2_0000;
/// Each thread has a page to work on, and above it one for upcalls.
pub const STACKS: u64 = 0x10_0000;
pub const MOST_THREADS: u64 = 64;
pub const SCRATCH: u64 = 0x20_0000;
/// Shows the process's memory at the same address. It lies below the program, since Linux may put
/// the heap anywhere in the GiB above.
pub const WINDOW: u64 = 0x30_0000;
pub const WINDOW_PAGES: u64 = 256;
pub const HEAP: u64 = 0x4000_0000;

/// An order that ends in an upcall gives this plus the vector.
pub const FAULTED: u64 = 0xfa17_0000_0000_0000;

/// Takes an `OP_` value and its arguments.
pub const ORDER_OPERATE: u64 = 0;
pub const ORDER_READ: u64 = 1;
pub const ORDER_WRITE: u64 = 2;
/// Takes an address and two arguments.
pub const ORDER_CALL: u64 = 3;
/// Both take an address, a number of pages and a seed, and give how many pages are wrong.
pub const ORDER_FILL: u64 = 4;
pub const ORDER_CHECK: u64 = 5;
/// Spins until the word at an address is set, and gives its second argument.
pub const ORDER_AWAIT: u64 = 6;
/// Takes a seed and a number of random operations, and gives how many were refused.
pub const ORDER_WILD: u64 = 7;
/// Takes a lock's address, an address and a number of pages. For ever: sets the lock, waits for the
/// word after it, fills so many new pages, clears the lock, and pauses.
pub const ORDER_LOCKED: u64 = 8;

macro_rules! defines {
    ($prefix:literal, $module:ident: $($name:ident),+) => {
        [$(define(concat!($prefix, stringify!($name)), $module::$name)),+].concat()
    };
}

fn define(name: &str, value: u64) -> String {
    format!("#define {name} {value:#x}\n")
}

pub fn header() -> String {
    [
        defines!("", self: CODE, DATA, STACKS, MOST_THREADS, SCRATCH, WINDOW, WINDOW_PAGES, HEAP,
            FAULTED, ORDER_OPERATE, ORDER_READ, ORDER_WRITE, ORDER_CALL, ORDER_FILL, ORDER_CHECK,
            ORDER_AWAIT, ORDER_WILD, ORDER_LOCKED),
        defines!("", inside: VECTOR_OP, VECTOR_START, VECTOR_SIGNAL, VECTOR_NO_LOAN, CPUID_PAGE,
            OP_MAP, OP_PROTECT, OP_YIELD, OP_NEW_THREAD, OP_FORK, OP_IDENTITY, OP_VM_EVIDENCE,
            OP_KEY, OP_SECRET, OP_EXTEND, OP_READ_STATE, OP_RECEIVE, OP_MOVE, OP_MOVING, OP_HOLDERS,
            ERROR_BAD_REQUEST),
        defines!("", enc: ADDRESS_END, PROT_ALL, END_BAD_STACK),
        defines!("", gate: DIRECT_MAP),
        defines!("GATE_", gate: ENTRY, IDT, NOTICE),
        define("GATE_CPU_DATA", gate::cpu_data(0)),
        define("MAP_KIND_NONE", inside::MAP_NONE),
        define("MAP_KIND_PRIVATE", inside::MAP_PRIVATE),
        define("MAP_KIND_SHARED", inside::MAP_SHARED),
        define("MAP_KIND_OUTSIDE", inside::MAP_OUTSIDE),
        define("MAP_KIND_FAMILY", inside::MAP_FAMILY),
        define("MAP_KIND_ALIAS", inside::MAP_ALIAS),
        define("MAP_KIND_COPY", inside::MAP_COPY),
        define("FAMILY", inside::FAMILY.start),
        defines!("", layout: PAGE_SIZE),
    ]
    .concat()
}
