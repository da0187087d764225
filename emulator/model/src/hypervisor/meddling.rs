//! What a hostile host can do, on request, so that guests can be tested against it.

use std::ops::Range;

use super::Hypervisor;
use crate::processor::Flush;
use crate::{PAGE_SIZE, parse_number};

const USAGE: &str = "expected 'swap ADDRESS', 'alias FROM TO', 'exchange ADDRESS ADDRESS', \
                     'run VCPU LEVEL' or 'inject VCPU VECTOR'";

/// Reads `START+SIZE:START+SIZE...`. The ranges need not make sense.
pub fn parse_memory_map(text: &str) -> Result<Vec<Range<u64>>, String> {
    let parse = |range: &str| {
        let malformed = || format!("'{range}' in the memory map is not START+SIZE");
        let (start, size) = range.split_once('+').ok_or_else(malformed)?;
        let start = parse_number(start)?;
        Ok(start..start.wrapping_add(parse_number(size)?))
    };
    text.split_terminator(':').map(parse).collect()
}

impl Hypervisor {
    pub fn meddle(&self, command: &str) -> Result<(), String> {
        let mut words = command.split_whitespace();
        let verb = words.next().unwrap_or_default();
        let numbers = words.map(parse_number).collect::<Result<Vec<_>, _>>()?;
        match (verb, numbers.as_slice()) {
            ("swap", &[address]) => self.frames.swap(address / PAGE_SIZE)?,
            ("alias", &[from, to]) => self.frames.alias(from / PAGE_SIZE, to / PAGE_SIZE)?,
            ("exchange", &[a, b]) => self.frames.exchange(a / PAGE_SIZE, b / PAGE_SIZE)?,
            ("run" | "inject", &[vcpu, _]) if vcpu >= self.vcpus as u64 => {
                return Err(format!("there is no vCPU {vcpu}"));
            }
            ("run", &[vcpu, level]) => return self.run_unasked(vcpu as usize, level),
            ("inject", &[vcpu, vector]) => {
                let vector = u8::try_from(vector).map_err(|_| "vectors end at 255")?;
                self.scheduler().inject(vcpu as usize, vector);
                self.host.kick(vcpu as usize);
                return Ok(());
            }
            _ => return Err(USAGE.into()),
        }
        self.host.flush(Flush::EVERYTHING);
        Ok(())
    }

    fn run_unasked(&self, vcpu: usize, level: u64) -> Result<(), String> {
        if !u8::try_from(level).is_ok_and(|level| self.scheduler().run_unasked(vcpu, level)) {
            return Err(format!("vCPU {vcpu} has no replica at VMPL{level}"));
        }
        self.host.kick(vcpu);
        Ok(())
    }
}
