use veil_abi::kci::*;
use veil_service::Error;
use zerocopy::IntoBytes;

use crate::linux::{CALL, FILLER, FUNCTION, Linux, assert_refused};

#[test]
fn the_lock_leaves_only_text_executable_whatever_its_size() {
    for (text_pages, contended) in [(2, false), (4000, true)] {
        let mut linux = Linux::start(&[]);
        linux.facts.text_pages = text_pages;
        linux.memory.frames().contended = contended;
        assert_eq!(linux.status("locked"), "false");
        assert_eq!(linux.lock().state, KCI_DONE);

        assert_eq!(linux.status("locked"), "true");
        assert!(linux.last_event().starts_with("op=lock "));
        assert!(linux.text().iter().all(|&byte| byte == FILLER));
        let (frames, text_pages) = (linux.memory.frames(), text_pages as usize);
        assert!(frames.locked);
        assert!(
            linux
                .text
                .iter()
                .all(|frame| frames.executable.contains(frame))
        );
        // Beside the text: the trampoline, and then the read-only data and the catalog.
        assert_eq!(frames.executable.len(), text_pages + 1);
        assert_eq!(frames.held().0, text_pages + 3);
    }
}

#[test]
fn nothing_else_works_before_the_lock_and_it_happens_once() {
    let mut linux = Linux::start(&[]);
    assert_eq!(linux.patch(CALL, FUNCTION), Err(Error::DENIED));
    assert_eq!(
        linux.step(KCI_CHECK, 0, &[0; 8], &[]).unwrap_err(),
        Error::DENIED
    );
    let of_a_module = linux.step(KCI_LOCK, 1, linux.facts.as_bytes(), &[]);
    assert_eq!(of_a_module.unwrap_err(), Error::BAD_REQUEST);
    linux.lock();
    let again = linux.step(KCI_LOCK, 0, linux.facts.as_bytes(), &[]);
    assert_eq!(again.unwrap_err(), Error::DENIED);
}

#[test]
fn a_lock_that_fails_is_not_attested_and_wipes_no_text() {
    let mut linux = Linux::start(&[]);
    linux.facts.catalog_pages = 0;
    assert_refused(linux.lock(), 8, "the kernel lists");
    assert_eq!(linux.status("locked"), "false");
    assert!(linux.text().iter().all(|&byte| byte == FILLER));
}

#[test]
fn a_kernel_with_an_unknown_format_of_modules_is_not_locked() {
    let changes: [fn(&mut KciKernel); 2] =
        [|it| it.module_format += 1, |it| it.entry_sizes[0] = 12];
    for change in changes {
        let mut linux = Linux::start(&[]);
        change(&mut linux.facts);
        assert_refused(linux.lock(), 8, "format of modules");
        assert_eq!(linux.status("locked"), "false");
    }
}
