//! Calls to kci, the log and the dispatcher itself.

use veil_abi::call::*;
use veil_abi::channel;
use veil_abi::kci::*;
use veil_abi::layout::PAGE_SIZE;
use veil_abi::log::{LOG_APPEND, LOG_READ, LOG_REPORT, LOG_TRIM, LOG_TYPE_EVENT, LogEntry};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::cpu::Cpu;

/// Near the end of the module area, where Linux has put nothing.
const FREE_ADDRESS: u64 = 0xffff_ffff_f000_0000;
const MODULE_STRIDE: u64 = 128 * PAGE_SIZE;
const TEXT_SIZE: u64 = 0x200;
/// How many modules the vCPUs share.
const MODULES: u64 = 3;

impl Cpu<'_> {
    pub fn call_kci(&mut self) {
        let index = self.rng.u64(..MODULES);
        let (module, base) = (
            self.world.first_module + index,
            FREE_ADDRESS + index * MODULE_STRIDE,
        );
        let count = self.rng.usize(..4);
        let frames = Vec::from_iter((0..count).map(|_| self.any_frame()));
        match self.rng.u32(..256) {
            0 => self.check_signed_module(),
            1..32 => {
                let (module, size) = (self.pick(&[0, module]), self.bent(2 * PAGE_SIZE));
                self.job(KCI_CHECK, &[module, size], &frames);
            }
            32..128 => self.link(module, base),
            128..160 => _ = self.job(KCI_END_INIT, &[module], &frames),
            160..176 => _ = self.job(KCI_RELEASE, &[module], &frames),
            176..192 => assert!(self.job(KCI_LOCK, &[0; 64], &frames).is_none()),
            192..208 => {
                let call = self.rng.u32(KCI_CHECK..KCI_MODULES + 2);
                let nobodys = self.pick(&[KCI_MAX_MODULES as u64 + 1, 1 << 32 | 1, u64::MAX]);
                self.job(call, &[nobodys, 0], &frames);
            }
            _ => self.patch(base),
        }
    }

    pub fn job(&mut self, call: u32, arguments: &[u64], frames: &[u64]) -> Option<KciProgress> {
        let world = self.world;
        let _named = world.stakes.name(frames);
        let reply = self.service(SERVICE_KCI, call, [arguments, frames].concat().as_bytes());
        let progress = KciProgress::read_from_bytes(reply.ok()?.as_bytes()).ok()?;
        let taken = &frames[..progress.frames_taken as usize];
        assert!(
            world.stakes.are_allowed(taken),
            "call {call} took {taken:#x?}"
        );
        let module = u64::from(progress.module);
        if call == KCI_CHECK && module >= world.first_module + MODULES {
            self.job(KCI_RELEASE, &[module], &[]);
        }
        Some(progress)
    }

    fn check_signed_module(&mut self) {
        let file = &self.world.module;
        let pages = file.chunks(PAGE_SIZE as usize);
        let frames = Vec::from_iter(pages.map(|page| self.frame_with(page)));
        let progress = self.job(KCI_CHECK, &[0, file.len() as u64], &frames);
        if let Some(progress) = progress.filter(|it| it.state == KCI_DONE) {
            let module = u64::from(progress.module);
            self.link(
                module,
                FREE_ADDRESS + (module - self.world.first_module) * MODULE_STRIDE,
            );
        }
    }

    fn link(&mut self, module: u64, base: u64) {
        let mut placement = KciPlacement {
            bases: std::array::from_fn(|part| base + part as u64 * 16 * PAGE_SIZE),
            sizes: [PAGE_SIZE; 7],
            per_cpu: self.bent(self.world.options.per_cpu),
            sites: self.bent(0),
            sections: self.bent(0),
        };
        let part = self.rng.usize(..7);
        placement.bases[part] = self.bent(placement.bases[part]);
        placement.sizes[part] = self.bent(PAGE_SIZE);
        let words = <[u64]>::ref_from_bytes(placement.as_bytes()).unwrap();
        let count = self.rng.usize(..6);
        let frames = self.free_frames(count);
        let progress = self.job(KCI_LINK, &[&[module], words].concat(), &frames);
        if progress.is_some_and(|it| it.state == KCI_DONE) {
            self.find_sites(base);
            (0..8).for_each(|_| self.patch(base));
        }
    }

    fn find_sites(&mut self, base: u64) {
        if self.world.sites.lock().unwrap().is_empty() {
            let found = Vec::from_iter((0..TEXT_SIZE).filter(|offset| {
                let request = [KCI_PATCH_ARM, base + offset, 0];
                self.service(SERVICE_KCI, KCI_PATCH, request.as_bytes())
                    .is_ok()
            }));
            *self.world.sites.lock().unwrap() = found;
        }
    }

    /// Only within the modules that nobody runs, since Linux may lawfully patch itself to death.
    fn patch(&mut self, base: u64) {
        let site = self
            .rng
            .choice(self.world.sites.lock().unwrap().iter().copied());
        let address = base + self.bent(site.unwrap_or(0)) % PAGE_SIZE;
        let elsewhere = base + self.rng.u64(..TEXT_SIZE / 16) * 16;
        let target = self.pick(&[0, 0, elsewhere]);
        for step in [KCI_PATCH_ARM, KCI_PATCH_FILL, KCI_PATCH_FINISH] {
            let request = [self.bent(step), address, self.bent(target)];
            if self
                .service(SERVICE_KCI, KCI_PATCH, request.as_bytes())
                .is_err()
            {
                break;
            }
        }
    }

    pub fn call_log(&mut self) {
        let mut request = [0; 3].map(|it| self.bent(it)).as_bytes().to_vec();
        for _ in 0..self.rng.u32(..3) {
            let size = self.rng.usize(..32);
            let entry = LogEntry {
                size: self.bent(size as u64) as u32,
                kind: self.pick(&[1300, LOG_TYPE_EVENT, u16::MAX]),
                flags: self.bent(1) as u8,
                reserved: self.bent(0) as u8,
            };
            request.extend(entry.as_bytes().iter().chain(&self.noise(size)));
        }
        let call = match self.one_in(4) {
            true => self.pick(&[0, LOG_REPORT, LOG_READ, LOG_TRIM]),
            false => LOG_APPEND,
        };
        let size = if self.one_in(8) {
            self.rng.usize(..request.len())
        } else {
            request.len()
        };
        let reply = self.service(SERVICE_LOG, call, &request[..size]);
        assert!(
            reply.is_err() || call <= LOG_REPORT,
            "Linux made the owner's call {call}"
        );
    }

    /// A frame for the owner's channel, or a block that is wrong in itself.
    pub fn call_host(&mut self) {
        let frame = channel::Header {
            version: self.bent(channel::VERSION.into()) as u8,
            kind: self.rng.u8(..8),
            session: self.rng.u64(..4).into(),
            sequence: self.bent(0).into(),
        };
        let size = self.rng.usize(..256);
        let payload = [frame.as_bytes(), &self.noise(size)].concat();
        let mut header = BlockHeader {
            version: self.bent(PROTOCOL_VERSION.into()) as u16,
            service: self.pick(&[SERVICE_HOST, SERVICE_HOST, SERVICE_FIRST_CUSTOM, u32::MAX]),
            call: self.pick(&[HOST_CHANNEL, HOST_CHANNEL, HOST_STATUS, 2]),
            request_size: self.bent(payload.len() as u64) as u32,
            ..BlockHeader::new_zeroed()
        };
        header.reserved[0] = self.bent(0) as u8;
        _ = self.block(header, &payload);
    }

    /// One of the numbers in the services' status.
    pub fn status(&mut self, key: &str) -> u64 {
        let reply = self.service(SERVICE_HOST, HOST_STATUS, &[]).unwrap();
        let text = String::from_utf8_lossy(reply.as_bytes());
        let value = text
            .lines()
            .find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
        value.expect(key).parse().unwrap()
    }
}
