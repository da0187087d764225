//! What the firmware's files import from `core`, `spin` and `veil_platform`.

#![allow(unsafe_code, reason = "keeps the signatures of what it stands for")]
#![allow(clippy::missing_safety_doc, reason = "none of these has a condition")]

pub use std::{mem, ops, slice};

pub use real_platform::{arena, page};
pub use real_spin::Once;

use crate::machine::Machine;

pub mod sync {
    pub mod atomic {
        pub use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering};

        use crate::machine::Machine;

        /// Names one of the machine's bytes.
        pub struct AtomicU8(pub usize);

        impl AtomicU8 {
            fn step<R>(&self, change: impl FnOnce(&mut u8) -> R) -> R {
                Machine::current().bytes[self.0].step(change)
            }

            pub fn load(&self, _: Ordering) -> u8 {
                self.step(|byte| *byte)
            }

            pub fn store(&self, value: u8, _: Ordering) {
                self.step(|byte| *byte = value);
            }

            pub fn compare_exchange(
                &self,
                old: u8,
                new: u8,
                _: Ordering,
                _: Ordering,
            ) -> Result<u8, u8> {
                self.step(|byte| match *byte == old {
                    true => Ok(std::mem::replace(byte, new)),
                    false => Err(*byte),
                })
            }
        }
    }
}

/// The machine's one lock, around a value that keeps its state in the machine.
#[derive(Default)]
pub struct Mutex<T>(T);
pub struct Guard<T>(T, loom::sync::MutexGuard<'static, ()>);

impl<T: Copy> Mutex<T> {
    pub fn lock(&self) -> Guard<T> {
        Guard(self.0, Machine::current().mutex.lock().unwrap())
    }
}

impl<T> ops::Deref for Guard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> ops::DerefMut for Guard<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

pub mod rmp {
    use std::ops::Range;

    use real_platform::page::Page;
    pub use real_platform::rmp::{Access, InUse, SizeMismatch};
    use veil_abi::Level;
    use veil_abi::layout::PAGE_SIZE;

    use crate::machine::{Frame, Machine};

    /// Passes over the gate's own pages, which lie in this process's memory.
    fn each(range: Range<u64>, change: impl Fn(&mut Frame)) {
        for address in Machine::addresses().filter(|address| range.contains(address)) {
            Machine::current().frame(address, |frame| {
                assert!(frame.is_validated, "the firmware would fault");
                change(frame);
            });
        }
        assert!(range.start >= PAGE_SIZE, "the firmware's own frame changed");
    }

    pub unsafe fn validate(page: Page) -> Result<(), SizeMismatch> {
        Machine::current().frame(page.address(), |frame| {
            assert!(!frame.is_validated, "a frame was validated twice");
            // The host chooses the backing page, and may take one that the monitor has used.
            *frame = Frame {
                is_validated: true,
                holds_a_secret: true,
                ..Frame::default()
            };
        });
        Ok(())
    }

    pub unsafe fn rescind(page: Page) -> Result<(), SizeMismatch> {
        each(page.range(), |frame| frame.is_validated = false);
        Ok(())
    }

    pub unsafe fn zero(range: Range<u64>) {
        each(range, |frame| {
            (frame.holds_a_secret, frame.is_approved) = (false, false)
        });
    }

    pub unsafe fn permit(range: Range<u64>, level: Level, access: Access) {
        each(range, |frame| {
            frame.rights[level as usize] = access.bits();
            frame.cached[level as usize] |= access.bits();
        });
    }

    pub unsafe fn set_vmsa(page: Page, is_vmsa: bool, linux_reads: bool) -> Result<(), InUse> {
        each(page.range(), |frame| {
            frame.is_vmsa = is_vmsa;
            frame.rights[Level::Linux as usize] = u8::from(linux_reads) * Access::READ.bits();
        });
        Ok(())
    }

    pub fn flush_all() {
        for address in Machine::addresses() {
            Machine::current().frame(address, |frame| frame.cached = frame.rights);
        }
    }
}

pub mod guest {
    use std::ops::Range;

    use zerocopy::FromZeros;

    use crate::frames::{Claim, FrameTable, Refusal, State};

    pub struct GuestMemory<Guard = ()>(Guard);

    impl<Guard> GuestMemory<Guard> {
        pub unsafe fn new(_: Range<u64>, guard: Guard) -> Self {
            Self(guard)
        }

        pub fn read<T: FromZeros>(&self, _: usize) -> Result<T, Refusal> {
            Ok(T::new_zeroed())
        }

        pub fn read_into(&self, _: usize, _: &mut [u8]) -> Result<(), Refusal> {
            Ok(())
        }
    }

    #[derive(Clone, Copy)]
    pub struct GuestFrames<const N: usize>(pub FrameTable<'static, N>);

    impl<const N: usize> GuestFrames<N> {
        pub fn table(&self) -> &FrameTable<'static, N> {
            &self.0
        }

        pub fn hold(
            &self,
            frame: u64,
            size: usize,
        ) -> Result<GuestMemory<Claim<'static, N>>, Refusal> {
            self.0
                .claim(frame..frame + size as u64, State::Linux)
                .map(GuestMemory)
        }
    }
}

pub mod handoff {
    use crate::machine::BYTES;
    use crate::rmp::Access;
    use crate::sync::atomic::{AtomicU8, AtomicU64, Ordering};

    pub struct Handoff {
        pub gate_root: AtomicU64,
        pub execution_locked: AtomicU8,
    }

    impl Handoff {
        pub fn linux_rights(&self) -> Access {
            match self.execution_locked.load(Ordering::SeqCst) {
                0 => Access::all(),
                _ => Access::all() - Access::SUPERVISOR_EXECUTE,
            }
        }
    }

    pub fn handoff() -> &'static Handoff {
        static HANDOFF: Handoff = Handoff {
            gate_root: AtomicU64::new(0),
            execution_locked: AtomicU8(BYTES - 1),
        };
        &HANDOFF
    }
}

pub mod window {
    use std::ops::Range;

    use real_platform::page::Page;
    use veil_abi::layout::PAGE_SIZE;

    use crate::machine::Machine;

    #[derive(Clone, Copy, Default)]
    pub struct Window;

    impl Window {
        /// A region's bytes are never read or written here.
        pub fn address(page: usize) -> u64 {
            thread_local!(static START: u64 = vec![0_u8; 8 << 12].leak().as_ptr() as u64);
            START.with(|start| start + page as u64 * PAGE_SIZE)
        }

        pub fn reserve(&mut self, _: usize) -> Option<usize> {
            None
        }

        pub fn unreserve(&mut self, _: usize, _: usize) {}

        pub unsafe fn map(&mut self, page: usize, frame: Page) {
            Machine::current().window.borrow_mut()[page] = frame.address();
        }

        pub unsafe fn unmap(&mut self, _: Range<usize>) {}

        pub fn runs(&self, pages: Range<usize>) -> impl Iterator<Item = Range<u64>> + use<> {
            let frames = Machine::current().window.borrow()[pages].to_vec();
            frames.into_iter().map(|frame| frame..frame + PAGE_SIZE)
        }
    }
}

pub mod vcpu {
    pub struct LinuxVmsa;

    impl LinuxVmsa {
        pub unsafe fn new(_: real_platform::page::Page) -> Self {
            Self
        }
    }
}
