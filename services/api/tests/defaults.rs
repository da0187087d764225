//! What a service or a handle does about a method that it leaves out.

use veil_service::{Error, Event, Host, Reason, Reply, Role, Service, Startup};

struct Bare;

impl Service for Bare {
    const NAME: &'static str = "bare";
    const ID: u32 = veil_service::SERVICE_FIRST_CUSTOM;

    fn start(_: &mut dyn Startup) -> Result<Self, &'static str> {
        Ok(Self)
    }

    fn call(&self, _: u32, _: &[u8], _: &mut Reply<'_>) -> Result<(), Error> {
        Ok(())
    }
}

impl Host for Bare {
    fn epoch(&self) -> [u8; 16] {
        [0; 16]
    }

    fn sign(&self, _: &str, _: &[u8]) -> [u8; 96] {
        [0; 96]
    }

    fn announce(&self, _: &Event<'_>) {}

    fn halt(&self, _: Reason) {}
}

#[test]
fn a_service_refuses_its_owner_and_holds_up_no_event() {
    let answer = Bare.owner_call(Role::Owner, 0, &[], &mut Reply::new(&mut []));
    assert_eq!(answer, Err(Error::NO_CALL));
    assert!(Bare.can_observe() && Bare.can_announce());
}

#[test]
fn a_handle_passes_off_no_bytes_as_random() {
    assert!(!Bare.fill_random(&mut [0; 32]));
}

#[test]
fn a_handle_passes_off_no_bytes_as_a_key() {
    let key = Bare.sealing_key_at("bare/key", Bare.sealing_tcb());
    assert_eq!(key, Err(Error::NO_CHIP_KEY));
}
