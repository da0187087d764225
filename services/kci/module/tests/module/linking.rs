use veil_module::{Item, Kernel, Module, Part};

use crate::support::elf::*;
use crate::support::*;

fn linked(elf: &Elf) -> Linked {
    link(&elf.to_bytes(), &kernel(), usize::MAX, 0).unwrap()
}

fn with_text(code: &[u8]) -> Elf {
    let mut elf = Elf::new("test");
    elf.add(".text", CODE, code);
    elf
}

/// Where the four bytes at `offset` of the text lead, as the last of an instruction.
fn destination(text: &[u8], offset: usize) -> u64 {
    let distance = i32::from_le_bytes(*text[offset..].first_chunk().unwrap());
    (TEXT + offset as u64 + 4).wrapping_add_signed(distance.into())
}

#[test]
fn sections_are_packed_in_order_with_int3_between() {
    let mut elf = with_text(b"\x01\x02\x03");
    elf.add(".init.text", CODE, b"\x04");
    elf.add(".exit.text", CODE, b"\x05").alignment = 16;
    elf.add(".text.unlikely", CODE, &[6; 4080]);
    let Linked { core, init, .. } = linked(&elf);
    let mut expected = vec![0xcc; 8192];
    expected[..3].copy_from_slice(b"\x01\x02\x03");
    expected[16] = 5;
    expected[17..4097].fill(6);
    assert_eq!(core, expected);
    assert_eq!(init, [&[4][..], &[0xcc; 4095]].concat());
}

#[test]
fn both_tables_of_exports_count() {
    let mut elf = Elf::sample();
    let with_gpl = linked(&elf).exports;
    assert_eq!(with_gpl.len(), 1);
    elf.section("__ksymtab_gpl").name = "__ksymtab".into();
    assert_eq!(linked(&elf).exports, with_gpl);
}

#[test]
fn each_kind_of_section_has_its_part() {
    let cases = [
        (".rodata", READ_ONLY, base(Part::ReadOnly)),
        (
            ".data..ro_after_init",
            WRITABLE,
            base(Part::ReadOnlyAfterInit),
        ),
        (".data", WRITABLE, base(Part::Data) + STRUCT_SIZE as u64),
        (".init.data", WRITABLE, base(Part::InitData)),
        (".init.rodata", READ_ONLY, base(Part::InitReadOnly)),
        (".init.text", CODE, base(Part::InitText)),
        (".data..percpu", WRITABLE, PER_CPU),
    ];
    for (name, flags, address) in cases {
        let mut elf = with_text(&[0; 8]);
        elf.add("__versions", READ_ONLY, &[0; 64]);
        elf.add(name, flags, &[0; 8]);
        elf.relocate(".text", 0, R_64, name, 3);
        assert_eq!(
            linked(&elf).core[..8],
            (address + 3).to_le_bytes(),
            "{name}"
        );
    }
}

#[test]
fn each_kind_of_relocation_is_applied() {
    let mut elf = with_text(&[0; 32]);
    elf.add(".data..percpu", WRITABLE, &[0; 8]);
    elf.define("optional", 0x20, 0, 0);
    elf.relocate(".text", 0, R_32S, "kernel_data", 8);
    elf.relocate(".text", 4, R_32, ".data..percpu", 0);
    elf.relocate(".text", 8, R_PLT32, "kernel_function", -4);
    elf.relocate(".text", 12, R_PC32, ".data..percpu", -4);
    elf.relocate(".text", 16, R_PC64, ".text", 0);
    elf.relocate(".text", 24, R_64, "optional", 0);
    let text = linked(&elf).core;
    assert_eq!(text[..8], [8, 0, 0, 0x81, 0x40, 0, 3, 0]);
    assert_eq!(
        [destination(&text, 8), destination(&text, 12)],
        [KERNEL_SYMBOL, PER_CPU]
    );
    assert_eq!(text[16..32], [(-16_i64).to_le_bytes(), [0; 8]].concat());
}

#[test]
fn a_return_becomes_what_the_kernel_chose() {
    let mut elf = with_text(b"\xe9\0\0\0\0");
    elf.relocate(".text", 1, R_PLT32, "__x86_return_thunk", -4)
        .return_site(".text", 0);
    assert_eq!(linked(&elf).core[..5], *b"\xc3\xcc\xcc\xcc\xcc");
    let kernel = Kernel {
        return_thunk: Some(KERNEL_SYMBOL + 0x40),
        ..kernel()
    };
    let text = link(&elf.to_bytes(), &kernel, usize::MAX, 0).unwrap().core;
    assert_eq!(
        (text[0], destination(&text, 1)),
        (0xe9, KERNEL_SYMBOL + 0x40)
    );
}

