use veil_abi::call::{Error, Role, SERVICE_HANDOVER};
use veil_abi::handover::*;
use veil_handover::Handover;
use veil_service::{Reply, Service};
use veil_test_platform::{Firmware, Setup};

struct Boot(&'static Handover, Firmware);

fn request(name: &str, value: &[u8]) -> Vec<u8> {
    [&parse_name(name).unwrap()[..], value].concat()
}

impl Boot {
    fn new() -> Self {
        let (service, firmware) = Setup::default().start();
        Self(service, firmware)
    }

    fn linux(&self, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        self.1.call(SERVICE_HANDOVER, call, request).unwrap()
    }

    fn peer(&self, role: Role, call: u32, request: &[u8]) -> Result<Vec<u8>, Error> {
        let mut buffer = [0; MAX_PUBLISHED_SIZE];
        let mut reply = Reply::new(&mut buffer);
        self.0.owner_call(role, call, request, &mut reply)?;
        Ok(reply.bytes().into())
    }

    fn give(&self, name: &str, secret: &[u8]) -> Result<Vec<u8>, Error> {
        self.peer(Role::Owner, OWNER_GIVE, &request(name, secret))
    }

    fn take(&self, name: &str) -> Result<Vec<u8>, Error> {
        self.linux(TAKE, &request(name, b""))
    }

    fn events(&self) -> Vec<String> {
        let mut events = self.1.events();
        events.retain(|it| it.starts_with("source=handover"));
        events
    }
}

#[test]
fn a_secret_is_taken_once_however_often_it_is_given() {
    let boot = Boot::new();
    boot.give("db", b"first").unwrap();
    boot.give("db", b"second").unwrap();
    assert_eq!(boot.take("db").unwrap(), b"first");
    boot.give("db", b"first").unwrap();
    assert_eq!(boot.take("db"), Err(Error::DENIED));
    let expected = ["give", "take"].map(|op| format!("source=handover op={op} name=db"));
    assert_eq!(boot.events(), expected);
}

#[test]
fn linux_waits_for_a_secret_until_the_owner_has_given_all() {
    let boot = Boot::new();
    assert_eq!(boot.take("late"), Err(Error::BUSY));
    boot.peer(Role::Owner, OWNER_DELIVERED, b"").unwrap();
    assert_eq!(boot.take("late"), Err(Error::NOT_FOUND));
    boot.give("late", b"").unwrap();
    assert_eq!(boot.take("late").unwrap(), b"");
}

#[test]
fn nothing_passes_unrecorded() {
    let boot = Boot::new();
    boot.give("db", b"kept").unwrap();
    boot.1.set_log_room(0);
    let publish = || boot.linux(PUBLISH, &request("key", b"value"));
    for refused in [boot.take("db"), boot.give("other", b""), publish()] {
        assert_eq!(refused, Err(Error::LOG_FULL));
    }
    boot.1.set_log_room(1);
    assert_eq!(boot.take("db").unwrap(), b"kept");
    assert_eq!(boot.take("other"), Err(Error::BUSY));
    publish().unwrap();
    assert_eq!(boot.events().len(), 3);
}

#[test]
fn a_published_value_cannot_be_replaced() {
    let boot = Boot::new();
    let read = || boot.peer(Role::Reader, OWNER_READ, &request("key", b""));
    let publish = |value: &[u8]| boot.linux(PUBLISH, &request("key", value)).map(drop);
    assert_eq!(read(), Err(Error::NOT_FOUND));
    assert_eq!([publish(b"first"), publish(b"first")], [Ok(()); 2]);
    assert_eq!(publish(b"second"), Err(Error::DENIED));
    assert_eq!(read().unwrap(), b"first");
    assert_eq!(boot.events(), ["source=handover op=publish name=key"]);
}

#[test]
fn no_peer_reads_a_secret_and_a_reader_changes_nothing() {
    let boot = Boot::new();
    boot.give("db", b"kept").unwrap();
    let name = request("db", b"");
    let read = boot.peer(Role::Owner, OWNER_READ, &name);
    assert_eq!(read, Err(Error::NOT_FOUND));
    for call in [OWNER_GIVE, OWNER_DELIVERED, OWNER_REVOKE] {
        assert_eq!(boot.peer(Role::Reader, call, &name), Err(Error::DENIED));
    }
    assert_eq!(boot.take("db").unwrap(), b"kept");
}

#[test]
fn a_revoked_boot_has_no_secret_left() {
    let boot = Boot::new();
    for name in ["before", "after"] {
        boot.give(name, b"secret").unwrap();
    }
    boot.take("before").unwrap();
    boot.peer(Role::Owner, OWNER_REVOKE, b"").unwrap();
    assert_eq!(boot.take("after"), Err(Error::DENIED));
}

#[test]
fn the_limits_hold_and_linux_cannot_use_up_the_owners_room() {
    let boot = Boot::new();
    let publish = |name: &str, size| boot.linux(PUBLISH, &request(name, &vec![1; size]));
    assert_eq!(publish("0", MAX_PUBLISHED_SIZE + 1), Err(Error::TOO_LARGE));
    let too_large = boot.give("0", &[0; MAX_SECRET_SIZE + 1]);
    assert_eq!(too_large, Err(Error::TOO_LARGE));
    let items = || (0..MAX_ITEMS).map(|it| (it.to_string(), vec![it as u8; MAX_SECRET_SIZE]));
    for (name, secret) in items() {
        publish(&name, MAX_PUBLISHED_SIZE).unwrap();
        boot.give(&name, &secret).unwrap();
    }
    assert_eq!(publish("more", 0), Err(Error::FULL));
    assert_eq!(boot.give("more", b""), Err(Error::FULL));
    assert!(items().all(|(name, secret)| boot.take(&name) == Ok(secret)));
}

#[test]
fn a_name_cannot_add_a_field_to_a_record() {
    let boot = Boot::new();
    for name in [&b"a op=take"[..], b"a\nb", b"a\0b", b"\xff", b""] {
        let mut padded = name.to_vec();
        padded.resize(size_of::<Name>(), 0);
        assert_eq!(boot.linux(PUBLISH, &padded), Err(Error::BAD_REQUEST));
    }
    assert_eq!(boot.linux(TAKE, b"short"), Err(Error::BAD_REQUEST));
    assert!(boot.events().is_empty());
}

#[test]
fn the_owner_hears_that_linux_has_ended() {
    let boot = Boot::new();
    let has_ended = || boot.peer(Role::Owner, OWNER_HAS_ENDED, b"").unwrap();
    assert_eq!(has_ended(), [0]);
    boot.0.observe_end(0);
    assert_eq!(has_ended(), [1]);
}
