//! Calls to the enc service and the gate. Every vCPU works on every enclave.

use std::mem::offset_of;
use std::sync::MutexGuard;

use veil_abi::call::{SERVICE_ENC, STATUS_BAD_REQUEST, STATUS_BUSY, STATUS_FULL};
use veil_abi::enc::client::{self, CLIENT_VERSION, KIND_HELLO, KIND_OPEN, KIND_OUTPUT, Terms};
use veil_abi::enc::gate::*;
use veil_abi::enc::service::*;
use veil_abi::enc::{FLAG_VAULT, PROT_ALL, PROT_EXECUTE};
use zerocopy::{FromZeros, IntoBytes};

use crate::cpu::Cpu;
use crate::program::{AREA_PAGES, CODE, OUTSIDE, PRIVATE, STACK};

const REPLY_WORDS: usize = size_of::<EncReply>() / 8;
const MAX_THREADS: usize = 4;

/// What Linux believes of an enclave. Another vCPU may have made it wrong.
#[derive(Default)]
pub struct Known {
    handle: u64,
    threads: Vec<u64>,
    /// The words of each `EncPage`.
    evicted: Vec<[u64; 4]>,
}

impl<'a> Cpu<'a> {
    fn known(&self, place: usize) -> MutexGuard<'a, Known> {
        self.world.enclaves[place].lock().unwrap()
    }

    fn any_place(&mut self) -> usize {
        self.rng.usize(..self.world.enclaves.len())
    }

    pub fn call_enclaves(&mut self) {
        let place = self.any_place();
        let handle = self.known(place).handle;
        if handle == 0 {
            return self.build(place);
        }
        match self.rng.u32(..256) {
            0..176 => self.run_thread(place, handle),
            176..192 => self.evict(place, handle),
            192..200 => {
                let page = self.page_of(OUTSIDE);
                _ = self.enc(ENC_RECALL, [handle, page, 2, 0], &[]);
            }
            200..208 => _ = self.enc(ENC_SHRINK, [handle, 0, 4, 0], &[]),
            208 => self.destroy(place, handle),
            209..211 => self.play_client(handle),
            _ => self.call_out_of_turn(place, handle),
        }
    }

    /// Any number but the handle may be bent. A call that took a forbidden frame fails the run.
    fn enc(&mut self, call: u32, request: [u64; 4], list: &[u64]) -> Result<Vec<u64>, u32> {
        let [handle, address, pages, argument] = request;
        let request = [
            handle,
            self.bent(address),
            self.bent(pages),
            self.bent(argument),
        ];
        let words = [&request, list].concat();
        let mut bytes = words.as_bytes();
        if self.one_in(200) {
            bytes = &bytes[..self.rng.usize(..bytes.len() / 8) * 8 + 1];
        }
        let stakes = &self.world.stakes;
        let _named = stakes.name(list);
        let reply = self.service(SERVICE_ENC, call, bytes)?;
        let taken = match call {
            ENC_CREATE | ENC_DONATE | ENC_ADD => list,
            ENC_LEND => &list[..reply[3] as usize],
            ENC_RESTORE => &list[1..2],
            _ => &[],
        };
        assert!(stakes.are_allowed(taken), "call {call} took {taken:#x?}");
        Ok(reply)
    }

    fn donate(&mut self, handle: u64, count: usize) {
        let frames = self.free_frames(count);
        _ = self.enc(ENC_DONATE, [handle, 0, 0, 0], &frames);
    }

    /// Donates when the service asks for it, a few times.
    fn insist(
        &mut self,
        call: u32,
        request: [u64; 4],
        list: &[u64],
        payer: u64,
    ) -> Option<Vec<u64>> {
        for _ in 0..12 {
            match self.enc(call, request, list) {
                Ok(reply) if reply[0] == 0 => return Some(reply),
                Err(STATUS_FULL) => self.donate(payer, 4),
                Ok(_) | Err(STATUS_BUSY) => (),
                Err(_) => break,
            }
        }
        None
    }

    /// Other vCPUs learn of the enclave at once, so they race with its building.
    fn create(&mut self, place: usize, flags: u64) -> Option<u64> {
        let frames = self.free_frames(2);
        self.enc(ENC_CREATE, [0, 0, 0, flags], &frames).ok()?;
        let new = Known {
            handle: frames[0],
            ..Known::default()
        };
        let old = std::mem::replace(&mut *self.known(place), new).handle;
        if old != 0 {
            self.destroy_wholly(old);
        }
        Some(frames[0])
    }

    fn build(&mut self, place: usize) {
        let is_vault = self.one_in(8);
        let Some(handle) = self.create(place, u64::from(is_vault) * FLAG_VAULT) else {
            return;
        };
        let program = self.new_program(is_vault);
        let code = self.frame_with(&program);
        let steps: [(u32, [u64; 4], &[u64]); 4] = [
            (ENC_ADD, [handle, CODE, 1, PROT_EXECUTE], &[code]),
            (ENC_ADD, [handle, STACK, 1, PROT_ALL], &[]),
            (ENC_ADD, [handle, PRIVATE, AREA_PAGES, PROT_ALL], &[]),
            (ENC_START, [handle, CODE, 1, STACK], &[]),
        ];
        let mut thread = 0;
        for (call, request, list) in steps {
            match self.insist(call, request, list, handle) {
                Some(reply) => thread = reply[1],
                None => return self.destroy(place, handle),
            }
        }
        self.known(place).threads.push(thread);
    }

    fn thread_at(&mut self, place: usize) -> u64 {
        let place = if self.one_in(32) {
            self.any_place()
        } else {
            place
        };
        let known = self.rng.choice(self.known(place).threads.iter().copied());
        known
            .filter(|_| !self.one_in(32))
            .unwrap_or_else(|| self.any_frame())
    }

    fn run_thread(&mut self, place: usize, handle: u64) {
        let thread = self.thread_at(place);
        let request = GateSlot {
            thread,
            signal: self.one_in(16).into(),
            argument: self.bent(0),
            details: [self.bent(handle), 0, 0],
            ..GateSlot::new_zeroed()
        };
        let GateSlot {
            exit,
            details: [first, _, writes],
            ..
        } = self.gate(request);
        let for_thread = [handle, 0, 0, thread];
        match exit {
            EXIT_INTERRUPTED | EXIT_BUSY => (),
            EXIT_ENDED if self.one_in(4) => self.play_client(handle),
            EXIT_ENDED => self.destroy(place, handle),
            _ if self.one_in(12) => _ = self.enc(ENC_DECLINE, for_thread, &[]),
            EXIT_YIELDED => {
                let threads = &mut self.known(place).threads;
                if self.world.stakes.small.contains(&first) && threads.len() < MAX_THREADS {
                    threads.push(first);
                }
            }
            EXIT_NEEDS_FRAMES => self.donate(handle, 2),
            EXIT_NEEDS_PAGE => self.restore(place, handle, first),
            EXIT_NEEDS_LOAN => {
                let frames = [self.any_frame(), self.any_frame()];
                _ = self.enc(ENC_RECALL, [handle, first, 1, 0], &[]);
                self.insist(ENC_LEND, [handle, first, 2, writes], &frames, handle);
            }
            EXIT_NEEDS_SERVICE => _ = self.insist(ENC_SERVE, for_thread, &[], handle),
            EXIT_NEEDS_RECALL => _ = self.enc(ENC_RECALL, [handle, first, 1, 0], &[]),
            EXIT_HAS_SPARES => _ = self.enc(ENC_SHRINK, [handle, 0, first, 0], &[]),
            EXIT_NEEDS_FORK => self.fork(place, handle, thread),
            _ => panic!("the gate gave the exit {exit}"),
        }
    }

    fn fork(&mut self, place: usize, handle: u64, thread: u64) {
        let other = self.any_place();
        if other != place
            && self.one_in(2)
            && let Some(copy) = self.create(other, 0)
        {
            match self.insist(ENC_FORK, [handle, copy, 0, thread], &[], copy) {
                Some(reply) => return self.known(other).threads.push(reply[1]),
                None => self.destroy(other, copy),
            }
        }
        self.insist(ENC_DECLINE, [handle, 0, 0, thread], &[], handle);
    }

    fn evict(&mut self, place: usize, handle: u64) {
        if let Ok(reply) = self.enc(ENC_EVICT, [handle, 0, 2, 0], &[]) {
            for &page in reply[REPLY_WORDS..].as_chunks().0 {
                self.known(place).evicted.push(page);
                // If it waits, another vCPU is likely to reuse the frame.
                if !self.one_in(8) {
                    self.restore(place, handle, page[0]);
                }
            }
        }
    }

    /// Takes the newest ciphertext of that address or, now and then, any.
    fn restore(&mut self, place: usize, handle: u64, address: u64) {
        let evicted = self.known(place).evicted.clone();
        let [_, frame, tag @ ..] = match evicted.iter().rfind(|page| page[0] == address) {
            Some(page) if !self.one_in(64) => *page,
            _ => self
                .rng
                .choice(evicted)
                .unwrap_or([0, self.any_frame(), 0, 0]),
        };
        _ = self.enc(
            ENC_RESTORE,
            [handle, 0, 0, 0],
            &[address, frame, tag[0], tag[1]],
        );
    }

    /// One step, so that other calls meet enclaves that are half taken apart.
    fn destroy(&mut self, place: usize, handle: u64) {
        let heir = self.any_place();
        let (heir, pool) = (self.known(heir).handle, self.rng.u64(..8));
        let is_gone = match self.enc(ENC_DESTROY, [handle, heir, pool, 0], &[]) {
            Ok(reply) => reply[0] == 0,
            Err(status) => status == STATUS_BAD_REQUEST,
        };
        let mut known = self.known(place);
        if is_gone && known.handle == handle {
            *known = Known::default();
            drop(known);
            self.destroy_wholly(handle);
        }
    }

    pub fn destroy_wholly(&mut self, handle: u64) {
        while match self.service(SERVICE_ENC, ENC_DESTROY, [handle, 0, 0, 0].as_bytes()) {
            Ok(reply) => reply[0] != 0,
            Err(status) => status == STATUS_BUSY,
        } {}
    }

    fn tell_vault(&mut self, handle: u64, kind: u8, body: &[u8]) -> Result<Vec<u64>, u32> {
        let header = client::Header {
            version: CLIENT_VERSION,
            kind,
            offset: self.bent(0).into(),
        };
        let message = [[handle, 0, 0, 0].as_bytes(), header.as_bytes(), body].concat();
        self.service(SERVICE_ENC, ENC_CLIENT, &message)
    }

    /// A vault's own key is a point on the curve, so it does for sealing that vault.
    fn play_client(&mut self, handle: u64) {
        if let Ok(offer) = self.tell_vault(handle, KIND_HELLO, &[0; 32]) {
            let key = &offer[REPLY_WORDS..].as_bytes()[offset_of!(Terms, key)..][..97];
            _ = self.tell_vault(handle, KIND_OPEN, key);
        }
        let (kind, size) = (self.rng.u8(..=KIND_OUTPUT + 1), self.rng.usize(..200));
        let body = self.noise(size);
        _ = self.tell_vault(handle, kind, &body);
    }

    fn call_out_of_turn(&mut self, place: usize, handle: u64) {
        let call = self.rng.u32(..=ENC_CLIENT + 1);
        let other = self.any_place();
        let (other, frame) = (self.known(other).handle, self.any_frame());
        let addresses = [other, frame, self.page_of(PRIVATE), self.page_of(OUTSIDE)];
        let request = [
            match call {
                ENC_DESTROY => frame,
                _ => self.pick(&[handle, handle, frame]),
            },
            self.pick(&addresses),
            self.rng.u64(..5),
            if self.one_in(2) {
                self.thread_at(place)
            } else {
                self.rng.u64(..=PROT_ALL)
            },
        ];
        let list = Vec::from_iter((0..self.rng.u32(..5)).map(|_| self.any_frame()));
        if let (Ok(reply), ENC_CREATE) = (self.enc(call, request, &list), call) {
            self.destroy_wholly(reply[1]);
        }
    }
}
