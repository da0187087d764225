//! The enclave driver's part of the C headers.

use veil_abi::enc::{self, client, driver, gate, identity, service};
use veil_abi::{Level, call, layout};

use super::writer::{Header, constants, structure};

pub fn header() -> Header {
    let mut header = Header::new("veil_enc");
    header.constant("VEIL_LEVEL_ENCLAVES", Level::Enclaves as u8);
    header.constant("VEIL_ENC_SIGNATURE_SIZE", size_of::<identity::Signature>());
    constants!(header, "VEIL_", call: SERVICE_ENC);
    constants!(header, "VEIL_", layout: MAX_CPUS);
    constants!(header, "VEIL_ENC_", enc: ADDRESS_END, PROT_ALL, FLAGS_ALL, FLAG_VAULT);
    constants!(header, "VEIL_ENC_", client: MAX_MESSAGE);
    ioctls(&mut header);
    calls(&mut header);
    slots(&mut header);
    header
}

fn ioctls(header: &mut Header) {
    constants!(header, "VEIL_", driver:
        IOCTL_ENC_CREATE, IOCTL_ENC_ADD, IOCTL_ENC_START, IOCTL_ENC_RUN, IOCTL_ENC_CLIENT,
        IOCTL_ENC_RUN_SHORT, IOCTL_ENC_LIMIT, IOCTL_ENC_EXEC, EXIT_FORKED,
    );
    structure!(header, "veil_enc_add", driver::EncAdd: address, pages, protection, source);
    structure!(header, "veil_enc_start", driver::EncStart:
        entry, stack, stack_pages, signature, thread,
    );
    structure!(header, "veil_enc_run", driver::EncRun:
        thread, signal, argument, exit, value, file, busy,
    );
    structure!(header, "veil_enc_client", driver::EncClient:
        message, message_size, answer, answer_size,
    );
    structure!(header, "veil_enc_limit", driver::EncLimit: lendable, lendable_size, max_pages);
}

fn calls(header: &mut Header) {
    constants!(header, "VEIL_", service:
        ENC_MAX_FRAMES, ENC_MAX_PAGES,
        ENC_LEND_SLOTS, ENC_CREATE, ENC_DONATE, ENC_ADD, ENC_START, ENC_SERVE, ENC_DECLINE,
        ENC_FORK, ENC_SHRINK, ENC_EVICT, ENC_RESTORE, ENC_LEND, ENC_RECALL, ENC_DESTROY, ENC_CLIENT,
    );
    structure!(header, "veil_enc_request", service::EncRequest: enclave, address, pages, argument);
    structure!(header, "veil_enc_reply", service::EncReply: incomplete, thread, address, pages);
    structure!(header, "veil_enc_page", service::EncPage: address, frame, tag);
}

fn slots(header: &mut Header) {
    constants!(header, "VEIL_", gate:
        EXIT_INTERRUPTED, EXIT_YIELDED, EXIT_ENDED, EXIT_BUSY, EXIT_NEEDS_FRAMES, EXIT_NEEDS_PAGE,
        EXIT_NEEDS_LOAN, EXIT_NEEDS_SERVICE, EXIT_NEEDS_FORK, EXIT_NEEDS_RECALL, EXIT_HAS_SPARES,
    );
    structure!(header, "veil_gate_slot", gate::GateSlot:
        state, thread, signal, argument, exit, details,
    );
}
