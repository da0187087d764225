//! What each boot needs from its owner: a name, states, secrets and the root. `veilctl watch` and
//! `veilctl run` each keep a [`Courier`] for a VM.

pub mod calls;
pub mod disks;
mod plan;
mod visit;

use std::time::Duration;

use anyhow::Result;
use veil_log_owner::watch::Kind;
use veil_verifier::{Error, Target};

pub use self::plan::Plan;
use self::visit::Visit;
use crate::records::Tenure;

/// How long a VM may take over one answer.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A try that the guest's network was not ready for is soon given up.
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);

/// What one round has come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    /// The VM did not answer.
    Away,
    /// What answered is not a VM that gets deliveries.
    Refused,
    /// The VM has all that it can get now, and its states are saved.
    Attended,
    /// The same, and Linux has ended.
    Ended,
}

pub struct Courier {
    plan: Plan,
    visit: Option<Visit>,
    /// Kept while a connection is down, so that no other process gives the name to another boot.
    tenure: Option<Tenure>,
    timeout: Duration,
}

impl Courier {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            visit: None,
            tenure: None,
            timeout: FIRST_TIMEOUT,
        }
    }

    /// Whether a boot that has not ended has its name from this courier.
    pub fn is_attending(&self) -> bool {
        self.tenure.is_some()
    }

    /// Does what is due, and tells of each trouble, also one that the last round had.
    pub fn round(&mut self, target: &dyn Target, tell: &mut dyn FnMut(Kind, String)) -> Round {
        let mut troubles = Vec::new();
        let round = self
            .try_round(target, &mut troubles)
            .unwrap_or_else(|error| {
                self.visit = None;
                if error.downcast_ref().is_some_and(Error::may_pass) {
                    return Round::Away;
                }
                troubles.push((Kind::Delivery, format!("nothing is delivered: {error:#}")));
                Round::Refused
            });
        for (kind, message) in troubles {
            // A project that has only its root to give should not be nagged.
            if kind == Kind::Clone || self.plan.has_recipients() {
                tell(kind, message);
            }
        }
        round
    }

    fn try_round(
        &mut self,
        target: &dyn Target,
        troubles: &mut Vec<(Kind, String)>,
    ) -> Result<Round> {
        let visit = match &mut self.visit {
            Some(visit) => visit,
            none => {
                let connected = target.connect(self.timeout);
                // A slow VM gets its time at every other try.
                let is_short = connected.is_ok() || self.timeout == TIMEOUT;
                self.timeout = if is_short { FIRST_TIMEOUT } else { TIMEOUT };
                none.insert(Visit::new(connected?, &self.plan)?)
            }
        };
        let has_ended = visit.round(&self.plan, &mut self.tenure, troubles)?;
        if has_ended {
            self.visit = None;
        }
        Ok(if has_ended {
            Round::Ended
        } else {
            Round::Attended
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use anyhow::bail;
    use veil_verifier::{Connection, Expectations};

    use super::*;
    use crate::project::{CONFIG_FILE, Project, ProjectOptions};

    struct Impostor;

    impl Target for Impostor {
        fn expectations(&self) -> Result<Expectations> {
            bail!("no image")
        }

        fn connect(&self, _: Duration) -> Result<Connection> {
            bail!("another digest")
        }
    }

    #[test]
    fn a_trouble_is_told_again_unless_nothing_waits_for_a_delivery() {
        let secret = "secret = [{ name = 'a', enclave = 'm', file = 'f' }]";
        for (settings, times) in [(secret, 2), ("", 0)] {
            let folder = tempfile::tempdir().unwrap();
            let config = format!("version = 1\n{settings}");
            fs::write(folder.path().join(CONFIG_FILE), config).unwrap();
            let options = ProjectOptions {
                directory: Some(folder.path().into()),
                overrides: Vec::new(),
            };
            let plan = Plan::new(&Project::open(&options).unwrap(), "web".parse().unwrap());
            let (mut courier, mut told) = (Courier::new(plan.unwrap().unwrap()), Vec::new());
            for _ in 0..2 {
                courier.round(&Impostor, &mut |_, message| told.push(message));
            }
            assert_eq!(told, vec!["nothing is delivered: another digest"; times]);
        }
    }
}
