//! Values that are checked as they are read, so that an error has its line.

use serde::Deserialize;
use toml::Spanned;
use veil_abi::enc::inside::Name;

use super::Error;
use crate::{Hash, Profile, path};

/// The `version` of a TOML file, which must be 1.
#[derive(Debug, PartialEq, Deserialize)]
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

impl Absolute {
    /// Reads a table's key.
    pub(super) fn of_key(key: &Spanned<String>) -> Result<Self, Error> {
        Self::try_from(key.get_ref().clone()).map_err(|cause| Error::at(key, cause))
    }
}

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
    /// The name of a secret or a state.
    ShortName(String),
    |text| {
        match (1..=size_of::<Name>()).contains(&text.len()) && !text.contains('\0') {
            true => Ok(text),
            false => Err(format!("a name has 1 to {} bytes", size_of::<Name>())),
        }
    }
);

/// Reads a number of bytes, with an optional binary unit: `4096`, `512M`, `6 GiB`. Every size that
/// a user gives to Veil has this form.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.replace(' ', "");
    let unit = text.trim_start_matches(|c: char| c == '+' || c.is_ascii_digit());
    let number = text[..text.len() - unit.len()].parse::<u64>().ok();
    let shift = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        "T" | "TB" | "TIB" => Some(40),
        _ => None,
    };
    let (number, shift) = number
        .zip(shift)
        .ok_or("expected a whole number and a unit (K, M, G or T), such as 1536M")?;
    number
        .checked_mul(1 << shift)
        .ok_or("the size is too large")
}

/// A number of bytes, or a string such as "64M".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

impl TryFrom<toml::Value> for Size {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let size = match value {
            toml::Value::Integer(bytes) => bytes.try_into().ok(),
            toml::Value::String(text) => parse_size(&text).ok(),
            _ => None,
        };
        let size = size.filter(|size| (1..1 << 47).contains(size));
        size.map(Self).ok_or("expected a size, such as \"64M\"")
    }
}
