//! Stage 3: the one thing to do next. It is the step of the first rule that gives one.

use crate::view::ClusterView;

mod canary;
mod corruption;
mod defragment;
mod health;
mod hibernation;
mod join;
mod removal;
mod restore;
mod rollout;
mod scaling;
mod step;
mod version;

pub use step::{Action, Call, Disruption, Step};

/// Each rule may assume that those above it gave no step.
const RULES: &[fn(&ClusterView) -> Option<Step>] = &[
    health::paused,
    // A restore replaces all members, so their state does not matter to it.
    restore::commit,
    restore::stop_survivor,
    restore::wait_for_switch,
    hibernation::stop_or_wake,
    // While one of these holds, no change is known to be safe.
    health::copied_volumes,
    health::no_access,
    health::revision_dropped,
    corruption::resolve,
    // These need no quorum, because they may be what brings it back.
    rollout::replace_unused_claim,
    rollout::restart_unhealthy_member,
    rollout::end_back_off,
    rollout::wait_for_majority,
    health::no_majority,
    // From here on a majority is healthy.
    health::foreign_member,
    join::remove_stopped_member,
    version::prepare,
    removal::remove_leaving_member,
    removal::remove_failed_member,
    canary::try_earlier_settings,
    removal::restart_failing_member,
    removal::restart_deadlocked_member,
    removal::wait_for_leaving_member,
    join::refuse_unreached_learner,
    scaling::tend_learner,
    scaling::shrink,
    join::wait_for_source,
    scaling::grow,
    health::unhealthy_member,
    // From here on every member is healthy.
    rollout::restart_healthy_member,
    health::unready_sidecar,
    join::take_over,
    version::upgrade_in_place,
    version::pad_log,
    defragment::next,
    health::unavailable,
];

pub fn next(view: &ClusterView) -> Step {
    RULES.iter().find_map(|rule| rule(view)).unwrap_or_default()
}
