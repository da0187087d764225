use fastrand::Rng;
use veil_abi::kci::*;
use veil_service::Error;

use crate::linux::*;

const INT3: u8 = 0xcc;

/// Each site, a target that it may have, and the instruction for that.
const ALLOWED: [(u64, u64, &[u8]); 12] = [
    (SHORT_LABEL, 0, &[0x66, 0x90]),
    (SHORT_LABEL, LABEL_TARGET, &[0xeb, 0x6e]),
    (LONG_LABEL, 0, &[0x0f, 0x1f, 0x44, 0, 0]),
    (LONG_LABEL, LABEL_TARGET, &[0xe9, 0x7d, 0xf0, 0xff, 0xff]),
    (CALL, 0, &[0x0f, 0x1f, 0x44, 0, 0]),
    (CALL, FUNCTION, &[0xe8, 0xdb, 0x07, 0, 0]),
    (CALL, RETURN_ZERO, &[0x2e, 0x2e, 0x2e, 0x31, 0xc0]),
    (TAIL_CALL, 0, &[0xe9, 0xeb, 0x07, 0, 0]),
    (TAIL_CALL, RETURN_THUNK, &[0xe9, 0xeb, 0x07, 0, 0]),
    (TAIL_CALL, FUNCTION, &[0xe9, 0xcb, 0x07, 0, 0]),
    (CONDITIONAL_CALL, 0, &[0x0f, 0x85, 0xda, 0x07, 0, 0]),
    (CONDITIONAL_CALL, FUNCTION, &[0x0f, 0x85, 0xba, 0x07, 0, 0]),
];

fn at(text: &[u8], site: u64) -> &[u8] {
    &text[(site - TEXT) as usize..]
}

#[test]
fn the_service_makes_each_instruction_and_writes_nothing_else() {
    let linux = Linux::locked();
    for (site, target, bytes) in ALLOWED {
        let mut expected = linux.text();
        expected[(site - TEXT) as usize..][..bytes.len()].copy_from_slice(bytes);
        assert_eq!(linux.patch(site, target), Ok(()));
        assert!(linux.text() == expected, "{site:#x} to {target:#x}");
    }
}

#[test]
fn without_a_return_thunk_an_empty_tail_call_returns() {
    let mut linux = Linux::start(&[]);
    linux.facts.return_thunk = 0;
    linux.lock();
    assert_eq!(linux.patch(TAIL_CALL, 0), Ok(()));
    assert!(at(&linux.text(), TAIL_CALL).starts_with(&[0xc3, INT3, INT3, INT3, INT3]));
}

#[test]
fn one_bad_patch_leaves_its_whole_batch_undone() {
    let linux = Linux::locked();
    let text = linux.text();
    for (site, target, verdict) in [
        (CALL + 1, FUNCTION, "unlisted-site"),
        (FUNCTION, 0, "unlisted-site"),
        (u64::MAX, 0, "unlisted-site"),
        (CALL, FUNCTION + 1, "bad-target"),
        (CALL, LABEL_TARGET, "bad-target"),
        (CALL, RETURN_THUNK, "bad-target"),
        (TAIL_CALL, CALL, "bad-target"),
        (LONG_LABEL, FUNCTION, "bad-target"),
    ] {
        let result = linux.patch_step(KCI_PATCH_ARM, &[[SHORT_LABEL, 0], [site, target]]);
        assert_eq!(result, Err(Error::DENIED));
        let event = format!("op=patch verdict={verdict} address={site:#x} target={target:#x}");
        assert_eq!(linux.last_event(), event);
        assert!(linux.text() == text);
    }
}

#[test]
fn no_order_of_steps_leaves_a_torn_instruction() {
    let (linux, mut random) = (Linux::locked(), Rng::with_seed(4));
    for (site, target, _) in ALLOWED {
        linux.patch(site, target).unwrap();
    }
    let mut finished = 0;
    for _ in 0..5000 {
        let step = random.u64(KCI_PATCH_ARM..=KCI_PATCH_FINISH);
        let patches = Vec::from_iter((0..random.usize(1..4)).map(|_| {
            let (site, target, _) = random.choice(ALLOWED).unwrap();
            [site, target]
        }));
        let taken = linux.patch_step(step, &patches).is_ok();
        finished += u32::from(taken && step == KCI_PATCH_FINISH);
        let text = linux.text();
        for (site, ..) in ALLOWED {
            let mut instructions = ALLOWED.iter().filter(|it| it.0 == site);
            let bytes = at(&text, site);
            let is_whole = instructions.any(|it| bytes.starts_with(it.2));
            assert!(
                is_whole || bytes[0] == INT3,
                "{site:#x}: {:x?}",
                &bytes[..6]
            );
        }
    }
    assert!(finished > 100, "{finished}");
}
