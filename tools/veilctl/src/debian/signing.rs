//! Signs what dkms has built, on its way out of the new root. So the key never enters that.

use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tar::{Archive, Builder};
use veil_module::signature::HashKind;

use crate::commands::say;
use crate::files::Limit;
use crate::modules::signer::Signer;

pub fn copy_archive(from: impl Read, to: impl Write, signer: &Signer, release: &str) -> Result<()> {
    let folders = ["./lib", "./usr/lib"].map(|it| format!("{it}/modules/{release}/updates/dkms"));
    let (mut archive, mut copy) = (Archive::new(from), Builder::new(to));
    // Extended headers pass as entries of their own.
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        let mut header = entry.header().clone();
        let path = header.path()?.into_owned();
        let is_built = path
            .parent()
            .is_some_and(|it| folders.iter().any(|folder| it == Path::new(folder)));
        if is_built && header.entry_type().is_file() {
            let module = Limit::MODULE.read_from(&mut entry);
            let mut module = module.with_context(|| path.display().to_string())?;
            say(format_args!("signing {}", path.display()));
            module.extend(signer.trailer(&module, HashKind::Sha384)?);
            header.set_size(module.len() as u64);
            header.set_cksum();
            copy.append(&header, &module[..])?;
        } else {
            copy.append(&header, entry)?;
        }
    }
    // The writer would fail if its padding were left unread.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(copy.finish()?)
}
