//! Stage 5: the status to write, and the events that its changes are worth.
//!
//! Of what is added here, the rules read only how long `Available` has not been true.

use quorate_core::{
    api::{Condition, ConditionStatus, EtcdClusterStatus, JoinPhase, SettingsRecord},
    reason::{Finding, Reason, condition::AVAILABLE},
};

use crate::view::{Cluster, ClusterView};

mod conditions;
mod events;
mod members;
mod ready;
mod spread;

pub use events::{Event, events};
pub use ready::{set_ready, waiting_for};

/// All of the status but the `Ready` condition, which also depends on how the writes go.
pub fn of(view: &ClusterView) -> EtcdClusterStatus {
    let mut status = view.status.clone();
    forget_unused_settings(view, &mut status);
    members::report(view, &mut status);
    let unavailability = view.unavailability();
    let conditions = conditions::of(view, unavailability.as_ref());
    for (type_, condition) in conditions {
        match condition {
            Some(condition) => condition.set_in(&mut status.conditions, view.observed.now),
            None => status.conditions.retain(|condition| condition.type_ != type_),
        }
    }
    let failure = unavailability
        .filter(|finding| matches!(finding.reason, Reason::DataLost | Reason::RevisionDropped | Reason::CopiedVolumes));
    let is_only_source =
        view.join_phase().is_some_and(|phase| phase != JoinPhase::Done) && view.voters().next().is_none();
    let phase = match failure {
        Some(_) => "Failed",
        None if status.bootstrap_token.is_some() || status.awaiting_restore || is_only_source => "Creating",
        None => "Running",
    };
    (status.phase, status.reason) = (phase.to_owned(), failure.map(|finding| finding.message).unwrap_or_default());
    status.awaiting_admission &= status.members.ready.is_empty();
    (status.observed_generation, status.control_paused) =
        (view.observed.cluster.metadata.generation, view.spec().paused);
    status
}

/// For a cluster that may have no members yet.
pub fn of_unstarted(cluster: &Cluster, waiting: &Finding) -> EtcdClusterStatus {
    let (observed, mut status) = (cluster.observed, cluster.status.clone());
    let seed_settings = status.restore.as_ref().map(|restore| &restore.settings);
    status.settings.retain(|settings| Some(&settings.hash) == seed_settings);
    (status.survivor, status.upgrade) = (None, None);
    (status.observed_generation, status.control_paused) = (observed.cluster.metadata.generation, cluster.spec().paused);
    // Pods that are not ours yet may be serving.
    let available = if observed.pods.is_empty() { ConditionStatus::False } else { ConditionStatus::Unknown };
    let conditions: [Condition; 2] =
        [waiting.condition(AVAILABLE, available), conditions::spec_accepted(Some(waiting))];
    conditions.into_iter().for_each(|condition| condition.set_in(&mut status.conditions, observed.now));
    status
}

fn forget_unused_settings(view: &ClusterView, status: &mut EtcdClusterStatus) {
    let of_members = view.members().flat_map(|member| member.record.healthy_on.iter().chain([&member.record.settings]));
    let of_seed = view.status.restore.iter().filter(|_| view.is_restoring()).map(|restore| &restore.settings);
    let others = view.last_good_settings().into_iter().chain([&view.wanted.settings]).map(|settings| &settings.hash);
    // Until a sole voter is healthy again, an upgrade that was called off may have gone through.
    let is_newer = |settings: &&SettingsRecord| {
        view.voters().count() == 1
            && view.voters().all(|voter| !voter.healthy && voter.version.minor() < settings.value.version.minor())
    };
    let called_off = view.status.settings.iter().rfind(is_newer).map(|settings| &settings.hash);
    let used = of_members.chain(of_seed).chain(others).chain(called_off);
    status.settings.retain(|settings| used.clone().any(|hash| *hash == settings.hash));
}
