//! Stands in for the processor, its frames and an honest driver.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::Relaxed};

use veil_abi::enc::gate::*;
use veil_abi::enc::inside::{OP_MAP, OP_NEW_THREAD, VECTOR_OP};
use veil_abi::enc::service::*;
use veil_enc::Enc;
use veil_gate::{Exit, Processor, VECTOR_PAGE_FAULT, Visit};
use veil_service::{Error, Gate, Reply, Role, Service};
use veil_space::{Enclave, Entry, FrameWords, Leaf, Memory, Registers};
use veil_test_platform::{Firmware, Setup};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PAGE: u64 = 0x1000;
pub const FRAMES: u64 = 2048;
pub const CODE: u64 = 0x40_0000;
/// For upcalls, and for requests to the service.
pub const STACK: u64 = 0x50_0000;
pub const HEAP: u64 = 0x1000_0000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    Linux,
    Enclave,
    Borrowed,
}

pub struct Ram {
    frames: Vec<FrameWords>,
    uses: Vec<AtomicU16>,
    pub holders: Mutex<Vec<Holder>>,
    /// For each flush by the gate, whether it was for all vCPUs.
    pub flushes: Mutex<Vec<bool>>,
    /// How often the gate has looked for an interrupt. Every third look finds one.
    pub looks: AtomicU64,
}

#[derive(Clone, Copy)]
pub struct Cpu(pub &'static Ram);

impl Cpu {
    /// As Linux or the host sees it, whoever holds it.
    pub fn bytes(self, frame: u64) -> Vec<u8> {
        let words = &self.0.frames[(frame / PAGE) as usize];
        words
            .iter()
            .flat_map(|it| it.load(Relaxed).to_le_bytes())
            .collect()
    }

    pub fn fill(self, frame: u64, offset: u64, bytes: &[u8]) {
        let mut all = self.bytes(frame);
        all[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        for (word, bytes) in self.0.frames[(frame / PAGE) as usize]
            .iter()
            .zip(all.as_chunks().0)
        {
            word.store(u64::from_le_bytes(*bytes), Relaxed);
        }
    }

    pub fn holder(self, frame: u64) -> Option<Holder> {
        let holders = self.0.holders.lock().unwrap();
        holders
            .get((frame / PAGE) as usize)
            .copied()
            .filter(|_| frame.is_multiple_of(PAGE))
    }

    fn pass(self, frame: u64, from: Holder, to: Holder) -> Result<(), Error> {
        if self.holder(frame) != Some(from) {
            return Err(Error::DENIED);
        }
        self.0.holders.lock().unwrap()[(frame / PAGE) as usize] = to;
        Ok(())
    }
}

impl Gate for Cpu {
    fn take(&self, frames: &[u64]) -> Result<(), Error> {
        for (taken, &frame) in frames.iter().enumerate() {
            let result = self.pass(frame, Holder::Linux, Holder::Enclave);
            result.inspect_err(|_| self.give_back(&frames[..taken], false))?;
        }
        Ok(())
    }

    fn give_back(&self, frames: &[u64], wipe: bool) {
        for &frame in frames {
            self.pass(frame, Holder::Enclave, Holder::Linux).unwrap();
            assert_eq!(self.use_of(frame).unwrap().load(Relaxed), 0);
            if wipe {
                self.0.frames[(frame / PAGE) as usize]
                    .iter()
                    .for_each(|it| it.store(0, Relaxed));
            }
        }
    }

    fn frame(&self, address: u64) -> &'static FrameWords {
        assert_eq!(self.holder(address), Some(Holder::Enclave));
        &self.0.frames[(address / PAGE) as usize]
    }

    fn borrow(&self, frame: u64) -> Result<(), Error> {
        self.pass(frame, Holder::Borrowed, Holder::Borrowed)
            .or(self.pass(frame, Holder::Linux, Holder::Borrowed))
    }

    fn give_back_borrowed(&self, frames: &[u64]) {
        frames
            .iter()
            .for_each(|&frame| self.pass(frame, Holder::Borrowed, Holder::Linux).unwrap());
    }

    fn accept_slots(&self, _: u64) -> Result<(), Error> {
        Err(Error::DENIED)
    }

    fn map_gate(&self, root: &FrameWords) {
        root[511].store(u64::MAX, Relaxed);
    }

    fn uses(&self) -> &'static [AtomicU16] {
        &self.0.uses
    }

    fn flush(&self) {}
}

