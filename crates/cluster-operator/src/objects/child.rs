//! Keeps an object of which each cluster has one.

use quorate_core::reason::{Finding, Reason};

use super::write::{ChildContent, Write};
use crate::observe::Child;

/// The object's name belongs to something that is not ours to change.
pub(super) struct NameTaken;

impl NameTaken {
    pub fn of(self, kind: &str, name: &str) -> Finding {
        Reason::NameTaken.because(format!(
            "The {kind} {name} exists but does not belong to this cluster, which needs that name. Save a copy of it, \
             and delete it."
        ))
    }
}

pub(super) fn keep<T: PartialEq>(
    child: &Child<T>,
    wanted: T,
    content: impl Fn(T) -> ChildContent,
    writes: &mut Vec<Write>,
) -> Option<NameTaken> {
    let over = match child {
        Child::Foreign => return Some(NameTaken),
        Child::Missing => None,
        // One that is being deleted still works, and is made again as soon as it is gone.
        Child::Present { value, intact, terminating, .. } if *value == wanted && (*intact || *terminating) => {
            return None;
        }
        Child::Present { object, .. } => Some(object.clone()),
    };
    writes.push(Write::Child { content: content(wanted), over });
    None
}
