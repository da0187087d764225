//! What a vault does while it still has Linux.

use linux_raw_sys::general::*;
use veil_abi::enc::inside::Exchange;
use veil_calls::Descriptors;
use veil_manifest::VaultSettings;
use veil_window::{ACTION_IGNORE, Request, YIELD_FOR_CLIENT};
use zerocopy::IntoBytes;

use crate::descriptors::forward;
use crate::descriptors::table::Table;
use crate::fs::nodes::pinned::Pinned;
use crate::memory::mapping::Order;
use crate::memory::space::Wish;
use crate::memory::user;
use crate::process::{credentials, fork, thread};
use crate::profiles::vault::clocks;
use crate::profiles::vault::stand_in::StandIn;
use crate::profiles::vault::streams::{self, SIZE_FIELD};
use crate::sys::errno::Result;
use crate::sys::frame::Frame;
use crate::sys::gate::{self, READ_WRITE};
use crate::sys::layout::PAGE;
use crate::sys::window::{self, Data};
use crate::sys::{boot, outside};

/// `veil run` puts its listening socket there.
const LISTENER: u64 = 0;

/// Brings all pinned files into memory that the sandboxes share. So none of them asks Linux for a page.
pub fn load(program: &Pinned) -> Result<()> {
    clocks::note_first(outside::read_clocks());
    program.make_resident()?;
    (0..boot::manifest().pinned.len()).try_for_each(|index| Pinned::new(index).make_resident())
}

/// Returns only in a sandbox that has its client's input, or with an error.
pub fn serve(frame: &mut Frame) -> Result<()> {
    let settings = VaultSettings::from_bytes(boot::manifest().vault).expect("it is measured");
    close(&settings, fork_for_a_client(frame)?)
}

/// Returns, in the child, the descriptor of its client.
fn fork_for_a_client(frame: &mut Frame) -> Result {
    let (signal, action, flags) = (SIGCHLD.into(), ACTION_IGNORE, 0);
    outside::request(Request::SetAction {
        signal,
        action,
        flags,
    })?;
    let close = |descriptor| forward::plain(__NR_close, [descriptor]);
    loop {
        let client = forward::plain(__NR_accept, [LISTENER, 0, 0])?;
        // If there is no room for a sandbox, this client is turned away and the next may try.
        if fork::with_flags(frame, SIGCHLD) == Ok(0) {
            return close(LISTENER).map(|_| client);
        }
        close(client)?;
    }
}

fn close(settings: &VaultSettings, client: u64) -> Result<()> {
    let buffer = |size: u64| {
        Order::private(
            Wish::anywhere((SIZE_FIELD + size).next_multiple_of(PAGE)),
            READ_WRITE,
            0,
        )
        .map_zeros()
    };
    let exchange = Exchange {
        input: buffer(settings.input)?,
        input_capacity: settings.input,
        output: buffer(settings.output)?,
        output_size: SIZE_FIELD + settings.output,
        frames: (settings.memory + settings.input + settings.output).div_ceil(PAGE),
    };
    let threads = thread::reserve_all()?;
    Data::spare().put(0, threads.as_bytes());
    outside::request(Request::TakeClient {
        client,
        threads: threads.len() as u64,
    })?;
    clocks::note_last(outside::read_clocks());

    gate::close_vault(&exchange)?;
    outside::replace(&StandIn);
    window::make_private(boot::max_threads())?;
    // An honest Linux resumes this thread only once the input is whole. A second yield ends it.
    let size = loop {
        gate::leave(YIELD_FOR_CLIENT);
        if let Some(size) = user::get::<u64>(exchange.input)?.checked_sub(1) {
            break size;
        }
    };
    Table {
        closes_on_exec: &|| false,
    }
    .closing(0, u32::MAX);
    credentials::set([0; 4], 0);
    streams::open(
        exchange.input + SIZE_FIELD,
        size,
        exchange.output,
        settings.output,
    )
}
