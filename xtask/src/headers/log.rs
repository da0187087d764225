//! The log service's part of the C headers.

use veil_abi::{channel, log};

use super::writer::{CType, Header, constants, structure};

impl CType for log::LogLoss {
    fn declare(name: &str) -> String {
        format!("struct veil_log_loss {name}")
    }
}

pub fn header() -> Header {
    let mut header = Header::new("veil_log");
    constants!(header, "VEIL_CHANNEL_", channel: PORT);
    constants!(header, "VEIL_", log:
        LOG_POLICY, LOG_APPEND, LOG_MAX_TEXT, LOG_FLAG_EVENT, LOG_FLAG_CUT,
        LOG_TYPE_CALL, LOG_TYPE_PATH, LOG_TYPE_ADDRESS, LOG_TYPE_ARGV, LOG_TYPE_MODULE,
        LOG_TYPE_CONFIG,
    );
    structure!(header, "veil_log_policy", log::LogPolicy:
        mode, when_full, delay_ms, spin_us, strict_calls,
    );
    structure!(header, "veil_log_loss", log::LogLoss: records, events);
    structure!(header, "veil_log_append", log::LogAppend: time_ms, lost);
    structure!(header, "veil_log_receipt", log::LogReceipt: taken, may_batch);
    structure!(header, "veil_log_entry", log::LogEntry: size, kind, flags, reserved);
    header
}
