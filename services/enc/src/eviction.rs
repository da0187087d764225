//! Pages that Linux wants back: unmap, flush, and only then encrypt.
//!
//! Each eviction of a boot has its own version, which is the nonce and stays in the page's entry.
//! So Linux can bring a page back only with the very ciphertext that last left that place.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use veil_abi::enc::service::{ENC_MAX_FRAMES, ENC_MAX_PAGES, EncPage, EncReply, EncRequest};
use veil_abi::enc::{ADDRESS_END, END_BAD_EVICTED_PAGE, FLAG_VAULT};
use veil_service::{Error, Host, Reply};
use veil_space::{Entry, Kind, Memory, Openness, Phase, range_end};
use zerocopy::FromBytes;
use zeroize::Zeroizing;

use crate::claim::Claimed;
use crate::teardown::next_used;
use crate::words::{self, Page};
use crate::{Batch, Enc};

/// How many entries one call looks at.
const SEARCH: usize = 2048;
const VERSION_LIMIT: u64 = 1 << 52;

pub struct Pager {
    cipher: Aes256Gcm,
    versions: AtomicU64,
    evictions: AtomicU64,
}

impl Pager {
    pub fn new(host: &dyn Host) -> Option<Self> {
        let mut key = Zeroizing::new([0; 32]);
        host.fill_random(&mut *key).then(|| Self {
            cipher: Aes256Gcm::new((&*key).into()),
            versions: AtomicU64::new(0),
            evictions: AtomicU64::new(0),
        })
    }

    pub fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    fn next_version(&self) -> Option<u64> {
        Some(self.versions.fetch_add(1, Relaxed)).filter(|&version| version < VERSION_LIMIT)
    }
}

fn nonce(version: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[..8].copy_from_slice(&version.to_le_bytes());
    nonce
}

impl Enc {
    pub(crate) fn shrink(
        &self,
        enclave: &Claimed,
        pages: u64,
        reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        let mut frames = Batch::new();
        if enclave.openness() == Openness::Open && enclave.books.teardown == 0 {
            let space = enclave.space()?;
            let wanted = (0..pages).take(ENC_MAX_FRAMES);
            wanted
                .map_while(|_| space.take().ok())
                .for_each(|frame| frames.push(frame));
        }
        self.give_back(&frames, true);
        reply.push(&EncReply::default())?;
        reply.push(&*frames)
    }

    pub(crate) fn evict(
        &self,
        enclave: &mut Claimed,
        request: &EncRequest,
        reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        if enclave.phase() != Phase::Running || enclave.books.identity.flags & FLAG_VAULT != 0 {
            return reply.push(&EncReply::default());
        }
        let mut chosen = [(0, 0); ENC_MAX_PAGES];
        let (mut frames, mut shared) = (Batch::new(), Batch::new());
        let (space, memory) = (enclave.space()?, self.memory());
        let (hand, mut lacks_frame) = (&mut enclave.books.clock_hand, false);
        let most = request.pages.min(ENC_MAX_PAGES as u64);
        for _ in 0..SEARCH {
            if frames.len() as u64 == most || *hand >= ADDRESS_END || lacks_frame {
                break;
            }
            let (page, slot) = next_used(&space, *hand);
            *hand = slot.end(page);
            let Entry::Frame {
                kind: kind @ (Kind::Private | Kind::Inherited | Kind::Copied),
                protection,
                address,
                ..
            } = slot.get()
            else {
                continue;
            };
            if slot.cells[0].fetch_and(!Entry::ACCESSED, SeqCst) & Entry::ACCESSED != 0 {
                continue;
            }
            let Some(version) = self.pager.next_version() else {
                break;
            };
            let frame = if kind == Kind::Private || memory.change_use(address, 1, 0) {
                address
            } else if kind == Kind::Copied {
                // The family's area would keep the frame anyway.
                continue;
            } else if let Ok(copy) = space.take_copy_of(address) {
                shared.push(address);
                copy
            } else {
                if request.argument == 1 {
                    (*hand, lacks_frame) = (page, true);
                }
                continue;
            };
            slot.set(Entry::Evicted {
                protection,
                version,
            });
            chosen[frames.len()] = (page, version);
            frames.push(frame);
        }
        // The gate counts on the lock to mean that no thread still uses an entry that has gone.
        self.gate.flush();
        let unused = shared.iter().filter(|&&frame| memory.count_down(frame));
        unused.for_each(|&frame| space.free(frame));
        drop(space);
        self.pager.evictions.fetch_add(frames.len() as u64, Relaxed);

        let incomplete = *hand < ADDRESS_END;
        *hand *= u64::from(incomplete);
        reply.push(&EncReply {
            incomplete: incomplete.into(),
            pages: lacks_frame.into(),
            ..EncReply::default()
        })?;
        let mut text: Page = [0; _];
        for (&frame, (address, version)) in frames.iter().zip(chosen) {
            words::read(self.gate.frame(frame), &mut text);
            let tag = self.pager.cipher.encrypt_inout_detached(
                &nonce(version).into(),
                &address.to_le_bytes(),
                (&mut text[..]).into(),
            );
            words::write(self.gate.frame(frame), &text);
            reply.push(&EncPage {
                address,
                frame,
                tag: tag.expect("a page is far below the cipher's limit").into(),
            })?;
        }
        self.give_back(&frames, false);
        Ok(())
    }

    pub(crate) fn restore(&self, enclave: &Claimed, list: &[u8]) -> Result<(), Error> {
        let EncPage {
            address,
            frame,
            tag,
        } = EncPage::read_from_bytes(list).map_err(|_| Error::BAD_REQUEST)?;
        // A vault has no evicted page, and this call must not show what else it has mapped.
        if frame == 0
            || range_end(address, 1).is_none()
            || enclave.books.identity.flags & FLAG_VAULT != 0
        {
            return Err(Error::BAD_REQUEST);
        }
        let space = enclave.space()?;
        let slot = space.find(address);
        let Entry::Evicted {
            protection,
            version,
        } = slot.get()
        else {
            return Err(Error::BAD_REQUEST);
        };
        self.take(&[frame])?;
        let mut text: Page = [0; _];
        words::read(self.gate.frame(frame), &mut text);
        let opened = self.pager.cipher.decrypt_inout_detached(
            &nonce(version).into(),
            &address.to_le_bytes(),
            (&mut text[..]).into(),
            &tag.into(),
        );
        if opened.is_err() {
            self.give_back(&[frame], false);
            enclave.set_phase(Phase::Ended(END_BAD_EVICTED_PAGE));
            self.announce(format_args!(
                "op=end enclave={} cause=bad-evicted-page",
                enclave.books.number
            ));
            return Err(Error::DENIED);
        }
        words::write(self.gate.frame(frame), &text);
        slot.set(Entry::private(frame, protection));
        Ok(())
    }
}