#[test]
fn an_alternative_follows_its_feature_and_flags() {
    let (kept, replaced) = (b"\x01\x02\x03\x04", b"\x05\x0f\x1f\x00");
    for (feature, flags, expected) in [
        (PRESENT_FEATURE, 0, replaced),
        (ABSENT_FEATURE, 0, kept),
        (PRESENT_FEATURE, 1, kept),
        (ABSENT_FEATURE, 1, replaced),
        (PRESENT_FEATURE, 2, kept),
    ] {
        let mut elf = with_text(kept);
        elf.add(".altinstr_replacement", CODE, b"\x05");
        elf.alternative((0, 4), (0, 1), feature, flags);
        assert_eq!(linked(&elf).core[..4], *expected, "{feature} {flags}");
    }
}

#[test]
fn nested_alternatives_share_the_largest_site_and_the_last_one_wins() {
    for (outer, expected) in [
        (ABSENT_FEATURE, b"\x05\x66\x90"),
        (PRESENT_FEATURE, b"\x06\x07\x08"),
    ] {
        let mut elf = with_text(b"\x01\x90\x90");
        elf.add(".altinstr_replacement", CODE, b"\x05\x06\x07\x08");
        elf.alternative((0, 1), (0, 1), PRESENT_FEATURE, 0)
            .alternative((0, 3), (1, 3), outer, 0);
        assert_eq!(linked(&elf).core[..3], *expected);
    }
}

#[test]
fn a_replacement_keeps_its_destinations_when_it_moves() {
    let mut elf = with_text(&[0x90; 24]);
    let name = ".altinstr_replacement";
    elf.add(
        name,
        CODE,
        b"\xcc\xe8\0\0\0\0\xe9\0\0\0\0\xb8\0\0\0\0\xe9\0\0\0\0",
    );
    elf.relocate(name, 2, R_PLT32, "kernel_function", -4);
    elf.relocate(name, 7, R_PC32, name, 11 - 4);
    elf.relocate(name, 12, R_32S, "kernel_data", 0);
    elf.relocate(name, 17, R_PLT32, "__x86_return_thunk", -4)
        .return_site(name, 16);
    elf.alternative((2, 20), (1, 20), PRESENT_FEATURE, 0);
    let text = linked(&elf).core;
    assert_eq!(
        [destination(&text, 3), destination(&text, 8)],
        [KERNEL_SYMBOL, TEXT + 12]
    );
    assert_eq!(text[12..22], *b"\xb8\0\0\0\x81\xc3\xcc\xcc\xcc\xcc");
}

#[test]
fn a_replacements_jump_stays_relative_only_within_the_replacement() {
    let name = ".altinstr_replacement";
    for (section, offset, expected) in [(".text", 3, TEXT + 3), (name, 6, TEXT + 16 + 6)] {
        let mut elf = with_text(&[0x90; 16]);
        elf.add(name, CODE, b"\xe9\0\0\0\0\xcc\xc3");
        elf.relocate(name, 1, R_PC32, section, offset - 4);
        elf.alternative((8, 5), (0, 5), PRESENT_FEATURE, 0);
        assert_eq!(destination(&linked(&elf).core, 9), expected);
    }
}

#[test]
fn exports_functions_and_sites_are_reported() {
    let mut elf = with_text(b"\xe8\0\0\0\0\x0f\x84\0\0\0\0\x66\x90\xe9\0\0\0\0");
    elf.add(
        ".static_call.text",
        CODE,
        b"\xc3\xcc\x90\x90\x90\x0f\xb9\xcc",
    );
    elf.function("__SCT__mine", ".static_call.text", 0);
    elf.function("work", ".text", 0).export("work");
    elf.function("work.cold", ".text", 5)
        .function("__pfx_rest", ".text", 11);
    elf.jump_label(11, 0).jump_label(13, 5);
    elf.static_call(0, "kernel_key", 2)
        .static_call(5, "kernel_key", 1);
    let (linked, key) = (linked(&elf), KERNEL_SYMBOL);
    let label = |site, target, size| Item::JumpLabel {
        address: TEXT + site,
        target: TEXT + target,
        size,
        key,
    };
    let call = |site, tail, condition| Item::StaticCall {
        address: TEXT + site,
        key,
        tail,
        condition,
    };
    assert_eq!(linked.exports, [(b"work".to_vec(), TEXT)]);
    assert_eq!(
        linked.items,
        [
            Item::Trampoline { address: TEXT + 18 },
            Item::Function { address: TEXT },
            label(11, 0, 2),
            label(13, 5, 5),
            call(0, false, None),
            call(5, true, Some(0x84)),
        ]
    );
    assert_eq!(
        Module::parse(&elf.to_bytes(), &kernel()).unwrap().name(),
        "test"
    );
}

#[test]
fn the_order_of_a_tables_relocations_does_not_matter() {
    let mut elf = Elf::sample();
    for table in [".altinstructions", "__jump_table", "__ksymtab_gpl"] {
        elf.section(table).relocations.reverse();
    }
    assert_eq!(linked(&elf), linked(&Elf::sample()));
}
