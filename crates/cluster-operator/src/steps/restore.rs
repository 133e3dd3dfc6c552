//! The steps of a restore that disrupt members. `objects` makes the seed, which disrupts none.

use super::{
    rollout,
    step::{Disruption, Step},
};
use crate::view::{ClusterView, Intent, SeedAction};

pub(super) fn commit(view: &ClusterView) -> Option<Step> {
    let step = Step::default().recording(Intent::CommitRestore).disrupting(Some(Disruption::SwitchToRestoredData));
    (view.restore.action == Some(SeedAction::Commit)).then_some(step)
}

pub(super) fn stop_survivor(view: &ClusterView) -> Option<Step> {
    let pod = view.survivor.as_ref()?.pod_to_stop.clone()?;
    Some(Step::default().disrupting(Some(Disruption::DeletePod(pod))))
}

/// Until the restored member serves, the only change is an edit that may be what lets it start.
pub(super) fn wait_for_switch(view: &ClusterView) -> Option<Step> {
    view.is_switching().then(|| rollout::restart_unhealthy_member(view).unwrap_or_default())
}
