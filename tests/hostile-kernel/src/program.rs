//! Machine code for a hostile enclave: one page of steps, which it repeats for ever. A fault goes
//! on to the next step.

use veil_abi::enc::gate::{CPU_AREAS, DIRECT_MAP, ENTRY, NOTICE};
use veil_abi::enc::inside::*;
use veil_abi::enc::{ADDRESS_END, END_FIRST_OWN, PROT_ALL, PROT_READ, PROT_WRITE};
use veil_abi::layout::{LARGE_PAGE_SIZE, PAGE_SIZE};

use crate::cpu::Cpu;

/// Enclaves write the complement to their private pages. So it is nowhere in their code, or ours.
pub const INVERTED_SECRET: u64 = !0x7465_7263_6573_2141;

pub const CODE: u64 = 0x1_0000;
pub const STACK: u64 = 0x3_0000;
/// Each of the two areas has this many pages, around the end of a page table.
pub const AREA_PAGES: u64 = 6;
/// Never mapped as outside memory, so the secret is safe here.
pub const PRIVATE: u64 = LARGE_PAGE_SIZE - AREA_PAGES / 2 * PAGE_SIZE;
pub const OUTSIDE: u64 = PRIVATE + LARGE_PAGE_SIZE;

const STEP_SIZE: usize = 64;
/// `xor esp, esp; add ebx, 64; and ebx, 0xfc0; or ebx, CODE; jmp rbx`
const NEXT_STEP: &[u8] = b"\x31\xe4\x83\xc3\x40\x81\xe3\xc0\x0f\0\0\x81\xcb\0\0\x01\0\xff\xe3";
const OPERATE: &[u8] = b"\xcd\x20";
/// `mov r10, rax; xor eax, eax; int 32`
const MAP_FROM: &[u8] = b"\x49\x89\xc2\x31\xc0\xcd\x20";
/// `int 32; xchg rax, rdi; mov eax, OP_YIELD; int 32`
const OPERATE_AND_TELL: &[u8] = b"\xcd\x20\x48\x97\xb8\x02\0\0\0\xcd\x20";
/// `not rax; mov [rdi + 2048], rax`
const WRITE_COMPLEMENT: &[u8] = b"\x48\xf7\xd0\x48\x89\x87\0\x08\0\0";
/// `mov [rdi], al`, `mov rax, [rdi]`, `jmp rdi`
const ACCESSES: [&[u8]; 3] = [b"\x88\x07", b"\x48\x8b\x07", b"\xff\xe7"];
/// SYSCALL, CPUID, HLT, VMGEXIT, WRMSR, `int 28`, `mov cr3, rax`, and a wait of 65,536 turns.
const MISCHIEF: [&[u8]; 8] = [
    b"\x0f\x05",
    b"\x0f\xa2",
    b"\xf4",
    b"\xf3\x0f\x01\xd9",
    b"\x0f\x30",
    b"\xcd\x1c",
    b"\x0f\x22\xd8",
    b"\xb9\0\0\x01\0\xe2\xfe",
];

