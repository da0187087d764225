use std::ops::Range;

use igvm::{IgvmDirectiveHeader as Directive, IgvmFile, IgvmInitializationHeader, IgvmRevision};
use igvm_defs::{IgvmPageDataFlags, IgvmPageDataType};
use veil_abi::config::{self, BootConfig};
use veil_abi::enc::gate::IMAGE_OFFSET;
use veil_abi::layout::{self, GATE, LOADER, MONITOR, SERVICES};
use veil_abi::vmsa::{LINUX_FEATURES, TRUSTED_FEATURES};
use veil_igvm::{Checks, Image, Ovmf, Policy, Program, Trusted, measure};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const CODE: u64 = 5;
const DATA: u64 = 6;

/// Each segment is its flags, address, size in the file and size in memory.
fn elf(entry: u64, segments: &[[u64; 4]]) -> Vec<u8> {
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
fn program(room: Range<u64>) -> Program {
    let start = room.start + if room == GATE { IMAGE_OFFSET } else { 0 };
    let segments = [
        [CODE, start, 0x1001, 0x1001],
        [DATA, start + 0x2000, 8, 0x2001],
    ];
    Program::load(&elf(start, &segments), room).unwrap()
}

fn image() -> Image {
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

fn parsed(image: &Image) -> IgvmFile {
    IgvmFile::new_from_binary(&image.serialize().unwrap(), None).unwrap()
}

fn pages(file: &IgvmFile, kind: IgvmPageDataType) -> Vec<(u64, &[u8])> {
    let pages = file
        .directives()
        .iter()
        .filter_map(|directive| match directive {
            Directive::PageData {
                gpa,
                data_type,
                data,
                ..
            } if *data_type == kind => Some((*gpa, &data[..])),
            _ => None,
        });
    pages.collect()
}

fn bytes_in(file: &IgvmFile, range: Range<u64>) -> Vec<u8> {
    let pages = pages(file, IgvmPageDataType::NORMAL)
        .into_iter()
        .filter(|(gpa, _)| range.contains(gpa));
    pages
        .flat_map(|(_, data)| if data.is_empty() { &[0; 0x1000] } else { data })
        .copied()
        .collect()
}

fn entry_and_features(file: &IgvmFile) -> (u64, u64) {
    let Some(Directive::SnpVpContext {
        gpa: layout::LAUNCH_VMSA,
        vmsa,
        ..
    }) = file.directives().last()
    else {
        panic!("the VMSA is not last");
    };
    (vmsa.rip, vmsa.sev_features.into())
}

/// The test image with other directives, and no policy.
fn edited(edit: impl FnOnce(&mut Vec<Directive>)) -> Vec<u8> {
    let file = parsed(&image());
    let mut directives = file.directives().to_vec();
    edit(&mut directives);
    let file = IgvmFile::new(
        IgvmRevision::V1,
        file.platforms().to_vec(),
        Vec::new(),
        directives,
    );
    let mut bytes = Vec::new();
    file.unwrap().serialize(&mut bytes).unwrap();
    bytes
}

#[test]
fn every_page_of_a_program_is_measured_and_the_config_says_how_many() {
    let file = parsed(&image());
    let mut expected = vec![0; 0x5000];
    expected[..0x1001].fill(0xcc);
    expected[0x2000..0x2008].fill(0xcc);
    for room in [MONITOR, GATE, SERVICES, LOADER] {
        assert!(bytes_in(&file, room) == expected);
    }
    let config = BootConfig::read_from_bytes(&bytes_in(&file, layout::CONFIG..layout::CPUID_PAGE))
        .ok()
        .unwrap();
    assert_eq!(
        (config.magic, config.linux_features),
        (config::MAGIC, LINUX_FEATURES)
    );
    assert_eq!(
        (config.services.text_size, config.services.size),
        (0x2000, 0x5000)
    );
    assert_eq!(
        pages(&file, IgvmPageDataType::SECRETS),
        [(layout::SECRETS_PAGE, &[][..])]
    );
    assert_eq!(entry_and_features(&file), (MONITOR.start, TRUSTED_FEATURES));
}

#[test]
fn without_a_monitor_the_loader_starts_and_linux_has_the_secrets() {
    let file = parsed(&Image {
        trusted: None,
        ..image()
    });
    assert!(bytes_in(&file, MONITOR.start..LOADER.start).is_empty());
    assert_eq!(
        pages(&file, IgvmPageDataType::SECRETS),
        [(layout::LINUX_SECRETS_PAGE, &[][..])]
    );
    assert_eq!(entry_and_features(&file), (LOADER.start, LINUX_FEATURES));
}

#[test]
fn the_config_is_in_the_digest_and_the_policy_is_not() {
    let digest = |image: &Image| measure(&image.serialize().unwrap()).unwrap().digest;
    let policy = |image: &Image| match parsed(image).initializations() {
        [IgvmInitializationHeader::GuestPolicy { policy, .. }] => *policy,
        other => panic!("{other:?}"),
    };
    let debug = Image {
        policy: Policy { debug: true },
        ..image()
    };
    assert_eq!((policy(&image()), policy(&debug)), (0x30000, 0xb0000));
    assert_eq!(digest(&debug), digest(&image()));

    let mut changed = image();
    *changed.config.settings.last_mut().unwrap() = 1;
    assert_ne!(digest(&changed), digest(&image()));
}

#[test]
fn a_program_that_does_not_fit_the_layout_is_refused() {
    let start = LOADER.start;
    let text = [CODE, start, 16, 16];
    for (file, cause) in [
        (b"#!/bin/sh".to_vec(), "not an ELF file"),
        (elf(MONITOR.start, &[text]), "entry point is 0xff000000"),
        (elf(start, &[]), "no segment"),
        (
            elf(start, &[[CODE | DATA, start, 16, 16]]),
            "read-only code",
        ),
        (
            elf(start, &[text, [DATA, start + 16, 8, 8]]),
            "last page of code",
        ),
        (
            elf(start, &[text, [CODE, start + 0x1000, 8, 8]]),
            "only the first",
        ),
        (
            elf(start, &[text, [DATA, LOADER.end - 1, 0, 2]]),
            "runs past",
        ),
        (
            elf(start, &[text, [DATA, start + 0x1000, 0, u64::MAX]]),
            "runs past",
        ),
        (elf(start, &[[CODE, start, 0x3000, 0x3000]]), "cut short"),
    ] {
        let message = Program::load(&file, LOADER).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_large_page_measures_as_its_small_ones() {
    let page = |gpa, is_large| Directive::PageData {
        gpa,
        compatibility_mask: 1,
        flags: IgvmPageDataFlags::new().with_is_2mb_page(is_large),
        data_type: IgvmPageDataType::NORMAL,
        data: Vec::new(),
    };
    let large = edited(|it| it.insert(0, page(0, true)));
    let small = edited(|it| drop(it.splice(..0, (0..512).map(|index| page(index << 12, false)))));
    assert_eq!(
        measure(&large).unwrap().digest,
        measure(&small).unwrap().digest
    );
}

#[test]
fn an_order_that_qemu_would_change_is_noticed() {
    let suits = |edit: fn(&mut Vec<Directive>)| measure(&edited(edit)).unwrap().order_suits_qemu;
    assert!(suits(|_| {}));
    assert!(!suits(|directives| directives.rotate_right(1)));
    assert!(!suits(|directives| directives[..9].rotate_right(1)));
}

#[test]
fn a_wrong_file_is_refused_with_its_cause() {
    let good = image().serialize().unwrap();
    let mut flipped = good.clone();
    flipped[100] ^= 1;
    for (file, cause) in [
        (&[][..], "not an IGVM file"),
        (&good[..10], "cut short"),
        (&good[..5000], "ends at byte 5000"),
        (&flipped, "checksum"),
        (&edited(|it| drop(it.pop())), "no SEV-SNP VMSA"),
    ] {
        let message = format!("{:#}", measure(file).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
    for bit in 32..24 * 8 {
        let mut damaged = good.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(measure(&damaged).is_err(), "bit {bit} of the first header");
    }
}

/// The start, size and kind of what an OVMF needs: secrets, CPUID, a calling area, and other RAM.
const SECTIONS: [[u32; 3]; 4] = [
    [0x80_d000, 0x1000, 2],
    [0x80_e000, 0x1000, 3],
    [0x80_f000, 0x1000, 4],
    [0x81_0000, 0x4000, 1],
];
const HASHES: (&str, [u32; 2]) = ("7255371f-3a3b-4b04-927b-1da6efa8d454", [0x81_0c00, 0x400]);
const ACPI: (&str, [u32; 2]) = ("6f1c0b5e-93d4-4a7b-8e52-c41d7a30f9b6", [0x81_2000, 0x2000]);

/// 64 KiB of code that starts with its metadata, behind a variable store of one page.
fn ovmf_file(sections: &[[u32; 3]], places: &[(&str, [u32; 2])]) -> Vec<u8> {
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

#[test]
fn ovmfs_code_ends_at_4_gib_and_the_hashes_for_it_are_measured() {
    let with_ovmf = |kernel: &[u8], initrd: &[u8], command_line| {
        let mut ovmf = Ovmf::parse(&ovmf_file(&SECTIONS, &[HASHES, ACPI])).unwrap();
        ovmf.expect(kernel, initrd, command_line);
        let mut image = image();
        image.ovmf = Some(ovmf);
        image
    };
    let file = parsed(&with_ovmf(b"", b"", ""));
    let pages = pages(&file, IgvmPageDataType::NORMAL);
    let (first, bytes) = pages.iter().find(|it| it.0 >= layout::OVMF.start).unwrap();
    assert_eq!((*first, &bytes[..4]), (0xffff_0000, &b"ASEV"[..]));

    let images = [
        with_ovmf(b"", b"", ""),
        with_ovmf(b"a", b"", ""),
        with_ovmf(b"", b"a", ""),
        with_ovmf(b"", b"", "a"),
    ];
    let measured = images.map(|it| measure(&it.serialize().unwrap()).unwrap());
    assert!(measured.iter().all(|it| it.order_suits_qemu));
    let digests = std::collections::BTreeSet::from(measured.map(|it| it.digest.0));
    assert_eq!(digests.len(), 4);
}

#[test]
fn ovmfs_footer_tells_what_it_checks() {
    let checks = |places: &[_]| Ovmf::parse(&ovmf_file(&SECTIONS, places)).unwrap().checks();
    assert_eq!(checks(&[HASHES, ACPI]), Checks::Everything);
    assert_eq!(checks(&[HASHES]), Checks::Hashes);
    assert_eq!(checks(&[(HASHES.0, [0, 0]), ACPI]), Checks::Nothing);
}

#[test]
fn an_ovmf_that_cannot_run_is_refused_with_the_cause() {
    let with_last = |section| ovmf_file(&[&SECTIONS[..], &[section]].concat(), &[]);
    let good = ovmf_file(&SECTIONS, &[]);
    for (file, cause) in [
        (Vec::new(), "not an OVMF file"),
        (good[..0x1000].to_vec(), "not an OVMF file"),
        (good[0x1001..].to_vec(), "not whole pages"),
        (ovmf_file(&SECTIONS[..2], &[]), "no SVSM calling area"),
        (with_last([0x81_3000, 0x1000, 1]), "not free pages"),
        (with_last([0xff00_0000, 0x1000, 1]), "not free pages"),
        (ovmf_file(&SECTIONS[..3], &[HASHES]), "names memory that"),
    ] {
        let message = Ovmf::parse(&file).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
