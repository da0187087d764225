//! System V shared memory and semaphores. They are the family's own, unless it has asked for Linux's.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_calls::Call;
use veil_family::{Family, Header, MAX_OPERATIONS, MAX_SEMAPHORES, Operation, Table};
use veil_window::{INTERRUPTIBLE, NO_DEADLINE, Request};
use zerocopy::IntoBytes;

use crate::descriptors::forward;
use crate::fs::status::NANOSECONDS;
use crate::memory::mapping::{self, Order};
use crate::memory::source::{Held, Label};
use crate::memory::space::{self, Wish, pages};
use crate::memory::user::{self, Arg};
use crate::process::credentials::caller;
use crate::process::time::read_timespec;
use crate::sys::clock::{self, Clock};
use crate::sys::errno::*;
use crate::sys::layout::PAGE;
use crate::sys::sleep::Patience;
use crate::sys::{boot, family, slot, waiting};

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
const IPC_STAT: u32 = 2;
const IPC_INFO: u32 = 3;
const SHM_LOCK: u32 = 11;
const SHM_UNLOCK: u32 = 12;
const SHM_STAT: u32 = 13;
const SHM_INFO: u32 = 14;
const SHM_STAT_ANY: u32 = 15;
const GETPID: u32 = 11;
const GETVAL: u32 = 12;
const GETALL: u32 = 13;
const GETNCNT: u32 = 14;
const GETZCNT: u32 = 15;
const SETVAL: u32 = 16;
const SETALL: u32 = 17;
const SEM_STAT: u32 = 18;
const SEM_INFO: u32 = 19;
const SEM_STAT_ANY: u32 = 20;
const SHM_RDONLY: u32 = 0o10000;
const SHM_RND: u32 = 0o20000;
const SHM_REMAP: u32 = 0o40000;
const SHM_EXEC: u32 = 0o100000;
const SHM_HUGETLB: u32 = 0o4000;
/// As Linux gives it for the size of a segment, and of all.
const UNLIMITED: u64 = u64::MAX - (1 << 24);

pub fn answer(call: &Call) -> Result {
    let [a, b, c, d, ..] = call.args;
    let id = a as u32;
    let get = |table, size| {
        let caller = caller();
        family::with(|family| family.get_object(table, id, size, c as u32, caller)).map(u64::from)
    };
    match call.number as u32 {
        __NR_shmat => attach(id, b, c as u32),
        __NR_shmdt => {
            if let Some(id) = mapping::detach(a)? {
                note_use(id, 1);
            }
            Ok(0)
        }
        _ if boot::uses_linuxs_memory() => forward::program(call),
        __NR_shmget if c as u32 & SHM_HUGETLB != 0 => Err(ENOMEM),
        __NR_shmget => get(Table::Segments, b),
        __NR_semget => get(Table::Semaphores, (b as u32).into()),
        __NR_shmctl => control_segment(id, b as u32, c),
        __NR_semctl => control_semaphores(id, b as u32 as usize, c as u32, d),
        __NR_semop => operate(id, b, c as u32 as usize, 0),
        _ => operate(id, b, c as u32 as usize, d),
    }
}

/// `which` is the place of the time in a [`Header`].
fn note_use(id: u32, which: usize) {
    let caller = caller();
    family::with(|family| {
        if let Ok(header) = family.header(Table::Segments, id) {
            (header.times[which], header.processes[1]) = (caller.now / NANOSECONDS, caller.process);
        }
    });
}