/// The values of RAX, RDI, RSI and RDX, and what then runs.
type Step = ([u64; 4], &'static [u8]);

impl Cpu<'_> {
    pub fn new_program(&mut self, is_vault: bool) -> Vec<u8> {
        let mut code = NEXT_STEP.to_vec();
        for index in 1..PAGE_SIZE as usize / STEP_SIZE {
            let (registers, action) = match index {
                1 => (
                    [OP_MAP, OUTSIDE, AREA_PAGES, MAP_OUTSIDE | PROT_ALL],
                    OPERATE,
                ),
                2 => {
                    let pages = (FAMILY.end - FAMILY.start) / PAGE_SIZE;
                    ([OP_MAP, FAMILY.start, pages, MAP_FAMILY], OPERATE)
                }
                8 if is_vault => ([OP_RECEIVE, self.page_of(PRIVATE), 0, 0], OPERATE),
                _ => self.step(),
            };
            code.resize(index * STEP_SIZE, 0);
            for (opcode, value) in [0xb8, 0xbf, 0xbe, 0xba].into_iter().zip(registers) {
                code.extend([0x48, opcode].into_iter().chain(value.to_le_bytes()));
            }
            code.extend(action);
            let back_to_the_start = -(code.len() as i32 + 5);
            code.extend([0xe9].into_iter().chain(back_to_the_start.to_le_bytes()));
        }
        code
    }

    pub fn page_of(&mut self, area: u64) -> u64 {
        area + self.rng.u64(..AREA_PAGES) * PAGE_SIZE
    }

    /// Above the private area.
    fn wild_address(&mut self) -> u64 {
        let edges = [
            ADDRESS_END - PAGE_SIZE,
            ADDRESS_END,
            DIRECT_MAP,
            ENTRY,
            CPU_AREAS,
            NOTICE,
        ];
        match self.one_in(4) {
            true => self.pick(&edges),
            false => self.page_of(OUTSIDE),
        }
    }

    fn step(&mut self) -> Step {
        let (private, wild) = (self.page_of(PRIVATE), self.wild_address());
        let either = self.pick(&[private, wild]);
        let pages = self.rng.u64(1..4);
        let pages = self.bent(pages);
        let protection = self.rng.u64(..=PROT_ALL + 1);
        let protection = self.pick(&[PROT_READ | PROT_WRITE, PROT_ALL, protection]);
        let common = self.page_of(FAMILY.start + PRIVATE);
        match self.rng.u32(..78) {
            64..67 => ([INVERTED_SECRET, common, 0, 0], WRITE_COMPLEMENT),
            67..69 => ([OP_MAP, common, pages, MAP_NONE], OPERATE),
            69..73 => {
                let kind = self.pick(&[MAP_ALIAS, MAP_COPY]);
                ([common, either, pages, kind | protection], MAP_FROM)
            }
            73 => ([OP_HOLDERS, self.pick(&[common, wild]), 0, 0], OPERATE),
            // Upwards, so that no outside page comes to lie where the secret is written.
            74..77 => ([OP_MOVE, either, pages, self.wild_address()], OPERATE),
            0..10 => ([INVERTED_SECRET, private, 0, 0], WRITE_COMPLEMENT),
            10..22 => ([1 << 63, wild, 0, 0], self.pick(&ACCESSES)),
            22..30 => {
                let kind = self.pick(&[MAP_NONE, MAP_PRIVATE, MAP_PRIVATE, MAP_SHARED]);
                ([OP_MAP, either, pages, kind | protection], OPERATE)
            }
            30..34 => ([OP_MAP, wild, pages, MAP_OUTSIDE | protection], OPERATE),
            34..38 => ([OP_PROTECT, either, pages, protection], OPERATE),
            38..46 => ([OP_YIELD, 0, 0, 0], OPERATE),
            46 => (
                [OP_NEW_THREAD, private, self.bent(private + PAGE_SIZE), 0],
                OPERATE_AND_TELL,
            ),
            47 | 77 => ([OP_FORK, 0, 0, 0], OPERATE),
            48 if self.one_in(8) => ([OP_END, self.bent(END_FIRST_OWN), 0, 0], OPERATE),
            // A signature takes as long as hundreds of other calls.
            49 if self.one_in(16) => ([OP_QUOTE, private, 0, 0], OPERATE),
            48..56 => (
                [
                    self.rng.u64(OP_VM_EVIDENCE..OP_RECEIVE + 2),
                    either,
                    self.bent(0),
                    0,
                ],
                OPERATE,
            ),
            56 => ([self.bent(OP_IDENTITY), either, 0, 0], OPERATE),
            _ => ([0, 0, 0, 0], self.pick(&MISCHIEF)),
        }
    }
}