impl Memory for Cpu {
    fn frame(self, address: u64) -> &'static FrameWords {
        Gate::frame(&self, address)
    }

    fn uses(self) -> &'static [AtomicU16] {
        &self.0.uses
    }
}

impl Processor for Cpu {
    fn flush(self, everywhere: bool) {
        self.0.flushes.lock().unwrap().push(everywhere);
    }

    fn flush_page(self, _: u64) {
        Processor::flush(self, false);
    }

    fn is_interrupted(self) -> bool {
        self.0.looks.fetch_add(1, Relaxed) % 3 == 2
    }
}

/// An enclave, and one of its threads.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub enclave: u64,
    pub thread: u64,
}

pub struct Machine {
    pub cpu: Cpu,
    pub enc: &'static Enc,
    pub firmware: Firmware,
    pub free: BTreeSet<u64>,
    /// Ciphertext and tag, by enclave and address.
    pub evicted: BTreeMap<(u64, u64), (Vec<u8>, [u8; 16])>,
}

impl Machine {
    pub fn new() -> Self {
        Self::with_chip(1)
    }

    pub fn with_chip(chip: u8) -> Self {
        Self::on(Setup {
            chip,
            ..Setup::default()
        })
    }

    pub fn on(setup: Setup<'_>) -> Self {
        let cpu = Cpu(Box::leak(Box::new(Ram {
            frames: (0..FRAMES)
                .map(|_| [const { AtomicU64::new(0x5555) }; 512])
                .collect(),
            uses: (0..FRAMES).map(|_| AtomicU16::new(0)).collect(),
            holders: Mutex::new(vec![Holder::Linux; FRAMES as usize]),
            flushes: Mutex::default(),
            looks: AtomicU64::new(0),
        })));
        let setup = Setup {
            settings: &[("guest.host_access", "false"), ("kci.enabled", "false")],
            gate: Some(Box::leak(Box::new(cpu))),
            ..setup
        };
        let (enc, firmware) = setup.start();
        firmware.set_caller(Some(0));
        let free = (1..FRAMES).map(|it| it * PAGE).collect();
        Self {
            cpu,
            enc,
            firmware,
            free,
            evicted: BTreeMap::new(),
        }
    }

    pub fn allocate(&mut self, count: usize) -> Vec<u64> {
        (0..count).map(|_| self.free.pop_first().unwrap()).collect()
    }

    pub fn call<T: IntoBytes + Immutable + ?Sized>(
        &self,
        call: u32,
        request: [u64; 4],
        list: &T,
    ) -> Result<(EncReply, Vec<u8>), Error> {
        let mut buffer = vec![0; 0x8000];
        let mut reply = Reply::new(&mut buffer);
        self.enc.call(
            call,
            &[request.as_bytes(), list.as_bytes()].concat(),
            &mut reply,
        )?;
        let (head, list) = EncReply::read_from_prefix(reply.bytes()).unwrap();
        Ok((head, list.to_vec()))
    }

    /// How a call without a list is refused.
    pub fn refusal(&self, call: u32, request: [u64; 4]) -> Option<Error> {
        self.call(call, request, &()).err()
    }

    pub fn owner_call(&self, role: Role, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        let mut buffer = vec![0; 0x8000];
        let mut reply = Reply::new(&mut buffer);
        self.enc.owner_call(role, call, request, &mut reply)?;
        Ok(reply.bytes().to_vec())
    }

