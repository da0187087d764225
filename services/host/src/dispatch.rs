//! Choosing who answers a call, and the calls that the host answers itself.

use core::fmt::{Display, Write};
use core::sync::atomic::Ordering;

use veil_abi::call::{BlockHeader, HOST_CHANNEL, HOST_FACTS, HOST_STATUS, SERVICE_HOST};
use veil_abi::facts::FACTS_LABEL;
use veil_platform::cpu;
use veil_service::{Error, Event, Host, Reply};

use crate::slot::Caller;
use crate::{ServiceHost, process};

impl ServiceHost {
    /// Gives the size of the reply.
    #[inline(always)]
    pub(crate) fn linux_call(
        &self,
        header: &BlockHeader,
        request: &mut [u8],
        reply: &mut [u8],
    ) -> Result<usize, Error> {
        if (header.service, header.call) == (SERVICE_HOST, HOST_CHANNEL) {
            return Ok(self.answer_frame(request, reply));
        }
        let mut reply = Reply::new(reply);
        self.call(
            Caller::Linux,
            header.service,
            header.call,
            request,
            &mut reply,
        )?;
        Ok(reply.bytes().len())
    }

    /// Answers a frame of the owner's channel, and gives the size of the answer.
    #[inline(never)]
    pub(crate) fn answer_frame(&self, frame: &mut [u8], answer: &mut [u8]) -> usize {
        // What the owner does is not the act of the relay that carried it.
        process::set(0, 0);
        self.channel.handle(
            frame,
            answer,
            cpu::fill_random,
            |role, service, call, request, reply| {
                self.call(Caller::Channel(role), service, call, request, reply)
            },
        )
    }

    #[inline(always)]
    fn call(
        &self,
        from: Caller,
        service: u32,
        call: u32,
        request: &[u8],
        reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        match (service, call) {
            (SERVICE_HOST, HOST_STATUS) if request.is_empty() => self.status(reply),
            (SERVICE_HOST, HOST_STATUS) => Err(Error::BAD_REQUEST),
            (SERVICE_HOST, HOST_FACTS) if matches!(from, Caller::Channel(_)) => self.facts(reply),
            (SERVICE_HOST, _) => Err(Error::NO_CALL),
            _ => {
                let slot = self
                    .facilities
                    .slots
                    .iter()
                    .find(|slot| slot.id() == service);
                slot.ok_or(Error::NO_SERVICE)?
                    .call(from, call, request, reply)
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn facts(&self, reply: &mut Reply<'_>) -> Result<(), Error> {
        let facts = self.facilities.facts().to_le_bytes();
        reply.push(&facts)?;
        reply.push(&self.facilities.sign(FACTS_LABEL, &facts))
    }

    #[cold]
    fn status(&self, reply: &mut Reply<'_>) -> Result<(), Error> {
        let mut result = Ok(());
        let mut line = |name: &str, key: &str, value: &dyn Display| {
            result = result.and_then(|()| writeln!(reply, "{name}.{key}={value}"));
        };
        let access = self.config.setting("guest.host_access");
        line("host", "id", &SERVICE_HOST);
        line("host", "state", &"on");
        line("host", "version", &env!("CARGO_PKG_VERSION"));
        line("host", "access", &access.unwrap_or("unknown"));
        let boot = self.config.setting("guest.boot");
        line("host", "boot", &boot.unwrap_or("direct"));
        line("host", "cpus", &self.cpus);
        line("host", "linux_cpus", &self.linux_cpus);
        line("host", "memory", &format_args!("{:#x?}", self.memory));
        line(
            "host",
            "refused_calls",
            &self.refusals.load(Ordering::Relaxed),
        );
        for slot in self.facilities.slots {
            slot.status(&mut |key, value| line(slot.name(), key, value));
        }
        result.map_err(|_| Error::TOO_LARGE)
    }

    /// Announces the first refusals and then ever fewer, so that Linux cannot flood the log.
    /// One that finds no room still counts in the total of the next.
    #[cold]
    pub(crate) fn note_refusal(&self, cpu: usize, header: &BlockHeader, error: Error) {
        const ALWAYS_ANNOUNCED: u64 = 32;
        if matches!(error, Error::BUSY | Error::FULL | Error::LOG_FULL) {
            return;
        }
        let count = self.refusals.fetch_add(1, Ordering::Relaxed) + 1;
        let is_due = count <= ALWAYS_ANNOUNCED || count.is_power_of_two();
        if is_due && self.facilities.can_announce_routine() {
            let (service, call, status) = (header.service, header.call, error.0);
            self.facilities.announce(&Event {
                source: "host",
                fields: format_args!(
                    "op=refused cpu={cpu} service={service} call={call} status={status} total={count}"
                ),
            });
        }
    }
}
