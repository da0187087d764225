//! Requests that fit in the GHCB MSR.

use super::Hypervisor;
use super::scheduler::Activity;
use crate::C_BIT;
use crate::events::Stop;

const GET_INFORMATION: u64 = 0x002;
const CPUID: u64 = 0x004;
const AP_RESET_HOLD: u64 = 0x006;
const PREFERRED_GHCB: u64 = 0x010;
const REGISTER_GHCB: u64 = 0x012;
const PAGE_STATE_CHANGE: u64 = 0x014;
const RUN_VMPL: u64 = 0x016;
const GET_FEATURES: u64 = 0x080;
const TERMINATE: u64 = 0x100;

const CODE: u64 = 0xfff;
const ERROR: u64 = 0xffff_ffff << 32;
/// Protocol versions 1 to 2, and the C-bit.
pub const INFORMATION: u64 = 2 << 48 | 1 << 32 | (C_BIT as u64) << 24 | 0x001;

pub fn asks_for_switch(request: u64) -> bool {
    request & CODE == RUN_VMPL
}

impl Hypervisor {
    pub(super) fn serve_msr_request(&self, vcpu: usize, request: u64) -> Result<(), Stop> {
        let data = match request & CODE {
            GET_INFORMATION => {
                self.set_ghcb_msr(vcpu, INFORMATION);
                return Ok(());
            }
            CPUID => {
                let register = request >> 30 & 3;
                let registers = self.cpuid(vcpu, (request >> 32) as u32, 0);
                let value = self.tell_cpuid(vcpu, registers)[register as usize];
                u64::from(value) << 32 | register << 30
            }
            AP_RESET_HOLD => {
                self.scheduler().set_activity(vcpu, Activity::ResetHold);
                1 << 12
            }
            PREFERRED_GHCB => !CODE,
            REGISTER_GHCB => {
                self.scheduler().current(vcpu).registered_ghcb = Some(request & !CODE);
                request & !CODE
            }
            PAGE_STATE_CHANGE => self.change_one_page(vcpu, request),
            RUN_VMPL => match self.switch(vcpu, request >> 32) {
                true => 0,
                false => ERROR,
            },
            GET_FEATURES => self.features << 12,
            TERMINATE => {
                let (set, code) = ((request >> 12 & 0xf) as u8, (request >> 16) as u8);
                return Err(Stop::Terminated { set, code });
            }
            // VMGEXIT works in ring 3 too, where it finds whatever reply the MSR last held.
            _ => return Ok(()),
        };
        self.set_ghcb_msr(vcpu, data | ((request & CODE) + 1));
        Ok(())
    }

    fn change_one_page(&self, vcpu: usize, request: u64) -> u64 {
        let frame = request >> 12 & ((1 << 40) - 1);
        let result = match request >> 52 {
            1 => self.change_state(vcpu, frame, true),
            2 => self.change_state(vcpu, frame, false),
            _ => Err("unknown page state"),
        };
        match result {
            Ok(()) => {
                self.finish_conversion();
                0
            }
            Err(cause) => {
                self.refuse(vcpu, cause);
                ERROR
            }
        }
    }
}