fn attach(id: u32, address: u64, flags: u32) -> Result {
    let (is_read_only, has) = (flags & SHM_RDONLY != 0, |flag| flags & flag != 0);
    let protection = PROT_READ
        | if is_read_only { 0 } else { PROT_WRITE }
        | if has(SHM_EXEC) { PROT_EXEC } else { 0 };
    require(address != 0 || !has(SHM_REMAP), EINVAL)?;
    let wish = |size: u64| {
        Ok(Wish {
            address: if has(SHM_RND) {
                address & !(PAGE - 1)
            } else {
                address
            },
            size: pages(0, size.max(1)).ok_or(ENOMEM)?.end,
            flags: match address {
                0 => 0,
                _ if has(SHM_REMAP) => MAP_FIXED,
                _ => MAP_FIXED_NOREPLACE,
            },
        })
    };
    if boot::uses_linuxs_memory() {
        const SIZE_WORD: usize = 6;
        require(!has(SHM_EXEC), EACCES)?;
        let mut status = [0_u64; 14];
        let arguments = &mut [
            Arg::Value(id.into()),
            Arg::Value(IPC_STAT.into()),
            Arg::Out(status.as_mut_bytes()),
        ];
        forward::own(__NR_shmctl, arguments)?;
        let wish = wish(status[SIZE_WORD])?;
        let (size, segment, read_only) = (wish.size, id.into(), is_read_only.into());
        let request = |offset| Request::Attach {
            offset,
            size,
            segment,
            read_only,
        };
        return space::with(|it| {
            it.map_outside(
                it.choose(wish).map_err(|_| EINVAL)?,
                protection.into(),
                true,
                request,
            )
        });
    }
    let header = family::with(|family| family.header(Table::Segments, id).copied())?;
    header.check(
        caller(),
        R_OK | if is_read_only { 0 } else { W_OK } | if has(SHM_EXEC) { X_OK } else { 0 },
    )?;
    let label = Label {
        path: format!("/SYSV{:08x} (deleted)", header.key).into(),
        ..Label::default()
    };
    let mut held = Held::new(!is_read_only, label, |_| Ok(header.node)).map_err(|_| EIDRM)?;
    held.segment = Some(id);
    let order = Order {
        wish: wish(header.size)?,
        protection: protection.into(),
        is_shared: true,
        position: 0,
    };
    let start = order
        .map(Arc::new(held), !is_read_only)
        .map_err(|it| if it == EEXIST { EINVAL } else { it })?;
    note_use(id, 0);
    Ok(start)
}

/// A `struct ipc64_perm`.
fn permissions(header: &Header) -> [u64; 6] {
    let ([user, group], [creator, creators_group]) = (header.owner, header.creator);
    zerocopy::transmute!([
        header.key,
        user,
        group,
        creator,
        creators_group,
        header.mode,
        0,
        0,
        0,
        0,
        0,
        0
    ])
}

/// The commands that both kinds have. `listed` are those that name an object by its place.
fn control(table: Table, id: u32, command: u32, address: u64, listed: [u32; 2]) -> Result {
    let caller = caller();
    if command == IPC_SET {
        let [_, user, group, _, _, mode]: [u32; 6] = user::get(address)?;
        return family::with(|it| it.set_object(table, id, [user, group], mode, caller))
            .map(|()| 0);
    }
    require(
        command == IPC_RMID || command == IPC_STAT || listed.contains(&command),
        EINVAL,
    )?;
    let find = |family: &mut Family| {
        family.reap();
        if command == IPC_RMID {
            return family.remove_object(table, id, caller).map(|()| None);
        }
        let id = if command == IPC_STAT {
            id
        } else {
            family.nth_object(table, id as usize).0.ok_or(EINVAL)?
        };
        let header = *family.header(table, id)?;
        header.check(caller, if command == listed[1] { 0 } else { R_OK })?;
        Ok(Some((id, header, family.mappings_of(0, header.node)[1])))
    };
    let Some((id, header, attachments)) = family::with(find)? else {
        return Ok(0);
    };
    let [used, detached, changed] = header.times.map(|it| it as u64);
    let processes = u64::from(header.processes[1]) << 32 | u64::from(header.processes[0]);
    let rest: &[u64] = match table {
        Table::Segments => &[
            header.size,
            used,
            detached,
            changed,
            processes,
            attachments.into(),
            0,
            0,
        ],
        Table::Semaphores => &[used, 0, changed, 0, header.size, 0, 0],
    };
    user::write(address, [&permissions(&header), rest].concat().as_bytes())?;
    Ok(if command == IPC_STAT { 0 } else { id.into() })
}

fn count(table: Table) -> u64 {
    family::with(|family| family.nth_object(table, 0).1) as u64
}

/// Adds up what `measure` makes of each object's size.
fn total(table: Table, measure: fn(u64) -> u64) -> u64 {
    family::with(|family| family.object_sizes(table).map(measure).sum())
}

