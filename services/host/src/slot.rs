//! Keeps services of different types in one list, with no heap.

use core::fmt;

use spin::Once;
use veil_service::{Error, Event, Reply, Role, Service, Startup};

pub type Slots = &'static [&'static dyn AnySlot];

/// Holds a service once it has started.
pub struct Slot<S>(Once<S>);

impl<S> Slot<S> {
    pub const fn empty() -> Self {
        Self(Once::new())
    }
}

#[derive(Clone, Copy)]
pub enum Caller {
    Linux,
    Channel(Role),
}

pub trait AnySlot: Sync {
    fn name(&self) -> &'static str;
    fn id(&self) -> u32;
    fn start(&self, startup: &mut dyn Startup) -> Result<(), &'static str>;
    fn call(
        &self,
        from: Caller,
        call: u32,
        request: &[u8],
        reply: &mut Reply<'_>,
    ) -> Result<(), Error>;
    fn status(&self, report: &mut dyn FnMut(&str, &dyn fmt::Display));
    fn observe(&self, event: &Event<'_>);
    fn can_observe(&self) -> bool;
    fn can_observe_routine(&self) -> bool;
    fn observe_end(&self, cause: u32);
    fn awaits_owner(&self) -> bool;
}

impl<S: Service> AnySlot for Slot<S> {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn id(&self) -> u32 {
        S::ID
    }

    fn start(&self, startup: &mut dyn Startup) -> Result<(), &'static str> {
        self.0.try_call_once(|| S::start(startup)).map(drop)
    }

    fn call(
        &self,
        from: Caller,
        call: u32,
        request: &[u8],
        reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        let service = self.0.get().ok_or(Error::NO_SERVICE)?;
        match from {
            Caller::Linux => service.call(call, request, reply),
            Caller::Channel(role) => service.owner_call(role, call, request, reply),
        }
    }

    fn status(&self, report: &mut dyn FnMut(&str, &dyn fmt::Display)) {
        report("id", &S::ID);
        report("state", &if self.0.is_completed() { "on" } else { "off" });
        if let Some(service) = self.0.get() {
            service.status(report);
        }
    }

    fn observe(&self, event: &Event<'_>) {
        if let Some(service) = self.0.get() {
            service.observe(event);
        }
    }

    fn can_observe(&self) -> bool {
        self.0.get().is_none_or(S::can_observe)
    }

    fn can_observe_routine(&self) -> bool {
        self.0.get().is_none_or(S::can_observe_routine)
    }

    fn observe_end(&self, cause: u32) {
        if let Some(service) = self.0.get() {
            service.observe_end(cause);
        }
    }

    fn awaits_owner(&self) -> bool {
        self.0.get().is_some_and(S::awaits_owner)
    }
}
