//! `veilctl known-hosts`: the ssh host key of an attested VM, for OpenSSH's `KnownHostsCommand`.

use anyhow::{Context, Result, bail};
use veil_abi::call::{Error, SERVICE_HANDOVER};
use veil_abi::handover::{OWNER_READ, SSH_HOST_KEY, parse_name};
use veil_verifier::Error::Refused;
use veil_verifier::Target;

use super::print;
use crate::project::ProjectOptions;
use crate::target::{Patience, TargetOptions, Vm};

#[derive(clap::Args)]
pub struct Options {
    /// The name that ssh looks for, which it gives as %H
    #[arg(value_parser = parse_host)]
    host: String,

    #[command(flatten)]
    patience: Patience,

    #[command(flatten)]
    target: TargetOptions,
}

/// A pattern or a list would vouch for other machines too.
fn parse_host(text: &str) -> Result<String, &'static str> {
    let is_plain = |it: char| it.is_alphanumeric() || "._-:[]%".contains(it);
    match !text.is_empty() && text.chars().all(is_plain) {
        true => Ok(text.into()),
        false => Err("expected one host, such as db.example.org or [127.0.0.1]:2222"),
    }
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let mut vm = Vm::new(project, &options.target)?.connect(options.patience.timeout())?;
    let name = parse_name(SSH_HOST_KEY).map_err(anyhow::Error::msg)?;
    let published = match vm.call(SERVICE_HANDOVER, OWNER_READ, &name) {
        Err(Refused(Error::NOT_FOUND)) => bail!(
            "the VM has published no ssh host key; it does so when systemd starts ssh.service"
        ),
        Err(Refused(Error::NO_SERVICE)) => bail!("the VM's image has no handover service"),
        published => published?,
    };
    let [kind, key] = public_key(&published)
        .context("what the VM has published as its ssh host key is not a public key")?;
    print(format_args!("{} {kind} {key}", options.host))
}

/// Returns the kind and the key, and none of the VM's other text, which could name other hosts.
fn public_key(published: &[u8]) -> Option<[&str; 2]> {
    let mut words = str::from_utf8(published).ok()?.split_ascii_whitespace();
    let is_plain = |word: &&str| {
        (word.bytes()).all(|it| it.is_ascii_alphanumeric() || b"+/=-@.".contains(&it))
    };
    let mut next = || words.next().filter(is_plain);
    Some([next()?, next()?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_the_vm_nor_the_name_vouches_for_another_host() {
        let planted = b"ssh-ed25519 AAAA+/= comment\n* ssh-ed25519 BBBB\n";
        assert_eq!(public_key(planted), Some(["ssh-ed25519", "AAAA+/="]));
        for bad in [&b"ssh-ed25519"[..], b"ssh-ed25519 \x1b[2J", b"\xff A"] {
            assert_eq!(public_key(bad), None);
        }
        parse_host("[::1]:2222").unwrap();
        for bad in ["", "*", "a,b", "a b", "a\nb", "@cert-authority"] {
            parse_host(bad).unwrap_err();
        }
    }
}
