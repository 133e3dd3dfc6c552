//! Times a restore that is held up. It would replace live data on the day that its obstacle goes.

use jiff::{SignedDuration, Timestamp};
use quorate_core::api::EtcdRestoreStatus;

use super::Step;
use crate::{donor::is_stuck, observe::World};

const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(1);
/// After so many failed donors, the start of another is no progress.
const MOST_FAILURES: u32 = 3;

pub fn is_overdue(status: &EtcdRestoreStatus, now: Timestamp) -> bool {
    since(status).is_some_and(|time| now.duration_since(time) > LONGEST_WAIT)
}

/// One that has never had a donor has waited since its request, even if no operator ran.
fn since(status: &EtcdRestoreStatus) -> Option<Timestamp> {
    status.held_since.or(status.requested_at.filter(|_| status.progress.is_none()))
}

/// What `status.heldSince` is to be with this step. A new offer starts it afresh.
pub fn held_since(world: &World, step: &Step, now: Timestamp) -> Option<Timestamp> {
    let status = &world.status;
    let is_at_work = world.donor.pod.as_ref().is_some_and(|pod| !is_stuck(pod, now))
        && status.retry.is_none_or(|retry| retry.failures < MOST_FAILURES);
    match step {
        Step::Hold(_) | Step::Rest => status.held_since,
        _ if world.restore.spec.drill.is_some() => None,
        Step::Begin | Step::Conclude(..) | Step::Follow(..) => None,
        Step::Watch(_) if is_at_work => None,
        _ => since(status).or(Some(now)),
    }
}
