//! Starts a program, and clears the way for the next.

#![allow(unsafe_code, reason = "runs first")]

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::__NR_close;
use veil_abi::enc::inside::{USER_CODE_SELECTOR, USER_DATA_SELECTOR};
use veil_window::{DATA_SIZE, Failure, Greeting};
use zerocopy::{FromZeros, IntoBytes};

use crate::descriptors::{forward, table};
use crate::memory::regions::{Backing, Kind, STACK};
use crate::memory::space::{self, Wish};
use crate::memory::{arena, resize, user};
use crate::process::futex::{queue, robust};
use crate::process::signal::{self, actions, masks};
use crate::process::{credentials, debug, thread, timers, vfork};
use crate::sys::errno::{E2BIG, Result, require};
use crate::sys::frame::Frame;
use crate::sys::gate::READ_WRITE;
use crate::sys::layout::PAGE;
use crate::sys::sync::Mutex;
use crate::sys::window::{self, Data};
use crate::sys::word::Word;
use crate::sys::{boot, cpu, end, family, heap};

/// The first stack follows Linux's limit within these bounds. The arguments do not count.
const SMALLEST_STACK: u64 = 8 << 20;
const LARGEST_STACK: u64 = 4 << 30;
const GUARD_SIZE: u64 = 1 << 20;
const FIRST_FLAGS: u64 = 0x202;
const HEADER_SIZE: u64 = 56;
const HWCAP2_FSGSBASE: u64 = 2;

static HAS_STARTED: AtomicBool = AtomicBool::new(false);
/// The value of `AT_SECURE`.
static IS_SECURE: AtomicBool = AtomicBool::new(false);
static STACK_SIZE: Word = Word::new(0);
static RUNNING: Mutex<Option<Running>> = Mutex::new(None);

/// What /proc/self tells of the program.
#[derive(Clone, Default)]
pub struct Running {
    /// Of its ELF file. It is empty for a program from `veil-cc`, which is the process's own file.
    pub path: Vec<u8>,
    /// Where these lie in its memory.
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub auxiliary: Vec<u64>,
}

/// Each string is without its NUL.
pub struct Inputs {
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

/// A program that is in memory.
pub struct Loaded<'a> {
    /// Its interpreter's, if it has one.
    pub entry: u64,
    pub program_entry: u64,
    pub headers: u64,
    pub header_count: u64,
    pub interpreter_base: u64,
    /// For `AT_EXECFN`.
    pub name: &'a [u8],
    /// For [`Running::path`].
    pub path: &'a [u8],
    /// For `AT_SYSINFO`, unless it is 0.
    pub direct_call: u64,
}

pub fn running() -> Running {
    RUNNING.lock().clone().unwrap_or_default()
}

pub fn has_started() -> bool {
    HAS_STARTED.load(Relaxed)
}

/// The first thing that the enclave does. Returns what Linux offers the program.
pub fn begin(frame: &mut Frame) -> Inputs {
    assert!(!HAS_STARTED.swap(true, Relaxed));
    // SAFETY: this runs once, before all else.
    unsafe {
        window::open(boot::max_threads());
        heap::start();
        // It must not be read for the first time under the family's lock.
        boot::manifest();
        family::start().expect("memory for the family");
    }
    let mut greeting = Greeting::new_zeroed();
    Data::whole().get(0, greeting.as_mut_bytes());
    let inputs = read_inputs(&greeting).unwrap_or_else(|| end::fail(Failure::BadGreeting));
    thread::adopt_first(greeting.process, greeting.thread);
    thread::current().reset(frame);
    credentials::set(greeting.ids, greeting.umask);
    STACK_SIZE.set(greeting.stack_limit.clamp(SMALLEST_STACK, LARGEST_STACK) & !(PAGE - 1));
    // A loader drops variables in that mode, and Linux must not take any from a pinned program.
    IS_SECURE.store(greeting.secure != 0 && !boot::pins(), Relaxed);
    debug::set_tracing(greeting.trace != 0);
    if !boot::pins() {
        (0..u64::BITS)
            .filter(|it| greeting.open_descriptors >> it & 1 != 0)
            .for_each(table::adopt);
    }
    masks::inherit(greeting.blocked_signals);
    actions::inherit(greeting.ignored_signals);
    arena::start(greeting.trees_size);
    space::with(space::Space::clear);
    inputs
}

/// Starts a program from `veil-cc`, which is in memory already.
pub fn enter_linked(frame: &mut Frame, inputs: &Inputs, direct_call: u64) {
    let boot = boot::page();
    for segment in boot.segments() {
        let (protection, backing) = (segment.protection, Backing::Copy);
        let range = segment.address..segment.address + segment.pages * PAGE;
        space::with(|space| {
            space.record(
                range,
                Kind {
                    protection,
                    backing,
                    marks: 0,
                },
            )
        });
    }
    resize::set_break(boot.program_end);
    let loaded = Loaded {
        entry: boot.entry,
        program_entry: boot.entry,
        headers: boot.headers,
        header_count: boot.header_count,
        interpreter_base: 0,
        name: inputs.arguments.first().map_or(&[], Vec::as_slice),
        path: &[],
        direct_call,
    };
    if enter(frame, &loaded, inputs).is_err() {
        end::fail(Failure::BadGreeting);
    }
}

