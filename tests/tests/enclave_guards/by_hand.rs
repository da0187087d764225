//! A fallen kernel that does without the driver, and calls the service and the gate as it likes.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use veil_abi::call::{SERVICE_ENC, STATUS_OK};
use veil_abi::enc::gate::*;
use veil_abi::enc::inside::VECTOR_START;
use veil_abi::enc::service::*;
use veil_abi::enc::{PROT_EXECUTE, PROT_READ, PROT_WRITE};
use veil_abi::layout::PAGE_SIZE;
use veil_tests::{Hostile, Outcome, Vm};

use crate::install;
use crate::numbers::*;

const POOL: usize = 20;

/// The ranges of zeros that the bare enclave has after its code.
pub const ZEROS: [(u64, u64); 2] = [(DATA, 1), (STACKS, 2)];
pub const CODE_PROTECTION: u64 = PROT_READ | PROT_EXECUTE;
pub const DATA_PROTECTION: u64 = PROT_READ | PROT_WRITE;
pub const UPCALL_STACK: u64 = STACKS + PAGE_SIZE;

const SYMBOLS: [&str; 5] = [
    "veil_call_begin",
    "veil_call_end",
    "gate_slots",
    "_text",
    "memcpy",
];

pub struct Kernel<'a> {
    pub module: Hostile<'a>,
    functions: [u64; 2],
    slots: u64,
    pub text: u64,
    pub memcpy: u64,
}

impl<'a> Kernel<'a> {
    pub fn seize(vm: &'a Vm) -> Self {
        // The kernel takes seconds to list its symbols, so this is done once for each VM.
        let notes = vm.project().share().join("symbols");
        if !notes.exists() {
            install(vm, "probe");
            install(vm, "inside.bin");
            let own = Hostile::load(vm).own;
            // The driver lends the slots for its first enclave.
            let script = format!(
                "/tmp/probe a_loan_follows_the_processs_mapping && cp /tmp/inside.bin /tmp/input &&
                echo {own:x} own && grep -Fw -m{} -e {} /proc/kallsyms",
                SYMBOLS.len(),
                SYMBOLS.join(" -e ")
            );
            fs::write(&notes, vm.sh(&script).success()).unwrap();
        }
        let notes = fs::read_to_string(notes).unwrap();
        let address = |name: &str| {
            let mut lines = notes.lines().map(|line| Vec::from_iter(line.split(' ')));
            let words = lines.find(|it| it.last() == Some(&name)).expect(name);
            u64::from_str_radix(words[0], 16).unwrap()
        };
        let [begin, end, slots, text, memcpy] = SYMBOLS.map(address);
        Self {
            module: Hostile {
                vm,
                own: address("own"),
            },
            functions: [begin, end],
            slots,
            text,
            memcpy,
        }
    }

    /// A zeroed frame that no test has used.
    pub fn new_frame(&self) -> u64 {
        static USED: AtomicU64 = AtomicU64::new(0);
        let offset = USED.fetch_add(PAGE_SIZE, Relaxed);
        assert!(offset < 4 << 20, "the module has no more frames");
        self.module.own + offset
    }

    /// Gives the words of the reply, or the status of a refusal.
    pub fn call(&self, call: u32, request: [u64; 4], list: &[u64]) -> Result<Vec<u64>, u32> {
        let numbers = [SERVICE_ENC.into(), call.into()];
        let words = [&self.functions[..], &numbers, &request, list].concat();
        let mut answer = self.module.ask_on_any_cpu("reply", &words);
        match answer.remove(0) as u32 {
            STATUS_OK => Ok(answer),
            status => Err(status),
        }
    }

    /// Gives the exit and its details, even that of an interrupt.
    pub fn enter_once(&self, enclave: u64, thread: u64, argument: u64) -> [u64; 4] {
        let words = [self.slots, thread, argument, enclave];
        self.module
            .ask_on_any_cpu("gate", &words)
            .try_into()
            .unwrap()
    }

    pub fn enter(&self, enclave: u64, thread: u64, argument: u64) -> [u64; 4] {
        let mut exits = (0..).map(|_| self.enter_once(enclave, thread, argument));
        exits.find(|it| it[0] != EXIT_INTERRUPTED).unwrap()
    }

