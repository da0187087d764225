//! Tells a change to what is audited from what every Debian system does as it starts and stops.
//!
//! Who asks is only Linux's claim, and root can pose as a service. So a request passes in silence
//! only if it cannot take away anything that was being recorded.

use std::time::{Duration, Instant};

use veil_abi::log::LOG_TYPE_CONFIG;
use veil_verifier::printable;

use crate::output::field;
use crate::record::Record;

const NO_LOGIN: &str = "4294967295";
/// From `linux/audit.h`.
const LIST_EXCLUDE: &str = "5";
const ACTION_ALWAYS: &str = "2";
/// A shutdown stops auditd too, and has ended by then.
const SHUTDOWN_TIME: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Changes {
    /// The boot has been seen from its first record.
    saw_start: bool,
    /// The first process that added a rule.
    loader: Option<String>,
    /// A rule selects calls, so that a later one could override it.
    has_selected: bool,
    auditd_stopped: Option<(Instant, String)>,
}

impl Changes {
    /// Gives the act and a message, if the record deserves an alarm.
    pub fn judge(&mut self, record: &Record) -> Option<(&'static str, String)> {
        self.saw_start |= record.header.sequence == 0;
        if record.header.kind != LOG_TYPE_CONFIG {
            return None;
        }
        let get = |name| field(record, name).map(|value| printable(&value));
        let is = |name, value: &str| get(name).is_some_and(|it| it == value);
        let is_service = is("auid", NO_LOGIN) && get("tty").is_none_or(|it| it == "(none)");
        let describe = |act| {
            let who = ["pid", "uid", "auid", "exe"]
                .map(|it| format!("{it}={}", get(it).unwrap_or_default()));
            format!(
                "{act} (record {}, {})",
                record.header.sequence,
                who.join(" ")
            )
        };
        let act = match get("op")?.as_str() {
            "remove_rule" => "an audit rule was deleted",
            "add_rule" => {
                let pid = get("pid")?;
                let is_loader = *self.loader.get_or_insert(pid.clone()) == pid;
                let selects = is("rule_action", ACTION_ALWAYS);
                let may_override = self.has_selected || !self.saw_start;
                // The first rule that matches decides, so one at the end overrides none.
                let hides =
                    is("list", LIST_EXCLUDE) || (!selects && is("prepend", "1") && may_override);
                self.has_selected |= selects;
                if is_service && is_loader && !hides {
                    return None;
                }
                "an audit rule was added"
            }
            "set" if is("audit_enabled", "0") => "auditing was turned off",
            "set" if get("audit_rate_limit").is_some_and(|it| it != "0") => {
                "audit's rate was limited"
            }
            "set" if get("lost").is_some() => "audit's count of lost records was reset",
            "set" if get("audit_pid").is_some() && is_service => {
                let has_stopped = is("audit_pid", "0");
                self.auditd_stopped =
                    has_stopped.then(|| (Instant::now(), describe("auditd was stopped")));
                return None;
            }
            "set" | "set_feature" | "make_equiv" if !is_service => "an audit setting was changed",
            _ => return None,
        };
        Some((act, describe(act)))
    }

    /// Tells that auditd was stopped, now that no clean shutdown has explained it.
    pub fn unexplained(&mut self) -> Option<String> {
        Some(self.auditd_stopped.take()?.1)
    }

    pub fn overdue(&mut self) -> Option<String> {
        let stopped = (self.auditd_stopped).take_if(|(time, _)| time.elapsed() >= SHUTDOWN_TIME);
        Some(stopped?.1)
    }
}