    pub fn donate(&mut self, enclave: u64, count: usize) {
        let frames = self.allocate(count);
        self.call(ENC_DONATE, [enclave, 0, 0, 0], &frames[..])
            .unwrap();
    }

    /// Donates to `payer` one frame at a time, so that every step is seen to survive a shortage.
    pub fn insist(
        &mut self,
        payer: u64,
        call: u32,
        request: [u64; 4],
        list: &[u8],
    ) -> Result<EncReply, Error> {
        loop {
            match self.call(call, request, list) {
                Err(Error::FULL) => self.donate(payer, 1),
                Ok((reply, _)) if reply.incomplete != 0 => (),
                result => return result.map(|it| it.0),
            }
        }
    }

    pub fn create(&mut self, flags: u64) -> u64 {
        let frames = self.allocate(2);
        self.call(ENC_CREATE, [0, 0, 0, flags], &frames[..])
            .unwrap();
        frames[0]
    }

    /// An enclave that lacks only its start.
    pub fn build(&mut self, flags: u64, code: &[u8]) -> u64 {
        let enclave = self.create(flags);
        let frame = self.allocate(1)[0];
        self.cpu.fill(frame, 0, &[0; PAGE as usize]);
        self.cpu.fill(frame, 0, code);
        self.insist(enclave, ENC_ADD, [enclave, CODE, 1, 5], frame.as_bytes())
            .unwrap();
        self.insist(enclave, ENC_ADD, [enclave, STACK, 2, 3], &[])
            .unwrap();
        enclave
    }

    pub fn start(&mut self, enclave: u64, signature: &[u8]) -> Result<Task, Error> {
        let reply = self.insist(enclave, ENC_START, [enclave, CODE, 2, STACK], signature)?;
        Ok(Task {
            enclave,
            thread: reply.thread,
        })
    }

    pub fn launch(&mut self, flags: u64, code: &[u8]) -> Task {
        let enclave = self.build(flags, code);
        self.start(enclave, &[]).unwrap()
    }

    /// Enters a thread, lets it trap once, and leaves.
    pub fn trap(
        &self,
        task: Task,
        address: u64,
        prepare: impl FnOnce(&mut Registers),
    ) -> (Option<Exit>, Registers) {
        let visit = match Visit::begin(self.cpu, [task.enclave, task.thread, 0, 0]) {
            Ok(visit) => visit,
            Err(exit) => return (Some(exit), zerocopy::FromZeros::new_zeroed()),
        };
        visit.thread.clear_upcall();
        let mut registers = visit.thread.registers();
        prepare(&mut registers);
        let exit = visit.handle(&mut registers, address).err();
        visit.thread.set_registers(registers);
        let shown = visit.end(exit.unwrap_or(Exit(EXIT_INTERRUPTED, [0; 3])));
        (exit.map(|_| shown), registers)
    }

    /// Starts an operation, with no help from the driver.
    pub fn begin_op(&self, task: Task, op: u64, arguments: [u64; 4]) -> (Option<Exit>, Registers) {
        self.trap(task, 0, |it| {
            (it.vector, it.rax, it.rip) = (VECTOR_OP, op, CODE + Registers::OP_LENGTH);
            [it.rdi, it.rsi, it.rdx, it.r10] = arguments;
        })
    }

    pub fn enter(&self, task: Task) -> Visit<Cpu> {
        let visit = Visit::begin(self.cpu, [task.enclave, task.thread, 0, 0]);
        visit.ok().unwrap()
    }

    pub fn new_thread(&mut self, task: Task) -> Task {
        let stack = [STACK, STACK + PAGE, 0, 0];
        let thread = self.op(task, OP_NEW_THREAD, stack).unwrap();
        Task { thread, ..task }
    }

    /// Lends new frames for writing, and gives how many were taken.
    pub fn lend(&mut self, task: Task, address: u64, pages: usize) -> u64 {
        let (frames, request) = (self.allocate(pages), [task.enclave, address, 0, 1]);
        let lent = self.insist(task.enclave, ENC_LEND, request, frames.as_bytes());
        lent.unwrap().pages
    }

