//! Who the process is, for the files that the runtime serves. It is Linux's word, as for any file.

use linux_raw_sys::general::{__NR_getegid, __NR_geteuid, __NR_getgid, __NR_getuid};
use veil_calls::Call;
use veil_family::Caller;

use crate::descriptors::forward;
use crate::process::thread::PROCESS;
use crate::sys::clock;
use crate::sys::errno::Result;
use crate::sys::word::Word;

/// The real and effective user, then the real and effective group.
static IDS: [Word; 4] = [const { Word::new(0) }; 4];
static UMASK: Word = Word::new(0);

pub fn set(ids: [u64; 4], umask: u64) {
    (IDS.iter().zip(ids)).for_each(|(place, id)| place.set(id));
    UMASK.set(umask & 0o777);
}

pub fn ids() -> [u64; 4] {
    IDS.each_ref().map(Word::get)
}

/// For a call that changes nothing, and so needs no time.
pub fn reader() -> Caller {
    let [_, user, _, group] = ids().map(|it| it as u32);
    let process = PROCESS.get() as u32;
    Caller {
        process,
        user,
        group,
        now: 0,
    }
}

pub fn caller() -> Caller {
    Caller {
        now: clock::date(),
        ..reader()
    }
}

/// The permissions of a new file.
pub fn masked(mode: u32) -> u32 {
    mode & 0o7777 & !(UMASK.get() as u32)
}

pub fn umask(call: &Call) -> Result {
    forward::program(call)?;
    Ok(UMASK.replace(call.args[0] & 0o777))
}

/// Forwards a call that may change the user or the group.
pub fn change(call: &Call) -> Result {
    let result = forward::program(call)?;
    for (place, number) in IDS
        .iter()
        .zip([__NR_getuid, __NR_geteuid, __NR_getgid, __NR_getegid])
    {
        place.set(forward::plain(number, [])?);
    }
    Ok(result)
}
