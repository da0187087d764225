use fastrand::Rng;
use veil_abi::kci::*;
use veil_module::Part;
use veil_module::signature::HashKind;
use veil_service::{Error, PAGE_SIZE};
use zerocopy::IntoBytes;

use crate::linux::{CALL, FUNCTION, Linux, assert_refused};
use crate::support::elf::{CODE, Elf, R_PLT32};
use crate::support::{self, PER_CPU, Signer};

const ENOENT: u32 = 2;
const ENOMEM: u32 = 12;
const EINVAL: u32 = 22;
const EFBIG: u32 = 27;
const EKEYREJECTED: u32 = 129;

/// Places for modules, and for their parts, that are far enough apart for the largest.
const SPACING: u64 = 128 << 20;
const FIRST: u64 = support::TEXT;
const SECOND: u64 = FIRST + SPACING;
/// Where `Elf::sample` has its jump label, and where that leads.
const LABEL: [u64; 2] = [FIRST + 5, FIRST + 13];

fn locked() -> Linux {
    let mut linux = Linux::start(&[("kci.keys", &Signer(1).key().to_string())]);
    linux.lock();
    linux
}

fn signed(elf: &Elf) -> Vec<u8> {
    Signer(1).sign(&elf.to_bytes(), HashKind::Sha384)
}

/// A checked module, and what Linux means to say next.
struct Load {
    number: u32,
    placement: KciPlacement,
    text: Vec<u64>,
    init: Vec<u64>,
    rest: Vec<u64>,
}

impl Load {
    fn check(linux: &Linux, elf: &Elf, base: u64, sites: &[[u64; 2]]) -> Self {
        Self::check_apart(linux, elf, [base; 2], sites)
    }

    fn check_apart(linux: &Linux, elf: &Elf, [text, base]: [u64; 2], sites: &[[u64; 2]]) -> Self {
        let checked = linux.check(&signed(elf));
        assert_eq!((checked.state, checked.error), (KCI_DONE, 0));
        let content = elf.to_bytes();
        assert_eq!(checked.length as usize, content.len());

        let parsed = veil_module::Module::parse(&content, &support::kernel()).unwrap();
        let allocate = |size| linux.allocate(&vec![0xa5; size]);
        let mut bases = Part::ALL.map(|part| base + SPACING - part as u64 * support::STRIDE);
        bases[Part::Text as usize] = text;
        let placement = veil_module::Placement {
            bases,
            per_cpu: PER_CPU,
        };
        let again = veil_module::Module::parse(&content, &support::kernel()).unwrap();
        let linker = veil_module::Linker::new(again, &placement, &support::kernel());
        let address = |index| linker.as_ref().ok()?.section_address(index);
        let sections = Vec::from_iter((0..64).map(|index| address(index).unwrap_or(0)));
        let rest = [
            allocate(checked.catalog_pages as usize * PAGE_SIZE),
            linux.allocate(sites.as_bytes()),
            linux.allocate(sections.as_bytes()),
            allocate(parsed.size(Part::ReadOnly)),
        ];
        Self {
            number: checked.module,
            placement: KciPlacement {
                bases,
                sizes: Part::ALL.map(|part| parsed.size(part) as u64),
                per_cpu: PER_CPU,
                sites: sites.len() as u64,
                sections: sections.len() as u64,
            },
            text: allocate(parsed.size(Part::Text)),
            init: allocate(parsed.size(Part::InitText)),
            rest: rest.concat(),
        }
    }

    fn link(&self, linux: &Linux) -> KciProgress {
        let frames = [&self.text[..], &self.init, &self.rest].concat();
        linux.job(KCI_LINK, self.number, self.placement.as_bytes(), &frames)
    }

    fn finish(&self, linux: &Linux, call: u32) {
        assert_eq!(linux.job(call, self.number, &[], &[]).state, KCI_DONE);
    }
}

fn load(linux: &Linux, elf: &Elf, base: u64) -> Load {
    let load = Load::check(linux, elf, base, &[]);
    assert_eq!(load.link(linux).state, KCI_DONE);
    load
}

fn are_executable(linux: &Linux, frames: &[u64]) -> bool {
    let state = linux.memory.frames();
    frames.iter().all(|frame| state.executable.contains(frame))
}

fn are_back(linux: &Linux, frames: &[u64]) -> bool {
    frames
        .iter()
        .all(|&frame| linux.memory.frames().is_own(frame))
}

