//! A small kernel that calls the service.

use std::collections::BTreeMap;

use veil_abi::call::MAX_PAYLOAD;
use veil_abi::kci::*;
use veil_kci::Kci;
use veil_service::{Error, PAGE_SIZE, Reply, Role, Service};
use veil_test_platform::{Firmware, Setup};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::memory::Memory;
use crate::support;

pub const TEXT: u64 = 0xffff_ffff_8100_0000;
pub const FUNCTION: u64 = TEXT + 0x800;
pub const RETURN_ZERO: u64 = TEXT + 0x810;
pub const RETURN_THUNK: u64 = TEXT + 0x820;
pub const SHORT_LABEL: u64 = TEXT + 0x10;
/// It straddles two frames.
pub const LONG_LABEL: u64 = TEXT + 0xffe;
pub const LABEL_TARGET: u64 = TEXT + 0x80;
pub const CALL: u64 = TEXT + 0x20;
pub const TAIL_CALL: u64 = TEXT + 0x30;
pub const CONDITIONAL_CALL: u64 = TEXT + 0x40;
/// The names that all lead to [`FUNCTION`].
const EXPORTS: [&str; 4] = [
    "kernel_function",
    "kernel_trampoline",
    "kernel_key",
    "__x86_return_thunk",
];
/// The byte that fills the kernel's text at first.
pub const FILLER: u8 = 0x90;

pub struct Linux {
    kci: &'static Kci,
    firmware: Firmware,
    pub memory: &'static Memory,
    pub facts: KciKernel,
    pub text: Vec<u64>,
}

impl Linux {
    pub fn start(settings: &[(&str, &str)]) -> Self {
        let memory: &Memory = Box::leak(Box::default());
        let setup = Setup {
            settings,
            frames: Some(memory),
            ..Setup::default()
        };
        let (kci, firmware) = setup.start();
        let kernel = support::kernel();
        let mut facts = KciKernel {
            text: TEXT,
            module_area_start: kernel.module_area.start,
            module_area_end: kernel.module_area.end,
            per_cpu_start: kernel.per_cpu_area.start,
            per_cpu_end: kernel.per_cpu_area.end,
            module_struct_size: kernel.module_struct_size as u32,
            module_format: KCI_MODULE_FORMAT,
            entry_sizes: kernel.format.entry_sizes,
            return_thunk: RETURN_THUNK,
            return_zero: RETURN_ZERO,
            text_pages: 2,
            trampoline_pages: 1,
            read_only_pages: 1,
            catalog_pages: 1,
            ..KciKernel::new_zeroed()
        };
        let (unloaded, sealed) = (
            kernel.format.unloaded_sections,
            kernel.format.sealed_sections,
        );
        facts.unloaded_sections[..unloaded.len()].copy_from_slice(unloaded);
        facts.sealed_sections[..sealed.len()].copy_from_slice(sealed);
        facts.features[..kernel.features.len()].copy_from_slice(kernel.features);
        facts.vermagic[..kernel.vermagic.len()].copy_from_slice(kernel.vermagic);
        Self {
            kci,
            firmware,
            memory,
            facts,
            text: Vec::new(),
        }
    }

    pub fn locked() -> Self {
        let mut linux = Self::start(&[]);
        assert_eq!(linux.lock().state, KCI_DONE);
        linux
    }

    pub fn lock(&mut self) -> KciProgress {
        let mut items = vec![
            (KCI_ITEM_FUNCTION, 0, FUNCTION, 0),
            (KCI_ITEM_FUNCTION, 0, RETURN_ZERO, 0),
            (KCI_ITEM_JUMP_LABEL, 2, SHORT_LABEL, LABEL_TARGET),
            (KCI_ITEM_JUMP_LABEL, 5, LONG_LABEL, LABEL_TARGET),
            (KCI_ITEM_CALL, 0, CALL, 0),
            (KCI_ITEM_TAIL_CALL, 0, TAIL_CALL, 0),
            (KCI_ITEM_TAIL_CALL, 0x85, CONDITIONAL_CALL, 0),
        ];
        let mut names = String::new();
        for name in EXPORTS {
            items.push((
                KCI_ITEM_EXPORT,
                name.len() as u32,
                FUNCTION,
                names.len() as u64,
            ));
            names += name;
        }
        let item = |(kind, detail, address, value)| KciItem {
            kind,
            detail,
            address,
            value,
        };
        let items = Vec::from_iter(items.into_iter().map(item));
        self.facts.items = items.len() as u32;
        self.text = self.allocate(&vec![FILLER; self.facts.text_pages as usize * PAGE_SIZE]);
        let others = [&[FILLER], names.as_bytes(), &[0xff], items.as_bytes()];
        let frames = [
            self.text.clone(),
            others.map(|it| self.allocate(it)).concat(),
        ]
        .concat();
        self.job(KCI_LOCK, 0, self.facts.as_bytes(), &frames)
    }

