use veil_module::{Cause, Kernel, Linker, MAX_SECTIONS, Module, Part, Placement, Text};

use crate::support::elf::*;
use crate::support::*;

#[track_caller]
fn assert_refused(content: &[u8], kernel: &Kernel<'_>, cause: Cause, words: &str) {
    let refusal = link(content, kernel, usize::MAX, 0).expect_err(words);
    assert!(
        refusal.cause == cause && refusal.to_string().contains(words),
        "{refusal}"
    );
}

/// The sample is sound until `change` is made.
#[track_caller]
fn refused(cause: Cause, words: &str, change: impl FnOnce(&mut Elf)) {
    let mut elf = Elf::sample();
    link(&elf.to_bytes(), &kernel(), usize::MAX, 0).unwrap();
    change(&mut elf);
    assert_refused(&elf.to_bytes(), &kernel(), cause, words);
}

#[test]
fn a_damaged_header_is_named() {
    for (offset, byte, cause, words) in [
        (1, b'e', Cause::Malformed, "not a little-endian ELF file"),
        (5, 2, Cause::Malformed, "not a little-endian ELF file"),
        (16, 2, Cause::Malformed, "not a relocatable object"),
        (18, 183, Cause::WrongKernel, "ELF machine 183"),
        (47, 0xff, Cause::Malformed, "its section headers"),
        (58, 40, Cause::Malformed, "its section headers"),
        (62, 1, Cause::Malformed, "not a string table"),
    ] {
        let mut content = Elf::sample().to_bytes();
        content[offset] = byte;
        assert_refused(&content, &kernel(), cause, words);
    }
}

#[test]
fn a_module_for_another_kernel_is_named() {
    let content = Elf::sample().to_bytes();
    let newer = Kernel {
        vermagic: b"6.12.1 SMP ",
        ..kernel()
    };
    let words = "for [6.12.0-test SMP mod_unload], and the kernel is [6.12.1 SMP]";
    assert_refused(&content, &newer, Cause::WrongKernel, words);
    let other = Kernel {
        module_struct_size: 704,
        ..kernel()
    };
    assert_refused(&content, &other, Cause::WrongKernel, "640 bytes, not 704");
    refused(Cause::Unsupported, "ftrace", |it| {
        _ = it.add("__mcount_loc", READ_ONLY, &[0; 8])
    });
    refused(Cause::Unsupported, "live patch", |it| {
        it.section(".modinfo").bytes.extend(b"livepatch=Y\0")
    });
}

#[test]
fn a_bad_section_or_symbol_is_named() {
    let malformed = |words, change: fn(&mut Elf)| refused(Cause::Malformed, words, change);
    malformed("writable and executable", |it| {
        it.section(".text").flags |= WRITABLE
    });
    malformed("alignment", |it| it.section(".text").alignment = 24);
    malformed("outside the file", |it| {
        it.section(".data").size = Some(u64::MAX)
    });
    malformed("two __jump_table", |it| {
        _ = it.add("__jump_table", WRITABLE, &[])
    });
    malformed("no .modinfo", |it| {
        it.section(".modinfo").name = "gone".into()
    });
    malformed("no proper name", |it| *it = Elf::new("a verdict=approved"));
    malformed("symbol stray", |it| _ = it.define("stray", 0x10, 900, 0));
    malformed("symbol beyond", |it| {
        let count = u16::from_le_bytes(*it.to_bytes()[60..].first_chunk().unwrap());
        it.define("beyond", 0x10, count.into(), 0);
    });
    malformed("no .gnu.linkonce.this_module", |it| {
        it.section(".gnu.linkonce.this_module").flags = 0
    });
    malformed("replacement in the wrong section", |it| {
        it.section(".altinstr_replacement").flags = READ_ONLY
    });
    refused(Cause::UnknownSymbol, "exports missing", |it| {
        _ = it.relocate(".data", 8, R_64, "missing", 0)
    });
    refused(Cause::TooLarge, "section .bss", |it| {
        let bss = it.add(".bss", WRITABLE, &[]);
        (bss.kind, bss.size) = (8, Some(u64::MAX - 4));
    });
    refused(Cause::TooLarge, "sections", |it| {
        (0..MAX_SECTIONS).for_each(|_| _ = it.add("a", 0, &[]))
    });
}

