//! Finds out whether a canary that keeps exiting does so for its new settings, or for its own data.
//!
//! Damaged data often shows only at a restart. So the canary is tried once on its earlier settings. If it fails there
//! too, it is replaced like any member. If not, it gets the new ones again, and the rollout stays stuck.

use std::time::Duration;

use quorate_core::reason::Reason;

use super::step::{Disruption, Step};
use crate::{
    observe::{Crash, PodState},
    view::{ClusterView, Intent, Member, is_below_floor_of},
};

/// However short `replaceAfter` is, status first gets this long to say that the rollout is stuck.
const LEAST_PATIENCE: Duration = Duration::from_secs(120);

pub(super) fn try_earlier_settings(view: &ClusterView) -> Option<Step> {
    let hash = &view.wanted.settings.hash;
    let (member, pod) = view.active().find_map(|member| {
        let pod =
            member.live_pod().filter(|pod| pod.settings == *hash && !member.healthy && member.data_outlives_pod())?;
        let exits = matches!(pod.state, PodState::Crashing { cause: Crash::Other | Crash::DataCorrupt, .. })
            && !pod.was_out_of_memory
            && !pod.was_out_of_space;
        (is_on_trial(view, member) || (exits && is_due_a_trial(view, member))).then_some((member, pod))
    })?;
    let message =
        format!("{} keeps exiting. Trying its earlier settings, to see if the new ones are why.", member.name);
    let step =
        Step::from(Reason::RolloutStuck.because(message)).disrupting(Some(Disruption::DeletePod(pod.object.clone())));
    Some(if is_on_trial(view, member) { step } else { step.recording(Intent::TryEarlierSettings(member.name.clone())) })
}

/// Whether it is to keep its earlier settings until it is healthy or replaced.
pub(super) fn is_on_trial(view: &ClusterView, member: Member) -> bool {
    let hash = &view.wanted.settings.hash;
    // The edit may have been made because the earlier settings can no longer start.
    let shows_nothing =
        member.live_pod().is_some_and(|pod| pod.settings == member.settings) && member.failed_pod().is_none();
    member.failed_on.as_ref() == Some(hash)
        && member.settings != *hash
        && member.healthy_on.as_ref() == Some(&member.settings)
        && !member.healthy
        && !shows_nothing
        && view.majority_is_healthy()
        && !member.is_locked_out()
}

fn is_due_a_trial(view: &ClusterView, member: Member) -> bool {
    let wanted = &view.wanted.settings;
    let earlier = member.healthy_on.as_ref().and_then(|hash| view.settings(hash));
    let patience = LEAST_PATIENCE.max(view.wanted.replace_after / 2);
    member.settings == wanted.hash
        && !view.is_proven(&wanted.hash)
        && member.failed_on.as_ref() != Some(&wanted.hash)
        && member.may_run()
        && member.failing_since.is_some_and(|since| view.since(since) >= patience)
        && earlier.is_some_and(|earlier| {
            let is_trusted = view.keyring().is_none_or(|ring| earlier.value.tls.trust.contains(&ring.installed));
            // Once no member runs the older minor version, etcd has moved the data on.
            let minor = earlier.value.version.minor();
            let can_start = minor >= wanted.value.version.minor()
                || view.voters().any(|voter| voter.healthy && voter.version.minor() <= minor);
            let is_safe = is_trusted && can_start && !is_below_floor_of(view, &earlier.value.version);
            earlier.hash != wanted.hash && earlier.proven && !earlier.presumed && is_safe
        })
}