    pub fn allocate(&self, bytes: &[u8]) -> Vec<u64> {
        self.memory.frames().allocate(bytes)
    }

    pub fn call(&self, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        let changes = self.memory.frames().changes;
        let answer = answer(|reply| self.kci.call(call, request, reply));
        assert_eq!(self.firmware.halt(), None, "Linux has stopped the service");
        let changes = self.memory.frames().changes - changes;
        assert!(
            changes <= 6 * KCI_STEP_PAGES,
            "one call changed {changes} frames"
        );
        answer
    }

    pub fn step(
        &self,
        call: u32,
        module: u32,
        arguments: &[u8],
        frames: &[u64],
    ) -> Result<KciProgress, Error> {
        let frames = &frames[..frames.len().min(KCI_STEP_PAGES)];
        let request = [u64::from(module).as_bytes(), arguments, frames.as_bytes()].concat();
        Ok(KciProgress::read_from_bytes(&self.call(call, &request)?).unwrap())
    }

    pub fn job(
        &self,
        call: u32,
        mut module: u32,
        arguments: &[u8],
        mut frames: &[u64],
    ) -> KciProgress {
        for _ in 0..1000 {
            let progress = self.step(call, module, arguments, frames).unwrap();
            if progress.state != KCI_INCOMPLETE {
                return progress;
            }
            (module, frames) = (progress.module, &frames[progress.frames_taken as usize..]);
        }
        panic!("call {call} does not end")
    }

    pub fn check(&self, file: &[u8]) -> KciProgress {
        let size = file.len() as u64;
        self.job(KCI_CHECK, 0, size.as_bytes(), &self.allocate(file))
    }

    pub fn patch_step(&self, step: u64, patches: &[[u64; 2]]) -> Result<(), Error> {
        self.call(KCI_PATCH, &[step.as_bytes(), patches.as_bytes()].concat())
            .map(drop)
    }

    pub fn patch(&self, address: u64, target: u64) -> Result<(), Error> {
        let mut steps = [KCI_PATCH_ARM, KCI_PATCH_FILL, KCI_PATCH_FINISH].into_iter();
        steps.try_for_each(|step| self.patch_step(step, &[[address, target]]))
    }

    pub fn text(&self) -> Vec<u8> {
        self.memory.frames().contents(&self.text)
    }

    pub fn status(&self, key: &str) -> String {
        let mut status = BTreeMap::new();
        self.kci
            .status(&mut |key, value| drop(status.insert(key.to_owned(), value.to_string())));
        status.remove(key).unwrap()
    }

    pub fn modules_after(&self, number: u32) -> String {
        let list = answer(|reply| {
            self.kci
                .owner_call(Role::Reader, KCI_MODULES, number.as_bytes(), reply)
        });
        String::from_utf8(list.unwrap()).unwrap()
    }

    pub fn set_log_full(&self, full: bool) {
        self.firmware.set_log_room(if full { 0 } else { 2 });
    }

    pub fn last_event(&self) -> String {
        let event = self.firmware.events().pop().unwrap();
        event.strip_prefix("source=kci ").unwrap().into()
    }
}

fn answer(call: impl FnOnce(&mut Reply) -> Result<(), Error>) -> Result<Vec<u8>, Error> {
    let mut buffer = vec![0; MAX_PAYLOAD];
    let mut reply = Reply::new(&mut buffer);
    call(&mut reply).map(|()| reply.bytes().to_vec())
}

#[track_caller]
pub fn assert_refused(progress: KciProgress, errno: u32, words: &str) {
    let message = String::from_utf8_lossy(&progress.message);
    assert_eq!(
        (progress.state, progress.error),
        (KCI_REFUSED, errno),
        "{message}"
    );
    assert!(message.contains(words), "{message}");
}
