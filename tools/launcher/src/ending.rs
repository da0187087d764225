//! The ways in which a VM ends: what the user is told, and the exit status.

use std::process::ExitStatus;
use std::time::Duration;

use serde::Deserialize;
use veil_abi::log::{
    LOG_END_CRASH, LOG_END_FORCED_POWER_OFF, LOG_END_POWER_OFF, LOG_END_VIOLATION,
};
use veil_abi::stop;

/// As for a bad file or option: another start would not help.
const STATUS_REFUSED: u8 = 1;
/// The emulator's oracle found an invariant broken.
pub const STATUS_BREACH: u8 = 122;
/// The VM ended, or was stopped, with no status from a command.
pub const STATUS_FAILED: u8 = 123;
pub const STATUS_TIMEOUT: u8 = 124;
pub const STATUS_VIOLATION: u8 = 125;

/// The emulator's events that matter here. docs/emulator.md lists them all.
#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Report {
    LinuxStopped,
    #[serde(untagged)]
    Stop(Stop),
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Stop {
    PowerOff,
    Reset,
    Violation {
        level: u8,
        vcpu: u32,
        address: u64,
        access: String,
        /// Hardware keeps it from the host.
        rip: Option<u64>,
        cause: String,
    },
    Terminated {
        level: u8,
        set: u8,
        code: u8,
    },
    TripleFault {
        level: u8,
        vcpu: u32,
        rip: Option<u64>,
    },
    Failed {
        level: u8,
        vcpu: u32,
        cause: String,
    },
    Breach {
        level: u8,
        vcpu: u32,
        rule: String,
        address: u64,
        cause: String,
    },
}

#[derive(Debug)]
pub enum Ending {
    Command(u8),
    Signalled(u8),
    TimedOut(Duration),
    Stopped(Stop),
    /// The guest gave up its boot for this cause, and powered off.
    BootFailed(String),
    Halted,
    Rescued,
    NoAgent(Duration),
    BadAgent(String),
    EmulatorDied(&'static str, ExitStatus),
}

impl Ending {
    /// The exit status, and what to say if the ending is a failure.
    pub fn explain(&self, has_command: bool, panic: Option<String>) -> (u8, Option<String>) {
        let message = match (self, panic) {
            (Self::Command(status), _) => return (*status, None),
            (Self::Signalled(signal), _) => return (128 + signal, None),
            (Self::TimedOut(limit), _) => {
                let message = format!("timed out after {} s", limit.as_secs_f64());
                return (STATUS_TIMEOUT, Some(message));
            }
            (Self::BootFailed(why), _) => {
                let status = if has_command {
                    STATUS_FAILED
                } else {
                    STATUS_REFUSED
                };
                return (status, Some(format!("the guest gave up its boot: {why}")));
            }
            (Self::Stopped(stop @ Stop::Violation { .. }), _) => {
                return (STATUS_VIOLATION, Some(stop.describe()));
            }
            (Self::Stopped(stop @ Stop::Breach { .. }), _) => {
                return (STATUS_BREACH, Some(stop.describe()));
            }
            (Self::Halted | Self::Stopped(Stop::Reset | Stop::TripleFault { .. }), Some(why)) => {
                format!("the guest's kernel panicked: {why}")
            }
            (Self::Halted | Self::Stopped(Stop::PowerOff), _) if !has_command => return (0, None),
            (Self::Stopped(stop), _) => stop.describe(),
            (Self::Halted, _) => "the guest halted before the command had ended".into(),
            (Self::Rescued, _) => "Linux was stopped for a rescue".into(),
            (Self::NoAgent(waited), _) => format!(
                "no agent answered within {} s. A command or a shared folder needs \
                 guest.host_access, the init of Veil's initrd, and a kernel with virtio-serial",
                waited.as_secs()
            ),
            (Self::BadAgent(why), _) => format!("the guest's agent broke the protocol: {why}"),
            (Self::EmulatorDied(name, status), _) => format!("{name} ended ({status})"),
        };
        (STATUS_FAILED, Some(message))
    }
}

impl Stop {
    /// The cause that the hypervisor claims in the log. Unless we have asked for a power-off, a
    /// clean end needs Linux's own word.
    pub fn end_of_log(&self, was_asked: bool) -> u32 {
        match self {
            Self::PowerOff if was_asked => LOG_END_POWER_OFF,
            Self::PowerOff => LOG_END_FORCED_POWER_OFF,
            Self::Violation { .. } => LOG_END_VIOLATION,
            _ => LOG_END_CRASH,
        }
    }

