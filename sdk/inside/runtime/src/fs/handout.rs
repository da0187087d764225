//! Gives the program's own pipes, socket pairs and memfds to a program outside. From then on they are
//! Linux's. Only an `exec` that leaves the enclave does so, or a message on a socket that is Linux's.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_calls::Call;
use veil_family::{CHUNK, Id, Target};

use crate::descriptors::{forward, handle, report, table};
use crate::fs::channel::end::end_of;
use crate::fs::channel::message::{self, Header, LISTED_SIZE};
use crate::fs::nodes::device::Device;
use crate::fs::opened::Opened;
use crate::fs::relay;
use crate::fs::walk::{self, Found};
use crate::memory::mapping::Order;
use crate::memory::paging;
use crate::memory::regions::Backing;
use crate::memory::source::Home;
use crate::memory::space::{self, Wish};
use crate::memory::user::{self, PROGRAM};
use crate::process::vfork;
use crate::sys::errno::*;
use crate::sys::frame::Frame;
use crate::sys::{boot, family, layout};

fn refuse(cause: &str, error: Errno) -> Errno {
    report::complain(b"to hand a descriptor to a program outside", cause);
    error
}

fn hand_out(frame: &mut Frame, descriptor: u32) -> Result<()> {
    let Some(file) = table::inside(descriptor) else {
        return Ok(());
    };
    let opened = file.as_a::<Opened>();
    if opened
        .and_then(|it| it.node.as_a::<Device>())
        .is_some_and(|it| it.is_random())
    {
        return Ok(());
    }
    match (end_of(descriptor), opened.map(|it| (it, it.node.target()))) {
        (Some(_), _) | (_, Some((_, Target::Node(_)))) if !boot::may_hand_out() => {
            Err(refuse("the manifest lacks `hand-out = true`", EPERM))
        }
        (Some(end), _) if family::with(|family| family.hand_out(end)) => Ok(()),
        (Some(end), _) => relay::replace(frame, descriptor, end),
        (_, Some((opened, Target::Node(node)))) if opened.can_leave => {
            move_out(opened, node, descriptor)
        }
        _ => Err(refuse("its file exists only inside the enclave", EPERM)),
    }
}

/// Copies a memfd to the one that Linux has in its place, and has this process's mappings show that.
fn move_out(opened: &Opened, node: Id, descriptor: u32) -> Result<()> {
    let call = |number, a, b| forward::plain(number, [descriptor.into(), a, b]).map(drop);
    let busy = || {
        refuse(
            "the memfd is open twice, mapped privately, or mapped by another process",
            EBUSY,
        )
    };
    let (seals, copied) = space::with(|space| {
        let parts = space
            .regions
            .parts(layout::PROGRAM)
            .into_iter()
            .filter_map(|(part, kind)| match &kind.backing {
                Backing::Paged(paged) if paged.source.home() == Home::Node(node) => {
                    Some((part, paged.clone(), kind))
                }
                _ => None,
            });
        let parts = Vec::from_iter(parts);
        require(
            parts.iter().all(|(_, paged, kind)| {
                paged.is_shared && kind.protection & u64::from(PROT_EXEC) == 0
            }),
            EBUSY,
        )?;
        // Other threads now wait for this lock at their next touch.
        parts
            .iter()
            .try_for_each(|(part, _, kind)| space.reset(part.clone(), kind))?;
        let seals = loop {
            let (status, version) = family::with(|it| Ok((it.status(node)?, it.version(node)?)))?;
            let [own, all] = family::with(|it| it.mappings_of(family::member(), node));
            require(own == all && status.openings - status.mappings == 1, EBUSY)?;
            call(__NR_ftruncate, 0, 0).and_then(|()| call(__NR_ftruncate, status.size, 0))?;
            let (mut block, mut next) = (vec![0; CHUNK as usize], 0);
            while let Some(number) = family::with(|it| it.next_chunk(node, next)) {
                let size = paging::read_node(node, number * CHUNK, &mut block)?;
                handle::write_at(descriptor, number * CHUNK, &block[..size])?;
                next = number + 1;
            }
            let (offset, flags) = opened.with(|it| (it.offset, it.flags))?;
            call(__NR_lseek, offset, SEEK_SET.into())
                .and_then(|()| call(__NR_fcntl, F_SETFL.into(), flags.into()))?;
            if family::with(|it| it.version(node) == Ok(version) && it.hand_out_node(node).is_ok())
            {
                break status.seals;
            }
        };
        for (part, paged, kind) in &parts {
            let (wish, position) = (
                Wish::fixed(part.clone()),
                part.start.wrapping_add(paged.shift),
            );
            Order {
                wish,
                protection: kind.protection,
                is_shared: true,
                position,
            }
            .map_linuxs_in(space, descriptor)?;
        }
        Ok((seals, parts))
    })
    .map_err(|error| if error == EBUSY { busy() } else { error })?;
    drop(copied);
    call(__NR_fcntl, F_ADD_SEALS.into(), seals.into())
}

/// Before `sendmsg` or `sendmmsg`, hands out what they pass, if their socket is Linux's.
pub fn before_sending(frame: &mut Frame, call: &Call) -> Result<()> {
    let [socket, list, count, ..] = call.args;
    let count = if call.number == __NR_sendmsg.into() {
        1
    } else {
        (count as u32).min(UIO_MAXIOV)
    };
    for index in 0..count.into() {
        // The call itself reports a bad pointer.
        let Ok(header) = user::get::<Header>(list.wrapping_add(index * LISTED_SIZE)) else {
            break;
        };
        let passed = message::descriptors(&header.read_control(PROGRAM).unwrap_or_default());
        let stays_inside = |end| header.name == 0 && !family::with(|family| family.is_plain(end));
        if !passed.is_empty() && !end_of(socket as u32).is_some_and(stays_inside) {
            passed
                .into_iter()
                .try_for_each(|descriptor| hand_out(frame, descriptor))?;
        }
    }
    Ok(())
}

/// `execve` and `execveat` in a program from `veil-cc`, which leave the enclave.
pub fn exec(frame: &mut Frame, call: &Call) -> Result {
    let is_at = call.number == __NR_execveat.into();
    let (base, path) = if is_at {
        (call.args[0] as i32, call.args[1])
    } else {
        (AT_FDCWD, call.args[0])
    };
    let inherited = Vec::from_iter(
        table::list(false)
            .into_iter()
            .filter(|it| table::inside(*it).is_some()),
    );
    match walk::read(path)? {
        path if path.is_empty() => hand_out(frame, base as u32)?,
        // A search of PATH tries many that do not exist, and those must change nothing.
        path => match walk::walk(base, &path, true)? {
            Found::Inside(inside) => {
                return Err(if inside.node.is_some() {
                    EACCES
                } else {
                    ENOENT
                });
            }
            Found::Outer(_) if inherited.is_empty() || base != AT_FDCWD => {}
            Found::Outer(_) => _ = handle::on_path(__NR_access, &path, [X_OK.into(), 0])?,
        },
    }
    inherited
        .into_iter()
        .try_for_each(|descriptor| hand_out(frame, descriptor))?;
    vfork::share_stack_with_parent();
    forward::program(call)
}