fn user_of_sample() -> Elf {
    let mut elf = Elf::new("user");
    elf.add(".text", CODE, b"\xe9\0\0\0\0");
    elf.relocate(".text", 1, R_PLT32, "work", -4);
    elf
}

#[test]
fn a_module_runs_from_its_link_to_its_release() {
    let linux = locked();
    let held = linux.memory.frames().held();
    let executable = linux.memory.frames().executable.clone();
    let module = Load::check(&linux, &Elf::sample(), FIRST, &[LABEL, [FIRST, 0]]);
    assert_eq!(linux.modules_after(0), "");
    assert_eq!(module.link(&linux).state, KCI_DONE);

    let text = linux.memory.frames().contents(&module.text);
    assert_eq!(text[..7], [0x0f, 0x1f, 0x44, 0, 0, 0xeb, 6]);
    assert_eq!(text[100..], [0xcc; PAGE_SIZE - 100]);
    assert!(are_executable(&linux, &module.text) && are_executable(&linux, &module.init));
    assert_eq!(linux.memory.frames().executable.len(), executable.len() + 2);
    let list = linux.modules_after(0);
    let [number, name, hash, signer] = Vec::from_iter(list.split_whitespace())[..] else {
        panic!("{list}")
    };
    assert_eq!((number, name, signer), ("1", "sample", &*"01".repeat(32)));
    let identity = format!("name={name} hash={hash} signer={signer}");
    assert_eq!(
        linux.last_event(),
        format!("op=module-load verdict=approved {identity}")
    );
    assert_eq!(linux.modules_after(1), "");

    module.finish(&linux, KCI_END_INIT);
    assert!(are_back(&linux, &module.init) && are_executable(&linux, &module.text));
    module.finish(&linux, KCI_RELEASE);
    assert_eq!(linux.last_event(), format!("op=module-unload {identity}"));
    assert_eq!(linux.memory.frames().held(), held);
    assert_eq!(linux.memory.frames().executable, executable);
    assert_eq!(linux.status("approved_modules"), "1");
}

#[test]
fn a_modules_exports_functions_and_sites_count_only_while_it_is_loaded() {
    let linux = locked();
    let assert_unknown = || {
        assert_refused(linux.check(&signed(&user_of_sample())), ENOENT, "work");
        assert_eq!(linux.patch(CALL, FIRST), Err(Error::DENIED));
        assert_eq!(linux.patch(FIRST, FUNCTION), Err(Error::DENIED));
    };
    let sample = Load::check(&linux, &Elf::sample(), FIRST, &[]);
    assert_unknown();

    // Without the last frame, its text and its catalog are written, but it is not approved.
    let frames = [&sample.text[..], &sample.init, &sample.rest].concat();
    let (placement, mut frames) = (sample.placement.as_bytes(), &frames[..]);
    for _ in 0..10 {
        let offered = &frames[..frames.len() - 1];
        let progress = linux.step(KCI_LINK, sample.number, placement, offered);
        frames = &frames[progress.unwrap().frames_taken as usize..];
    }
    assert_eq!(frames.len(), 1);
    assert_unknown();

    linux.job(KCI_LINK, sample.number, placement, frames);
    let user = load(&linux, &user_of_sample(), SECOND);
    let distance = (-(SPACING as i32) - 5).to_le_bytes();
    assert_eq!(linux.memory.frames().contents(&user.text)[1..5], distance);
    assert_eq!(linux.patch(CALL, FIRST), Ok(()));
    assert_eq!(linux.patch(FIRST, FUNCTION), Ok(()));

    sample.finish(&linux, KCI_RELEASE);
    assert_unknown();
}

#[test]
fn a_site_may_begin_with_a_function_of_the_module_or_of_the_kernel() {
    for target in [FIRST, FUNCTION] {
        let linux = locked();
        let module = Load::check(&linux, &Elf::sample(), FIRST, &[[FIRST, target]]);
        assert_eq!(module.link(&linux).state, KCI_DONE);
        assert_eq!(linux.memory.frames().contents(&module.text)[0], 0xe8);
    }
}

#[test]
fn a_function_of_init_text_is_no_target_once_that_text_has_gone() {
    let linux = locked();
    let mut elf = Elf::sample();
    elf.function("setup", ".init.text", 0);
    let module = load(&linux, &elf, FIRST);
    let setup = module.placement.bases[Part::InitText as usize];
    assert_eq!(linux.patch(CALL, setup), Ok(()));
    module.finish(&linux, KCI_END_INIT);
    assert_eq!(linux.patch(CALL, setup), Err(Error::DENIED));
}

