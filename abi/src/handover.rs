//! The calls of the handover service: secrets for Linux, and what Linux publishes for the owner.
//!
//! Each request starts with a [`Name`], unless it takes nothing.

/// Letters, digits, `-` and `_`, padded with zeros.
pub type Name = [u8; 32];

/// How many secrets a boot can get, and how many values it can publish.
pub const MAX_ITEMS: usize = 32;
pub const MAX_SECRET_SIZE: usize = 16 << 10;
pub const MAX_PUBLISHED_SIZE: usize = 1 << 10;
/// What the service takes of the config's `service_memory`.
pub const HANDOVER_MEMORY: u64 = (MAX_ITEMS * (MAX_SECRET_SIZE + MAX_PUBLISHED_SIZE)) as u64;

/// The name under which Linux publishes the public half of its ssh host key.
pub const SSH_HOST_KEY: &str = "ssh-host-key";

/// Gives a secret, and forgets it. Fails with `DENIED` if it is gone. An unknown one is `BUSY` until
/// [`OWNER_DELIVERED`], and `NOT_FOUND` after it.
pub const TAKE: u32 = 0;
/// Takes a value after the name. Fails with `DENIED` if the name has another already.
pub const PUBLISH: u32 = 1;

/// For readers too. Gives a published value.
pub const OWNER_READ: u32 = 0;
/// For readers too. Takes nothing; gives the byte 1 if Linux has ended, and else 0.
pub const OWNER_HAS_ENDED: u32 = 1;
/// Takes a secret after the name. A name that the boot has had already is left as it is.
pub const OWNER_GIVE: u32 = 2;
/// Takes nothing. Says that the owner has no more secrets to give.
pub const OWNER_DELIVERED: u32 = 3;
/// Takes nothing. Wipes the secrets that Linux has not taken.
pub const OWNER_REVOKE: u32 = 4;

/// Pads a name. Its characters are safe in a record, a path and a systemd unit's name.
pub fn parse_name(text: &str) -> Result<Name, &'static str> {
    let is_plain = |it: u8| it.is_ascii_alphanumeric() || it == b'-' || it == b'_';
    let mut name = Name::default();
    let room = name.get_mut(..text.len());
    room.filter(|it| !it.is_empty() && text.bytes().all(is_plain))
        .ok_or("a name has 1 to 32 letters, digits, - and _")?
        .copy_from_slice(text.as_bytes());
    Ok(name)
}
