//! A program's page tables. Memory is mapped at its own address; only stacks lie elsewhere.

#![allow(unsafe_code, reason = "builds and loads page tables")]

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering};

use spin::Mutex;
use veil_abi::layout::{C_BIT, FIRMWARE, OVMF, PAGE_SIZE, SPARE_RAM};
use veil_abi::stop::Reason;
use x86_64::registers::control::{Cr3, Cr3Flags};
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageSize, PageTable, PageTableFlags as Flags,
    PhysFrame, Size1GiB, Size2MiB, Size4KiB,
};
use x86_64::{PhysAddr, VirtAddr};

use crate::arena::{Arena, STACK_SIZE, address_of};
use crate::machine::DEVICE_HOLE;
use crate::page::ADDRESS_LIMIT;

pub(crate) const PRIVATE: u64 = 1 << C_BIT;
const TEXT: Flags = Flags::PRESENT;
const READ_ONLY: Flags = TEXT.union(Flags::NO_EXECUTE);
pub(crate) const DATA: Flags = READ_ONLY.union(Flags::WRITABLE);

/// The stack of vCPU n ends n strides above this. The gap below each is its guard page.
pub const STACKS: u64 = ADDRESS_LIMIT;
pub const STACK_STRIDE: u64 = STACK_SIZE as u64 + PAGE_SIZE;

/// The host can run a replica at any time, so vCPUs other than 0 wait for this to be set.
pub static PAGE_TABLE_ROOT: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    static entry: u8;
    static rodata_start: u8;
    static data_start: u8;
    static boot_stack_guard: u8;
}

/// The root, 4 tables for RAM, 6 for the firmware, and 7 for the stacks of 64 vCPUs.
const TABLE_COUNT: usize = 18;

/// In zeroed memory, so that the image holds no bytes for them.
static mut TABLES: [PageTable; TABLE_COUNT] = [const { PageTable::new() }; _];
/// Guards `TABLES` too.
static POOL: Mutex<Pool> = Mutex::new(Pool { used: 1 });

struct Pool {
    used: usize,
}

fn table(index: usize) -> PhysFrame {
    PhysFrame::containing_address(PhysAddr::new(&raw const TABLES as u64)) + index as u64
}

// SAFETY: it gives each of the tables behind the root once.
unsafe impl FrameAllocator<Size4KiB> for Pool {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        self.used += 1;
        (self.used <= TABLE_COUNT).then(|| table(self.used - 1))
    }
}

/// # Safety
/// The mapping gives no second address to a Rust object.
unsafe fn map<S: PageSize>(address: u64, physical: u64, flags: Flags)
where
    for<'a> OffsetPageTable<'a>: Mapper<S>,
{
    let page = Page::<S>::containing_address(VirtAddr::new(address));
    let frame = PhysFrame::containing_address(PhysAddr::new(physical));
    let mut pool = POOL.lock();
    // SAFETY: the lock is held, and the tables lie at their own addresses. Walks are always
    // private, so only leaves need the C-bit.
    let mapped = unsafe {
        let root = &mut *(&raw mut TABLES).cast();
        OffsetPageTable::new(root, VirtAddr::zero()).map_to_with_table_flags(
            page,
            frame,
            flags,
            Flags::PRESENT | Flags::WRITABLE,
            &mut *pool,
        )
    };
    assert!(mapped.is_ok());
}

/// Hangs a table of the next level under the root, unless one is there already.
///
/// # Safety
/// The table lives for good, and gives no second address to a Rust object.
pub(crate) unsafe fn attach(address: u64, table: u64) -> Option<()> {
    let _pool = POOL.lock();
    // SAFETY: the lock is held.
    let root: &mut PageTable = unsafe { &mut *(&raw mut TABLES).cast() };
    let link = &mut root[VirtAddr::new(address).p4_index()];
    let flags = Flags::PRESENT | Flags::WRITABLE;
    link.is_unused()
        .then(|| link.set_addr(PhysAddr::new(table), flags))
}

/// Leaves the boot tables, in which everything is writable and executable.
///
/// # Safety
/// No Rust object lies in `shared`.
pub unsafe fn init(shared: &Range<u64>, executable_ram: bool) {
    let text = &raw const entry as u64..&raw const rodata_start as u64;
    let rodata = text.end..&raw const data_start as u64;
    for address in FIRMWARE.step_by(PAGE_SIZE as usize) {
        let (physical, flags) = match address {
            _ if address == &raw const boot_stack_guard as u64 => continue,
            _ if shared.contains(&address) => (address, DATA),
            _ if text.contains(&address) => (address | PRIVATE, TEXT),
            _ if rodata.contains(&address) => (address | PRIVATE, READ_ONLY),
            _ => (address | PRIVATE, DATA),
        };
        // SAFETY: an identity mapping.
        unsafe { map::<Size4KiB>(address, physical, flags) };
    }
    let large = |range: Range<u64>| range.step_by(Size2MiB::SIZE as usize);
    for address in large(SPARE_RAM).chain(large(OVMF)) {
        // SAFETY: an identity mapping.
        unsafe { map::<Size2MiB>(address, address | PRIVATE, DATA) };
    }
    let mut ram = DATA;
    ram.set(Flags::NO_EXECUTE, !executable_ram);
    for address in (0..ADDRESS_LIMIT).step_by(Size1GiB::SIZE as usize) {
        if address != DEVICE_HOLE.start {
            // SAFETY: an identity mapping.
            unsafe { map::<Size1GiB>(address, address | PRIVATE, ram) };
        }
    }
    // SAFETY: the program, its data and its stack are mapped where they were.
    unsafe { Cr3::write(table(0), Cr3Flags::empty()) };
}

/// Gives the other vCPUs their stacks, and lets them enter `main` when the host first runs them.
pub fn admit_other_cpus(arena: &mut Arena, cpus: usize) -> Result<(), Reason> {
    for cpu in 1..cpus as u64 {
        let bottom = STACKS + cpu * STACK_STRIDE - STACK_SIZE as u64;
        let stack = address_of(arena.take(STACK_SIZE)?);
        for offset in (0..STACK_SIZE as u64).step_by(PAGE_SIZE as usize) {
            // SAFETY: the only reference to this memory has ended.
            unsafe { map::<Size4KiB>(bottom + offset, (stack + offset) | PRIVATE, DATA) };
        }
    }
    PAGE_TABLE_ROOT.store(table(0).start_address().as_u64(), Ordering::Release);
    Ok(())
}
