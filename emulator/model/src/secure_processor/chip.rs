//! The emulated chips. Their keys follow from their names, so anyone can forge their reports.

use p384::ecdsa::SigningKey;
use sha2::{Digest, Sha384, Sha512};

/// Boot loader 4, TEE 0, SNP firmware 24 and microcode 219, as in the certificates.
pub const TCB_VERSION: [u8; 8] = [4, 0, 0, 0, 0, 0, 24, 219];
pub const ABI_MAJOR: u8 = 1;
pub const ABI_MINOR: u8 = 55;
pub const FIRMWARE_BUILD: u8 = 29;

#[derive(Clone, Copy)]
pub struct Chip {
    name: &'static str,
    vcek_certificate: &'static [u8],
}

const CHIPS: [Chip; 2] = [
    Chip {
        name: "a",
        vcek_certificate: include_bytes!("../../../certs/vcek-a.der"),
    },
    Chip {
        name: "b",
        vcek_certificate: include_bytes!("../../../certs/vcek-b.der"),
    },
];

impl Chip {
    pub fn named(name: &str) -> Result<Self, String> {
        let chip = CHIPS.into_iter().find(|chip| chip.name == name);
        chip.ok_or_else(|| format!("there is no chip '{name}': choose 'a' or 'b'"))
    }

    /// The VCEK, ASK and ARK, in DER.
    pub fn certificates(self) -> [&'static [u8]; 3] {
        [
            self.vcek_certificate,
            include_bytes!("../../../certs/ask.der"),
            include_bytes!("../../../certs/ark.der"),
        ]
    }

    pub(super) fn id(self) -> [u8; 64] {
        Sha512::digest(format!("Veil emulator chip {}", self.name)).into()
    }

    pub(super) fn vcek(self) -> SigningKey {
        let scalar = Sha384::digest(format!("Veil emulator VCEK {}", self.name));
        SigningKey::from_slice(&scalar).expect("both chips' scalars are in range")
    }

    pub(super) fn derivation_root(self) -> [u8; 48] {
        Sha384::digest(format!("Veil emulator root key {}", self.name)).into()
    }
}
