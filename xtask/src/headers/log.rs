//! The log service's part of the C headers.

use super::writer::Header;

pub fn header() -> Header {
    Header::new("veil_log")
}
