//! The VM's end of the channel.

use hpke::aead::AeadTag;
use hpke::{Deserializable, HpkeError, Kem as _, OpModeR, Serializable};
use spin::mutex::SpinMutex;
use veil_abi::call::STATUS_OK;
use veil_abi::channel::{
    Call, Header, KIND_CALL, KIND_HELLO, KIND_OFFER, KIND_PROOF, KIND_REFUSAL, KIND_REPLY,
    KIND_WELCOME, MAX_CERTIFICATE_TABLE, MAX_REPLY, Nonce, Offer, Proof, REPORT_SIZE, ROLE_OWNER,
    ROLE_READER, Status, Terms, VERSION,
};
use veil_abi::config::{MAX_READER_KEYS, PublicKey};
use veil_service::{Error, Reply, Role};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};
use zeroize::Zeroizing;

use crate::frame::{self, HEADER_SIZE};
use crate::keys::{Aead, HANDSHAKE_LABEL, Kdf, Kem, KemPublic, SessionKeys};
use crate::sessions::{Handshake, Peer, Sessions};
use crate::{Identity, Refusal};

pub struct Server<'a> {
    identity: &'a Identity,
    report: &'a [u8; REPORT_SIZE],
    certificates: &'a [u8],
    owner: &'a PublicKey,
    readers: &'a [PublicKey],
    /// Never held during cryptography or a call.
    sessions: SpinMutex<Sessions>,
}

impl<'a> Server<'a> {
    /// `report` binds `identity`, and `certificates` is the table that the host gave with it.
    pub fn new(
        identity: &'a Identity,
        report: &'a [u8; REPORT_SIZE],
        certificates: &'a [u8],
        owner: &'a PublicKey,
        readers: &'a [PublicKey],
    ) -> Self {
        Self {
            identity,
            report,
            certificates: &certificates[..certificates.len().min(MAX_CERTIFICATE_TABLE)],
            owner,
            readers: &readers[..readers.len().min(MAX_READER_KEYS)],
            sessions: const { SpinMutex::new(Sessions::new()) },
        }
    }

