//! Sealing keys. Each is derived from a root, and from who the enclave is.

use hkdf::Hkdf;
use sha2::{Digest, Sha384};
use veil_abi::enc::FLAG_DEBUG;
use veil_abi::enc::identity::{
    BIND_MEASUREMENT, BIND_SIGNER, Identity, KeyRequest, ROOT_CHIP, ROOT_OWNER,
};
use veil_abi::enc::inside::{ERROR_BAD_REQUEST, ERROR_NO_KEY};
use veil_service::Error;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

use crate::Enc;

impl Enc {
    /// A second root would leave running enclaves with keys that nobody can derive again.
    pub(crate) fn accept_root(&self, root: &[u8]) -> Result<(), Error> {
        let root = Zeroizing::new(<[u8; 32]>::try_from(root).map_err(|_| Error::BAD_REQUEST)?);
        let kept = self.owner_root.call_once(|| root.clone());
        // Comparing hashes takes a time that says nothing of the root.
        if Sha384::digest(**kept) != Sha384::digest(*root) {
            return Err(Error::DENIED);
        }
        self.announce(format_args!("op=provision-root"));
        Ok(())
    }

    pub(crate) fn derive_key(
        &self,
        identity: &Identity,
        request: &KeyRequest,
    ) -> Result<Zeroizing<[u8; 32]>, u64> {
        derive_key(identity, request, |root| match root {
            ROOT_CHIP => Ok(Zeroizing::new(self.host.sealing_key("enclaves"))),
            ROOT_OWNER => self.owner_root.get().cloned().ok_or(ERROR_NO_KEY),
            _ => Err(ERROR_BAD_REQUEST),
        })
    }
}

/// The key that answers an enclave's request. `root` returns the root that the request names.
/// Stored data depends on every byte that goes in here, in every later release.
pub fn derive_key(
    identity: &Identity,
    request: &KeyRequest,
    root: impl FnOnce(u8) -> Result<Zeroizing<[u8; 32]>, u64>,
) -> Result<Zeroizing<[u8; 32]>, u64> {
    let (holder, product) = match request.binding {
        _ if request.reserved != 0 => return Err(ERROR_BAD_REQUEST),
        BIND_MEASUREMENT if request.version == 0 => (identity.measurement, 0),
        BIND_SIGNER if identity.signer == [0; _] => return Err(ERROR_NO_KEY),
        BIND_SIGNER if request.version <= identity.version => (identity.signer, identity.product),
        _ => return Err(ERROR_BAD_REQUEST),
    };
    let root = root(request.root)?;
    let debug = identity.flags & FLAG_DEBUG;
    let info = [
        request.as_bytes(),
        &holder,
        product.as_bytes(),
        debug.as_bytes(),
    ];
    let mut key = Zeroizing::new([0; 32]);
    Hkdf::<Sha384>::new(Some(b"veil enclave key 1"), &*root)
        .expand_multi_info(&info, &mut *key)
        .expect("HKDF can give 32 bytes");
    Ok(key)
}