#[test]
fn a_modules_text_may_follow_anothers_with_no_gap() {
    let linux = locked();
    load(&linux, &Elf::sample(), FIRST);
    let text = FIRST + PAGE_SIZE as u64;
    let next = Load::check_apart(&linux, &user_of_sample(), [text, SECOND], &[]);
    assert_eq!(next.link(&linux).state, KCI_DONE);
}

#[test]
fn bad_frames_addresses_and_sites_are_refused_and_leave_nothing() {
    let linux = locked();
    let mut other = Elf::new("other");
    other.add(".text", CODE, b"\xc3");
    let other = load(&linux, &other, SECOND);
    let held = linux.memory.frames().held();
    let refuse = |sites: &[[u64; 2]], spoil: &dyn Fn(&mut Load)| {
        let mut module = Load::check(&linux, &Elf::sample(), FIRST, sites);
        spoil(&mut module);
        assert_refused(module.link(&linux), EINVAL, "bad placement");
        assert!(
            linux
                .last_event()
                .contains("verdict=bad-placement name=sample")
        );
        assert_eq!(linux.memory.frames().held(), held);
    };
    for frame in [linux.text[0], other.text[0], 1, u64::MAX] {
        refuse(&[], &|module| module.text[0] = frame);
        refuse(&[], &|module| *module.rest.last_mut().unwrap() = frame);
    }
    refuse(&[], &|module| module.init[0] = module.text[0]);
    for base in [FIRST + 1, SECOND, FUNCTION & !0xfff, 0, u64::MAX << 12] {
        refuse(&[], &|module| module.placement.bases[0] = base);
    }
    refuse(&[], &|module| module.placement.sizes[0] *= 2);
    refuse(&[], &|module| module.placement.per_cpu = 0x9090_9090);
    refuse(&[], &|module| module.placement.sites = u64::MAX);
    for site in [
        [FIRST + 1, 0],
        [FIRST, FUNCTION + 1],
        [LABEL[0], FUNCTION],
        [CALL, 0],
    ] {
        refuse(&[site], &|_| ());
    }
    assert_eq!(linux.status("refused_modules"), "21");
}

#[test]
fn a_module_of_64_mib_goes_in_and_out_in_steps_despite_contention() {
    let linux = locked();
    let held = linux.memory.frames().held();
    linux.memory.frames().contended = true;
    let mut elf = Elf::new("large");
    elf.add(".text", CODE, &vec![0x90; 64 << 20]);
    let module = load(&linux, &elf, FIRST);
    assert!(are_executable(&linux, &module.text));
    let last = &module.text[module.text.len() - 1..];
    assert_eq!(linux.memory.frames().contents(last), [0x90; PAGE_SIZE]);

    let first_step = linux.step(KCI_RELEASE, module.number, &[], &[]).unwrap();
    assert_eq!(first_step.state, KCI_INCOMPLETE);
    assert!(
        linux.modules_after(0).contains("large"),
        "some of it can still run"
    );
    module.finish(&linux, KCI_RELEASE);
    assert_eq!(linux.memory.frames().held(), held);
}

#[test]
fn no_module_runs_without_its_verdict_in_the_log() {
    let linux = locked();
    let held = linux.memory.frames().held();
    linux.set_log_full(true);
    let module = Load::check(&linux, &Elf::sample(), FIRST, &[]);
    assert_refused(module.link(&linux), ENOMEM, "protected log");
    assert_refused(linux.check(b"unsigned"), ENOMEM, "protected log");
    assert!(!linux.last_event().contains("op=module-load"));
    assert_eq!(linux.memory.frames().held(), held);

    linux.set_log_full(false);
    load(&linux, &Elf::sample(), FIRST);
    assert!(linux.last_event().contains("verdict=approved"));
}

#[test]
fn a_refused_file_comes_back_whatever_its_size() {
    let linux = locked();
    let held = linux.memory.frames().held();
    for size in [0, 1, 5 << 20] {
        assert_refused(linux.check(&vec![7; size]), EKEYREJECTED, "unsigned");
        assert!(
            linux
                .last_event()
                .starts_with("op=module-load verdict=unsigned name=? hash=")
        );
    }
    for size in [KCI_MAX_FILE_SIZE + 1, u64::MAX] {
        assert_refused(
            linux.job(KCI_CHECK, 0, size.as_bytes(), &[]),
            EFBIG,
            "128 MiB",
        );
    }
    assert_eq!(linux.memory.frames().held(), held);
}