    /// Answers any `frame` with one in `out`, and gives its size.
    ///
    /// `out` must hold [`MAX_FRAME`](crate::MAX_FRAME) bytes. Both buffers must be private: they
    /// hold plain text for a while, and only the answer itself may leave. `random` fills a buffer
    /// with secret random bytes. `dispatch` gets the peer's role, service, call and request.
    pub fn handle(
        &self,
        frame: &mut [u8],
        out: &mut [u8],
        random: impl FnMut(&mut [u8]),
        dispatch: impl FnOnce(Role, u32, u32, &[u8], &mut Reply<'_>) -> Result<(), Error>,
    ) -> usize {
        let answer = match Header::mut_from_prefix(frame) {
            Err(_) => Err(Refusal::MALFORMED),
            Ok((header, _)) if header.version != VERSION => Err(Refusal::BAD_VERSION),
            Ok((header, body)) => match header.kind {
                KIND_HELLO => self.offer(body, out, random),
                KIND_PROOF => self.admit(header, body, out),
                KIND_CALL => self.serve(header, body, out, dispatch),
                _ => Err(Refusal::MALFORMED),
            },
        };
        answer.unwrap_or_else(|Refusal(code)| {
            frame::write(out, &frame::header(KIND_REFUSAL, 0, 0), &[&[code]])
        })
    }

    // The three steps are not inlined, so that their stack needs do not add up.
    #[inline(never)]
    fn offer(
        &self,
        body: &[u8],
        out: &mut [u8],
        mut random: impl FnMut(&mut [u8]),
    ) -> Result<usize, Refusal> {
        let nonce = Nonce::try_from(body).map_err(|_| Refusal::MALFORMED)?;
        // Random, so that nobody who cannot see a session's frames can name it and so end it.
        let mut session = U64::ZERO;
        random(session.as_mut_bytes());
        let mut seed = Zeroizing::new([0; 48]);
        random(&mut *seed);
        let (secret, public) = Kem::derive_keypair(&*seed);
        let terms = Terms {
            nonce,
            session,
            connection_key: public.to_bytes().into(),
        };
        let offer = Offer {
            terms,
            signature: self.identity.sign(HANDSHAKE_LABEL, terms.as_bytes()),
            attested_key: *self.identity.public_key(),
            report: *self.report,
        };
        self.sessions.lock().begin(Handshake { terms, secret });
        let header = frame::header(KIND_OFFER, session.get(), 0);
        Ok(frame::write(
            out,
            &header,
            &[offer.as_bytes(), self.certificates],
        ))
    }

    #[inline(never)]
    fn admit(&self, header: &Header, body: &[u8], out: &mut [u8]) -> Result<usize, Refusal> {
        let id = header.session.get();
        let handshake = self.sessions.lock().take_handshake(id);
        let handshake = handshake.ok_or(Refusal::NO_SESSION)?;
        let proof = Proof::ref_from_bytes(body).map_err(|_| Refusal::MALFORMED)?;
        let peer = self.peer(&proof.sender).ok_or(Refusal::UNKNOWN_KEY)?;
        let keys = check_proof(&handshake, header, proof).map_err(|_| Refusal::BAD_PROOF)?;

        let role = match peer.role() {
            Role::Owner => ROLE_OWNER,
            Role::Reader => ROLE_READER,
        };
        let header = frame::header(KIND_WELCOME, id, 0);
        let size = frame::write(out, &header, &[&[role]]);
        let size = keys.replies.seal(&header, out, size);
        self.sessions.lock().open(id, peer, keys);
        Ok(size)
    }

    fn peer(&self, key: &PublicKey) -> Option<Peer> {
        if key == self.owner {
            return Some(Peer::Owner);
        }
        let index = self.readers.iter().position(|reader| reader == key)?;
        Some(Peer::Reader(index))
    }

    #[inline(never)]
    fn serve(
        &self,
        header: &Header,
        body: &mut [u8],
        out: &mut [u8],
        dispatch: impl FnOnce(Role, u32, u32, &[u8], &mut Reply<'_>) -> Result<(), Error>,
    ) -> Result<usize, Refusal> {
        let (id, sequence) = (header.session.get(), header.sequence.get());
        let (role, keys) = self.sessions.lock().claim(id, sequence)?;
        let text = keys.calls.open(header, body);
        let Some((call, request)) = text.and_then(|text| Call::ref_from_prefix(text).ok()) else {
            self.sessions.lock().close(id);
            return Err(Refusal::ALTERED);
        };

        let mut reply = Reply::new(&mut out[HEADER_SIZE + size_of::<Status>()..][..MAX_REPLY]);
        let (status, reply_size) = match dispatch(
            role,
            call.service.get(),
            call.call.get(),
            request,
            &mut reply,
        ) {
            Ok(()) => (STATUS_OK, reply.bytes().len()),
            Err(Error(status)) => (status, 0),
        };
        let header = frame::header(KIND_REPLY, id, sequence);
        let size = frame::write(out, &header, &[Status::new(status).as_bytes()]) + reply_size;
        Ok(keys.replies.seal(&header, out, size))
    }
}

fn check_proof(
    handshake: &Handshake,
    header: &Header,
    proof: &Proof,
) -> Result<SessionKeys, HpkeError> {
    let mut context = hpke::setup_receiver::<Aead, Kdf, Kem>(
        &OpModeR::Auth(KemPublic::from_bytes(&proof.sender)?),
        &handshake.secret,
        &Deserializable::from_bytes(&proof.encapsulated_key)?,
        handshake.terms.as_bytes(),
    )?;
    let tag = AeadTag::from_bytes(&proof.tag)?;
    context.open_inout_detached((&mut [][..]).into(), header.as_bytes(), &tag)?;
    Ok(SessionKeys::derive(|purpose, key| {
        context.export(purpose, key)
    }))
}
