#![no_std]
#![no_main]

use veil_abi::layout;
use veil_platform::start::Program;

veil_platform::program!(
    layout::MONITOR,
    Program {
        shared: layout::MONITOR_SHARED,
        executable_ram: false,
        main: veil_monitor::main,
    }
);