    /// Does what the driver does in the kernel. Gives back any other exit.
    fn attend(&mut self, task: Task, exit: Exit) -> Result<(), Exit> {
        match exit {
            Exit(EXIT_NEEDS_FRAMES, _) => self.donate(task.enclave, 1),
            Exit(EXIT_NEEDS_PAGE, [address, ..]) => {
                let page = self.evicted.remove(&(task.enclave, address)).unwrap();
                self.restore(task, address, &page).unwrap();
            }
            Exit(EXIT_NEEDS_SERVICE, _) => {
                _ = self
                    .insist(
                        task.enclave,
                        ENC_SERVE,
                        [task.enclave, 0, 0, task.thread],
                        &[],
                    )
                    .unwrap()
            }
            Exit(EXIT_HAS_SPARES, [frames, ..]) => {
                let request = [task.enclave, 0, frames, 0];
                let list = self.call(ENC_SHRINK, request, &()).unwrap().1;
                let frames = list.as_chunks().0.iter();
                self.free.extend(frames.map(|it| u64::from_le_bytes(*it)));
            }
            exit => return Err(exit),
        }
        Ok(())
    }

    pub fn registers(&self, task: Task) -> Registers {
        veil_space::Thread::claimed(self.cpu, task.thread).registers()
    }

    pub fn op(&mut self, task: Task, op: u64, arguments: [u64; 4]) -> Result<u64, Exit> {
        let (mut op, mut arguments) = (op, arguments);
        loop {
            let (exit, after) = self.begin_op(task, op, arguments);
            (op, arguments) = (after.rax, [after.rdi, after.rsi, after.rdx, after.r10]);
            exit.map_or(Ok(()), |exit| self.attend(task, exit))?;
            if self.registers(task).rip != CODE {
                return Ok(self.registers(task).rax);
            }
        }
    }

    pub fn map(&mut self, task: Task, address: u64, pages: u64, how: u64) {
        assert_eq!(self.op(task, OP_MAP, [address, pages, how, 0]), Ok(0));
    }

    /// Sends a request to the service, and gives its reply or its error.
    pub fn ask(
        &mut self,
        task: Task,
        op: u64,
        request: &[u8],
        offset: u64,
    ) -> Result<Vec<u8>, u64> {
        assert!(self.write(task, STACK, request));
        match self.op(task, op, [STACK, offset, 0, 0]).unwrap() {
            size @ ..=PAGE => Ok(self.read(task, STACK, size as usize).unwrap()),
            error => Err(error),
        }
    }

    /// The entry at which the processor's walk ends.
    pub fn find(&self, task: Task, address: u64) -> Leaf {
        let space = Enclave::at(self.cpu, task.enclave).try_lock().unwrap();
        let slot = space.find(address);
        let Entry::Family(_) = slot.get() else {
            return slot;
        };
        let area = space.try_lock_area(space.family().unwrap());
        area.unwrap().find(address)
    }

    /// The frame that an access reaches, or none if the enclave gets a fault.
    pub fn touch(&mut self, task: Task, address: u64, writes: bool) -> Result<Option<u64>, Exit> {
        const PRESENT_TO_USER: u64 = 0b101;
        let needed = PRESENT_TO_USER | u64::from(writes) << 1;
        loop {
            let slot = self.find(task, address);
            if let Entry::Frame { address, .. } = slot.get()
                && slot.cells[0].load(Relaxed) & needed == needed
            {
                slot.cells[0].fetch_or(Entry::ACCESSED, Relaxed);
                return Ok(Some(address));
            }
            match self
                .trap(task, address, |it| {
                    (it.vector, it.error_code) = (VECTOR_PAGE_FAULT, needed & 6)
                })
                .0
            {
                Some(exit) => self.attend(task, exit)?,
                None if veil_space::Thread::claimed(self.cpu, task.thread)
                    .upcall()
                    .is_some() =>
                {
                    return Ok(None);
                }
                None => (),
            }
        }
    }

