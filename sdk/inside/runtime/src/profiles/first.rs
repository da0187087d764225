//! Starts the enclave's first program.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use veil_manifest::is_path_pattern;

use crate::descriptors::report::shown;
use crate::fs::nodes::pinned::Pinned;
use crate::fs::{mounts, paths};
use crate::process::ending;
use crate::process::start::{self, Inputs};
use crate::profiles::exec::{Executable, Ready};
use crate::profiles::{inputs, vault, watch};
use crate::sys::boot::{self, manifest};
use crate::sys::errno::*;
use crate::sys::frame::Frame;

/// The statuses that a shell gives in these cases.
const STATUS_CANNOT_RUN: u8 = 126;
const STATUS_NOT_FOUND: u8 = 127;

/// The enclave's first upcall. A program from `veil-cc` makes its calls at `direct_call`.
pub fn start(frame: &mut Frame, direct_call: u64) {
    let inputs = start::begin(frame);
    if mounts::start()
        .and_then(|()| {
            if boot::pins() {
                inputs::inherit()
            } else {
                Ok(())
            }
        })
        .is_err()
    {
        ending::refuse(
            STATUS_CANNOT_RUN,
            format_args!("there is too little memory for the manifest's mounts"),
        );
    }
    if boot::is_from_sdk() {
        return start::enter_linked(frame, &inputs, direct_call);
    }
    watch::start();
    load(frame, inputs);
    if boot::is_vault()
        && let Err(Errno(errno)) = vault::template::serve(frame)
    {
        ending::refuse(
            STATUS_CANNOT_RUN,
            format_args!("the vault cannot serve: error {errno}"),
        );
    }
}

/// The first argument is where Linux says that the program is. The program's own follow.
fn load(frame: &mut Frame, mut inputs: Inputs) {
    if inputs.arguments.len() < 2 {
        ending::refuse(STATUS_CANNOT_RUN, format_args!("no program was named"));
    }
    let given = inputs.arguments.remove(0);
    inputs.environment = manifest().environment(inputs.environment);
    let started = prepare_first(&given, inputs).and_then(|ready| ready.start(frame));
    if let Err(error) = started {
        let status = match error {
            ENOENT => STATUS_NOT_FOUND,
            _ => STATUS_CANNOT_RUN,
        };
        let (name, cause) = (shown(&given), describe(error));
        ending::refuse(status, format_args!("cannot run {name}: {cause}"));
    }
}

fn prepare_first(given: &[u8], mut inputs: Inputs) -> Result<Ready> {
    let manifest = manifest();
    let (file, name) = match manifest.program.filter(|_| manifest.pins()) {
        None => (Executable::plain(given)?, given),
        Some(program) => {
            let program = program.as_bytes();
            check_arguments(&inputs.arguments[1..]);
            inputs.arguments[0] = program.into();
            let file = Pinned::at(Pinned::index_of(program).ok_or(EPERM)?, given);
            if boot::is_vault() {
                vault::template::load(&file)?;
            }
            (Executable::pinned(&file)?, program)
        }
    };
    if let Some(directory) = manifest.directory.or(manifest.pins().then_some("/"))
        && let Err(error) = paths::start_in(directory.as_bytes())
    {
        let cause = describe(error);
        let message = format_args!("cannot enter {directory}: {cause}");
        ending::refuse(STATUS_CANNOT_RUN, message);
    }
    Ready::new(file, name.into(), inputs)
}

fn check_arguments(arguments: &[Vec<u8>]) {
    let Err(index) = manifest().check_arguments(arguments) else {
        return;
    };
    let number = index + 1;
    let cause = match (arguments.get(index), manifest().arguments.get(index)) {
        (_, None) => format!("allows no argument {number}: add it to `arguments`"),
        (None, Some(pattern)) => format!("wants an argument {number}, like {pattern:?}"),
        (Some(it), Some(pattern)) => {
            let rule = match is_path_pattern(pattern) {
                true => "; in a path, * is only letters, digits and ._-/, and never `..`",
                false => "",
            };
            let given = shown(it);
            format!("wants argument {number} like {pattern:?}, not {given:?}{rule}")
        }
    };
    ending::refuse(STATUS_CANNOT_RUN, format_args!("the manifest {cause}"));
}

fn describe(error: Errno) -> String {
    String::from(match error {
        ENOENT => "it or its interpreter does not exist",
        EACCES => "permission denied",
        EPERM if !manifest().pins() => "the policy does not let it or its interpreter be read",
        EPERM => "the manifest does not pin it or its interpreter, as they are",
        ENOEXEC => "it is neither a whole x86-64 ELF program nor a script",
        ELIBBAD => "its interpreter is damaged",
        ELOOP => "too many links or scripts lead to it",
        ENOMEM => "it does not fit in memory",
        other => return format!("error {}", other.0),
    })
}
