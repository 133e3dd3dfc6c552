//! Stages 2 to 5 in their order: from one observation to the next status and the writes that follow it.

use std::time::Duration;

use quorate_core::{api::EtcdClusterStatus, reason::Finding};

use crate::{
    objects::{self, Write},
    observe::Observed,
    status, steps,
    view::{self, Checks, Intent},
};

pub struct Plan {
    /// Complete but for the `Ready` condition.
    pub status: EtcdClusterStatus,
    pub writes: Vec<Write>,
    /// What the operator is doing or waiting for, or `None` if the cluster is settled.
    pub waiting: Option<Finding>,
}

pub fn plan(observed: &Observed, checks: Checks) -> Plan {
    let view = match view::build(observed, checks) {
        Ok(view) => view,
        Err(unstarted) => {
            let (writes, waiting) = objects::plan_start(&unstarted);
            return Plan { status: status::of_unstarted(&unstarted.cluster, &waiting), writes, waiting: Some(waiting) };
        }
    };
    let step = steps::next(&view);
    let view = view.with(&step.intents);
    let objects = objects::plan(&view, &step);
    let waiting = status::waiting_for(&view, &step, &objects);
    let view = view.with(&objects.departed.into_iter().map(Intent::Forget).collect::<Vec<_>>());
    Plan { status: status::of(&view), writes: objects.writes, waiting }
}

/// How long a settled cluster needs no reconcile, if nothing but the time changes. Zero unless it is settled.
///
/// It plans for later times, so that no rule that depends on time can be missed. What has fallen due stays due.
pub fn idle_time(observed: &Observed, longest: Duration) -> Duration {
    let is_idle = |plan: &Plan| plan.writes.is_empty() && plan.waiting.is_none();
    let present = plan(observed, Checks::default());
    if !is_idle(&present) {
        return Duration::ZERO;
    }
    // No plan renews a certificate of the user's. Its expiry shows only when the members are asked.
    let left = observed.keyring.value().and_then(|ring| observed.now.duration_until(ring.expires).try_into().ok());
    let longest = left.map_or(longest, |left| longest.min(left));
    let mut later = observed.clone();
    later.cluster.status = Some(present.status);
    let mut is_idle_after = |seconds| {
        later.now = observed.now.checked_add(Duration::from_secs(seconds)).unwrap_or(observed.now);
        let then = plan(&later, Checks::default());
        is_idle(&then) && later.cluster.status.as_ref() == Some(&then.status)
    };
    let (mut idle, mut due) = (0, longest.as_secs());
    if is_idle_after(due) {
        return longest;
    }
    while idle + 1 < due {
        let middle = idle.midpoint(due);
        if is_idle_after(middle) { idle = middle } else { due = middle }
    }
    Duration::from_secs(due)
}
