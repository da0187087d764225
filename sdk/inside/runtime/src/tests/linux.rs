//! A stand-in for the process around an enclave. It is honest until a test has it lie.

#![allow(unsafe_code, reason = "makes the runtime's system calls")]

use std::io::Error;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use veil_calls::Call;
use veil_window::*;

use crate::sys::layout::{PAGE, WINDOW};
use crate::sys::outside::Outside;
use crate::sys::{cpu, machine, slot, window};

/// Gets each call, and a way to make it honestly. Returns what the runtime is told.
pub type Lie = fn(&Call, &dyn Fn(&Call) -> i64) -> i64;

pub static LIE: Mutex<Option<Lie>> = Mutex::new(None);
/// All bytes that Linux has been given to write.
pub static SEEN: Mutex<Vec<u8>> = Mutex::new(Vec::new());
pub static PRINTED: Mutex<String> = Mutex::new(String::new());
/// How many bytes of files have been fetched or read.
pub static READ: Mutex<u64> = Mutex::new(0);
/// How many times too fast its clocks run.
pub static SPEED: Mutex<u64> = Mutex::new(1);
pub static TREES: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub struct Linux;

fn make(call: &Call) -> i64 {
    let [a, b, c, d, e, f] = call.args;
    // SAFETY: the runtime points only into the window.
    match unsafe { libc::syscall(call.number as _, a, b, c, d, e, f) } {
        -1 => -i64::from(Error::last_os_error().raw_os_error().unwrap()),
        result => result,
    }
}

pub fn syscall(number: i64, args: &[u64]) -> i64 {
    make(&Call::new(number as u32, args))
}

pub fn bytes(address: u64, size: u64) -> &'static mut [u8] {
    // SAFETY: the callers name memory that is mapped, and that nothing else is using.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, size as usize) }
}

/// Where the stand-in has a place in the arena. The views lie apart, since the arena is larger than
/// the room between the window and the family's area.
fn at(offset: u64) -> u64 {
    if VIEWS.contains(&offset) {
        0x4000_0000_0000 + offset
    } else {
        WINDOW + offset
    }
}

pub fn greet() {
    let trees = TREES.lock().unwrap();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    syscall(
        libc::SYS_mmap,
        &[
            at(VIEWS.start),
            trees.len() as u64 + PAGE,
            3,
            flags as u64,
            u64::MAX,
        ],
    );
    bytes(at(VIEWS.start), trees.len() as u64).copy_from_slice(&trees);
    let greeting = Greeting {
        process: std::process::id().into(),
        ids: [1000; 4],
        umask: 0o022,
        open_descriptors: 7,
        trees_size: trees.len() as u64,
        ..Greeting::default()
    };
    bytes(at(data(0)), size_of::<Greeting>() as u64)
        .copy_from_slice(zerocopy::IntoBytes::as_bytes(&greeting));
}

impl Outside for Linux {
    fn ask(&self, request: Request) -> i64 {
        match request {
            Request::Wait {
                offset,
                expected,
                deadline,
                ..
            } => {
                let deadline = deadline / *SPEED.lock().unwrap();
                let time = [deadline / 1_000_000_000, deadline % 1_000_000_000];
                let operation = libc::FUTEX_WAIT_BITSET as u64;
                syscall(
                    libc::SYS_futex,
                    &[
                        at(offset),
                        operation,
                        expected,
                        time.as_ptr() as u64,
                        0,
                        u64::MAX,
                    ],
                )
            }
            Request::Wake { offset, count, .. } => syscall(
                libc::SYS_futex,
                &[at(offset), libc::FUTEX_WAKE as u64, count],
            ),
            Request::Pause {} => syscall(libc::SYS_sched_yield, &[]),
            Request::ReadClocks {} => {
                let read = |clock: i32| {
                    let mut time = [0_u64; 2];
                    syscall(
                        libc::SYS_clock_gettime,
                        &[clock as u64, time.as_mut_ptr() as u64],
                    );
                    (time[0] * 1_000_000_000 + time[1]).saturating_mul(*SPEED.lock().unwrap())
                };
                let times = [
                    libc::CLOCK_MONOTONIC,
                    libc::CLOCK_REALTIME,
                    libc::CLOCK_BOOTTIME,
                ]
                .map(read);
                let words = &window::control_of(slot::current()).words;
                words
                    .iter()
                    .zip([cpu::ticks()].iter().chain(&times))
                    .for_each(|(place, it)| place.store(*it, Relaxed));
                0
            }
            Request::Forked {} => machine::CHILD.load(Relaxed).into(),
            Request::View {
                offset,
                size,
                descriptor,
                position,
            } => {
                let flags = (libc::MAP_PRIVATE | libc::MAP_FIXED) as u64;
                syscall(
                    libc::SYS_mmap,
                    &[at(offset), size, 1, flags, descriptor, position],
                )
                .min(0)
            }
            Request::DropView { offset, size } => syscall(libc::SYS_munmap, &[at(offset), size]),
            Request::Fetch { offset, size } => {
                *READ.lock().unwrap() += size;
                let [to, from] = [[at(data(0)), size], [at(offset), size]];
                let arguments = [
                    std::process::id().into(),
                    to.as_ptr() as u64,
                    1,
                    from.as_ptr() as u64,
                    1,
                ];
                syscall(libc::SYS_process_vm_readv, &arguments).max(0)
            }
            Request::Print { size } => {
                *PRINTED.lock().unwrap() += &String::from_utf8_lossy(bytes(at(data(0)), size));
                0
            }
            _ => 0,
        }
    }

    fn call(&self, call: &Call, _: u64) -> i64 {
        let [_, address, size, ..] = call.args;
        match call.number as i64 {
            libc::SYS_write | libc::SYS_pwrite64 | libc::SYS_sendto => {
                SEEN.lock().unwrap().extend(&*bytes(address, size))
            }
            libc::SYS_pread64 => *READ.lock().unwrap() += size,
            // The runtime would report to the audit log of the machine that runs the tests.
            libc::SYS_socket if call.args[0] == libc::AF_NETLINK as u64 => {
                return -i64::from(libc::EPERM);
            }
            _ => {}
        }
        let lie = *LIE.lock().unwrap();
        lie.map_or_else(|| make(call), |lie| lie(call, &make))
    }
}