fn read_inputs(greeting: &Greeting) -> Option<Inputs> {
    let room = DATA_SIZE - size_of::<Greeting>() as u64;
    let size = Some(greeting.strings_size).filter(|size| *size <= room)?;
    let mut bytes = vec![0; size as usize];
    Data::whole().get(size_of::<Greeting>(), &mut bytes);
    let strings = bytes.split_inclusive(|byte| *byte == 0);
    let strings = strings.map(|string| Some(string.strip_suffix(&[0])?.to_vec()));
    let mut arguments: Vec<_> = strings.collect::<Option<_>>()?;
    let count = Some(greeting.argument_count as usize).filter(|it| *it <= arguments.len())?;
    let environment = arguments.split_off(count);
    Some(Inputs {
        arguments,
        environment,
    })
}

/// Maps a stack, fills it as Linux would, and sets `frame` to start the program.
pub fn enter(frame: &mut Frame, loaded: &Loaded, inputs: &Inputs) -> Result<()> {
    let mut strings = vec![0; 16];
    cpu::fill_randomly(&mut strings);
    let mut add = |text: &[u8]| {
        let offset = strings.len() as u64;
        strings.extend(text);
        strings.push(0);
        offset
    };
    let platform = add(b"x86_64");
    let lists = [&inputs.arguments, &inputs.environment];
    let lists = lists.map(|list| list.iter().map(|text| add(text)).collect::<Vec<_>>());
    let path = add(loaded.name);

    let inputs_size = (strings.len() + 8 * (lists[0].len() + lists[1].len())) as u64;
    require(inputs_size <= SMALLEST_STACK, E2BIG)?;
    let size = GUARD_SIZE + STACK_SIZE.get() + inputs_size.next_multiple_of(PAGE) + PAGE;
    let bottom = space::with(|space| {
        let range = space.choose(Wish::anywhere(size))?;
        space.map(range.clone(), 0, Backing::Zeros)?;
        let (protection, backing) = (READ_WRITE, Backing::Zeros);
        space.map_kind(
            range.start + GUARD_SIZE..range.end,
            Kind {
                protection,
                backing,
                marks: STACK,
            },
        )?;
        Ok(range.start)
    })?;
    let strings_at = bottom + size - 8 - strings.len() as u64;

    let mut words = vec![inputs.arguments.len() as u64];
    for list in &lists {
        words.extend(list.iter().map(|offset| strings_at + offset));
        words.push(0);
    }
    let first_auxiliary = words.len();
    if loaded.direct_call != 0 {
        const AT_SYSINFO: u64 = 32;
        words.extend([AT_SYSINFO, loaded.direct_call]);
    }
    let ids = credentials::ids();
    let auxiliary = [
        (AT_PHDR, loaded.headers),
        (AT_PHENT, HEADER_SIZE),
        (AT_PHNUM, loaded.header_count),
        (AT_PAGESZ, PAGE),
        (AT_BASE, loaded.interpreter_base),
        (AT_FLAGS, 0),
        (AT_ENTRY, loaded.program_entry),
        (AT_UID, ids[0]),
        (AT_EUID, ids[1]),
        (AT_GID, ids[2]),
        (AT_EGID, ids[3]),
        (AT_SECURE, IS_SECURE.load(Relaxed).into()),
        (AT_CLKTCK, 100),
        (AT_HWCAP, cpu::cpuid(1, 0)[3].into()),
        (AT_HWCAP2, HWCAP2_FSGSBASE),
        (AT_MINSIGSTKSZ, signal::frame::SMALLEST_STACK),
        (AT_RANDOM, strings_at),
        (AT_PLATFORM, strings_at + platform),
        (AT_EXECFN, strings_at + path),
        (AT_NULL, 0),
    ];
    words.extend(
        auxiliary
            .iter()
            .flat_map(|(kind, value)| [(*kind).into(), *value]),
    );
    let words_at = (strings_at - words.as_bytes().len() as u64) & !15;
    user::write(strings_at, &strings)?;
    user::write(words_at, words.as_bytes())?;

    let bias = loaded.headers.wrapping_sub(headers_address(loaded));
    debug::name_program(loaded.name, bias);
    let start_of = |list: &[u64], otherwise| strings_at + list.first().unwrap_or(&otherwise);
    let environment = start_of(&lists[1], path)..strings_at + path;
    *RUNNING.lock() = Some(Running {
        path: loaded.path.into(),
        arguments: start_of(&lists[0], environment.start - strings_at)..environment.start,
        environment,
        auxiliary: words[first_auxiliary..].into(),
    });
    *frame = Frame::new_zeroed();
    let upcall = &mut frame.upcall;
    (upcall.rip, upcall.rsp, upcall.rflags) = (loaded.entry, words_at, FIRST_FLAGS);
    (upcall.cs, upcall.ss) = (USER_CODE_SELECTOR, USER_DATA_SELECTOR);
    Ok(())
}

/// Where the program was linked to have its headers. It differs from where they are only if it
/// is position-independent.
fn headers_address(loaded: &Loaded) -> u64 {
    const PT_PHDR: u32 = 6;
    let header = |index| user::get::<[u64; 3]>(loaded.headers + index * HEADER_SIZE).ok();
    let mut headers = (0..loaded.header_count).map_while(header);
    let own = headers.find(|[kind, ..]| *kind as u32 == PT_PHDR);
    own.map_or(loaded.headers, |[.., address]| address)
}

/// All that `execve` does before it loads the new program. There is no way back.
pub fn clear_for_exec(frame: &mut Frame) {
    robust::release_all();
    thread::end_others();
    queue::forget_waiters();
    family::with(|family| family.forget_threads(family::member()));
    timers::delete_for_exec();
    for descriptor in table::list(true) {
        let _ = forward::plain(__NR_close, [descriptor.into()]);
    }
    actions::drop_handlers();
    vfork::release_parent();
    space::with(space::Space::clear);
    thread::current().reset(frame);
}
