//! Random work, against a model, with and without crashes.

use fastrand::Rng;
use veil_files::{Change, Error, State, Volume};

use crate::mock::{Contents, FILE, KILLED, Mock, at_version, contents, keys, process, saved};

#[derive(Clone, Debug)]
enum Step {
    Create(Vec<u8>),
    Write(Vec<u8>, usize, Vec<u8>),
    Resize(Vec<u8>, usize),
    Rename(Vec<u8>, Vec<u8>),
    Remove(Vec<u8>),
    Sync,
    Checkpoint,
}

/// Steps, and the contents before each and after the last.
fn script(seed: u64, length: usize) -> (Vec<Step>, Vec<Contents>) {
    let mut random = Rng::with_seed(seed);
    let (mut steps, mut history) = (Vec::new(), vec![Contents::new()]);
    for _ in 0..length {
        let mut model = history.last().unwrap().clone();
        let [name, other] = [(); 2].map(|()| vec![random.u8(b'a'..=b'b')]);
        // Some lie around the end of the first group.
        let base = [0, 0, 0, 127 << 12][random.usize(..4)];
        let place = base + random.usize(..3) * 4096 + random.usize(..2) * random.usize(..4096);
        steps.push(match (model.remove(&name).flatten(), random.u8(..16)) {
            (None, _) => {
                model.insert(name.clone(), Some(Vec::new()));
                Step::Create(name)
            }
            (Some(_), 0) => Step::Remove(name),
            (bytes, 1) => {
                model.insert(other.clone(), bytes);
                Step::Rename(name, other)
            }
            (Some(mut bytes), choice) => {
                let step = match choice {
                    2 => Step::Sync,
                    3..6 => Step::Checkpoint,
                    6..9 => {
                        bytes.truncate(place);
                        bytes.extend(vec![0; place - bytes.len()]);
                        Step::Resize(name.clone(), place)
                    }
                    _ => {
                        // Half are large enough to go straight to the data file.
                        let mut data = vec![0; random.usize(1..9000) + random.usize(..2) * 33_000];
                        random.fill(&mut data);
                        bytes.extend(vec![0; (place + data.len()).saturating_sub(bytes.len())]);
                        bytes[place..][..data.len()].copy_from_slice(&data);
                        Step::Write(name.clone(), place, data)
                    }
                };
                model.insert(name, Some(bytes));
                step
            }
        });
        history.push(model);
    }
    (steps, history)
}

fn take(volume: &mut Volume, mock: &mut Mock, step: &Step) -> Result<(), Error> {
    let mut node = |path| volume.find(mock, path).map(|it| it.node);
    let change = match step {
        Step::Create(path) => Change::Create(path, FILE),
        Step::Write(path, offset, data) => Change::Write(node(path)?, *offset as u64, data),
        Step::Resize(path, size) => Change::Resize(node(path)?, *size as u64),
        Step::Rename(old, new) => Change::Rename(old, new),
        Step::Remove(path) => Change::RemoveFile(path),
        Step::Sync => return volume.sync(mock),
        Step::Checkpoint => return volume.checkpoint(mock),
    };
    volume.change(mock, change, 0).map(drop)
}

#[test]
fn processes_that_take_turns_see_one_directory() {
    for seed in 0..6 {
        let (steps, history) = script(seed, 80);
        let (mut mock, mut random) = (Mock::new(seed), Rng::with_seed(seed));
        let mut processes = [process(), process(), process()];
        for (step, expected) in steps.iter().zip(&history[1..]) {
            take(&mut processes[random.usize(..3)], &mut mock, step).unwrap();
            let seen = contents(&mut processes[random.usize(..3)], &mut mock);
            assert!(seen.unwrap() == *expected, "seed {seed}");
        }
    }
}

/// The security version that takes this step.
fn version(index: usize) -> u32 {
    index as u32 / 7
}

/// A new directory, as its owner begins it.
fn begun(seed: u64) -> Mock {
    let mut mock = Mock::new(seed);
    mock.state = State::first([1; 16]).to_bytes();
    mock.settled = mock.state;
    mock
}

