//! The libFuzzer program of `cargo xtask fuzz`. It runs in the folder that is named after its target.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs};

use veil_fuzz::{Parser, TARGETS};

static PARSERS: LazyLock<&[Parser]> = LazyLock::new(|| {
    let folder = env::current_dir().unwrap();
    let target = TARGETS.into_iter().find(|it| folder.ends_with(it.0));
    target.expect("the folder names a target").1
});

libfuzzer_sys::fuzz_target!(
    init: for (parser, index) in PARSERS.iter().zip(0..) {
        let input = [vec![index], (parser.sample)()].concat();
        fs::write(format!("corpus/{}", parser.name), input).unwrap();
    },
    |input: &[u8]| {
        if let [choice, rest @ ..] = input {
            (PARSERS[usize::from(*choice) % PARSERS.len()].parse)(rest);
        }
    }
);
