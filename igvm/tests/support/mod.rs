//! Makes small programs, images and OVMF files, for the tests and the fuzzer.

use std::ops::Range;

use veil_abi::config::BootConfig;
use veil_abi::enc::gate::IMAGE_OFFSET;
use veil_abi::layout::{GATE, LOADER, MONITOR, SERVICES};
use veil_igvm::{Image, Policy, Program, Trusted};
use zerocopy::{FromZeros, IntoBytes};

pub const CODE: u64 = 5;
pub const DATA: u64 = 6;

/// Each segment is its flags, address, size in the file and size in memory.
pub fn elf(entry: u64, segments: &[[u64; 4]]) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0".to_vec();
    file.extend([entry, 64, 0].as_bytes());
    file.extend([0, 0, 64, 56, segments.len() as u16, 64, 0, 0].as_bytes());
    for &[flags, address, file_size, size] in segments {
        file.extend(
            [
                flags << 32 | 1,
                0x1000,
                address,
                address,
                file_size,
                size,
                0x1000,
            ]
            .as_bytes(),
        );
    }
    file.resize(0x1000, 0);
    file.resize(0x3000, 0xcc);
    file
}

/// Two pages of code, then three of data, of which only the first is in the file.
pub fn program(room: Range<u64>) -> Program {
    let start = room.start + if room == GATE { IMAGE_OFFSET } else { 0 };
    let segments = [
        [CODE, start, 0x1001, 0x1001],
        [DATA, start + 0x2000, 8, 0x2001],
    ];
    Program::load(&elf(start, &segments), room).unwrap()
}

pub fn image() -> Image {
    Image {
        ovmf: None,
        trusted: Some(Trusted {
            monitor: program(MONITOR),
            gate: program(GATE),
            services: program(SERVICES),
        }),
        loader: program(LOADER),
        config: Box::new(BootConfig::new_zeroed()),
        policy: Policy::default(),
    }
}

/// The start, size and kind of what an OVMF needs: secrets, CPUID, a calling area, and other RAM.
pub const SECTIONS: [[u32; 3]; 4] = [
    [0x80_d000, 0x1000, 2],
    [0x80_e000, 0x1000, 3],
    [0x80_f000, 0x1000, 4],
    [0x81_0000, 0x4000, 1],
];
pub const HASHES: (&str, [u32; 2]) = ("7255371f-3a3b-4b04-927b-1da6efa8d454", [0x81_0c00, 0x400]);
pub const ACPI: (&str, [u32; 2]) = ("6f1c0b5e-93d4-4a7b-8e52-c41d7a30f9b6", [0x81_2000, 0x2000]);

/// 64 KiB of code that starts with its metadata, behind a variable store of one page.
pub fn ovmf_file(sections: &[[u32; 3]], places: &[(&str, [u32; 2])]) -> Vec<u8> {
    let guid = |text| uuid::Uuid::parse_str(text).unwrap().to_bytes_le();
    let entry =
        |name, data: &[u8]| [data, (data.len() as u16 + 18).as_bytes(), &guid(name)].concat();
    let mut file = vec![0; 16];
    file.extend(guid("fff12b8d-7696-4c8b-a985-2747075b4f50"));
    file.extend(0x1000_u64.as_bytes());
    file.resize(0x1000, 0);
    file.extend(b"ASEV");
    file.extend([0, 1, sections.len() as u32].as_bytes());
    file.extend(sections.as_bytes());

    let mut entries = entry("dc886566-984a-4798-a75e-5585a7bf67cc", &[0, 0, 1, 0]);
    for (name, place) in places {
        entries.extend(entry(name, place.as_bytes()));
    }
    let footer = entry("96b582de-1fb2-45f7-baea-a366c55a082d", &entries);
    file.resize(0x1_1000 - 32 - footer.len(), 0);
    file.extend(footer);
    file.extend([0x90; 32]);
    file
}
