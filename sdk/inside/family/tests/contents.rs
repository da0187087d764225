//! A file in memory against a plain vector, under seeded random changes.

use std::ops::Range;
use std::sync::Mutex;

use veil_family::errno::ENOSPC;
use veil_family::{Area, CHUNK, Caller, Family, New, PAGE, Target};

const LARGEST: u64 = 5 * CHUNK;

struct Memory(Mutex<Vec<u8>>);

impl Area for Memory {
    fn write(&self, address: u64, from: &[u8]) {
        self.0.lock().unwrap()[address as usize..][..from.len()].copy_from_slice(from);
    }

    fn zero(&self, bytes: Range<u64>) {
        self.0.lock().unwrap()[bytes.start as usize..bytes.end as usize].fill(0);
    }

    fn discard(&self, pages: Range<u64>) {
        assert!((pages.start | pages.end).is_multiple_of(PAGE));
        self.zero(pages);
    }

    fn is_mapped(&self, _: u64) -> bool {
        true
    }
}

fn run(mut seed: u64, capacity: u64, is_mapped: bool) {
    let memory: &'static Memory = Box::leak(Box::new(Memory(vec![0; 16 * CHUNK as usize].into())));
    let (mut family, caller) = (Family::new(memory, 0..16 * CHUNK), Caller::default());
    let (member, root) = (
        family.join(None).unwrap().0,
        family.make_volume(capacity, caller),
    );
    let node = family
        .create(root, b"file", New::File(0o600), caller)
        .unwrap();
    let mapping = is_mapped.then(|| {
        family
            .open(
                member,
                Target::Mapping {
                    node,
                    may_write: true,
                },
                0,
            )
            .unwrap()
    });
    let mut below = |limit: u64| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        // Places at and beside the edges of pages matter most.
        let place = (seed >> 33) % limit;
        [
            place,
            place / PAGE * PAGE,
            (place / CHUNK * CHUNK).saturating_sub(1),
        ][(seed >> 20) as usize % 3]
    };
    let mut model = Vec::<u8>::new();
    for step in 1..=250_u8 {
        let start = below(LARGEST);
        let size = below(LARGEST - start) + 1;
        match step % 5 {
            0 => {
                family.resize(node, start, 0).unwrap();
                model.resize(start as usize, 0);
            }
            1 => {
                family.punch_hole(node, start..start + size).unwrap();
                model
                    .iter_mut()
                    .skip(start as usize)
                    .take(size as usize)
                    .for_each(|it| *it = 0);
            }
            _ => {
                let fill = |address, size| {
                    memory.write(address, &vec![step; size as usize]);
                    size
                };
                let written = family
                    .write(node, Some(start), size, 0, fill)
                    .map(|it| it.1);
                if written != Ok(size) {
                    assert!(written.is_ok() || written == Err(ENOSPC));
                    assert_eq!(family.room(root).unwrap()[1], 0);
                }
                if let Ok(count) = written {
                    model.resize(model.len().max((start + count) as usize), 0);
                    model[start as usize..][..count as usize].fill(step);
                }
            }
        }
        let mut bytes = Vec::<u8>::new();
        let gather = |address: Option<u64>, size: u64| {
            match address {
                Some(address) => {
                    bytes.extend(&memory.0.lock().unwrap()[address as usize..][..size as usize])
                }
                None => bytes.resize(bytes.len() + size as usize, 0),
            }
            size
        };
        family.read(node, 0, LARGEST, gather).unwrap();
        assert!(bytes == model, "step {step}");
        let [all, free, _] = family.room(root).unwrap();
        assert_eq!(family.status(node).unwrap().pages, all - free);
    }
    family.remove(root, b"file", false, caller).unwrap();
    mapping.into_iter().for_each(|it| family.close(member, it));
    assert_eq!(family.room(root).unwrap(), [capacity / PAGE; 3]);
    assert!(memory.0.lock().unwrap().iter().all(|it| *it == 0));
}

#[test]
fn a_file_has_what_was_written_and_gives_all_its_pages_back() {
    for seed in 0..4 {
        run(
            seed,
            if seed < 2 { LARGEST } else { 2 * CHUNK },
            seed % 2 == 1,
        );
    }
}
