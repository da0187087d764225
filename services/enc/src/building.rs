//! From two frames to a measured enclave with its first thread.

use core::sync::atomic::Ordering::Relaxed;

use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{self, VerifyingKey};
use sha2::{Digest, Sha256};
use veil_abi::enc::identity::{Identity, Measured, SIGNATURE_MAGIC, Signature};
use veil_abi::enc::service::{ENC_MAX_FRAMES, ENC_MAX_PAGES, EncReply, EncRequest};
use veil_abi::enc::{ADDRESS_END, FLAG_VAULT, FLAGS_ALL, PROT_ALL};
use veil_service::Error;
use veil_space::{
    Enclave, Entry, Kind, Memory, Openness, PAGE_SIZE, Phase, Thread, USE_ENCLAVE, range_end,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::books::Books;
use crate::claim::Claimed;
use crate::words::{self, Page};
use crate::{Batch, Enc, Hex};

/// Any range needs at most three tables at each of its ends.
const TABLES_FOR_A_RANGE: u64 = 6;

impl Enc {
    /// The first two frames of a new enclave, and those for its pool.
    fn first_frames(&self, request: &EncRequest, list: &[u8]) -> Result<Batch, Error> {
        let mut frames = Batch::parse(list, 2)?;
        match frames.len() {
            2 => self.take(&frames)?,
            0 => {
                let giver = self.claim(request.enclave)?;
                let pool = giver.open_pool()?;
                giver.require_pool(2)?;
                let wanted = (0..request.pages.saturating_add(2)).take(ENC_MAX_FRAMES);
                wanted
                    .map_while(|_| pool.take().ok())
                    .for_each(|frame| frames.push(frame));
            }
            _ => return Err(Error::BAD_REQUEST),
        }
        Ok(frames)
    }

    #[inline(never)]
    pub(crate) fn create(&self, request: &EncRequest, list: &[u8]) -> Result<EncReply, Error> {
        let flags = request.argument;
        if flags & !FLAGS_ALL != 0 {
            return Err(Error::BAD_REQUEST);
        }
        let frames = self.first_frames(request, list)?;
        let (handle, root) = (frames[0], frames[1]);
        words::zero(self.gate.frame(handle));
        words::zero(self.gate.frame(root));
        self.gate.map_gate(self.gate.frame(root));
        let enclave = Enclave::at(self.memory(), handle);
        enclave.root().store(root, Relaxed);
        let is_vault = flags & FLAG_VAULT != 0;
        enclave.is_vault().store(is_vault.into(), Relaxed);
        let space = enclave.try_lock().expect("nobody else knows of it");
        frames[2..].iter().rev().for_each(|&it| space.free(it));
        drop(space);

        let mut books = Books::new_zeroed();
        books.number = self.roster.lock().add(self.memory(), handle);
        books.identity.flags = flags;
        books.set_hash(&Sha256::new_with_prefix(
            Measured::creation(flags).as_bytes(),
        ));
        books.save(enclave);
        self.memory().change_use(handle, 0, USE_ENCLAVE);
        Ok(EncReply {
            thread: handle,
            ..EncReply::default()
        })
    }

    pub(crate) fn donate(&self, enclave: &Claimed, list: &[u8]) -> Result<(), Error> {
        let frames = Batch::parse(list, ENC_MAX_FRAMES)?;
        // Whether the lock is free would tell Linux what a vault's program is doing.
        if enclave.openness() == Openness::Sealed {
            return Err(Error::DENIED);
        }
        let space = enclave.space()?;
        self.take(&frames)?;
        // The pool is a stack, so this hands them out in the order that Linux gave.
        frames.iter().rev().for_each(|&frame| space.free(frame));
        Ok(())
    }

    pub(crate) fn add(
        &self,
        enclave: &mut Claimed,
        request: &EncRequest,
        list: &[u8],
    ) -> Result<(), Error> {
        let frames = Batch::parse(list, ENC_MAX_PAGES)?;
        let (start, protection) = (request.address, request.argument);
        let end = range_end(start, request.pages).ok_or(Error::BAD_REQUEST)?;
        let fits = frames.is_empty() || frames.len() as u64 == request.pages;
        if !enclave.is_open_to_pages()
            || start < enclave.books.measured_end
            || start == end
            || protection > PROT_ALL
            || !fits
        {
            return Err(Error::BAD_REQUEST);
        }
        let space = enclave.space()?;
        enclave.require_pool(TABLES_FOR_A_RANGE)?;
        let carve = |address, end| space.carve(address, end).expect("the pool has enough");
        let mut hash = enclave.books.hash();

        if frames.is_empty() {
            hash.update(Measured::zeros(start, protection, request.pages).as_bytes());
            let mut address = start;
            while address < end {
                let slot = carve(address, end);
                slot.set(Entry::Promised {
                    kind: Kind::Private,
                    protection,
                    offset: 0,
                });
                address = slot.end(address);
            }
        } else {
            self.take(&frames)?;
            let mut contents: Page = [0; _];
            for (page, &frame) in (start..).step_by(PAGE_SIZE as usize).zip(&*frames) {
                words::read(self.gate.frame(frame), &mut contents);
                hash.update(Measured::page(page, protection).as_bytes());
                hash.update(contents);
                carve(page, page + PAGE_SIZE).set(Entry::private(frame, protection));
            }
        }
        enclave.books.set_hash(&hash);
        enclave.books.measured_end = end;
        Ok(())
    }

    pub(crate) fn start_enclave(
        &self,
        enclave: &mut Claimed,
        request: &EncRequest,
        list: &[u8],
    ) -> Result<EncReply, Error> {
        let (entry, stack) = (request.address, request.argument);
        let stack_end = range_end(stack, request.pages).ok_or(Error::BAD_REQUEST)?;
        if !enclave.is_open_to_pages() || entry >= ADDRESS_END {
            return Err(Error::BAD_REQUEST);
        }
        let space = enclave.space()?;
        enclave.require_pool(1)?;
        let last = Measured::start(entry, stack, request.pages);
        let mut identity = Identity {
            measurement: enclave
                .books
                .hash()
                .chain_update(last.as_bytes())
                .finalize()
                .into(),
            ..enclave.books.identity
        };
        if !list.is_empty() {
            let signature = Signature::read_from_bytes(list).map_err(|_| Error::BAD_REQUEST)?;
            identity = signed(identity, &signature).ok_or(Error::DENIED)?;
        }
        if !self.host.can_announce_routine() {
            return Err(Error::LOG_FULL);
        }
        self.announce(format_args!(
            "op=start enclave={} measurement={} flags={}",
            enclave.books.number,
            Hex(&identity.measurement),
            identity.flags
        ));
        enclave.books.identity = identity;
        enclave.entry_point().store(entry, Relaxed);
        let thread = Thread::create(&space, [stack, stack_end]).expect("the pool has enough");
        thread.release(self.memory());
        enclave.set_phase(Phase::Running);
        Ok(EncReply {
            thread: thread.handle,
            ..EncReply::default()
        })
    }
}

impl Claimed {
    /// A fork closes its copy to pages by moving the end beyond every address.
    fn is_open_to_pages(&self) -> bool {
        self.phase() == Phase::New && self.books.measured_end <= ADDRESS_END
    }
}

/// Anyone may sign any enclave: that gives it the signer's keys, and a measurement of its own.
fn signed(identity: Identity, signature: &Signature) -> Option<Identity> {
    let Signature { signed, key, .. } = signature;
    let proof = ecdsa::Signature::from_slice(&signature.signature).ok()?;
    VerifyingKey::from_sec1_bytes(key)
        .ok()?
        .verify(signed.as_bytes(), &proof)
        .ok()?;
    (signed.magic == SIGNATURE_MAGIC && signed.measurement == identity.measurement).then(|| {
        Identity {
            measurement: Sha256::new_with_prefix(signed.as_bytes())
                .chain_update(key)
                .finalize()
                .into(),
            signer: Sha256::digest(key).into(),
            product: signed.product,
            version: signed.version,
            ..identity
        }
    })
}
