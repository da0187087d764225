use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use veil_abi::call::{Error, Role, SERVICE_ENC};
use veil_abi::enc::inside::Name;
use veil_abi::enc::owner::{Addressee, MAX_SECRET_SIZE, OWNER_PROVISION, OWNER_PROVISION_ROOT};
use veil_abi::enc::{FLAG_DEBUG, FLAG_UNPINNED};
use veil_verifier::{Connection, Target};
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

use super::subject::Expected;
use crate::commands::say;
use crate::files;
use crate::project::ProjectOptions;
use crate::sealing_root::{self, SEALING_ROOT_FILE};
use crate::target::{Patience, TargetOptions, Vm};

#[derive(clap::Args)]
pub struct Options {
    /// The secret, of up to 16 KiB. With --root, by default keys/sealing.key
    #[arg(required_unless_present = "root")]
    file: Option<PathBuf>,

    /// The name by which the enclave asks for it, of up to 32 bytes
    #[arg(long, required_unless_present = "root", value_parser = parse_name)]
    name: Option<Name>,

    /// Give the VM the root under which sealed data outlasts an image and a machine
    #[arg(long, conflicts_with_all = ["name", "Expected"])]
    root: bool,

    #[command(flatten)]
    patience: Patience,

    #[command(flatten)]
    enclave: Expected,

    #[command(flatten)]
    target: TargetOptions,
}

fn parse_name(text: &str) -> Result<Name, &'static str> {
    let mut name = Name::default();
    let room = name.get_mut(..text.len()).filter(|room| !room.is_empty());
    room.ok_or("a name has 1 to 32 bytes")?
        .copy_from_slice(text.as_bytes());
    Ok(name)
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let vm = Vm::new(project, &options.target)?;
    let connect = || {
        let connection = vm.connect(options.patience.timeout())?;
        ensure!(
            connection.role() == Role::Owner,
            "only the owner's key may provision"
        );
        Ok(connection)
    };
    match (&options.file, options.name) {
        (Some(file), Some(name)) => {
            let request = request_for_secret(&options.enclave, name, file)?;
            match connect()?.call(SERVICE_ENC, OWNER_PROVISION, &request) {
                Err(veil_verifier::Error::Refused(Error::FULL)) => {
                    bail!("the VM has no room for another secret")
                }
                result => result.context("cannot provision the secret")?,
            };
            say("the VM holds the secret for enclaves with that measurement");
            Ok(())
        }
        (file, _) => {
            let path = file
                .clone()
                .unwrap_or_else(|| vm.project().path(SEALING_ROOT_FILE));
            let root = sealing_root::read(&path)
                .context("the sealing root, which `veilctl init` makes")?;
            provision_root(connect()?, &root)
        }
    }
}

fn request_for_secret(enclave: &Expected, name: Name, file: &Path) -> Result<Zeroizing<Vec<u8>>> {
    let prediction = enclave.predict()?;
    ensure!(
        prediction.flags & FLAG_UNPINNED == 0,
        "the manifest pins no program, so any program could read the secret"
    );
    if prediction.flags & FLAG_DEBUG != 0 {
        say("warning: an enclave in debug mode shows its calls and crashes to Linux");
    }
    let limit = files::Limit::new("a secret", MAX_SECRET_SIZE as u64);
    let secret = Zeroizing::new(limit.read(file)?);
    let addressee = Addressee {
        measurement: prediction.measurement,
        name,
    };
    Ok(Zeroizing::new([addressee.as_bytes(), &secret].concat()))
}

fn provision_root(mut connection: Connection, root: &[u8; 32]) -> Result<()> {
    ensure!(
        !connection.attested().report().allows_debug(),
        "the VM was launched with the debug policy, so its host could read the root; \
         --allow-debug does not apply to it"
    );
    match connection.call(SERVICE_ENC, OWNER_PROVISION_ROOT, root) {
        Err(veil_verifier::Error::Refused(Error::DENIED)) => {
            bail!("the VM has another root already, and keeps it until it ends")
        }
        result => result.context("cannot provision the root")?,
    };
    say("the VM holds the sealing root");
    Ok(())
}
