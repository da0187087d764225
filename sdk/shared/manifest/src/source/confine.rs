//! The `[confine]` section.

use std::num::NonZeroU16;

use serde::Deserialize;
use toml::Spanned;
use veil_policy::{CallRule, Endpoint, Policy, Test};

use super::Error;
use super::values::Absolute;
use crate::Profile;

const PATH_MAX: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Confine {
    system: Option<bool>,
    read: Vec<Spanned<String>>,
    write: Vec<Spanned<String>>,
    connect: Vec<Spanned<String>>,
    bind: Vec<Spanned<String>>,
    allow: Option<Spanned<Vec<Spanned<toml::Value>>>>,
    deny: Vec<Spanned<toml::Value>>,
    grant: Vec<Spanned<String>>,
    ipc: bool,
    processes: Option<NonZeroU16>,
    trace: bool,
    execute_only: bool,
    breakpoints: Option<Spanned<Vec<u64>>>,
}

/// The long form of a rule on calls.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tested {
    call: String,
    argument: u8,
    equals: i64,
    mask: Option<i64>,
}

pub fn compile(
    section: &Spanned<Confine>,
    profile: Profile,
    debug: bool,
) -> Result<Vec<u8>, Error> {
    if !matches!(profile, Profile::Confined | Profile::TwoWay) {
        return Err(Error::at(
            section,
            "only the profiles confined and two-way have [confine]",
        ));
    }
    let confine = section.get_ref();
    if let Some(breakpoints) = confine
        .breakpoints
        .as_ref()
        .filter(|_| profile == Profile::TwoWay && !debug)
    {
        let cause = "breakpoints show registers to Linux, so two-way needs `debug = true` for them";
        return Err(Error::at(breakpoints, cause));
    }
    let allowed = match &confine.allow {
        Some(list) if list.get_ref().is_empty() => {
            return Err(Error::at(list, "no program can start with no calls"));
        }
        Some(list) => rules(list.get_ref(), false)?,
        None => Vec::new(),
    };
    for grant in &confine.grant {
        veil_policy::check_grant(grant.get_ref()).map_err(|cause| Error::at(grant, cause))?;
    }
    let (sockets, addresses): (Vec<_>, Vec<_>) = confine
        .connect
        .iter()
        .partition(|it| it.get_ref().starts_with('/'));
    if let Some(path) = confine.bind.iter().find(|it| it.get_ref().starts_with('/')) {
        return Err(Error::at(
            path,
            "a Unix socket can be made wherever `write` allows",
        ));
    }
    let (readable, writable, sockets) = (
        paths(&confine.read)?,
        paths(&confine.write)?,
        paths(sockets)?,
    );
    let policy = Policy {
        system: confine.system,
        readable: readable.iter().map(String::as_str).collect(),
        writable: writable.iter().map(String::as_str).collect(),
        sockets: sockets.iter().map(String::as_str).collect(),
        connect: endpoints(addresses)?,
        bind: endpoints(&confine.bind)?,
        allowed,
        denied: rules(&confine.deny, true)?,
        granted: confine.grant.iter().map(|it| &**it.get_ref()).collect(),
        ipc: confine.ipc,
        processes: confine.processes.map(NonZeroU16::get),
        trace: confine.trace,
        execute_only: confine.execute_only,
        breakpoints: confine
            .breakpoints
            .clone()
            .map_or(Vec::new(), Spanned::into_inner),
    };
    Ok(policy.to_bytes())
}

fn paths<'a>(list: impl IntoIterator<Item = &'a Spanned<String>>) -> Result<Vec<String>, Error> {
    let path = |text: &Spanned<String>| match Absolute::try_from(text.get_ref().clone()) {
        Ok(Absolute(path)) if path.len() < PATH_MAX => Ok(path),
        Ok(_) => Err(Error::at(text, "this path is too long")),
        Err(cause) => Err(Error::at(text, cause)),
    };
    list.into_iter().map(path).collect()
}

fn endpoints<'a>(
    list: impl IntoIterator<Item = &'a Spanned<String>>,
) -> Result<Vec<Endpoint>, Error> {
    let endpoint = |text: &Spanned<String>| {
        text.get_ref()
            .parse()
            .map_err(|cause| Error::at(text, cause))
    };
    list.into_iter().map(endpoint).collect()
}

fn rules(list: &[Spanned<toml::Value>], deny: bool) -> Result<Vec<CallRule>, Error> {
    let rule = |written: &toml::Value| match written.as_str() {
        Some(name) => CallRule::new(name, None, deny),
        None => {
            let rule: Tested = written
                .clone()
                .try_into()
                .map_err(|error| error.message().to_owned())?;
            let test = Test {
                argument: rule.argument,
                mask: rule.mask.unwrap_or(-1) as u64,
                value: rule.equals as u64,
            };
            CallRule::new(&rule.call, Some(test), deny)
        }
    };
    let located = |it: &Spanned<_>| rule(it.get_ref()).map_err(|cause| Error::at(it, cause));
    list.iter().map(located).collect()
}
