//! Module files, good and bad: what `veilctl` says of each, and what a running VM does with it.

mod in_the_guest;
mod on_the_host;
mod workshop;
