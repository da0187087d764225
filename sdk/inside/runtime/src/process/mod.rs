//! The program's threads and processes, their signals, futexes and clocks, and how they end.

pub mod clone;
pub mod credentials;
pub mod debug;
pub mod ending;
pub mod fork;
pub mod futex;
pub mod own_memory;
pub mod random;
pub mod signal;
pub mod start;
pub mod thread;
pub mod time;
pub mod timers;
pub mod veil_calls;
pub mod vfork;
