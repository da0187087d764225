//! Rules on calls and on those of their arguments that are plain numbers.

#![allow(non_upper_case_globals, reason = "Linux's names")]

use alloc::format;
use alloc::string::String;

use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use veil_calls::table::{self, Arg, Forms, Returns, Row};
use veil_calls::{Call, INSIDE};

use crate::Policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallRule {
    pub(crate) number: u16,
    pub(crate) test: Option<Test>,
}

/// Holds if the argument, masked, equals the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Test {
    /// The argument's position, from 0.
    pub argument: u8,
    pub mask: u64,
    pub value: u64,
}

impl CallRule {
    /// Refuses, with the cause, a rule that could have no effect.
    pub fn new(name: &str, test: Option<Test>, denies: bool) -> Result<Self, String> {
        let also_inside = ["rt_sigprocmask", "gettimeofday", "time"];
        if name.starts_with("execve") {
            return Err("exec stays inside the enclave, and `read` says what can be run".into());
        } else if INSIDE.iter().any(|it| it.1 == name) || also_inside.contains(&name) {
            return Err(format!(
                "{name} is answered inside the enclave; see [limits] and `processes`"
            ));
        }
        let row = table::named(name)
            .ok_or_else(|| format!("{name:?} is not a call that reaches Linux"))?;
        let number = u32::from(row.number);
        if matches!(number, __NR_sendmmsg | __NR_recvmmsg) {
            return Err(format!(
                "{name} reaches Linux as {}",
                name.replace("mm", "m")
            ));
        } else if denies && is_always_allowed(row) {
            return Err(format!(
                "{name} cannot be denied, since the runtime needs it"
            ));
        } else if !denies && is_always_denied(number) {
            return Err(format!(
                "a confined program can never have Linux make {name}"
            ));
        }
        if let Some(test) = test {
            let is_number = |form: &table::Form| {
                let kind = form.args.get(usize::from(test.argument));
                matches!(
                    kind,
                    Some(Arg::Int | Arg::Uint | Arg::Flags | Arg::Long | Arg::Fd)
                )
            };
            if !row.all_forms().any(is_number) {
                return Err(format!(
                    "argument {} of {name} is not a number",
                    test.argument
                ));
            } else if test.value & !test.mask != 0 {
                return Err("`equals` has bits that `mask` lacks".into());
            }
        }
        Ok(Self {
            number: row.number,
            test,
        })
    }

    /// Only the bits that Linux reads count, so setting others avoids no rule.
    fn matches(&self, row: &Row, kinds: &[Arg], call: &Call) -> bool {
        self.number == row.number
            && self.test.is_none_or(|test| {
                let index = usize::from(test.argument);
                kinds.get(index).is_some_and(|kind| {
                    kind.significant(call.args[index] & test.mask) == kind.significant(test.value)
                })
            })
    }
}

/// These would leave the enclave, get around the policy, or change the whole system.
pub fn is_always_denied(number: u32) -> bool {
    matches!(
        number,
        __NR_execve | __NR_execveat | __NR_clock_settime | __NR_settimeofday
        // The runtime sends these one message at a time, and rules on those would miss them.
        | __NR_sendmmsg | __NR_recvmmsg
    ) || table::lookup(number.into()).is_some_and(|row| row.all_forms().all(|form| form.escapes))
}

fn is_always_allowed(row: &Row) -> bool {
    matches!(row.forms, Forms::One(form) if matches!(form.returns, Returns::Id))
        || matches!(
            row.number.into(),
            __NR_close | __NR_fstat | __NR_clock_gettime
        )
}

fn is_ipc(row: &Row) -> bool {
    ["mq_", "msg", "sem", "shm"]
        .iter()
        .any(|prefix| row.name.starts_with(prefix))
}

/// Whether the arguments keep within what the rules on paths and addresses can govern.
fn is_governable(call: &Call) -> bool {
    const IOPRIO_WHO_PROCESS: u32 = 1;
    let [first, second, third, fourth, ..] = call.args.map(|arg| arg as u32);
    match call.number as u32 {
        __NR_socket | __NR_socketpair => match (first, second & 0xf) {
            (AF_UNIX, _) => true,
            (AF_INET | AF_INET6, SOCK_STREAM) => [0, IPPROTO_TCP as u32].contains(&third),
            (AF_INET | AF_INET6, SOCK_DGRAM) => [0, IPPROTO_UDP as u32].contains(&third),
            _ => false,
        },
        // These send packets by way of other addresses than the one that was judged.
        __NR_setsockopt => !matches!(
            (second, third),
            (SOL_IP, IP_OPTIONS)
                | (
                    SOL_IPV6,
                    IPV6_RTHDR | IPV6_2292PKTOPTIONS | IPV6_FLOWLABEL_MGR
                )
        ),
        __NR_setpriority => first == PRIO_PROCESS,
        __NR_ioprio_set => first == IOPRIO_WHO_PROCESS,
        // With this text Linux starts a helper, as root and outside the policy.
        __NR_request_key => call.args[2] == 0,
        __NR_chmod | __NR_fchmod | __NR_creat | __NR_mknod => is_harmless_mode(second),
        __NR_fchmodat | __NR_fchmodat2 | __NR_mknodat => is_harmless_mode(third),
        __NR_open => permits_open(second, third),
        __NR_openat => permits_open(third, fourth),
        _ => true,
    }
}

impl Policy<'_> {
    /// Judges what the registers alone show. A call that the table lacks is denied.
    pub fn permits(&self, call: &Call) -> bool {
        let Some(row) = table::lookup(call.number) else {
            return false;
        };
        // The engine refuses a command that has no form.
        let form = row.form(&call.args).ok();
        let kinds = form.map_or(&[][..], |form| form.args);
        let optional = form.filter(|form| form.optional);
        let any = |rules: &[CallRule]| rules.iter().any(|rule| rule.matches(row, kinds, call));
        is_always_allowed(row)
            || !is_always_denied(row.number.into())
                && (self.ipc || !is_ipc(row))
                && is_governable(call)
                && (optional.is_none() || self.grants(call))
                && (self.allowed.is_empty()
                    || any(&self.allowed)
                    || optional.is_some_and(|form| self.has_grant(row, form)))
                && !any(&self.denied)
    }
}

/// Whether a control message leaves a packet's way to its address alone. Those that carry IP options
/// or IPv6 extension headers can hold a source route.
pub fn permits_control_message(level: u32, kind: u32) -> bool {
    matches!(
        (level, kind),
        (SOL_SOCKET | SOL_UDP, _)
            | (SOL_IP, IP_PKTINFO | IP_TOS | IP_TTL)
            | (
                SOL_IPV6,
                IPV6_PKTINFO | IPV6_TCLASS | IPV6_HOPLIMIT | IPV6_DONTFRAG
            )
    )
}

/// A set-ID file would lend the program's rights to whoever runs it, with no policy.
fn is_harmless_mode(mode: u32) -> bool {
    mode & (S_ISUID | S_ISGID) == 0
}

/// Landlock lets any file or device be opened for neither reading nor writing.
pub fn permits_open(flags: u32, mode: u32) -> bool {
    let creates = flags & (O_CREAT | __O_TMPFILE) != 0;
    flags & O_ACCMODE != O_ACCMODE && (!creates || is_harmless_mode(mode))
}