#[test]
fn a_bad_relocation_or_site_is_named() {
    let malformed = |words, change: fn(&mut Elf) -> &mut Elf| {
        refused(Cause::Malformed, words, |it| _ = change(it))
    };
    malformed(".data+0x9", |it| it.relocate(".data", 9, R_64, ".text", 0));
    malformed(".text+0x0", |it| it.relocate(".text", 0, R_32S, ".text", 0));
    malformed("type 9", |it| it.relocate(".data", 8, 9, ".text", 0));
    malformed("overflows", |it| it.relocate(".text", 1, R_32, ".text", 0));
    malformed("overflows", |it| {
        it.relocate(".text", 1, R_PC32, ".text", 1 << 32)
    });
    malformed("not loaded", |it| {
        it.relocate(".text", 1, R_32S, ".modinfo", 0)
    });
    malformed("outside its text", |it| it.return_site(".data", 0));
    malformed("outside its text", |it| {
        it.return_site("kernel_function", 0)
    });
    malformed("entry 1 of .return_sites", |it| it.return_site(".text", 0));
    malformed("does not fit", |it| {
        it.alternative((0, 1), (0, 2), PRESENT_FEATURE, 0)
    });
    malformed("unknown CPU feature", |it| {
        it.alternative((0, 1), (0, 1), 64, 0)
    });
    malformed("entry 1 of __jump_table", |it| it.jump_label(0, 5));
    malformed("reaches its target", |it| it.jump_label(5, 135));
    malformed("outside its text", |it| it.jump_label(5, -1));
    malformed("entry 1 of .static_call_sites", |it| {
        it.static_call(0, "kernel_key", 1)
    });
}

#[test]
fn addresses_from_linux_are_checked() {
    let content = Elf::sample().to_bytes();
    let place = |placement: Placement| {
        Linker::new(
            Module::parse(&content, &kernel()).unwrap(),
            &placement,
            &kernel(),
        )
    };
    let moved = |part: Part, base| {
        let mut placement = placement();
        placement.bases[part as usize] = base;
        placement
    };
    let per_cpu = |per_cpu| Placement {
        per_cpu,
        ..placement()
    };
    let end = kernel().module_area.end;
    for sound in [
        moved(Part::Text, end - 0x1000),
        moved(Part::InitData, 0),
        per_cpu(0x3_1ff8),
    ] {
        assert!(place(sound).is_ok());
    }
    for (placement, words) in [
        (moved(Part::Data, TEXT + STRIDE + 8), "not aligned"),
        (moved(Part::Text, 0), "outside the module area"),
        (moved(Part::Text, end), "outside the module area"),
        (
            moved(Part::ReadOnly, 0xffff_ffff_ffff_f000),
            "outside the module area",
        ),
        (
            moved(Part::InitData, KERNEL_SYMBOL),
            "outside the module area",
        ),
        (moved(Part::InitText, TEXT), "overlaps Text"),
        (per_cpu(0x3_1ff9), "per-CPU"),
        (per_cpu(0x2_ffff), "per-CPU"),
        (per_cpu(u64::MAX), "per-CPU"),
    ] {
        let refusal = place(placement).err().expect(words);
        assert!(
            refusal.errno() == 22 && refusal.to_string().contains(words),
            "{refusal}"
        );
    }

    let mut text = Text {
        core: &mut [0; 0x2000],
        init: &mut [0; 0x1000],
    };
    let mut linker = place(placement()).unwrap();
    let outcome = linker.step(&content, &kernel(), &mut text, &mut Linked::default(), 1);
    assert_eq!(outcome.unwrap_err().cause, Cause::BadPlacement);
}
