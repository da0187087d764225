//! Jump labels and static calls: Linux says where a site is to lead, and the service writes it.
//!
//! Other vCPUs may be executing the site, so it changes in Linux's three steps, between which Linux
//! synchronises them. The site's own bytes say which step may come next. So whatever order Linux
//! tries, a site either starts with INT3 or holds a whole instruction that the service made.

use veil_abi::kci::{KCI_MAX_PATCHES, KCI_PATCH_ARM, KCI_PATCH_FILL, KCI_PATCH_FINISH, KciPatch};
use veil_service::Error;
use zerocopy::Unalign;

use crate::catalog::Site;
use crate::code::Code;
use crate::kernel::Kernel;
use crate::modules::Modules;
use crate::{Facilities, job};

const INT3: u8 = 0xcc;
const CALL: u8 = 0xe8;
const JMP32: u8 = 0xe9;
const JMP8: u8 = 0xeb;
const TWO_BYTE_OPCODE: u8 = 0x0f;

// Linux compares a site with these very bytes before it changes it.
const NOP2: [u8; 2] = [0x66, 0x90];
const NOP5: [u8; 5] = [0x0f, 0x1f, 0x44, 0x00, 0x00];
const RETURN: [u8; 5] = [0xc3, INT3, INT3, INT3, INT3];
const CLEAR_RAX: [u8; 5] = [0x2e, 0x2e, 0x2e, 0x31, 0xc0];

#[derive(Clone, Copy, Default)]
pub struct Instruction {
    bytes: [u8; 6],
    size: usize,
}

impl Instruction {
    /// `None` if the site may not lead to that target.
    pub fn new(
        site: Site,
        KciPatch { address, target }: KciPatch,
        kernel: &Kernel,
        is_function: impl FnOnce(u64) -> bool,
    ) -> Option<Self> {
        let branch = |opcode: &[u8], target: u64| {
            let end = address.wrapping_add(opcode.len() as u64 + 4);
            let distance = i32::try_from(target.wrapping_sub(end) as i64).ok()?;
            Some(Self::join(opcode, &distance.to_le_bytes()))
        };
        let fixed = |bytes: &[u8]| Some(Self::join(bytes, &[]));
        let returns = target == 0 || Some(target) == kernel.return_thunk();
        match site {
            Site::JumpLabel { size: 2, .. } if target == 0 => fixed(&NOP2),
            Site::JumpLabel { .. } | Site::Call if target == 0 => fixed(&NOP5),
            Site::JumpLabel { target: listed, .. } if target != listed => None,
            Site::JumpLabel { size: 2, .. } => {
                let distance = target.wrapping_sub(address.wrapping_add(2)) as i64;
                fixed(&[JMP8, i8::try_from(distance).ok()? as u8])
            }
            Site::JumpLabel { .. } => branch(&[JMP32], target),
            Site::TailCall if returns => match kernel.return_thunk() {
                Some(thunk) => branch(&[JMP32], thunk),
                None => fixed(&RETURN),
            },
            Site::ConditionalTailCall { condition } if returns => {
                branch(&[TWO_BYTE_OPCODE, condition], kernel.return_thunk()?)
            }
            _ if !is_function(target) => None,
            Site::Call if target == kernel.facts.return_zero => fixed(&CLEAR_RAX),
            Site::Call => branch(&[CALL], target),
            Site::TailCall => branch(&[JMP32], target),
            Site::ConditionalTailCall { condition } => {
                branch(&[TWO_BYTE_OPCODE, condition], target)
            }
        }
    }

    fn join(opcode: &[u8], operand: &[u8]) -> Self {
        let mut instruction = Self::default();
        for &byte in opcode.iter().chain(operand) {
            instruction.bytes[instruction.size] = byte;
            instruction.size += 1;
        }
        instruction
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.size]
    }
}

#[derive(Clone, Copy)]
enum Step {
    Arm,
    Fill,
    Finish,
}

impl Step {
    fn may_follow(self, old: &[u8], new: &[u8]) -> bool {
        match self {
            Self::Arm => true,
            Self::Fill => old[0] == INT3,
            Self::Finish => old[0] == INT3 && old[1..] == new[1..],
        }
    }

    fn apply(self, place: &mut [u8], new: &[u8]) {
        match self {
            Self::Arm => place[0] = INT3,
            Self::Fill => place[1..].copy_from_slice(&new[1..]),
            Self::Finish => place[0] = new[0],
        }
    }
}

/// Takes one step at every site of the request, or at none.
pub fn step(
    mut request: &[u8],
    kernel: &mut Kernel,
    modules: &mut Modules,
    facilities: &Facilities,
) -> Result<(), Error> {
    let step = match job::take::<u64>(&mut request)?.get() {
        KCI_PATCH_ARM => Step::Arm,
        KCI_PATCH_FILL => Step::Fill,
        KCI_PATCH_FINISH => Step::Finish,
        _ => return Err(Error::BAD_REQUEST),
    };
    let patches = job::array(request, KCI_MAX_PATCHES)?;
    let patches = patches.iter().map(Unalign::<KciPatch>::get);

    let mut instructions = [Instruction::default(); KCI_MAX_PATCHES];
    for (patch, instruction) in patches.clone().zip(&mut instructions) {
        *instruction = check(step, patch, kernel, modules).map_err(|verdict| {
            let KciPatch { address, target } = patch;
            if facilities.host.can_announce() {
                facilities.announce(format_args!(
                    "op=patch verdict={verdict} address={address:#x} target={target:#x}"
                ));
            }
            Error::DENIED
        })?;
    }
    for (patch, new) in patches.zip(&instructions) {
        if let Some(place) = place(patch.address, new, kernel, modules) {
            step.apply(place, new.bytes());
        }
    }
    Ok(())
}

fn check(
    step: Step,
    patch: KciPatch,
    kernel: &mut Kernel,
    modules: &mut Modules,
) -> Result<Instruction, &'static str> {
    let site = modules
        .approved(kernel)
        .find_map(|code| code.site(patch.address));
    let is_function = |target| {
        modules
            .approved(kernel)
            .any(|code| code.has_function(target))
    };
    let new = Instruction::new(site.ok_or("unlisted-site")?, patch, kernel, is_function);
    let new = new.ok_or("bad-target")?;
    let old = place(patch.address, &new, kernel, modules).ok_or("unlisted-site")?;
    step.may_follow(old, new.bytes())
        .then_some(new)
        .ok_or("out-of-order")
}

fn place<'a>(
    address: u64,
    instruction: &Instruction,
    kernel: &'a mut Kernel,
    modules: &'a mut Modules,
) -> Option<&'a mut [u8]> {
    let mut all = [&mut kernel.code].into_iter().chain(modules.approved_mut());
    all.find_map(|code: &mut Code| code.bytes_mut(address, instruction.size))
}