    /// Within one page.
    pub fn read(&mut self, task: Task, address: u64, size: usize) -> Option<Vec<u8>> {
        let frame = self.touch(task, address, false).unwrap()?;
        Some(self.cpu.bytes(frame)[(address % PAGE) as usize..][..size].to_vec())
    }

    #[must_use]
    pub fn write(&mut self, task: Task, address: u64, bytes: &[u8]) -> bool {
        let frame = self.touch(task, address, true).unwrap();
        frame
            .map(|frame| self.cpu.fill(frame, address % PAGE, bytes))
            .is_some()
    }

    pub fn evict_all(&mut self, task: Task) {
        for _sweep in 0..2 {
            loop {
                let (reply, list) = self.call(ENC_EVICT, [task.enclave, 0, 64, 1], &()).unwrap();
                self.donate(task.enclave, reply.pages as usize);
                for page in list
                    .chunks(size_of::<EncPage>())
                    .map(|it| EncPage::read_from_bytes(it).unwrap())
                {
                    self.evicted.insert(
                        (task.enclave, page.address),
                        (self.cpu.bytes(page.frame), page.tag),
                    );
                    self.free.insert(page.frame);
                }
                if reply.incomplete == 0 {
                    break;
                }
            }
        }
    }

    pub fn restore(
        &mut self,
        task: Task,
        address: u64,
        (text, tag): &(Vec<u8>, [u8; 16]),
    ) -> Result<(), Error> {
        let frame = self.allocate(1)[0];
        self.cpu.fill(frame, 0, text);
        let result = self.call(
            ENC_RESTORE,
            [task.enclave, 0, 0, 0],
            &EncPage {
                address,
                frame,
                tag: *tag,
            },
        );
        result
            .map(drop)
            .inspect_err(|_| _ = self.free.insert(frame))
    }

    pub fn ask_to_fork(&mut self, task: Task) {
        assert_eq!(
            self.op(task, veil_abi::enc::inside::OP_FORK, [0; 4])
                .unwrap_err()
                .0,
            EXIT_NEEDS_FORK
        );
    }

    pub fn fork(&mut self, task: Task) -> Task {
        self.ask_to_fork(task);
        let enclave = self.create(0);
        let reply = self
            .insist(
                enclave,
                ENC_FORK,
                [task.enclave, enclave, 0, task.thread],
                &[],
            )
            .unwrap();
        let pages = self
            .evicted
            .clone()
            .into_iter()
            .filter(|it| it.0.0 == task.enclave);
        self.evicted
            .extend(pages.map(|((_, address), page)| ((enclave, address), page)));
        Task {
            enclave,
            thread: reply.thread,
        }
    }

    /// Gives the frames of each step, which must be wiped.
    pub fn destroy(&mut self, enclave: u64) -> Vec<Vec<u64>> {
        self.destroy_asking(enclave, |_| false)
    }

    /// `in_order` says what each step asks for, by its number.
    pub fn destroy_asking(&mut self, enclave: u64, in_order: fn(usize) -> bool) -> Vec<Vec<u64>> {
        let mut steps = Vec::new();
        loop {
            let argument = in_order(steps.len()).into();
            let (reply, list) = self
                .call(ENC_DESTROY, [enclave, 0, 0, argument], &())
                .unwrap();
            let frames =
                Vec::from_iter(list.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)));
            assert!(
                frames
                    .iter()
                    .all(|&it| self.cpu.bytes(it) == [0; PAGE as usize])
            );
            self.free.extend(&frames);
            steps.push(frames);
            if reply.incomplete == 0 {
                return steps;
            }
        }
    }

    pub fn assert_all_is_back(&self) {
        assert!(
            self.cpu
                .0
                .holders
                .lock()
                .unwrap()
                .iter()
                .all(|&it| it == Holder::Linux)
        );
        assert!(self.cpu.0.uses.iter().all(|it| it.load(Relaxed) == 0));
    }
}
