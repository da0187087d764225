//! The engine, between a program in a vector and a kernel in a closure.

#![allow(non_upper_case_globals, reason = "Linux's names")]

mod coverage;
mod leaks;
mod lies;
mod records;
mod rig;
mod table;
mod transfers;
