use std::time::SystemTime;

use veil_verifier::{Attested, Error, Expectations, read_revocation_lists};

use crate::support::report;
use crate::{VLEK, assert_refused, pem, sample, under_test_root, verify};

fn with_lists(names: &[&str]) -> Expectations {
    let files = names.iter().flat_map(|it| sample(&format!("{it}.crl")));
    Expectations {
        revocation_lists: read_revocation_lists(&Vec::from_iter(files)).unwrap(),
        ..under_test_root()
    }
}

fn verify_vcek(expected: &Expectations) -> Result<Attested, Error> {
    verify(&report(&[]), &["vcek", "ask"], expected)
}

#[test]
fn a_revoked_issuer_or_leaf_is_refused_and_their_siblings_are_not() {
    let attested = verify_vcek(&with_lists(&["clean"])).unwrap();
    let date = attested.revocation_list().unwrap().date();
    assert_eq!(date, "2024-01-01T00:00:00Z");
    for name in ["ask", "vcek"] {
        let expected = with_lists(&["clean", &format!("{name}-revoked")]);
        assert_refused(verify_vcek(&expected), &format!("{name}\" was revoked"));
        assert!(verify(&report(&[VLEK]), &["vlek", "asvk"], &expected).is_ok());
    }
}

#[test]
fn lists_that_do_not_cover_the_root_are_an_error() {
    let mut expected = with_lists(&["vcek-revoked"]);
    let verify_vlek = |expected: &_| verify(&report(&[VLEK]), &["vlek", "asvk"], expected);
    assert_refused(verify_vlek(&expected), "none of the revocation lists");
    expected.revocation_lists.clear();
    assert!(verify_vlek(&expected).unwrap().revocation_list().is_none());
}

#[test]
fn a_list_in_der_is_read_and_one_that_its_root_did_not_sign_is_refused() {
    let mut list = pem::parse(sample("clean.crl")).unwrap().into_contents();
    let verify_with = |list: &[u8]| {
        verify_vcek(&Expectations {
            revocation_lists: read_revocation_lists(list)?,
            ..under_test_root()
        })
    };
    assert!(verify_with(&list).is_ok());
    *list.last_mut().unwrap() ^= 1;
    assert_refused(verify_with(&list), "did not sign it");
    assert_refused(verify_with(&pem(&["root"])), "but no X509 CRL");
}

#[test]
fn an_expired_list_serves_only_for_stored_evidence() {
    let live = |name| verify_vcek(&with_lists(&[name]))?.check_expiry(SystemTime::now());
    assert!(live("clean").is_ok() && verify_vcek(&with_lists(&["expired"])).is_ok());
    assert_refused(live("expired"), "list expired at 2024-06-01");
}
