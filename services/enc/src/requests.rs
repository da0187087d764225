//! What an enclave's own threads ask of the service. The request lies in the thread's record and in
//! the enclave's memory, so Linux only says when it is answered.

use core::sync::atomic::Ordering::Relaxed;

use sha2::{Digest, Sha256};
use veil_abi::enc::identity::{QUOTE_LABEL, QUOTE_MAGIC, Quote, Statement};
use veil_abi::enc::inside::*;
use veil_abi::enc::owner::Addressee;
use veil_abi::enc::service::EncReply;
use veil_abi::enc::{ADDRESS_END, FLAG_UNPINNED, PROT_WRITE};
use veil_service::{Error, Reply};
use veil_space::{Entry, FrameWords, Kind, Openness, PAGE_SIZE, Phase, Space, Thread, Waiting};
use zerocopy::{FromBytes, IntoBytes};

use crate::claim::Claimed;
use crate::keys::ASK_AGAIN;
use crate::words::{self, Page};
use crate::{Donated, Enc};

pub fn finish(thread: Thread, result: u64) {
    let mut registers = thread.registers();
    registers.finish_op(result);
    thread.set_registers(registers);
    thread.set_waiting(Waiting::Nothing);
}

fn first<T: FromBytes + IntoBytes>(page: &Page) -> T {
    let mut value = T::new_zeroed();
    value
        .as_mut_bytes()
        .copy_from_slice(&page[..size_of::<T>()]);
    value
}

/// Adds what fits of some pieces' bytes, from an offset on.
fn push_from(reply: &mut Reply<'_>, pieces: &[&[u8]], offset: u64) -> Result<(), Error> {
    let mut offset = offset as usize;
    for piece in pieces {
        let rest = piece.get(offset..).unwrap_or_default();
        reply.push(&rest[..rest.len().min(reply.room())])?;
        offset = offset.saturating_sub(piece.len());
    }
    Ok(())
}

impl Enc {
    /// The frame of a page that is private, present and writable.
    pub(crate) fn own_page(
        &self,
        space: &Space<Donated>,
        address: u64,
    ) -> Option<&'static FrameWords> {
        match (address < ADDRESS_END).then(|| space.find(address).get())? {
            Entry::Frame {
                kind: Kind::Private,
                protection,
                address,
                ..
            } if protection & PROT_WRITE != 0 => Some(self.gate.frame(address)),
            _ => None,
        }
    }

    /// Where it does nothing, the thread asks again, and the gate sees to what is missing.
    pub(crate) fn serve(&self, enclave: &mut Claimed, thread: u64) -> Result<EncReply, Error> {
        let nothing = EncReply::default();
        // A request from before a vault was sealed could have the client's data in it by now.
        if enclave.phase() != Phase::Running || enclave.openness() == Openness::Sealed {
            return Ok(nothing);
        }
        let thread = enclave.thread(thread)?;
        if thread.is_waiting(Waiting::Unmapping) {
            return Ok(self.unmap(&enclave.space()?, *thread));
        }
        if !thread.is_waiting(Waiting::Service) {
            return Ok(nothing);
        }
        let (space, registers) = (enclave.space()?, thread.registers());
        let Some(frame) = self.own_page(&space, registers.rdi) else {
            return Ok(nothing);
        };
        let mut request: Page = [0; _];
        words::read(frame, &mut request);
        if registers.rax == OP_RECEIVE {
            return self.close_vault(enclave, &space, *thread, first(&request));
        }
        let mut buffer: Page = [0; _];
        let mut reply = Reply::new(&mut buffer);
        let answered = self.answer(enclave, registers.rax, &request, registers.rsi, &mut reply);
        if answered == Err(ASK_AGAIN) {
            return Ok(nothing);
        }
        words::write(frame, reply.bytes());
        finish(
            *thread,
            answered.map_or_else(|error| error, |()| reply.bytes().len() as u64),
        );
        Ok(nothing)
    }

    /// Takes a step in unmapping what the gate may not.
    fn unmap(&self, space: &Space<Donated>, thread: Thread) -> EncReply {
        let [address, end] =
            [thread.wanted(), thread.wanted_end()].map(|it| it.load(Relaxed).min(ADDRESS_END));
        let is_open = space.enclave.openness() == Openness::Open;
        let reached = self.rewrite(space, address..end, |entry| {
            match entry.needs_service(is_open) {
                true => Entry::Empty,
                false => entry,
            }
        });
        EncReply {
            address,
            pages: reached.saturating_sub(address) / PAGE_SIZE,
            ..EncReply::default()
        }
    }

    fn answer(
        &self,
        enclave: &mut Claimed,
        op: u64,
        request: &Page,
        offset: u64,
        reply: &mut Reply<'_>,
    ) -> Result<(), u64> {
        let identity = &mut enclave.books.identity;
        let addressee = Addressee {
            measurement: identity.measurement,
            name: first(request),
        };
        if let OP_KEY | OP_SECRET | OP_READ_STATE | OP_SWAP_STATE | OP_SETTLE_STATE = op {
            // Linux chooses what such an enclave runs, so what it gets is Linux's too.
            if identity.flags & FLAG_UNPINNED != 0 {
                return Err(ERROR_NO_KEY);
            }
            self.store.lock().states.check_measurement(identity)?;
        }
        let result = match op {
            OP_IDENTITY => reply.push(identity),
            OP_QUOTE => {
                let mut statement = Statement {
                    magic: QUOTE_MAGIC,
                    identity: *identity,
                    data: first(request),
                };
                statement.identity.flags |= self.host.facts();
                let signature = self.host.sign(QUOTE_LABEL, statement.as_bytes());
                reply.push(&Quote {
                    statement,
                    signature,
                })
            }
            OP_VM_EVIDENCE => push_from(reply, &self.host.evidence(), offset),
            OP_KEY => reply.push(&*self.derive_key(identity, &first(request))?),
            OP_SEALING_TCB => reply.push(&self.host.sealing_tcb()),
            OP_SECRET => push_from(
                reply,
                &[self.store.lock().secret(&addressee).ok_or(ERROR_NO_KEY)?],
                offset,
            ),
            OP_EXTEND => {
                let extended =
                    Sha256::new_with_prefix(identity.register)
                        .chain_update(first::<[u8; 32]>(request));
                identity.register = extended.finalize().into();
                Ok(())
            }
            OP_READ_STATE => reply.push(&self.store.lock().states.read(identity, &first(request))?),
            OP_SWAP_STATE => {
                let user = self.host.caller().unwrap_or(0);
                return (self.store.lock().states).swap(identity, &first(request), user);
            }
            OP_SETTLE_STATE => return self.store.lock().states.settle(identity, &first(request)),
            OP_IS_DELIVERED => reply.push(&u8::from(self.store.lock().is_delivered)),
            _ => Err(Error::NO_CALL),
        };
        result.map_err(|_| ERROR_BAD_REQUEST)
    }
}
