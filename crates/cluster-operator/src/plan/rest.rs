//! How long time alone gives the planner nothing to do.

use std::time::Duration;

use super::{Plan, plan};
use crate::observed::Observed;

/// Until a renewal, a schedule or a figure falls due, if all else stays as it was seen. Zero unless it is settled.
///
/// It asks the planner itself, so none of its rules that depend on time can be missed. What has fallen due stays due.
pub fn rest(seen: &Observed, longest: Duration) -> Duration {
    let is_idle = |plan: &Plan| plan.writes.is_empty() && plan.waiting.is_none();
    let present = plan(seen);
    if !is_idle(&present) {
        return Duration::ZERO;
    }
    // The planner renews only its own certificates. The end of a given one shows when the members are asked.
    let left = seen.keyring.value().and_then(|ring| seen.now.duration_until(ring.expires).try_into().ok());
    let longest = left.map_or(longest, |left| longest.min(left));
    let mut later = seen.clone();
    later.cluster.status = Some(present.status);
    let mut is_quiet_after = |seconds| {
        later.now = seen.now.checked_add(Duration::from_secs(seconds)).unwrap_or(seen.now);
        let then = plan(&later);
        is_idle(&then) && later.cluster.status.as_ref() == Some(&then.status)
    };
    let (mut quiet, mut due) = (0, longest.as_secs());
    if is_quiet_after(due) {
        return longest;
    }
    while quiet + 1 < due {
        let middle = quiet.midpoint(due);
        if is_quiet_after(middle) { quiet = middle } else { due = middle }
    }
    Duration::from_secs(due)
}
