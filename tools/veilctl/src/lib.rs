//! The owner's command: it makes projects, builds and boots their images, and verifies VMs.

#![forbid(unsafe_code)]

mod bundle;
mod cli;
mod commands;
pub mod config;
mod debian;
mod delivery;
mod files;
mod git;
mod image;
mod kernel;
pub mod keys;
mod linux;
mod module_certificate;
mod modules;
mod ovmf;
mod pinning;
mod private;
mod project;
mod records;
mod root_disk;
mod rules;
mod sealing_root;
mod status;
mod target;

pub use cli::Cli;
