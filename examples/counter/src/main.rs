#![no_std]
#![no_main]

veil_service_host::services![
    veil_log::Log,
    veil_kci::Kci,
    veil_enc::Enc,
    veil_example_counter::Counter
];