fn control_segment(id: u32, command: u32, address: u64) -> Result {
    let (table, limit) = (Table::Segments, Table::Segments.limit() as u64);
    match command {
        // Its pages are never swapped anyway.
        SHM_LOCK | SHM_UNLOCK => return family::with(|family| family.header(table, id).map(|_| 0)),
        IPC_INFO => user::put(
            address,
            &[UNLIMITED, 1, limit, limit, UNLIMITED, 0, 0, 0, 0],
        )?,
        SHM_INFO => {
            let pages = total(table, |size| size.div_ceil(PAGE));
            user::put(address, &[count(table), pages, pages, 0, 0, 0])?;
        }
        _ => return control(table, id, command, address, [SHM_STAT, SHM_STAT_ANY]),
    }
    Ok(count(table).saturating_sub(1))
}

fn control_semaphores(id: u32, index: usize, command: u32, argument: u64) -> Result {
    let (table, caller) = (Table::Semaphores, caller());
    let one = || {
        family::with(|family| {
            family
                .semaphores(id, caller)?
                .get(index)
                .copied()
                .ok_or(EINVAL)
        })
    };
    let all = || {
        family::with(|family| Ok(family.header(table, id)?.size as usize))
            .map(|size| vec![0_u16; size])
    };
    match command {
        GETVAL => Ok(one()?.value.into()),
        GETPID => Ok(one()?.process.into()),
        GETNCNT | GETZCNT => {
            one()?;
            family::with(|family| family.sleepers(id, index as u16, command == GETZCNT))
                .map(|it| it as u64)
        }
        SETVAL => {
            let value = (argument as i32).try_into().map_err(|_| ERANGE)?;
            family::with(|family| family.set_semaphores(id, index, &[value], caller)).map(|()| 0)
        }
        GETALL => {
            let mut values = all()?;
            family::with(|family| {
                let semaphores = family.semaphores(id, caller)?;
                values
                    .iter_mut()
                    .zip(semaphores)
                    .for_each(|(value, it)| *value = it.value);
                Ok(())
            })?;
            user::write(argument, values.as_bytes()).map(|()| 0)
        }
        SETALL => {
            let mut values = all()?;
            user::read(argument, values.as_mut_bytes())?;
            family::with(|family| family.set_semaphores(id, 0, &values, caller)).map(|()| 0)
        }
        IPC_INFO | SEM_INFO => {
            let [sets, each, operations] =
                [table.limit(), MAX_SEMAPHORES, MAX_OPERATIONS].map(|it| it as u32);
            let [used, allocated] = match command {
                SEM_INFO => [count(table), total(table, |size| size)].map(|it| it as u32),
                _ => [20, 32_767],
            };
            let all = sets * each;
            let limits = [all, sets, all, all, each, operations, operations];
            user::put(argument, &limits)?;
            user::put(argument + 28, &[used, 32_767, allocated])?;
            Ok(count(table).saturating_sub(1))
        }
        _ => control(table, id, command, argument, [SEM_STAT, SEM_STAT_ANY]),
    }
}

fn operate(id: u32, address: u64, count: usize, timeout: u64) -> Result {
    require(count <= MAX_OPERATIONS, E2BIG)?;
    require(count > 0, EINVAL)?;
    let mut words = vec![[0_u16; 3]; count];
    user::read(address, words.as_mut_bytes())?;
    let operations = Vec::from_iter(words.iter().map(|&[index, change, flags]| Operation {
        index,
        change: change as i16,
        flags,
    }));
    let deadline = match timeout {
        0 => NO_DEADLINE,
        _ => read_timespec(timeout)? + clock::now(Clock::Monotonic),
    };
    let (caller, thread) = (caller(), (family::member(), slot::current().index()));
    let node = family::with(|family| Ok(family.header(Table::Semaphores, id)?.node))?;
    let result = waiting::until(
        node,
        Patience {
            flags: INTERRUPTIBLE,
            deadline,
        },
        |family| {
            family.header(Table::Semaphores, id).map_err(|_| EIDRM)?;
            Ok(family
                .operate(id, &operations, thread, caller)?
                .then_some(0))
        },
    );
    result.map_err(|error| {
        family::with(|family| family.stop_sleeping(id, thread));
        match error {
            ETIMEDOUT => EAGAIN,
            // Linux never makes this call again by itself.
            INTERRUPTED => EINTR,
            error => error,
        }
    })
}
