//! The calls and records of the log service.
