//! Enclaves as commands show them.

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use veil_abi::call::SERVICE_ENC;
use veil_abi::enc::identity::Identity;
use veil_abi::enc::owner::{OWNER_LIST, Running};
use veil_abi::enc::{FLAG_CONFINED, FLAG_DEBUG, FLAG_UNPINNED, FLAG_VAULT};
use veil_verifier::{Connection, Error, MAX_REPLY};
use zerocopy::FromBytes;

use crate::commands::say;

pub(super) fn flag_names(flags: u64) -> Vec<&'static str> {
    let names = [
        (FLAG_DEBUG, "debug"),
        (FLAG_UNPINNED, "unpinned"),
        (FLAG_VAULT, "vault"),
        (FLAG_CONFINED, "confined"),
    ];
    names
        .into_iter()
        .filter(|it| flags & it.0 != 0)
        .map(|it| it.1)
        .collect()
}

/// An identity, as commands show it.
#[derive(Serialize)]
pub(super) struct Described {
    measurement: String,
    flags: Vec<&'static str>,
    signer: Option<String>,
    product: u32,
    security_version: u32,
    register: String,
}

impl Described {
    pub fn new(identity: &Identity) -> Self {
        Self {
            measurement: hex::encode(identity.measurement),
            flags: flag_names(identity.flags),
            signer: (identity.signer != [0; _]).then(|| hex::encode(identity.signer)),
            product: identity.product,
            security_version: identity.version,
            register: hex::encode(identity.register),
        }
    }

    pub fn facts(&self) -> [(&'static str, String); 4] {
        let signer = self.signer.as_ref().map(|signer| {
            format!(
                "{signer}, product {}, security version {}",
                self.product, self.security_version
            )
        });
        let flags = Some(self.flags.join(", ")).filter(|it| !it.is_empty());
        [
            ("measurement", self.measurement.clone()),
            ("flags", flags.unwrap_or("none".into())),
            ("signer", signer.unwrap_or("none".into())),
            ("register", self.register.clone()),
        ]
    }
}

#[derive(Serialize)]
pub struct Listed {
    number: u64,
    #[serde(flatten)]
    identity: Described,
}

impl std::fmt::Display for Listed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.number, self.identity.measurement)?;
        self.identity
            .flags
            .iter()
            .try_for_each(|flag| write!(f, " {flag}"))
    }
}

/// All of them, the newest first.
pub fn fetch(connection: &mut Connection) -> Result<Vec<Listed>> {
    fetch_pages(|before| connection.call(SERVICE_ENC, OWNER_LIST, &before.to_le_bytes()))
}

fn fetch_pages(mut page: impl FnMut(u64) -> Result<Vec<u8>, Error>) -> Result<Vec<Listed>> {
    let mut all = Vec::<Listed>::new();
    loop {
        let before = all.last().map_or(u64::MAX, |it| it.number);
        let reply = page(before).context("cannot list the enclaves")?;
        for bytes in reply.chunks(size_of::<Running>()) {
            let running = Running::read_from_bytes(bytes)
                .map_err(|_| anyhow!("the list of enclaves is malformed"))?;
            if running.number >= before {
                say("warning: the list of enclaves is cut: this firmware gives only the newest");
                return Ok(all);
            }
            all.push(Listed {
                number: running.number,
                identity: Described::new(&running.identity),
            });
        }
        if reply.len() + size_of::<Running>() <= MAX_REPLY {
            return Ok(all);
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;

    #[test]
    fn a_list_that_outgrows_a_reply_is_fetched_whole() {
        let fit = MAX_REPLY / size_of::<Running>();
        let page = |before: u64| {
            let numbers = (1..before.min(1202)).rev().take(fit);
            let identity = Identity::new_zeroed();
            let all = Vec::from_iter(numbers.map(|number| Running { number, identity }));
            Ok(all.as_bytes().to_vec())
        };
        let numbers = fetch_pages(page).unwrap().into_iter().map(|it| it.number);
        assert!(numbers.eq((1..=1201).rev()));
        assert_eq!(fetch_pages(|_| page(u64::MAX)).unwrap().len(), fit);
    }
}
