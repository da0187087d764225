//! Creates the enclave, and hands it the process.

#![allow(unsafe_code, reason = "drives the device, and writes to the window")]

use core::ffi::CStr;
use core::fmt;
use core::ops::Range;

use linux_raw_sys::errno::*;
use linux_raw_sys::general::*;
use veil_abi::enc::driver::{EncAdd, IOCTL_ENC_ADD, IOCTL_ENC_CREATE, IOCTL_ENC_START};
use veil_abi::enc::identity::Signature;
use veil_image::Image;
use veil_image::layout::Settings;
use veil_window::{DATA_SIZE, Greeting, VIEWS};

use crate::filter::{FILTER, Filter};
use crate::first_stack::FirstStack;
use crate::hidden::DEVICE;
use crate::sys::{self, address, failure};
use crate::{arena, ending, signals, symbols, threads, views, worker};

const DEVICE_PATH: &CStr = c"/dev/veil";

/// Why an enclave could not start. The numbers are values of `errno`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Open(u32),
    Create(u32),
    Arena(u32),
    TooManyArguments,
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match *self {
            Self::Open(ENOENT | ENODEV | ENXIO) => "there is no /dev/veil, so no Veil",
            Self::Open(EACCES | EPERM) => "this user may not open /dev/veil",
            Self::Open(EMFILE | ENFILE) => "too many files are open",
            Self::Open(errno) => return write!(out, "cannot open /dev/veil (error {errno})"),
            Self::Create(ENODEV) => "the enc service is off",
            Self::Create(ENOTTY) => "this kernel has no driver for enclaves",
            Self::Create(ENOMEM) => "there is too little memory",
            Self::Create(EKEYREJECTED) => {
                "its signature does not verify; after an edit or an upgrade, run `veilctl enclave approve` or `sign`"
            }
            Self::Create(errno) => return write!(out, "/dev/veil refused it (error {errno})"),
            Self::Arena(_) => "its window does not fit in the address space; see `ulimit -v`",
            Self::TooManyArguments => "its arguments and environment are too long",
        })
    }
}

impl core::error::Error for Error {}

/// An enclave that has not yet run. A process can have one, and must have a single thread.
pub struct Launch {
    settings: Settings,
    greeting: Greeting,
    has_variables: bool,
}

impl Launch {
    pub fn new(image: &Image, signature: Option<&Signature>) -> Result<Self, Error> {
        let open_descriptors = open_descriptors();
        let flags = (O_RDWR | O_CLOEXEC).into();
        // SAFETY: Linux only reads.
        let device = unsafe { sys::call(__NR_open, &[address(DEVICE_PATH), flags]) };
        DEVICE.set(checked(device).map_err(Error::Open)?);
        let thread = create(image, signature).map_err(Error::Create)?;
        checked(arena::reserve()).map_err(Error::Arena)?;
        let ids = [__NR_getuid, __NR_geteuid, __NR_getgid, __NR_getegid]
            // SAFETY: they take no pointer.
            .map(|number| unsafe { sys::call(number, &[]) } as u64);
        Ok(Self {
            settings: image.settings(),
            greeting: Greeting {
                thread,
                ids,
                secure: (ids[0] != ids[1] || ids[2] != ids[3]).into(),
                open_descriptors,
                ..Greeting::default()
            },
            has_variables: false,
        })
    }

    /// Adds an argument. All must come before the first variable.
    pub fn argument(&mut self, text: &[u8]) -> Result<(), Error> {
        assert!(!self.has_variables);
        ending::describe(text, self.settings.flags);
        self.greeting.argument_count += 1;
        self.append(text)
    }

    /// Adds a variable, given as `NAME=value`.
    pub fn variable(&mut self, text: &[u8]) -> Result<(), Error> {
        self.has_variables = true;
        match text {
            // The caller of a set-user-ID program must not steer it.
            _ if self.greeting.secure != 0 => {}
            b"VEIL_CALLS=sync" => worker::forbid(),
            b"VEIL_TRACE=1" => self.greeting.trace = 1,
            _ => {}
        }
        self.append(text)
    }

    /// Whether a variable has asked for a trace of the program's calls.
    pub fn asks_for_trace(&self) -> bool {
        self.greeting.trace != 0
    }

