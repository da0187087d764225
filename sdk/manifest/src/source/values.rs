//! Values that are checked as they are read, so that an error has its line.

use serde::Deserialize;
use veil_abi::enc::inside::Name;

use crate::{Hash, Profile, path};

#[derive(Deserialize)]
#[serde(try_from = "i64")]
pub struct Version;

impl TryFrom<i64> for Version {
    type Error = String;

    fn try_from(version: i64) -> Result<Self, String> {
        match version {
            1 => Ok(Self),
            _ => Err(format!("this release reads version 1, not {version}")),
        }
    }
}

/// Declares a value that is read from a string.
macro_rules! from_text {
    ($(#[$about:meta])* $name:ident($inner:ty), |$text:ident| $body:block) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from($text: String) -> Result<Self, String> {
                $body.map(Self)
            }
        }
    };
}

from_text!(
    /// An absolute path, made normal.
    #[derive(PartialOrd, Ord)]
    Absolute(String),
    |text| {
        let Text(text) = text.try_into()?;
        if !text.starts_with('/') {
            Err(format!("{text:?} is not an absolute path"))
        } else if text.split('/').any(|name| name == "..") {
            Err(format!("{text:?} has `..` in it"))
        } else {
            Ok(String::from_utf8_lossy(&path::normalize(b"/", text.as_bytes())).into())
        }
    }
);

from_text!(
    /// What a C string can hold.
    #[derive(PartialOrd, Ord)]
    Text(String),
    |text| {
        match text.contains('\0') {
            true => Err(format!("{text:?} has a NUL in it")),
            false => Ok(text),
        }
    }
);

from_text!(
    #[derive(PartialOrd, Ord)]
    Variable(String),
    |text| {
        match text.is_empty() || text.contains(['\0', '=']) {
            true => Err(format!("{text:?} is not the name of a variable")),
            false => Ok(text),
        }
    }
);

from_text!(Sha256(Hash), |text| {
    let mut hash = Hash::default();
    let decoded = hex::decode_to_slice(text, &mut hash).map(|()| hash);
    decoded.map_err(|_| "expected a SHA-256, as 64 hex digits".to_owned())
});

from_text!(ProfileName(Profile), |text| {
    text.parse().map_err(str::to_owned)
});

from_text!(
    /// Of a secret or a state.
    ShortName(String),
    |text| {
        match (1..=size_of::<Name>()).contains(&text.len()) && !text.contains('\0') {
            true => Ok(text),
            false => Err(format!("a name has 1 to {} bytes", size_of::<Name>())),
        }
    }
);

/// A number of bytes, or a string such as "64M".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

impl TryFrom<toml::Value> for Size {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let with_unit = |text: &str| {
            let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
            let power = "KMGT".find(&unit.to_uppercase())? + 1;
            digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
        };
        let size = match value {
            toml::Value::Integer(bytes) => bytes.try_into().ok(),
            toml::Value::String(text) => with_unit(&text),
            _ => None,
        };
        let size = size.filter(|size| (1..1 << 47).contains(size));
        size.map(Self).ok_or("expected a size, such as \"64M\"")
    }
}
