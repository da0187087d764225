//! Which root the dispatcher asks the secure processor for, and what it does without one.

use veil_abi::call::{HOST_STATUS, SERVICE_HOST};
use veil_service::{Error, Host, Tcb};
use veil_test_platform::Failure::{self, Busy, Failed, InvalidParameter};
use veil_test_platform::{Firmware, Setup};

use crate::probe::{NOTHING, Probe, kind};

kind!(Keeper, "keeper", 1, Some(NOTHING));

const OLDEST: Tcb = Tcb([3, 0, 0, 0, 0, 0, 8, 100]);
const OLD: Tcb = Tcb([4, 0, 0, 0, 0, 0, 24, 219]);
const NEW: Tcb = Tcb([4, 0, 0, 0, 0, 0, 27, 222]);
const BY_VCEK: u8 = 0;
const BY_VLEK: u8 = 1 << 2;

struct Boot(&'static dyn Host, Firmware);

impl Boot {
    fn with([reported, committed, launch]: [Tcb; 3], signer: u8, failures: &[Failure]) -> Self {
        let setup = Setup {
            report: &[
                (0x48, &[signer]),
                (0x180, &reported.0),
                (0x1e0, &committed.0),
                (0x1f0, &launch.0),
            ],
            failures,
            ..Setup::default()
        };
        let (probe, firmware) = setup.start::<Probe<Keeper>>();
        Self(probe.host, firmware)
    }

    fn at(tcb: Tcb) -> Self {
        Self::with([tcb; 3], BY_VCEK, &[])
    }

    fn key(&self, tcb: Tcb) -> Result<[u8; 32], Error> {
        self.0.sealing_key_at("keeper/key", tcb)
    }

    /// Those since the last call.
    fn requests(&self) -> Vec<(Tcb, bool)> {
        std::mem::take(&mut self.1.model.requests.lock())
    }

    fn says(&self, line: &str) -> bool {
        let status = self
            .1
            .call(SERVICE_HOST, HOST_STATUS, &[])
            .unwrap()
            .unwrap();
        String::from_utf8(status)
            .unwrap()
            .lines()
            .any(|it| it == line)
    }
}

#[test]
fn an_update_keeps_old_keys_and_old_firmware_gets_no_new_one() {
    let (before, after) = (Boot::at(OLD), Boot::at(NEW));
    assert_eq!(after.key(OLD).unwrap(), before.key(OLD).unwrap());
    assert_ne!(after.key(NEW).unwrap(), after.key(OLD).unwrap());
    let partly_newer = Tcb([5, 0, 0, 0, 0, 0, 0, 0]);
    for tcb in [NEW, partly_newer] {
        assert_eq!(before.key(tcb), Err(Error::NEWER_TCB));
    }
    assert_eq!(before.requests(), [(OLD, true)]);
}

#[test]
fn new_data_gets_the_committed_version_of_the_launch_whatever_the_host_reports() {
    for (versions, expected) in [
        ([OLDEST, NEW, NEW], NEW),
        ([OLD, OLD, NEW], OLD),
        ([NEW, NEW, OLD], OLD),
    ] {
        let boot = Boot::with(versions, BY_VCEK, &[]);
        assert_eq!(boot.0.sealing_tcb(), expected);
        assert_eq!(boot.requests(), [(expected, true)]);
    }
}

#[test]
fn only_firmware_that_knows_no_vlek_is_asked_without_the_selector() {
    let boot = Boot::with([NEW; 3], BY_VCEK, &[Busy, InvalidParameter, Busy]);
    assert!(boot.says("host.sealing=on") && boot.key(OLD).is_ok());
    let [with, without] = [(NEW, true), (NEW, false)];
    assert_eq!(
        boot.requests(),
        [with, with, without, without, (OLD, false)]
    );

    for (signer, failure) in [(BY_VLEK, InvalidParameter), (BY_VCEK, Failed)] {
        let boot = Boot::with([NEW; 3], signer, &[failure]);
        assert!(boot.says("host.sealing=off"));
        assert_eq!(
            [NEW, OLD].map(|it| boot.key(it)),
            [Err(Error::NO_CHIP_KEY); 2]
        );
        assert_eq!(boot.requests(), [with]);
    }
}

#[test]
fn a_failed_request_is_the_last_and_takes_no_known_key_away() {
    let boot = Boot::at(NEW);
    assert!(boot.key(OLD).is_ok());
    boot.1.model.failures.lock().push_back(Some(Failed));
    let refused = [OLDEST; 2].map(|it| boot.key(it));
    assert_eq!(refused, [Err(Error::NO_CHIP_KEY); 2]);
    assert!(boot.key(NEW).is_ok() && boot.key(OLD).is_ok());
    assert!(boot.says("host.sealing=partial"));
    assert_eq!((boot.requests().len(), boot.1.halt()), (3, None));
}

#[test]
fn a_user_has_only_a_share_of_requests_and_evicts_nobodys_key() {
    let boot = Boot::at(NEW);
    let granted_to = |user: u8| {
        boot.1.set_caller(Some(user.into()));
        let keys = (0..100).map(|it| boot.key(Tcb([0, 0, 0, 0, 0, 0, user, it % 20])));
        keys.filter(|it| *it != Err(Error::FULL)).count()
    };
    assert!(boot.key(OLD).is_ok());
    boot.requests();
    assert_eq!([1, 2].map(granted_to), [5 * 8; 2]);
    assert!(boot.key(OLD).is_ok());
    assert_eq!(boot.requests().len(), 2 * 8);
    (3..20).for_each(|user| _ = granted_to(user));
    assert_eq!(boot.requests().len(), 64 - 1 - 2 * 8);
    assert!(boot.key(NEW).is_ok() && boot.key(OLD).is_ok());
}

#[test]
fn two_callers_both_get_their_keys_from_a_host_that_lets_every_second_request_through() {
    let boot = Boot::at(NEW);
    (boot.1.model.failures.lock()).extend([Some(Busy), None, Some(Busy), None]);
    let expected = [OLD, OLDEST].map(|it| Boot::at(it).key(it));
    assert_eq!([OLD, OLDEST].map(|it| boot.key(it)), [Err(Error::BUSY); 2]);
    assert_eq!([OLD, OLDEST].map(|it| boot.key(it)), expected);
    assert_eq!(boot.requests().len(), 5);
}