fn reopen(mock: &mut Mock, index: usize) -> Contents {
    let mut volume = Volume::stored(keys(version(index)), true);
    contents(&mut volume, mock).unwrap_or_else(|error| panic!("step {index}: {error}"))
}

#[test]
fn a_killed_process_loses_at_most_the_change_that_it_was_making() {
    let (steps, history) = script(3, 36);
    let mut before = begun(0);
    for (index, step) in steps.iter().enumerate() {
        let allowed = &history[index..=index + 1];
        for calls in 0.. {
            let [mut victim, mut bystander] = [version(index); 2].map(at_version);
            let mut mock = before.clone();
            bystander.find(&mut mock, b"").unwrap();
            mock.steps_left = calls;
            let result = take(&mut victim, &mut mock, step);
            mock.steps_left = usize::MAX;
            if result.is_ok() {
                before = mock;
                break;
            }
            assert_eq!(result, Err(Error::Errno(KILLED)));
            assert!(
                allowed.contains(&reopen(&mut mock.clone(), index)),
                "step {index}"
            );

            let create = Change::Create(b"new", FILE);
            bystander.change(&mut mock, create, 0).unwrap();
            let mut found = reopen(&mut mock, index);
            assert_eq!(found.remove(&b"new"[..]), Some(Some(Vec::new())));
            assert!(allowed.contains(&found), "step {index}");
        }
    }
}

/// Takes steps until the process is killed. Returns the step that was cut short, and the last one
/// that was made durable. One process serves each version, since a new one would sync.
fn take_until_killed(steps: &[Step], mock: &mut Mock) -> Option<(usize, usize)> {
    let (mut volume, mut synced) = (process(), 0);
    for (index, step) in steps.iter().enumerate() {
        if version(index) > version(index.saturating_sub(1)) {
            volume = at_version(version(index));
        }
        if let Err(error) = take(&mut volume, mock, step) {
            assert_eq!(error, Error::Errno(KILLED));
            mock.steps_left = usize::MAX;
            return Some((index, synced));
        }
        if matches!(step, Step::Sync | Step::Checkpoint) {
            assert_eq!(mock.settled, saved(mock), "step {index}");
            synced = index;
        }
    }
    None
}

#[test]
fn after_a_loss_of_power_the_last_settled_state_opens_all_that_was_synced() {
    let (steps, history) = script(4, 36);
    let mut unsettled_refusals = 0;
    for calls in 0.. {
        let mut mock = begun(calls as u64);
        mock.steps_left = calls;
        let Some((index, synced)) = take_until_killed(&steps, &mut mock) else {
            break;
        };
        let (mut reopened, latest) = (mock.clone(), saved(&mock));
        mock.lose_power();
        let found = reopen(&mut mock.rebooted(1, mock.settled), index);
        assert!(history[synced..=index + 1].contains(&found), "step {index}");
        let unsettled = at_version(version(index)).find(&mut mock.rebooted(1, latest), b"");
        unsettled_refusals += usize::from(unsettled == Err(Error::RolledBack));

        // The next process settles what the killed one left.
        let seen = reopen(&mut reopened, index);
        assert_eq!(reopened.settled, saved(&reopened), "step {index}");
        reopened.lose_power();
        reopened.state = reopened.settled;
        assert!(reopen(&mut reopened, index) == seen, "step {index}");
    }
    assert!(unsettled_refusals > 0, "no loss of power took anything");
}

/// An owner who has kept no later state has the whole journal checked against the data files.
#[test]
fn after_a_loss_of_power_an_early_state_opens_all_that_was_synced() {
    for seed in 10..22 {
        let (steps, history) = script(seed, 30);
        for calls in (seed as usize % 3..).step_by(3) {
            let mut mock = begun(calls as u64);
            let first = mock.state;
            mock.steps_left = calls;
            let Some((index, synced)) = take_until_killed(&steps, &mut mock) else {
                break;
            };
            mock.lose_power();
            let found = reopen(&mut mock.rebooted(1, first), index);
            assert!(
                history[synced..=index + 1].contains(&found),
                "seed {seed}, call {calls}"
            );
        }
    }
}
