//! Why a module is not loaded.

use alloc::string::String;
use core::fmt::{self, Display, Write};

const MAX_DETAIL: usize = 220;

const ENOENT: i32 = 2;
const ENOEXEC: i32 = 8;
const ENOMEM: i32 = 12;
const EINVAL: i32 = 22;
const EFBIG: i32 = 27;
const EBADMSG: i32 = 74;
const EKEYREJECTED: i32 = 129;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Unsigned,
    /// The signature cannot be parsed.
    MalformedSignature,
    UnsupportedSignature,
    UnknownKey,
    /// The signature does not match the contents.
    BadSignature,
    Denied,
    WrongKernel,
    Malformed,
    /// The module needs a kind of code patching that the service does not do.
    Unsupported,
    UnknownSymbol,
    /// Linux proposed addresses or frames that cannot be accepted.
    BadPlacement,
    TooLarge,
    NoRoom,
}

impl Cause {
    /// The verdict, as the log has it.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Unsigned => "unsigned",
            Self::MalformedSignature => "malformed-signature",
            Self::UnsupportedSignature => "unsupported-signature",
            Self::UnknownKey => "unknown-key",
            Self::BadSignature => "bad-signature",
            Self::Denied => "denied",
            Self::WrongKernel => "wrong-kernel",
            Self::Malformed => "malformed",
            Self::Unsupported => "unsupported",
            Self::UnknownSymbol => "unknown-symbol",
            Self::BadPlacement => "bad-placement",
            Self::TooLarge => "too-large",
            Self::NoRoom => "no-room",
        }
    }

    /// What Linux gives for the same fault when it enforces signatures.
    pub fn errno(self) -> i32 {
        match self {
            Self::Unsigned
            | Self::UnsupportedSignature
            | Self::UnknownKey
            | Self::BadSignature
            | Self::Denied => EKEYREJECTED,
            Self::MalformedSignature => EBADMSG,
            Self::WrongKernel | Self::Malformed | Self::Unsupported => ENOEXEC,
            Self::UnknownSymbol => ENOENT,
            Self::BadPlacement => EINVAL,
            Self::TooLarge => EFBIG,
            Self::NoRoom => ENOMEM,
        }
    }
}

/// Displays as one line of printable ASCII without quotes, shorter than 256 bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub cause: Cause,
    detail: Detail,
}

impl Refusal {
    pub fn new(cause: Cause, detail: impl Display) -> Self {
        let mut line = Detail(String::with_capacity(MAX_DETAIL));
        // It fails only to cut a long text short.
        let _ = write!(line, "{detail}");
        Self {
            cause,
            detail: line,
        }
    }

    pub fn errno(&self) -> i32 {
        self.cause.errno()
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.cause.keyword().replace('-', " ");
        write!(f, "{words}: {}", self.detail.0)
    }
}

impl core::error::Error for Refusal {}

/// Text that may come from the file, made safe for a terminal and for a field of the log.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Detail(String);

impl Write for Detail {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            if self.0.len() == MAX_DETAIL {
                return Err(fmt::Error);
            }
            let is_safe = matches!(character, ' '..='~') && !matches!(character, '"' | '\'');
            self.0.push(if is_safe { character } else { '?' });
        }
        Ok(())
    }
}

/// Makes a [`Refusal`] from the name of a [`Cause`] and a format.
macro_rules! refusal {
    ($cause:ident, $($detail:tt)+) => {
        $crate::Refusal::new($crate::Cause::$cause, format_args!($($detail)+))
    };
}

/// Returns a refusal unless the condition holds.
macro_rules! require {
    ($condition:expr, $($refusal:tt)+) => {
        if !$condition {
            return Err($crate::refusal::refusal!($($refusal)+));
        }
    };
}

pub(crate) use {refusal, require};

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    #[test]
    fn text_from_a_file_stays_one_short_line() {
        let refusal = Refusal::new(Cause::UnknownSymbol, "a\n\"b\x1b\u{9b}".repeat(500));
        let line = refusal.to_string();
        assert!(line.starts_with("unknown symbol: a??b??a"), "{line}");
        assert!(line.len() < 256);
    }
}
