//! Makes and signs small modules, for the tests and the fuzzer.

#![allow(dead_code, reason = "each of its users needs a part")]

pub mod elf;

use p384::ecdsa::signature::hazmat::PrehashSigner;
use p384::ecdsa::{Signature, SigningKey};
use sha2::{Digest, Sha256, Sha384, Sha512};
use veil_module::signature::{self, Algorithm, HashKind};
use veil_module::trust::{self, Hash, Key, PublicKey};
use veil_module::{Item, Kernel, Linker, Module, Part, Placement, Refusal, Surroundings, Text};

pub const VERMAGIC: &str = "6.12.0-test SMP mod_unload ";
pub const STRUCT_SIZE: usize = 640;
pub const PRESENT_FEATURE: u16 = 33;
pub const ABSENT_FEATURE: u16 = 34;

/// Where every symbol lies whose name starts with `kernel_` or `__x86_`.
pub const KERNEL_SYMBOL: u64 = 0xffff_ffff_8100_0000;
pub const TEXT: u64 = 0xffff_ffff_c000_0000;
/// How far apart the parts are placed.
pub const STRIDE: u64 = 0x10_0000;
pub const PER_CPU: u64 = 0x3_0040;

/// An empty name, in DER.
const ISSUER: &[u8] = b"\x30\x00";

pub fn kernel() -> Kernel<'static> {
    Kernel {
        vermagic: VERMAGIC.as_bytes(),
        module_struct_size: STRUCT_SIZE,
        format: veil_module::Format::LINUX_6_12,
        features: &[0, 2],
        return_thunk: None,
        module_area: TEXT..0xffff_ffff_ff00_0000,
        per_cpu_area: 0x3_0000..0x3_2000,
    }
}

pub fn placement() -> Placement {
    Placement {
        bases: Part::ALL.map(base),
        per_cpu: PER_CPU,
    }
}

pub fn base(part: Part) -> u64 {
    TEXT + part as u64 * STRIDE
}

/// A P-384 key, numbered from 1 to 127.
pub struct Signer(pub u8);

impl Signer {
    fn secret(&self) -> SigningKey {
        SigningKey::from_slice(&[self.0; 48]).unwrap()
    }

    /// It displays as its entry of the setting `kci.keys`.
    pub fn key(&self) -> Key {
        let point = self.secret().verifying_key().to_sec1_point(false);
        Key {
            fingerprint: Hash([self.0; 32]),
            ids: [trust::id_of_issuer(ISSUER, &[self.0]); 2],
            public: PublicKey::P384(point.as_bytes().to_vec()),
        }
    }

    pub fn sign(&self, content: &[u8], kind: HashKind) -> Vec<u8> {
        let hash = match kind {
            HashKind::Sha256 => Sha256::digest(content).to_vec(),
            HashKind::Sha384 => Sha384::digest(content).to_vec(),
            HashKind::Sha512 => Sha512::digest(content).to_vec(),
        };
        let signature: Signature = self.secret().sign_prehash(&hash).unwrap();
        let (method, signature) = ((Algorithm::Ecdsa, kind), signature.to_der());
        let trailer = signature::trailer(ISSUER, &[self.0], method, signature.as_bytes());
        [content, &trailer.unwrap()].concat()
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Linked {
    pub core: Vec<u8>,
    pub init: Vec<u8>,
    pub exports: Vec<(Vec<u8>, u64)>,
    /// All but the exports.
    pub items: Vec<Item<'static>>,
}

impl Surroundings for Linked {
    fn resolve(&mut self, name: &[u8]) -> Option<u64> {
        (name.starts_with(b"kernel_") || name.starts_with(b"__x86_")).then_some(KERNEL_SYMBOL)
    }

    fn found(&mut self, item: Item<'_>) -> Result<(), Refusal> {
        self.items.push(match item {
            Item::Export { name, address } => {
                self.exports.push((name.to_vec(), address));
                return Ok(());
            }
            Item::Function { address } => Item::Function { address },
            Item::Trampoline { address } => Item::Trampoline { address },
            Item::JumpLabel {
                address,
                target,
                size,
                key,
            } => Item::JumpLabel {
                address,
                target,
                size,
                key,
            },
            Item::StaticCall {
                address,
                key,
                tail,
                condition,
            } => Item::StaticCall {
                address,
                key,
                tail,
                condition,
            },
        });
        Ok(())
    }
}

/// Links over memory that is full of `old`, and checks what holds for every module.
pub fn link(
    content: &[u8],
    kernel: &Kernel<'_>,
    budget: usize,
    old: u8,
) -> Result<Linked, Refusal> {
    let module = Module::parse(content, kernel)?;
    let (counts, mut linked) = (module.counts(), Linked::default());
    module.check_imports(content, |name| linked.resolve(name).is_some())?;
    let mut linker = Linker::new(module, &placement(), kernel)?;
    let texts = [Part::Text, Part::InitText].map(|it| linker.range(it));
    let [mut core, mut init] = texts
        .clone()
        .map(|it| vec![old; (it.end - it.start) as usize]);
    let mut text = Text {
        core: &mut core,
        init: &mut init,
    };
    let mut steps = 1;
    while !linker.step(content, kernel, &mut text, &mut linked, budget)? {
        steps += 1;
    }
    // A step may pass its budget by one page.
    assert!(steps >= (core.len() + init.len()).div_ceil(budget.saturating_add(4096)));

    let mut found = [0; 3];
    for item in &linked.items {
        let (kind, address, size) = match *item {
            Item::Function { address } => (0, address, 1),
            Item::Trampoline { address } => (0, address, 8),
            Item::JumpLabel { address, size, .. } => (1, address, size.into()),
            Item::StaticCall {
                address, condition, ..
            } => (2, address, condition.map_or(5, |_| 6)),
            Item::Export { .. } => unreachable!(),
        };
        found[kind] += 1;
        assert!(
            texts
                .iter()
                .any(|it| it.start <= address && address + size <= it.end)
        );
    }
    assert!(found[0] <= counts.functions && linked.exports.len() == counts.exports);
    assert_eq!(found[1..], [counts.jump_labels, counts.static_calls]);
    let name_bytes: usize = linked.exports.iter().map(|it| it.0.len() + 1).sum();
    assert!(name_bytes <= counts.export_name_bytes);
    Ok(Linked {
        core,
        init,
        ..linked
    })
}
