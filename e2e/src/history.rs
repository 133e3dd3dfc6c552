//! What clients saw of one key, and whether a single copy of it could have given those answers.

use std::{collections::BTreeSet, time::Duration};

use todc_utils::{
    linearizability::{
        WGLChecker,
        history::{Action, History},
    },
    specifications::Specification,
};

/// No value is written twice. An absent key has the value 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Read,
    Write(u64),
    CompareAndSwap { expected: u64, new: u64 },
}

/// Times count from any one moment.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub request: Request,
    pub sent: Duration,
    /// A request without an answer may take effect at any later time, or never.
    pub answer: Option<Answer>,
}

#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub at: Duration,
    /// The value just before the request. Writes report it too, so that none can hide the loss of an earlier one.
    pub found: u64,
}

impl Request {
    /// The value that it leaves behind.
    pub fn after(self, found: u64) -> u64 {
        match self {
            Self::Write(new) => new,
            Self::CompareAndSwap { expected, new } if expected == found => new,
            Self::Read | Self::CompareAndSwap { .. } => found,
        }
    }
}

struct Register;

impl Specification for Register {
    type State = u64;
    type Operation = Operation;

    fn init() -> u64 {
        0
    }

    fn apply(operation: &Operation, value: &u64) -> (bool, u64) {
        (operation.answer.is_none_or(|answer| answer.found == *value), operation.request.after(*value))
    }
}

/// The time it takes grows quickly with the length: keep a key to some hundred operations.
pub fn is_linearizable(operations: &[Operation]) -> bool {
    // Each unanswered request doubles the search. Drop those whose value nobody read, since they explain no answer.
    let found: BTreeSet<_> = operations.iter().filter_map(|operation| Some(operation.answer?.found)).collect();
    let matters = |operation: &&Operation| match (operation.answer, operation.request) {
        (Some(_), _) => true,
        (None, Request::Read) => false,
        (None, Request::Write(new) | Request::CompareAndSwap { new, .. }) => found.contains(&new),
    };
    let mut events = Vec::new();
    for (number, operation) in operations.iter().filter(matters).enumerate() {
        events.push((operation.sent, number, Action::Call(*operation)));
        events.push((operation.answer.map_or(Duration::MAX, |answer| answer.at), number, Action::Response(*operation)));
    }
    events.sort_by_key(|(time, _, action)| (*time, matches!(action, Action::Response(_))));
    let actions: Vec<_> = events.into_iter().map(|(_, number, action)| (number, action)).collect();
    actions.is_empty() || WGLChecker::<Register>::is_linearizable(History::from_actions(actions))
}

#[cfg(test)]
mod tests {
    use super::{Request::*, *};

    /// When it was sent, and when it was answered with which value.
    type Timed = (u64, Request, Option<(u64, u64)>);

    fn check(operations: &[Timed]) -> bool {
        let operations = operations.iter().map(|&(sent, request, answer)| Operation {
            request,
            sent: Duration::from_secs(sent),
            answer: answer.map(|(at, found)| Answer { at: Duration::from_secs(at), found }),
        });
        is_linearizable(&operations.collect::<Vec<_>>())
    }

    #[test]
    fn a_lost_write_is_caught_by_a_later_read_or_write() {
        for later in [Read, Write(2)] {
            assert!(check(&[(0, Write(1), Some((1, 0))), (2, later, Some((3, 1)))]));
            assert!(!check(&[(0, Write(1), Some((1, 0))), (2, later, Some((3, 0)))]));
        }
    }

    #[test]
    fn a_read_beside_a_write_may_see_either_value_but_not_go_back() {
        let reads = |first, second| {
            check(&[(0, Write(1), Some((9, 0))), (1, Read, Some((2, first))), (3, Read, Some((4, second)))])
        };
        assert!(reads(0, 0) && reads(0, 1) && reads(1, 1) && !reads(1, 0));
    }

    #[test]
    fn two_swaps_cannot_both_win() {
        let swap = |new| CompareAndSwap { expected: 0, new };
        assert!(check(&[(0, swap(1), Some((5, 2))), (1, swap(2), Some((4, 0)))]));
        assert!(!check(&[(0, swap(1), Some((5, 0))), (1, swap(2), Some((4, 0)))]));
    }

    #[test]
    fn an_unanswered_write_takes_effect_late_or_never_but_only_once() {
        let reads =
            |first, second| check(&[(0, Write(1), None), (1, Read, Some((2, first))), (3, Read, Some((4, second)))]);
        assert!(reads(0, 0) && reads(0, 1) && !reads(1, 0) && !reads(0, 7));
    }
}
