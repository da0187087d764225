//! `veilctl known-hosts`: the ssh host key of an attested VM, for OpenSSH's `KnownHostsCommand`.

use anyhow::{Context, Result, bail, ensure};
use veil_abi::call::{Error, SERVICE_HANDOVER};
use veil_abi::handover::{OWNER_READ, SSH_HOST_KEY, parse_name};
use veil_log_owner::watch::Node;
use veil_verifier::Error::Refused;
use veil_verifier::{Connection, Target};

use super::print;
use crate::delivery::calls;
use crate::project::ProjectOptions;
use crate::records::{Boots, Records};
use crate::status::Status;
use crate::target::{Patience, TargetOptions, Vm};

#[derive(clap::Args)]
pub struct Options {
    /// The name that ssh looks for, which it gives as %H
    #[arg(value_parser = parse_host)]
    host: String,

    /// Accept only the VM that `watch` or `run` has given this name
    #[arg(long, value_name = "NAME")]
    name: Option<Node>,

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
    // Whoever has broken into an old image or an old boot must not get the user's session.
    let target = Vm::new(project, &options.target)?.for_deliveries();
    let mut vm = target.connect(options.patience.timeout())?;
    check_not_replaced(&Records::of(target.project()), &vm)?;
    if let Some(name) = &options.name {
        let status = Status::fetch(&mut vm)?;
        ensure!(
            status.get("enc", "vm_name") == Some(name.as_ref()),
            "the VM that answers has not been given the name {name}"
        );
    }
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

fn check_not_replaced(records: &Records, vm: &Connection) -> Result<()> {
    let (machine, epoch) = (calls::machine(vm), hex::encode(vm.attested().epoch()));
    for name in records.names(machine) {
        let boots = Boots::read(&records.folder_of_vm(machine, &name))?.unwrap_or_default();
        ensure!(
            !boots.replaced.contains(&epoch),
            "the boot {epoch} still answers, though a later one has the name {name}"
        );
    }
    Ok(())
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
