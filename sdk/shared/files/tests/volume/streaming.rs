//! Large writes, which go straight to the data file.

use fastrand::Rng;
use veil_files::{Change, Error, MAX_WRITE, NodeId, Part, Storage, Volume};

use crate::mock::{FILE, Mock, process, put, reopen, saved};

const LARGE: usize = 40_000;

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn empty_file(volume: &mut Volume, mock: &mut Mock, name: &[u8]) -> NodeId {
    volume
        .change(mock, Change::Create(name, FILE), 0)
        .unwrap()
        .node
}

#[test]
fn a_stream_takes_few_calls_and_is_written_once() {
    const MIB: usize = 8;
    let data = noise(MIB << 20);
    // Each write also locks, unlocks, reads the state and swaps it.
    for (piece, writes_for_each, reads_for_each) in
        [(MAX_WRITE, 4, 3), (64 << 10, 3, 2), (100_001, 3, 2)]
    {
        let (mut volume, mut mock) = (process(), Mock::new(0));
        let node = empty_file(&mut volume, &mut mock, b"a");
        let pieces = data.len().div_ceil(piece);
        mock.calls = Default::default();
        for piece in data.chunks(piece) {
            volume
                .change(&mut mock, Change::Append(node, piece), 0)
                .unwrap();
        }
        let calls = mock.calls;
        assert_eq!((calls.locks, calls.syncs, calls.reads), (pieces, 0, 0));
        assert!(
            calls.writes <= writes_for_each * pieces,
            "{piece}: {calls:?}"
        );
        assert!(
            calls.written < data.len() + data.len() / 7,
            "{piece}: {calls:?}"
        );

        for tables in [0, 2 * MIB] {
            let (mut reader, mut found) = (process(), vec![0; data.len()]);
            mock.calls = Default::default();
            reader.refresh(&mut mock).unwrap();
            assert!(mock.calls.reads < 10, "{piece}: {:?}", mock.calls);
            mock.calls = Default::default();
            for (offset, into) in (0..).step_by(piece).zip(found.chunks_mut(piece)) {
                reader.read_known(&mut mock, node, offset, into).unwrap();
            }
            assert!(found == data && mock.calls.locks == 0);
            assert!(
                mock.calls.reads <= reads_for_each * pieces + tables,
                "{piece}: {:?}",
                mock.calls
            );
            mock.calls = Default::default();
            volume.checkpoint(&mut mock).unwrap();
            assert!(
                mock.calls.written < data.len() / 15,
                "{piece}: {:?}",
                mock.calls
            );
        }
    }
}

#[test]
fn any_range_reads_as_it_was_written() {
    for seed in 0..8 {
        let (mut volume, mut mock, mut random) = (process(), Mock::new(0), Rng::with_seed(seed));
        let (node, mut model) = (empty_file(&mut volume, &mut mock, b"a"), Vec::new());
        for _ in 0..60 {
            let mut number = |most: usize| random.usize(..most) & [!0, !4095][random.usize(..2)];
            let (place, size, start, count) = (
                number(700_000),
                1 + number(150_000),
                number(700_000),
                number(200_000),
            );
            match random.u8(..8) {
                0 => volume.checkpoint(&mut mock).unwrap(),
                1 => {
                    model.resize(place, 0);
                    volume
                        .change(&mut mock, Change::Resize(node, place as u64), 0)
                        .unwrap();
                }
                _ => {
                    model.resize(model.len().max(place + size), 0);
                    let data = &mut model[place..][..size];
                    random.fill(data);
                    volume
                        .change(&mut mock, Change::Write(node, place as u64, data), 0)
                        .unwrap();
                }
            }
            let mut found = vec![0xee; count];
            let count = volume
                .read(&mut mock, node, start as u64, &mut found)
                .unwrap();
            assert!(
                found[..count]
                    == model[start.min(model.len())..(start + found.len()).min(model.len())],
                "seed {seed}"
            );
        }
        assert!(reopen(&mut mock.rebooted(1, [0; 64])).unwrap()[&b"a"[..]] == Some(model));
    }
}

#[test]
fn a_changed_block_is_detected_and_none_of_it_is_given_out() {
    let mut mock = Mock::new(0);
    let node = put(&mut mock, "a", &[1; LARGE]);
    assert!(
        !mock
            .bytes(Part::Data(node))
            .windows(16)
            .any(|it| it == [1; 16])
    );
    assert!(reopen(&mut mock.rebooted(1, saved(&mock))).is_ok());
    mock.bytes(Part::Data(node))[3 << 12] ^= 1;
    for mut mock in [mock.rebooted(1, saved(&mock)), mock] {
        let mut found = [0; LARGE];
        let read = process().read(&mut mock, node, 0, &mut found);
        assert_eq!(read, Err(Error::Damaged(Part::Data(node))));
        assert!(found[2 << 12..].iter().all(|&it| it == 0));
    }
}

#[test]
fn a_record_without_its_blocks_ends_the_journal_unless_its_file_was_removed() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let node = empty_file(&mut volume, &mut mock, b"a");
    let settled = saved(&mock);
    volume
        .change(&mut mock, Change::Append(node, &[1; LARGE]), 0)
        .unwrap();
    empty_file(&mut volume, &mut mock, b"later");
    mock.remove(Part::Data(node)).unwrap();
    let mut torn = mock.rebooted(1, settled);
    assert_eq!(reopen(&mut torn), Ok([(b"a".into(), Some(vec![]))].into()));
    put(&mut torn, "a", &[2; LARGE]);
    let expected = [(b"a".into(), Some(vec![2; LARGE]))];
    assert!(reopen(&mut torn.rebooted(2, settled)) == Ok(expected.into()));

    volume
        .change(&mut mock, Change::RemoveFile(b"a"), 0)
        .unwrap();
    volume.sync(&mut mock).unwrap();
    let expected = [(b"later".into(), Some(vec![]))];
    assert_eq!(reopen(&mut mock.rebooted(1, settled)), Ok(expected.into()));
}

#[test]
fn a_large_write_goes_through_the_journal_where_it_must() {
    let (mut volume, mut mock) = (process(), Mock::new(0));
    let node = put(&mut mock, "a", &[1; MAX_WRITE]);
    volume.checkpoint(&mut mock).unwrap();
    mock.remove(Part::Data(node)).unwrap();
    for change in [
        Change::Resize(node, 0),
        Change::Append(node, &[2; MAX_WRITE]),
    ] {
        volume.change(&mut mock, change, 0).unwrap();
    }
    for _ in ["from the journal", "from the index"] {
        assert!(reopen(&mut mock).unwrap()[&b"a"[..]] == Some(vec![2; MAX_WRITE]));
        volume.checkpoint(&mut mock).unwrap();
    }
}
