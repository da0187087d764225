//! A fallen kernel makes its own requests, with frames and addresses that it should not name.

use veil_abi::call::{SERVICE_KCI, STATUS_DENIED, STATUS_OK};
use veil_abi::kci::*;
use veil_abi::layout::{self, PAGE_SIZE};
use veil_monitor_abi::svsm::{self, ENTRY_VALIDATE};
use veil_tests::{Hostile, Vm};

use crate::{frame_of, load_subject, log, status};

const EINVAL: u32 = 22;
/// Near the end of the module area, where Linux has put nothing.
const FREE_ADDRESS: u64 = 0xffff_ffff_f000_0000;

#[derive(Debug)]
pub struct Answer {
    pub status: u32,
    pub state: u32,
    pub module: u64,
    pub error: u32,
}

pub fn request(kernel: &Hostile, call: u32, words: &[u64]) -> Answer {
    let [begin, end] = ["veil_call_begin", "veil_call_end"].map(|name| kernel.symbol(name));
    let head = [begin, end, SERVICE_KCI.into(), call.into()];
    let answer = kernel.ask("service", &[&head, words].concat());
    Answer {
        status: answer[0] as u32,
        state: answer[1] as u32,
        module: answer[1] >> 32,
        error: (answer[2] >> 32) as u32,
    }
}

/// Has the subject checked, in the first of the hostile module's own pages, and returns its number.
pub fn check_subject(kernel: &Hostile) -> u64 {
    kernel.vm.sh("cp /tmp/subject.ko /tmp/input").success();
    let size = kernel.ask("fetch", &[0])[0];
    let mut words = vec![0, size];
    words.extend((kernel.own..kernel.own + size).step_by(PAGE_SIZE as usize));
    let answer = request(kernel, KCI_CHECK, &words);
    assert_eq!((answer.status, answer.state), (STATUS_OK, KCI_DONE));
    answer.module
}

#[track_caller]
fn assert_refused(answer: Answer) {
    let outcome = (answer.status, answer.state, answer.error);
    assert_eq!(outcome, (STATUS_OK, KCI_REFUSED, EINVAL));
}

#[test]
fn foreign_and_repeated_frames_are_refused_and_none_is_kept() {
    let vm = Vm::shared();
    let kernel = Hostile::load(&vm);
    let pages = status(&vm, "pages");
    let own = kernel.own;
    for frame in [
        own,
        own + PAGE_SIZE + 8,
        frame_of(&kernel, "_text"),
        kernel.service_memory().start,
        layout::MONITOR.start,
        u64::MAX << 12,
    ] {
        assert_refused(request(&kernel, KCI_CHECK, &[0, 2 * PAGE_SIZE, own, frame]));
    }
    assert_eq!(status(&vm, "pages"), pages);
    kernel.write(own, &[1]);
    assert!(log(&vm).contains("verdict=bad-placement"));
}

#[test]
fn a_module_cannot_be_placed_badly() {
    let vm = Vm::shared();
    let kernel = Hostile::load(&vm);
    load_subject(&vm);
    let pages = status(&vm, "pages");
    let per_cpu = kernel.symbol("__per_cpu_end").next_multiple_of(PAGE_SIZE);
    let link = |text: u64, text_frame: Option<u64>| {
        let module = check_subject(&kernel);
        let mut bases = [0, 1, 2, 3, 4, 5, 6].map(|part| FREE_ADDRESS + part * 16 * PAGE_SIZE);
        bases[0] = text;
        let words = [&[module][..], &bases, &[PAGE_SIZE; 7], &[per_cpu, 0, 0]].concat();
        request(&kernel, KCI_LINK, &[&words, text_frame.as_slice()].concat())
    };

    let control = link(FREE_ADDRESS, Some(kernel.own + 64 * PAGE_SIZE));
    assert_eq!((control.status, control.state), (STATUS_OK, KCI_INCOMPLETE));
    assert_eq!(
        request(&kernel, KCI_RELEASE, &[control.module]).state,
        KCI_DONE
    );

    let other_module = kernel.symbol("subject_one") / PAGE_SIZE * PAGE_SIZE;
    let own_data = FREE_ADDRESS + 16 * PAGE_SIZE;
    for text in [
        FREE_ADDRESS + 8,
        0x40_0000,
        kernel.symbol("_text"),
        other_module,
        own_data,
    ] {
        assert_refused(link(text, None));
    }
    let file_frame = kernel.own;
    for frame in [frame_of(&kernel, "_text"), file_frame] {
        assert_refused(link(FREE_ADDRESS, Some(frame)));
    }
    assert_eq!(status(&vm, "pages"), pages);
}

#[test]
fn the_lock_is_for_good() {
    let vm = Vm::shared();
    let kernel = Hostile::load(&vm);
    assert_eq!(request(&kernel, KCI_LOCK, &[0]).status, STATUS_DENIED);

    load_subject(&vm);
    for symbol in ["_text", "__start_rodata", "subject_one"] {
        let frame = frame_of(&kernel, symbol) / PAGE_SIZE * PAGE_SIZE;
        for entry in [frame, frame | ENTRY_VALIDATE] {
            let result = kernel.ask("pvalidate", &[entry])[0];
            assert_eq!(result, svsm::Error::BAD_ADDRESS.0, "{symbol}");
        }
    }
}

#[test]
fn root_cannot_call_the_service() {
    let vm = Vm::shared();
    let refusal = vm.sh(&format!("veil call kci {KCI_RELEASE}")).failure();
    assert!(refusal.contains("only the kernel"), "{refusal}");
}
