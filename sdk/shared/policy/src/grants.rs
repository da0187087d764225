//! The optional calls and commands, which pass only if the policy names them.

use alloc::format;
use alloc::string::String;

use veil_calls::Call;
use veil_calls::table::{self, Form, Forms, Row};

use crate::Policy;
use crate::calls::is_always_denied;

/// Splits `ioctl[BLKGETSIZE64]`, as a report shows it, into the call and the command.
fn parse(grant: &str) -> (&str, Option<&str>) {
    match grant.strip_suffix(']').and_then(|it| it.split_once('[')) {
        Some((call, command)) => (call, Some(command)),
        None => (grant, None),
    }
}

fn covers(grant: &str, row: &Row, form: &Form) -> bool {
    match parse(grant) {
        (call, Some(command)) => call == row.name && command == form.name,
        (call, None) => call == row.name && row.is_optional(),
    }
}

/// Refuses, with the cause, an entry of `grant` that could have no effect.
pub fn check_grant(grant: &str) -> Result<(), String> {
    let (call, command) = parse(grant);
    let row =
        table::named(call).ok_or_else(|| format!("{call:?} is not a call that reaches Linux"))?;
    let forms = || row.all_forms().filter(|form| covers(grant, row, form));
    let optional = row.all_forms().find(|form| form.optional && !form.escapes);
    match (forms().next(), command, optional) {
        _ if is_always_denied(row.number.into()) => {}
        (None, Some(command), _) => return Err(format!("{call} has no command {command:?}")),
        (None, None, Some(example)) => {
            let example = example.name;
            return Err(format!(
                "name one command of {call}, as in \"{call}[{example}]\""
            ));
        }
        (
            None
            | Some(Form {
                optional: false, ..
            }),
            ..,
        ) => {
            return Err(format!("{grant} needs no grant"));
        }
        (_, Some(_), _) if matches!(row.forms, Forms::One(_)) => {
            return Err(format!("{call} has no commands"));
        }
        _ if forms().any(|form| !form.escapes) => return Ok(()),
        _ => {}
    }
    Err(format!(
        "a confined program can never have Linux make {grant}"
    ))
}

impl Policy<'_> {
    /// Whether the policy names `call`, which is optional, and no rule of Veil's forbids it.
    pub fn grants(&self, call: &Call) -> bool {
        let row = table::lookup(call.number);
        row.zip(table::form_of(call))
            .is_some_and(|(row, form)| self.names(row, form))
    }

    /// Whether any use of this call can pass.
    pub fn admits(&self, row: &Row) -> bool {
        !is_always_denied(row.number.into())
            && row
                .all_forms()
                .any(|form| !form.optional || self.names(row, form))
    }

    /// A rule of `allow` on `ioctl` and its kin names none of their optional commands.
    fn names(&self, row: &Row, form: &Form) -> bool {
        let is_allowed = || self.allowed.iter().any(|rule| rule.number == row.number);
        !form.escapes && (self.has_grant(row, form) || row.is_optional() && is_allowed())
    }

    pub(crate) fn has_grant(&self, row: &Row, form: &Form) -> bool {
        self.granted.iter().any(|grant| covers(grant, row, form))
    }
}