#[test]
fn linux_cannot_have_more_modules_memory_or_linkers_than_the_limits() {
    let linux = locked();
    let begin = |size: u64| linux.step(KCI_CHECK, 0, size.as_bytes(), &[]).unwrap();
    for (size, limit) in [(1, KCI_MAX_MODULES as u32), (KCI_MAX_FILE_SIZE, 7)] {
        (0..limit).for_each(|_| assert_eq!(begin(size).state, KCI_INCOMPLETE));
        assert_refused(begin(size), ENOMEM, "no room");
        for number in 1..=limit {
            assert_eq!(linux.job(KCI_RELEASE, number, &[], &[]).state, KCI_DONE);
        }
    }

    let [first, second] =
        [FIRST, SECOND].map(|base| Load::check(&linux, &Elf::sample(), base, &[]));
    let begin = |load: &Load| linux.step(KCI_LINK, load.number, load.placement.as_bytes(), &[]);
    assert_eq!(begin(&first).unwrap().state, KCI_INCOMPLETE);
    assert_eq!(begin(&second).unwrap_err(), Error::BUSY);
    assert_eq!(first.link(&linux).state, KCI_DONE);
    assert_eq!(second.link(&linux).state, KCI_DONE);
}

#[test]
fn no_series_of_requests_panics_leaks_or_makes_unlisted_code_executable() {
    let (linux, mut random) = (locked(), Rng::with_seed(6));
    let held = linux.memory.frames().held();
    let executable = linux.memory.frames().executable.len();
    let mut linked = 0;
    for _ in 0..40 {
        let module = Load::check(&linux, &Elf::sample(), FIRST, &[LABEL]);
        let all_frames = [&module.text[..], &module.init, &module.rest].concat();
        let mut frames = &all_frames[..];
        for _ in 0..40 {
            let call = random
                .choice([KCI_LINK; 12].into_iter().chain(0..8).collect::<Vec<_>>())
                .unwrap();
            let mut arguments = match call {
                KCI_LINK => module.placement.as_bytes().to_vec(),
                _ => vec![0; random.usize(..3) * 8 + usize::from(random.u8(..8) == 0)],
            };
            if !arguments.is_empty() && random.u8(..8) == 0 {
                let index = random.usize(..arguments.len());
                arguments[index] = random.u8(..);
            }
            let number = if random.u8(..8) == 0 {
                random.u32(..4)
            } else {
                module.number
            };
            let offered = &frames[..random.usize(..=frames.len())];
            let request = [u64::from(number).as_bytes(), &arguments, offered.as_bytes()].concat();
            let _ = linux.call(call, &request);
            while frames
                .first()
                .is_some_and(|&frame| !are_back(&linux, &[frame]))
            {
                frames = &frames[1..];
            }
            let runs = linux.memory.frames().executable.len() > executable;
            assert_eq!(runs, linux.modules_after(0).contains("sample"));
            linked += u32::from(runs);
        }
        for number in 1..=41 {
            let _ = linux.step(KCI_RELEASE, number, &[], &[]);
        }
        assert_eq!(linux.memory.frames().held(), held);
    }
    assert!(linked > 100, "{linked}");
}

#[test]
fn each_section_must_lie_where_the_kernels_own_format_puts_it() {
    // The test's Linux lays modules out as 6.12 does, whatever it says at the lock.
    let link = |sealed: &[u8]| {
        let mut linux = Linux::start(&[("kci.keys", &Signer(1).key().to_string())]);
        linux.facts.sealed_sections = [0; _];
        linux.facts.sealed_sections[..sealed.len()].copy_from_slice(sealed);
        linux.lock();
        let load = Load::check(&linux, &Elf::sample(), FIRST, &[]);
        let progress = load.link(&linux);
        assert_eq!(are_back(&linux, &load.text), progress.state == KCI_REFUSED);
        progress
    };
    assert_eq!(link(b"__jump_table").state, KCI_DONE);
    assert_refused(
        link(b"__jump_table\0.static_call_sites"),
        EINVAL,
        "section ",
    );
    assert_refused(link(b""), EINVAL, "section ");
}
