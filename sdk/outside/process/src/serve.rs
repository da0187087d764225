//! Carries out the request of a thread that has yielded.

#![allow(unsafe_code, reason = "makes system calls for the enclave")]

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::errno::{EAGAIN, EINVAL};
use linux_raw_sys::general::*;
use veil_abi::enc::driver::IOCTL_ENC_EXEC;
use veil_calls::Call;
use veil_window::{
    ARENA_SIZE, COMMON, Control, DATA_SIZE, FILES, INTERRUPTIBLE, KICK_SIGNAL, MAX_REPORTED_PATH,
    NO_DEADLINE, REALTIME, Request, SUITS_WORKER,
};

use crate::arena::{self, FileRange};
use crate::filter::FILTER;
use crate::sys::{self, failure};
use crate::threads::{self, Own};
use crate::{calls, client, credentials, hidden, signals, symbols, views, worker};

pub fn serve(own: &mut Own) -> i64 {
    let slot = own.slot;
    let control = arena::control(slot);
    let Some(request) = Request::load(&control.words) else {
        return failure(EINVAL);
    };
    if !matches!(request, Request::Call { .. })
        && let Some(Err(errno)) = FILTER.get().map(|filter| filter.permits(&request))
    {
        return failure(errno);
    }
    let attention = |flags: u64| (flags & INTERRUPTIBLE != 0).then_some(&control.attention);
    match request {
        #[rustfmt::skip]
        Request::Call { flags, number, a, b, c, d, e, f } => {
            let call = Call { number, args: [a, b, c, d, e, f] };
            if flags & SUITS_WORKER != 0 {
                own.streak.extend();
            }
            calls::perform(slot, &call, attention(flags))
        }
        Request::AwaitWorker { flags } => worker::await_result(control, attention(flags)),
        Request::Wait {
            flags,
            offset,
            expected,
            bits,
            deadline,
        } => {
            let time = [deadline / 1_000_000_000, deadline % 1_000_000_000];
            let time = (deadline != NO_DEADLINE).then_some(&time);
            let operation = match flags & REALTIME {
                0 => FUTEX_WAIT_BITSET,
                _ => FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME,
            };
            futex(attention(flags), offset, operation, expected, time, bits)
        }
        Request::Wake {
            offset,
            count,
            bits,
        } => futex(None, offset, FUTEX_WAKE_BITSET, count, None, bits),
        Request::Pause {} => {
            sys::pause();
            0
        }
        Request::ReadClocks {} => read_clocks(control),

        Request::Spawn { slot, thread, mask } => threads::spawn(slot, thread, mask),
        Request::Retire {} => sys::exit_thread(),
        Request::Kick { slot } => threads::kick(slot),
        // The copy needs a descriptor, and the driver finds that out too late to fail the fork.
        Request::PrepareFork { .. } if !hidden::has_room() => failure(EAGAIN),
        Request::PrepareFork {
            exit_signal,
            is_vfork,
        } => {
            own.fork.prepare(exit_signal, is_vfork != 0);
            signals::set_mask(Some(&control.attention), signals::ALL)
        }
        Request::Forked {} => own.fork.child(),
        Request::AwaitChild {} => own.fork.await_child(),
        Request::ReleaseParent {} => {
            hidden::PARENT.close();
            0
        }

        Request::TakeClient { client, threads } => client::take(slot, client, threads),

        Request::SetMask { mask } => signals::set_mask(Some(&control.attention), mask),
        Request::SetAction { signal, .. } if signal as u32 == KICK_SIGNAL => 0,
        Request::SetAction {
            signal,
            action,
            flags,
        } => signals::set_action(signal, action, flags),

        Request::Map {
            offset,
            size,
            protection,
            descriptor,
            position,
        } => FileRange::with(offset, size, |it| {
            let map = || it.map(protection, descriptor, position);
            (FILTER.get()).map_or_else(map, |filter| filter.map(descriptor, &map))
        }),
        Request::Unmap { offset, size } => FileRange::with(offset, size, FileRange::unmap),
        Request::Protect {
            offset,
            size,
            protection,
        } => FileRange::with(offset, size, |it| it.protect(protection)),
        Request::Sync {
            offset,
            size,
            flags,
        } => FileRange::with(offset, size, |it| it.sync(flags)),
        Request::MapAgain { offset, size, from } => FileRange::with(from, 0, |from| {
            FileRange::with(offset, size, |it| it.map_again(from))
        }),
        Request::Attach {
            offset,
            size,
            segment,
            read_only,
        } => FileRange::with(offset, size, |it| it.attach(segment, read_only != 0)),
        Request::View {
            offset,
            size,
            descriptor,
            position,
        } => {
            let open = || views::open(offset, size, descriptor, position);
            (FILTER.get()).map_or_else(open, |filter| filter.map(descriptor, &open))
        }
        Request::DropView { offset, size } => views::close(offset, size),
        Request::Fetch { offset, size } => views::fetch(slot, offset, size),

        Request::Print { size } => {
            sys::print_at(arena::data(slot).start, size.min(DATA_SIZE));
            0
        }
        Request::PrintFrame {
            depth,
            address,
            is_guess,
            bias,
            path_size,
        } => {
            let path = (path_size != 0).then(|| arena::data(slot).start);
            symbols::print_frame(depth, address, is_guess != 0, bias, path);
            0
        }
        Request::ReportDenial { number, path_size } => {
            if let Some(filter) = FILTER.get() {
                let path = &mut [0; MAX_REPORTED_PATH];
                let path = &mut path[..MAX_REPORTED_PATH.min(path_size as usize)];
                arena::copy_data(slot, path);
                filter.report_denial(number, path);
            }
            0
        }
        Request::ReportExec {} => {
            let path = arena::data(slot).start;
            let arguments = [hidden::DEVICE.get(), IOCTL_ENC_EXEC.into(), path];
            // SAFETY: Linux only reads, and no further than a path can be long.
            match unsafe { sys::call(__NR_ioctl, &arguments) } {
                0.. => credentials::renew_for_exec(),
                error => error,
            }
        }
    }
}

