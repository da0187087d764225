//! The `log.` keys of the measured config.

use core::ops::RangeInclusive;
use core::str::FromStr;

use veil_abi::log::LogPolicy;

/// The values of `log.mode`, in the order of the `LOG_MODE_` numbers.
pub const MODES: [&str; 3] = ["strict", "polled", "batched"];
/// The values of `log.when_full`, in the order of the `LOG_FULL_` numbers.
pub const FULL_POLICIES: [&str; 3] = ["drop", "block", "halt"];

#[derive(Debug)]
pub struct Settings {
    pub size: usize,
    pub policy: LogPolicy,
    pub rules_count: u32,
    /// Of the rule file's text, in hex.
    pub rules_sha256: Option<[u8; 64]>,
}

impl Settings {
    pub fn read<'a>(setting: impl Fn(&str) -> Option<&'a str>) -> Result<Self, &'static str> {
        let size = number(setting("log.size"), 16 << 20, 1 << 20..=usize::MAX)
            .ok_or("log.size must be at least 1M")?;
        let policy = LogPolicy {
            mode: choice(setting("log.mode").unwrap_or("strict"), &MODES)
                .ok_or("log.mode must be strict, polled or batched")?,
            when_full: choice(setting("log.when_full").unwrap_or("block"), &FULL_POLICIES)
                .ok_or("log.when_full must be drop, block or halt")?,
            delay_ms: number(setting("log.delay_ms"), 10, 1..=60_000)
                .ok_or("log.delay_ms must be from 1 to 60000")?,
            spin_us: number(setting("log.spin_us"), 1000, 0..=100_000)
                .ok_or("log.spin_us must be from 0 to 100000")?,
            strict_calls: call_set(setting("log.strict_calls").unwrap_or(""))
                .ok_or("log.strict_calls must list system call numbers below 1024")?,
            rules_size: number(setting("log.rules_size"), 0, 0..=u32::MAX)
                .ok_or("log.rules_size must be a number")?,
        };
        let rules_count = number(setting("log.rules_count"), 0, 0..=u32::MAX)
            .ok_or("log.rules_count must be a number")?;
        let rules_sha256 = setting("log.rules_sha256")
            .map(|text| hash(text).ok_or("log.rules_sha256 must be 64 hexadecimal digits"))
            .transpose()?;
        Ok(Self {
            size,
            policy,
            rules_count,
            rules_sha256,
        })
    }
}

fn number<T>(text: Option<&str>, default: T, range: RangeInclusive<T>) -> Option<T>
where
    T: FromStr + PartialOrd,
{
    let value = text.map_or(Some(default), |text| text.parse().ok())?;
    range.contains(&value).then_some(value)
}

fn choice(text: &str, names: &[&str]) -> Option<u32> {
    Some(names.iter().position(|name| *name == text)? as u32)
}

fn hash(text: &str) -> Option<[u8; 64]> {
    let digits: [u8; 64] = text.as_bytes().try_into().ok()?;
    digits.iter().all(u8::is_ascii_hexdigit).then_some(digits)
}

fn call_set(list: &str) -> Option<[u8; 128]> {
    let mut set = [0; 128];
    for item in list.split_terminator(',') {
        let call: usize = item.parse().ok()?;
        *set.get_mut(call / 8)? |= 1 << (call % 8);
    }
    Some(set)
}

#[cfg(test)]
mod tests {
    use veil_abi::log::{LOG_FULL_BLOCK, LOG_FULL_HALT, LOG_MODE_BATCHED, LOG_MODE_STRICT};

    use super::*;

    fn with(key: &str, value: &str) -> Result<Settings, &'static str> {
        Settings::read(|wanted| (wanted == key).then_some(value))
    }

    #[test]
    fn the_default_is_strict_and_blocks() {
        let policy = with("", "").unwrap().policy;
        assert_eq!(policy.mode, LOG_MODE_STRICT);
        assert_eq!((policy.when_full, policy.delay_ms), (LOG_FULL_BLOCK, 10));
    }

    #[test]
    fn names_become_the_numbers_that_linux_reads() {
        let policy = |key, value| with(key, value).unwrap().policy;
        assert_eq!(policy("log.mode", "batched").mode, LOG_MODE_BATCHED);
        assert_eq!(policy("log.when_full", "halt").when_full, LOG_FULL_HALT);
        let calls = policy("log.strict_calls", "0,9,10").strict_calls;
        assert_eq!(calls[..3], [1, 6, 0]);
    }

    #[test]
    fn a_bad_value_is_refused_by_its_key() {
        for (key, value) in [
            ("log.size", "1048575"),
            ("log.mode", "fast"),
            ("log.when_full", "overwrite"),
            ("log.delay_ms", "0"),
            ("log.spin_us", "-1"),
            ("log.strict_calls", "1,1024"),
            ("log.rules_count", "many"),
            ("log.rules_sha256", "abc"),
        ] {
            assert!(with(key, value).unwrap_err().starts_with(key));
        }
    }
}
