use core::fmt;

/// Why the VM turned a frame away. A refusal is not authenticated: the relay could make one up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal(pub u8);

impl Refusal {
    pub const MALFORMED: Self = Self(1);
    pub const BAD_VERSION: Self = Self(2);
    pub const NO_SESSION: Self = Self(3);
    pub const UNKNOWN_KEY: Self = Self(4);
    pub const BAD_PROOF: Self = Self(5);
    pub const OUT_OF_ORDER: Self = Self(6);
    pub const ALTERED: Self = Self(7);
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::MALFORMED => "the message is malformed",
            Self::BAD_VERSION => "it does not know this version of the channel",
            Self::NO_SESSION => "the session is over, or its handshake was replayed",
            Self::UNKNOWN_KEY => "the key is neither its owner's key nor a reader's",
            Self::BAD_PROOF => "the handshake does not prove that the sender holds its key",
            Self::OUT_OF_ORDER => "the message was replayed or reordered",
            Self::ALTERED => "the message was cut or altered",
            Self(code) => return write!(f, "reason {code}"),
        })
    }
}
