//! The operations that a thread asks for with `int 32`.

use core::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::gate::{EXIT_NEEDS_FORK, EXIT_NEEDS_SERVICE, EXIT_YIELDED};
use veil_abi::enc::inside::{
    ERROR_BAD_REQUEST, OP_END, OP_FIRST_OF_SERVICE, OP_FORK, OP_HOLDERS, OP_MAP, OP_MOVE,
    OP_MOVING, OP_NEW_THREAD, OP_PROTECT, OP_YIELD,
};
use veil_abi::enc::{ADDRESS_END, END_FIRST_OWN};
use veil_space::{Registers, Thread, Waiting};

use crate::{Exit, Processor, Visit};

impl<P: Processor> Visit<P> {
    pub(crate) fn operate(self, registers: &mut Registers) -> Result<(), Exit> {
        registers.rip -= Registers::OP_LENGTH;
        let (first, second) = (registers.rdi, registers.rsi);
        let result = match registers.rax {
            OP_MAP | OP_PROTECT | OP_MOVE | OP_MOVING => {
                let Some(result) = self.change(registers)? else {
                    return Ok(());
                };
                registers.finish_op(result);
                return self.offer_spares();
            }
            OP_HOLDERS => self.holders(first)?,
            OP_YIELD => {
                registers.finish_op(0);
                self.thread.set_waiting(Waiting::Argument);
                return Err(Exit(EXIT_YIELDED, [first, 0, 0]));
            }
            OP_NEW_THREAD if first < second && second <= ADDRESS_END => {
                self.new_thread([first, second])?
            }
            OP_END if first >= END_FIRST_OWN => return self.kill(first),
            OP_FORK => {
                self.thread.set_waiting(Waiting::Fork);
                let tables = self.enclave.tables().load(Relaxed);
                let pool = self.enclave.pool_size().load(Relaxed);
                return Err(Exit(EXIT_NEEDS_FORK, [tables, pool, 0]));
            }
            OP_FIRST_OF_SERVICE.. if self.own_page(&self.lock()?, first)?.is_some() => {
                self.thread.set_waiting(Waiting::Service);
                return Err(Exit::plain(EXIT_NEEDS_SERVICE));
            }
            _ => ERROR_BAD_REQUEST,
        };
        registers.finish_op(result);
        Ok(())
    }

    #[inline(never)]
    fn new_thread(self, stack: [u64; 2]) -> Result<u64, Exit> {
        let space = self.lock()?;
        // Linux can find out which frames are threads, so a vault could signal with them.
        if !self.is_open() {
            return Ok(ERROR_BAD_REQUEST);
        }
        let thread = Thread::create(&space, stack)?;
        thread.release(self.enclave.memory);
        Ok(thread.handle)
    }
}