fn futex(
    attention: Option<&AtomicU32>,
    offset: u64,
    mut operation: u32,
    value: u64,
    time: Option<&[u64; 2]>,
    bits: u64,
) -> i64 {
    if offset >= ARENA_SIZE {
        return failure(EINVAL);
    }
    if (COMMON..FILES.start).contains(&offset) {
        operation |= FUTEX_PRIVATE_FLAG;
    }
    let time = time.map_or(0, |time| sys::address(time));
    let arguments = [arena::at(offset), operation.into(), value, time, 0, bits];
    // SAFETY: waiting and waking change no memory.
    unsafe { signals::call_unless(attention, &Call::new(__NR_futex, &arguments)) }
}

fn read_clocks(control: &Control) -> i64 {
    let (ticks, monotonic) = closest(sys::ticks, CLOCK_MONOTONIC);
    let at_that_instant = |clock| {
        let (then, time) = closest(|| sys::nanoseconds(CLOCK_MONOTONIC), clock);
        time.wrapping_sub(then.wrapping_sub(monotonic))
    };
    let [realtime, boot] = [CLOCK_REALTIME, CLOCK_BOOTTIME].map(at_that_instant);
    for (place, word) in control.words.iter().zip([ticks, monotonic, realtime, boot]) {
        place.store(word, Relaxed);
    }
    0
}

/// Readings of `other` and `clock` at one instant. Any one try may be interrupted.
fn closest(other: impl Fn() -> u64, clock: u32) -> (u64, u64) {
    let tries = [(); 3].map(|()| {
        let (before, time) = (other(), sys::nanoseconds(clock));
        let spread = other().wrapping_sub(before);
        (spread, before.wrapping_add(spread / 2), time)
    });
    let (_, reading, time) = tries[0].min(tries[1]).min(tries[2]);
    (reading, time)
}
