//! Keeps the fuzzer's starting points sound, and gives each parser a short seeded run.

use std::panic;

use fastrand::Rng;
use veil_fuzz::{Parser, TARGETS};

fn parsers() -> impl Iterator<Item = &'static Parser> {
    TARGETS.into_iter().flat_map(|it| it.1)
}

#[test]
fn each_parser_accepts_its_sample() {
    let refusing = parsers().filter(|it| !(it.parse)(&(it.sample)()));
    assert_eq!(Vec::from_iter(refusing.map(|it| it.name)), [""; 0]);
}

#[test]
fn no_parser_panics_on_a_changed_or_cut_sample() {
    let mut dice = Rng::with_seed(1);
    for parser in parsers() {
        let sample = (parser.sample)();
        for round in 0..100 {
            let mut input = sample.clone();
            (0..dice.u8(1..4)).for_each(|_| input[dice.usize(..sample.len())] = dice.u8(..));
            input.truncate(dice.usize(..4 * sample.len()));
            let outcome = panic::catch_unwind(|| (parser.parse)(&input));
            assert!(outcome.is_ok(), "{}, round {round}", parser.name);
        }
    }
}
