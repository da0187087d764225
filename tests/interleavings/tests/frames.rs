//! From every state that a frame can rest in, before and after the lock, every pair of requests.
//! Each ends in such a state again, so this covers histories of any length in which requests
//! overlap two at a time.

use veil_interleavings::Action::{self, *};
use veil_interleavings::explore;

const ACTIONS: [Action; 13] = [
    Validate,
    Rescind,
    WriteAnswer,
    Lend,
    MakeVmsa,
    DeleteVmsa,
    Lock,
    LoadCode,
    UnloadCode,
    Donate,
    TakeBack,
    Borrow,
    EndLoan,
];

/// Linux's own frame, and each way out of that state.
const STARTS: [Option<Action>; 7] = [
    None,
    Some(Rescind),
    Some(Lend),
    Some(MakeVmsa),
    Some(LoadCode),
    Some(Donate),
    Some(Borrow),
];

fn explore_all(before: &[Action]) {
    let (mut orders, mut accepted) = (0, [0; ACTIONS.len()]);
    for start in STARTS {
        let history = [before, start.as_slice()].concat();
        let is_possible = |it: &Action| it.undoes().is_none_or(|done| start == Some(done));
        let actions = Vec::from_iter(ACTIONS.into_iter().filter(is_possible));
        for (index, &first) in actions.iter().enumerate() {
            for &second in &actions[index + usize::from(first.undoes().is_some())..] {
                // One lock of the enc service keeps its changes of loans apart.
                if [first, second]
                    .iter()
                    .all(|it| [Borrow, EndLoan].contains(it))
                {
                    continue;
                }
                println!("{history:?}, then {first:?} and {second:?}");
                let (count, [of_first, of_second]) = explore(&history, [first, second]);
                orders += count;
                accepted[first as usize] += of_first;
                accepted[second as usize] += of_second;
            }
        }
    }
    println!("{orders} orders");
    assert!(!accepted.contains(&0), "{accepted:?}");
}

#[test]
fn before_the_lock() {
    explore_all(&[]);
}

#[test]
fn after_the_lock() {
    explore_all(&[Lock]);
}

/// The control: the exploration reaches the orders in which either of two rivals wins.
#[test]
fn rivals_for_one_frame_never_both_get_it() {
    let (orders, [donated, made]) = explore(&[], [Donate, MakeVmsa]);
    assert!(donated > 0 && made > 0 && donated + made <= orders);
}