    fn append(&mut self, text: &[u8]) -> Result<(), Error> {
        let offset = size_of::<Greeting>() as u64 + self.greeting.strings_size;
        if offset + text.len() as u64 >= DATA_SIZE {
            return Err(Error::TooManyArguments);
        }
        let place = (arena::data(0).start + offset) as *mut u8;
        // SAFETY: it fits in the slot's data, which is zero and which nothing else uses yet.
        unsafe { place.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        self.greeting.strings_size += text.len() as u64 + 1;
        Ok(())
    }

    /// Gives the runtime the manifest's hash trees, a file of `size` bytes that it does not trust. The
    /// descriptor can be closed afterwards. Without them, each pinned file is hashed whole.
    pub fn offer_trees(&mut self, descriptor: u32, size: u64) {
        let pages = size.min(VIEWS.end).next_multiple_of(sys::PAGE);
        if views::open(VIEWS.start, pages, descriptor.into(), 0) == 0 {
            self.greeting.trees_size = size;
        }
    }

    /// The enclave's descriptor. It can move once the enclave runs.
    pub fn device(&self) -> u32 {
        DEVICE.get() as u32
    }

    /// All of this process that the runtime maps.
    pub fn arena(&self) -> Range<u64> {
        arena::range()
    }

    /// Puts this file wherever the arena has room for one. Otherwise that is anonymous memory, which
    /// an enclave can have made writable. The descriptor must stay open. Returns 0 or an error.
    pub fn fill_gaps_with(&mut self, empty_file: u32) -> i64 {
        arena::fill_gaps_with(empty_file)
    }

    pub fn filter(&mut self, filter: &'static dyn Filter) {
        FILTER.call_once(|| filter);
    }

    /// Runs the enclave. The process ends with the program's status or signal.
    pub fn run(mut self) -> ! {
        ending::describe(b"veil", self.settings.flags);
        let greeting = &mut self.greeting;
        (greeting.blocked_signals, greeting.ignored_signals) = signals::take_over();
        greeting.process = sys::process_id();
        // SAFETY: it takes no pointer.
        let set_umask = |mask| unsafe { sys::call(__NR_umask, &[mask]) } as u64;
        greeting.umask = set_umask(0);
        set_umask(greeting.umask);
        greeting.stack_limit = sys::limit(RLIMIT_STACK);
        // SAFETY: the slot's data is aligned, and nothing else uses it yet.
        unsafe { (arena::data(0).start as *mut Greeting).write(*greeting) };
        threads::run_first(greeting.thread, self.settings.max_threads)
    }
}

/// Runs `image` with this process's own arguments and environment, and returns only if it cannot.
pub fn run(image: &Image, signature: Option<&Signature>, stack: FirstStack) -> Error {
    let prepare = || {
        let mut launch = Launch::new(image, signature)?;
        // File capabilities also count, and only Linux knows of those.
        launch.greeting.secure |= u64::from(stack.is_secure());
        (stack.arguments()).try_for_each(|it| launch.argument(it.to_bytes()))?;
        (stack.environment()).try_for_each(|it| launch.variable(it.to_bytes()))?;
        Ok(launch)
    };
    if let Some(path) = stack.path() {
        symbols::OWN_PATH.call_once(|| path);
    }
    match prepare() {
        Ok(launch) => launch.run(),
        Err(error) => error,
    }
}

fn checked(result: i64) -> Result<u64, u32> {
    result.try_into().map_err(|_| -result as u32)
}

/// Returns the first thread.
fn create(image: &Image, signature: Option<&Signature>) -> Result<u64, u32> {
    let control = |request: u32, argument| loop {
        // SAFETY: Linux writes only to the structure that each request is given below.
        let result = unsafe { sys::call(__NR_ioctl, &[DEVICE.get(), request.into(), argument]) };
        if result != failure(EINTR) {
            break checked(result).map(drop);
        }
    };
    control(IOCTL_ENC_CREATE, image.settings().flags)?;
    image.for_each_range(|range| {
        let mut add = EncAdd {
            address: range.address,
            pages: range.pages,
            protection: range.protection,
            source: range.contents.map_or(0, |bytes| address(bytes)),
        };
        control(IOCTL_ENC_ADD, address(&raw mut add))
    })?;
    let mut start = image.start();
    start.signature = signature.map_or(0, |signature| address(signature));
    control(IOCTL_ENC_START, address(&raw mut start))?;
    Ok(start.thread)
}

/// Whether this process has the file descriptor.
pub fn is_open(descriptor: u32) -> bool {
    // SAFETY: it takes no pointer.
    unsafe { sys::call(__NR_fcntl, &[descriptor.into(), F_GETFD.into()]) >= 0 }
}

/// Returns a bit for each of the first 64 file descriptors that is open.
fn open_descriptors() -> u64 {
    let mut polled: [[u32; 2]; 64] = core::array::from_fn(|index| [index as u32, 0]);
    // SAFETY: Linux writes only to `polled`.
    if unsafe { sys::call(__NR_poll, &[address(&raw mut polled), 64, 0]) } < 0 {
        // The limit on descriptors is lower than that.
        return (0..64).filter(|it| is_open(*it)).map(|it| 1 << it).sum();
    }
    let is_valid = |[_, events]: &&[u32; 2]| events >> 16 & POLLNVAL == 0;
    polled.iter().filter(is_valid).map(|[at, _]| 1 << at).sum()
}
