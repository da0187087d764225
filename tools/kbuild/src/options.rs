//! Lines of a kernel's configuration.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

const OFF: &str = "n";
/// Only Debian's Linux has this option, and another tarball should build too.
const DEBIANS_OWN: &str = "CONFIG_SECURITY_PERF_EVENTS_RESTRICT";

/// Each option's value. Of two lines for one option, the later counts.
#[derive(Clone, Default)]
pub struct Options {
    choices: BTreeMap<String, Choice>,
    /// Among the alternatives of a Kconfig `choice`, too, the last line counts.
    order: Vec<String>,
}

#[derive(Clone)]
struct Choice {
    value: String,
    /// The file and the line.
    origin: String,
    /// The last comment above it.
    reason: String,
}

fn is_name(name: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '_';
    name.starts_with("CONFIG_") && name.chars().all(is_plain)
}

fn line(name: &str, value: &str) -> String {
    match value {
        OFF => format!("# {name} is not set"),
        _ => format!("{name}={value}"),
    }
}

impl Options {
    /// Lays the lines of `file` over these.
    pub fn with(mut self, file: &str, text: &str) -> Result<Self> {
        let mut reason = "";
        for (text, number) in text.lines().map(str::trim).zip(1..) {
            let words = Vec::from_iter(text.trim_start_matches('#').split_whitespace());
            let (name, value) = match (text.strip_prefix('#'), &words[..], text.split_once('=')) {
                (Some(_), [name, "is", "not", "set"], _) if is_name(name) => (*name, OFF),
                (Some(comment), ..) => {
                    reason = comment.trim();
                    continue;
                }
                (_, [], _) => continue,
                (_, _, Some((name, value))) if is_name(name.trim()) && !value.is_empty() => {
                    (name.trim(), value.trim())
                }
                _ => bail!("{file}:{number}: expected CONFIG_NAME=VALUE, or a comment"),
            };
            let choice = Choice {
                value: value.into(),
                origin: format!("{file}:{number}"),
                reason: reason.into(),
            };
            self.choices.insert(name.into(), choice);
            self.order.push(name.into());
        }
        Ok(self)
    }

    pub fn then(mut self, later: &Self) -> Self {
        self.choices.extend(later.choices.clone());
        self.order.extend_from_slice(&later.order);
        self
    }

    /// Keeps only what is turned on, or has a value.
    pub fn without_unset(mut self) -> Self {
        self.choices.retain(|_, it| it.value != OFF);
        self
    }

    /// An option that is not mentioned is off.
    pub fn value(&self, name: &str) -> &str {
        self.choices.get(name).map_or(OFF, |it| &it.value)
    }

    pub fn text(&self) -> String {
        let mut left = self.choices.clone();
        let lines = self.order.iter().rev();
        let lines = lines.filter_map(|name| Some(line(name, &left.remove(name)?.value) + "\n"));
        String::from_iter(Vec::from_iter(lines).into_iter().rev())
    }

    fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a str, &'a Choice)> {
        let all = self.choices.iter().map(|(name, it)| (&**name, it));
        all.filter(|(name, it)| other.value(name) != it.value)
    }

    /// Kconfig drops an option with unmet dependencies, and turns on a selected one, in silence.
    pub fn check_honoured(&self, outcome: &Self) -> Result<()> {
        let mut text = String::new();
        for (name, it) in self.differences(outcome) {
            if name != DEBIANS_OWN || outcome.choices.contains_key(name) {
                let (wanted, got) = (line(name, &it.value), outcome.value(name));
                text += &format!("\n  {}: {wanted}, but it is {got}", it.origin);
            }
        }
        ensure!(
            text.is_empty(),
            "Kconfig did not honour these lines. An option may be misspelt, lack a dependency, or \
             be selected by another:{text}"
        );
        Ok(())
    }

    /// Fails if `chosen` goes against these, which are Veil's requirements. The message can be
    /// saved as a fragment.
    pub fn check_kept_by(&self, chosen: &Self) -> Result<()> {
        let mut by_reason = BTreeMap::<&str, String>::new();
        for (name, it) in self.differences(chosen) {
            *by_reason.entry(&it.reason).or_default() += &format!("\n{}", line(name, &it.value));
        }
        let text = by_reason.iter().map(|(why, all)| format!("\n# {why}{all}"));
        ensure!(
            by_reason.is_empty(),
            "Veil cannot keep its promises with this configuration. It needs these lines, which \
             can go in a further fragment:{}",
            String::from_iter(text)
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Options {
        Options::default().with("file", text).unwrap()
    }

    #[test]
    fn options_that_kconfig_overrode_are_found() {
        let options = "# A comment\nCONFIG_KEPT=y\nCONFIG_DROPPED=y\nCONFIG_COUNT=64\n\
                       # CONFIG_HIDDEN is not set\n# CONFIG_SELECTED is not set\n";
        let outcome = parse("CONFIG_KEPT=y\nCONFIG_COUNT=8\nCONFIG_SELECTED=y\n");
        let message = parse(options).check_honoured(&outcome).unwrap_err();
        let expected = [
            "  file:4: CONFIG_COUNT=64, but it is 8",
            "  file:3: CONFIG_DROPPED=y, but it is n",
            "  file:6: # CONFIG_SELECTED is not set, but it is y",
        ];
        assert!(
            message.to_string().lines().skip(1).eq(expected),
            "{message}"
        );
    }

    #[test]
    fn spacing_and_spelling_of_off_do_not_matter_and_other_lines_are_refused() {
        let clean = parse("CONFIG_A=y\n# CONFIG_B is not set\n# CONFIG_C is not set\n");
        let saved = parse(" CONFIG_A = y \r\n\r\nCONFIG_B=y\nCONFIG_B=n\n#CONFIG_C  is not set");
        assert_eq!(saved.text(), clean.text());
        for bad in ["A=y", "CONFIG_A", "CONFIG_A=", "CONFIG_A B=y"] {
            let error = Options::default().with("f", &format!("\n{bad}")).err();
            assert!(error.unwrap().to_string().starts_with("f:2: expected"));
        }
    }

    #[test]
    fn a_refusal_is_a_fragment_that_mends_the_configuration() {
        let required = parse("# Needed.\nCONFIG_A=y\n# Bypasses.\n# CONFIG_B is not set\n");
        let chosen = parse("CONFIG_B=m\n");
        let message = required.check_kept_by(&chosen).unwrap_err().to_string();
        let fragment = message.split_once('\n').unwrap().1;
        assert!(fragment.starts_with("# Bypasses.\n# CONFIG_B is not set\n"));
        required
            .check_kept_by(&chosen.then(&parse(fragment)))
            .unwrap();
    }
}