    fn describe(&self) -> String {
        let at = |rip: &Option<u64>| match rip {
            Some(rip) => format!(", instruction pointer {rip:#x}"),
            None => String::new(),
        };
        match self {
            Self::PowerOff => "the guest powered off before the command had ended".into(),
            Self::Reset => "the guest rebooted".into(),
            Self::Violation {
                level,
                vcpu,
                address,
                access,
                rip,
                cause,
            } => format!(
                "violation at VMPL{level} on vCPU {vcpu}: {access} access to address \
                 {address:#x}{} ({cause})",
                at(rip)
            ),
            Self::Terminated { level, set, code } => match termination_reason(*set, *code) {
                Some(reason) => format!("VMPL{level} stopped the VM: {reason}"),
                None => format!("VMPL{level} stopped the VM with reason {code} of set {set}"),
            },
            Self::TripleFault { level, vcpu, rip } => {
                format!("triple fault at VMPL{level} on vCPU {vcpu}{}", at(rip))
            }
            Self::Failed { level, vcpu, cause } => {
                format!("VMPL{level} cannot run on vCPU {vcpu}: {cause}")
            }
            Self::Breach {
                level,
                vcpu,
                rule,
                address,
                cause,
            } => format!(
                "the oracle found a breach of {rule} at address {address:#x}, while vCPU {vcpu} \
                 ran VMPL{level}: {cause}"
            ),
        }
    }
}

/// Set 0 is the GHCB specification's, and set 1 is Linux's.
fn termination_reason(set: u8, code: u8) -> Option<&'static str> {
    Some(match (set, code) {
        (stop::REASON_SET, _) => stop::Reason::from_code(code)?.describe(),
        (0, 0) => "the guest asked for it, and gave no reason",
        (0, 1) => "the hypervisor lacks the guest's version of the GHCB protocol",
        (0, 2) => "the guest and the hypervisor do not have the same SEV-SNP features",
        (1, 0) => "Linux could not register its GHCB",
        (1, 1) => "the hypervisor refused Linux a page state change",
        (1, 2) => "Linux could not validate or rescind a page",
        (1, 3) => "Linux is not at VMPL0, and found no SVSM",
        (1, 4) => "Linux rejected the CPUID page",
        (1, 5) => "the hypervisor did not answer Linux's CPUID request",
        (1, 6) => "Linux found no valid secrets page",
        (1, 7) => "Linux found no SVSM in its secrets page",
        (1, 8) => "Linux's secrets page names an SVSM, but puts Linux at VMPL0",
        (1, 9) => "Linux's SVSM calling area is not page-aligned",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(event: &str, has_command: bool, panic: Option<&str>) -> (u8, String) {
        let Ok(Report::Stop(stop)) = serde_json::from_str(event) else {
            panic!("{event} is no stop");
        };
        let (status, message) = Ending::Stopped(stop).explain(has_command, panic.map(Into::into));
        (status, message.unwrap_or_default())
    }

    #[test]
    fn a_violation_names_level_address_access_and_instruction() {
        let event = r#"{"event":"violation","level":3,"vcpu":1,"address":4278190080,
            "access":"write","rip":18446744071578845184,"cause":"no permission","new":1}"#;
        let message = "violation at VMPL3 on vCPU 1: write access to address 0xff000000, \
                       instruction pointer 0xffffffff81000000 (no permission)";
        assert_eq!(explain(event, true, None), (125, message.into()));
    }

    #[test]
    fn a_breach_names_its_rule_even_after_a_panic() {
        let event = r#"{"event":"breach","level":1,"vcpu":0,"rule":"not-flushed",
            "address":4096,"cause":"why"}"#;
        let message = "the oracle found a breach of not-flushed at address 0x1000, while vCPU 0 \
                       ran VMPL1: why";
        assert_eq!(explain(event, true, Some("oops")), (122, message.into()));
    }

    #[test]
    fn hardware_tells_no_instruction_pointer() {
        let event = r#"{"event":"violation","level":3,"vcpu":0,"address":4096,
            "access":"execute","cause":"no permission"}"#;
        let (status, message) = explain(event, true, None);
        assert!(status == 125 && message.ends_with("0x1000 (no permission)"));
        let event = r#"{"event":"triple-fault","level":1,"vcpu":0}"#;
        assert_eq!(
            explain(event, true, None).1,
            "triple fault at VMPL1 on vCPU 0"
        );
    }

    #[test]
    fn terminations_are_named_by_set_and_code() {
        for (set, code, words) in [
            (14, stop::Reason::WrongKernel as u8, "not the one"),
            (1, 2, "could not validate"),
            (14, 200, "reason 200 of set 14"),
        ] {
            let event = format!(r#"{{"event":"terminated","level":0,"set":{set},"code":{code}}}"#);
            let (status, message) = explain(&event, false, None);
            assert!(
                status == STATUS_FAILED && message.contains(words),
                "{message}"
            );
        }
    }

    #[test]
    fn powering_off_is_a_failure_only_under_a_command() {
        let event = r#"{"event":"power-off","level":3,"vcpu":0}"#;
        assert_eq!(explain(event, false, None).0, 0);
        assert_eq!(explain(event, true, None).0, STATUS_FAILED);
    }

    #[test]
    fn only_a_power_off_that_we_asked_for_is_claimed_to_be_clean() {
        assert_eq!(Stop::PowerOff.end_of_log(true), LOG_END_POWER_OFF);
        assert_eq!(Stop::PowerOff.end_of_log(false), LOG_END_FORCED_POWER_OFF);
        assert_eq!(Stop::Reset.end_of_log(true), LOG_END_CRASH);
    }

    #[test]
    fn a_reset_after_a_panic_is_the_panic() {
        let event = r#"{"event":"reset","level":3,"vcpu":0}"#;
        assert_eq!(explain(event, true, None).1, "the guest rebooted");
        assert!(
            explain(event, true, Some("oops"))
                .1
                .ends_with("panicked: oops")
        );
    }
}
