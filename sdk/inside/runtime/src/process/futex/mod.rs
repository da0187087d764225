//! Futexes. Their queues are inside, so Linux learns only that a thread sleeps. Only those in Linux's
//! own memory are Linux's.

pub mod calls;
pub mod queue;
pub mod robust;
