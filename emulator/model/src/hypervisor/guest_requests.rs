//! Carries messages between the guest and the secure processor.

use super::Hypervisor;
use super::ghcb::{Field, Ghcb, Refusal, Reply};
use crate::secure_processor::SecureProcessor;
use crate::{PAGE_SIZE, put};

const BUFFER_TOO_SMALL: u64 = 1 << 32;

/// The GUIDs of the VCEK, ASK and ARK. The table has them in the byte order of RFC 4122.
const CERTIFICATE_GUIDS: [u128; 3] = [
    0x63da758d_e664_4564_adc5_f4b93be8accd,
    0x4ab7b379_bbac_4fe4_a02f_05aef327c782,
    0xc0b406a4_a803_4952_9743_3fb6014cd0ae,
];
const TABLE_ENTRY_SIZE: usize = 24;

fn certificate_table(certificates: [&[u8]; 3]) -> Vec<u8> {
    // One entry stays zero, and ends the table.
    let mut table = vec![0; (certificates.len() + 1) * TABLE_ENTRY_SIZE];
    for (index, (guid, certificate)) in CERTIFICATE_GUIDS.iter().zip(certificates).enumerate() {
        let (entry, offset) = (index * TABLE_ENTRY_SIZE, table.len() as u32);
        put(&mut table, entry, guid.to_be_bytes());
        put(&mut table, entry + 16, offset.to_le_bytes());
        put(
            &mut table,
            entry + 20,
            (certificate.len() as u32).to_le_bytes(),
        );
        table.extend(certificate);
    }
    table
}

impl Hypervisor {
    pub(super) fn serve_guest_request(
        &self,
        vcpu: usize,
        ghcb: &mut Ghcb,
        request_page: u64,
        reply_page: u64,
        extended: bool,
    ) -> Reply {
        self.check_shared(request_page, 1)?;
        self.check_shared(reply_page, 1)?;
        if request_page == reply_page {
            return Err(Refusal::InvalidInput);
        }
        let mut request = [0; PAGE_SIZE as usize];
        self.host.read(request_page, &mut request);

        if extended && SecureProcessor::is_report_request(&request) {
            let table = certificate_table(self.chip.certificates());
            let pages = (table.len() as u64).div_ceil(PAGE_SIZE);
            let buffer = ghcb.get(Field::Rax)?;
            if ghcb.get(Field::Rbx)? < pages {
                ghcb.set(Field::Rbx, pages);
                return Ok(BUFFER_TOO_SMALL);
            }
            self.check_shared(buffer, pages)?;
            self.host.write(buffer, &table);
        }

        self.stats.guest_requests.count();
        let (reply, status) = self.carry(vcpu, &request);
        if let Some(reply) = reply {
            self.host.write(reply_page, &reply);
        }
        Ok(status)
    }

    pub(super) fn check_shared(&self, address: u64, pages: u64) -> Result<(), Refusal> {
        let first = address / PAGE_SIZE;
        let shared = (first..first + pages).all(|frame| self.frames.is_shared(frame));
        match shared && address.is_multiple_of(PAGE_SIZE) {
            true => Ok(()),
            false => Err(Refusal::InvalidInput),
        }
    }
}