    /// For an entry that must stop the VM.
    pub fn die_entering(&self, enclave: u64, thread: u64) -> Outcome {
        self.module
            .die_trying("gate", &[self.slots, thread, 0, enclave])
    }

    pub fn code_frame(&self) -> u64 {
        let frame = self.new_frame();
        self.module
            .ask_on_any_cpu("fetch", &[frame - self.module.own]);
        frame
    }
}

/// The words of an `EncPage`.
pub type Evicted = [u64; 4];

pub struct Enclave<'a> {
    kernel: &'a Kernel<'a>,
    pub handle: u64,
    pub top_table: u64,
    pub code: u64,
    pub thread: u64,
    /// Lent as the first page of the window.
    pub window: u64,
    /// By address. Each is restored when the thread needs it.
    pub evicted: BTreeMap<u64, Evicted>,
}

impl<'a> Enclave<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        Self::with_code(kernel, kernel.code_frame(), CODE_PROTECTION)
    }

    pub fn with_code(kernel: &'a Kernel, code: u64, protection: u64) -> Self {
        let [handle, top_table, window] = [(); 3].map(|()| kernel.new_frame());
        kernel
            .call(ENC_CREATE, [0; 4], &[handle, top_table])
            .unwrap();
        let mut this = Self {
            kernel,
            handle,
            top_table,
            code,
            thread: 0,
            window,
            evicted: BTreeMap::new(),
        };
        let pool = [(); POOL].map(|()| kernel.new_frame());
        this.call(ENC_DONATE, [0; 3], &pool).unwrap();
        this.call(ENC_ADD, [CODE, 1, protection], &[code]).unwrap();
        for (address, pages) in ZEROS {
            this.call(ENC_ADD, [address, pages, DATA_PROTECTION], &[])
                .unwrap();
        }
        this.thread = this.call(ENC_START, [CODE, 1, UPCALL_STACK], &[]).unwrap()[1];
        assert_eq!(this.run(0), Ok(FAULTED + VECTOR_START));
        this
    }

    pub fn call(&self, call: u32, request: [u64; 3], list: &[u64]) -> Result<Vec<u64>, u32> {
        let [address, pages, argument] = request;
        self.kernel
            .call(call, [self.handle, address, pages, argument], list)
    }

    /// Serves the thread honestly. Gives what it yields, or why the enclave has ended.
    pub fn run(&mut self, argument: u64) -> Result<u64, u64> {
        loop {
            let [exit, first, ..] = self.kernel.enter(self.handle, self.thread, argument);
            let served = match exit {
                EXIT_YIELDED => return Ok(first),
                EXIT_ENDED => return Err(first),
                EXIT_NEEDS_LOAN => self.call(ENC_LEND, [first, 1, 1], &[self.window]),
                EXIT_NEEDS_SERVICE => self.call(ENC_SERVE, [0, 0, self.thread], &[]),
                EXIT_NEEDS_PAGE => {
                    let page = self.evicted.remove(&first).unwrap();
                    self.call(ENC_RESTORE, [0; 3], &page)
                }
                _ => panic!("the gate gave the exit {exit}"),
            };
            served.unwrap();
        }
    }

    pub fn order(&mut self, words: &[u64]) -> Result<u64, u64> {
        self.kernel.module.write(self.window, words);
        self.run(WINDOW)
    }

    /// Evicts all that can be, and gives the page at `address` to the caller.
    pub fn evict(&mut self, address: u64) -> Evicted {
        for _pass in 0..3 {
            let reply = self.call(ENC_EVICT, [0, 6, 0], &[]).unwrap();
            let pages = reply[4..].as_chunks().0;
            self.evicted
                .extend(pages.iter().map(|page| (page[0], *page)));
            if let Some(page) = self.evicted.remove(&address) {
                return page;
            }
        }
        panic!("{address:#x} was not evicted");
    }
}

impl Drop for Enclave<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() && !self.kernel.module.vm.process().has_ended() {
            while self.call(ENC_DESTROY, [0; 3], &[]).unwrap()[0] != 0 {}
        }
    }
}
