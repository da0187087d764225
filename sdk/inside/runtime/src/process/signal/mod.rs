//! Signals. Linux keeps the pending ones and decides who gets them, under masks and dispositions
//! that mirror those kept here. Handlers, frames and faults are the runtime's alone.

pub mod actions;
pub mod delivery;
pub mod faults;
pub mod frame;
pub mod masks;
