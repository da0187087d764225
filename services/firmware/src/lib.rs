//! The list of Veil's own services.

#![no_std]
#![forbid(unsafe_code)]

#[doc(hidden)]
pub use {veil_enc, veil_handover, veil_kci, veil_log, veil_service_host};

/// Makes a crate the VMPL1 program, with Veil's own services and then those that are listed.
#[macro_export]
macro_rules! services {
    ($($service:ty),* $(,)?) => {
        $crate::veil_service_host::services![
            $crate::veil_log::Log,
            $crate::veil_kci::Kci,
            $crate::veil_enc::Enc,
            $crate::veil_handover::Handover,
            $($service),*
        ];
    };
}
