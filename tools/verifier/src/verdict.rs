//! What speaks against a VM whose evidence is genuine, and what its owner may accept even so.

use std::fmt;

use crate::{Error, Expectations};

/// A weakness that an option accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiver {
    OutdatedPlatform,
    NoRevocationList,
}

impl Waiver {
    pub fn option(self) -> &'static str {
        match self {
            Self::OutdatedPlatform => "--allow-outdated-platform",
            Self::NoRevocationList => "--no-revocation-check",
        }
    }
}

/// One reason to refuse a VM. It is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    pub cause: String,
    /// If there is none, the cause names the step that cures it.
    pub waiver: Option<Waiver>,
}

impl Objection {
    pub(crate) fn new(cause: impl Into<String>, waiver: impl Into<Option<Waiver>>) -> Self {
        Self {
            cause: cause.into(),
            waiver: waiver.into(),
        }
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        let mut option = self.waiver.iter().map(|it| it.option());
        option.try_for_each(|option| write!(f, "; pass {option} to accept it"))
    }
}

/// The objections to a VM that was accepted.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// Those that the owner's options accept.
    pub waived: Vec<Objection>,
    /// The others. There are none unless [`Expectations::only_for_the_log`] is set.
    pub standing: Vec<Objection>,
}

impl Verdict {
    /// Fails if an objection stands, unless only the log is wanted.
    pub(crate) fn weigh(
        &mut self,
        objections: impl IntoIterator<Item = Objection>,
        expected: &Expectations,
    ) -> Result<(), Error> {
        for objection in objections {
            match objection.waiver {
                Some(waiver) if expected.waivers.contains(&waiver) => self.waived.push(objection),
                _ => self.standing.push(objection),
            }
        }
        match self.standing.is_empty() || expected.only_for_the_log {
            true => Ok(()),
            false => Err(Error::Objections(self.standing.clone())),
        }
    }

    /// The cause of each objection, waived or not.
    pub fn causes(&self) -> impl Iterator<Item = &str> {
        let all = self.standing.iter().chain(&self.waived);
        all.map(|it| it.cause.as_str())
    }
}
