#![no_std]
#![no_main]

// To add a service, add its type to this list.
veil_service_host::services![veil_log::Log, veil_kci::Kci, veil_enc::Enc];
