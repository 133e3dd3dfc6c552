//! Corrects which settings members are to run, where the recorded ones could never work out.

use super::{
    cluster::{Cluster, Member},
    upgrade_path::is_below_floor_of,
    wanted::Wanted,
};
use crate::observe::PodView;

pub(super) fn correct(cluster: &mut Cluster, wanted: &Wanted) {
    if !cluster.spec().paused {
        forget_abandoned_trials(cluster, wanted);
        release_waiting_canary(cluster, wanted);
        align_first_members(cluster, wanted);
        recall_from_held_downgrade(cluster, wanted);
    }
}

/// A later try of the same upgrade must not count as begun, or it would go without its backup.
fn forget_abandoned_trials(cluster: &mut Cluster, wanted: &Wanted) {
    for member in &mut cluster.status.members.details {
        member.failed_on.take_if(|hash| *hash != wanted.settings.hash);
    }
}

/// A canary that has not restarted yet waits for unhealthy members, which would in turn wait for the canary.
fn release_waiting_canary(cluster: &mut Cluster, wanted: &Wanted) {
    let canary = wanted.canary(cluster, None).filter(|canary| canary.healthy);
    let waiting = canary.filter(|_| cluster.voters().any(|voter| !voter.healthy));
    let Some((canary, earlier)) = waiting.and_then(|canary| Some((canary, wanted.settings_to_go_back_to(canary)?)))
    else {
        return;
    };
    let (name, earlier) = (canary.name.clone(), earlier.hash.clone());
    if let Some(record) = cluster.record_mut(&name) {
        record.settings = earlier;
    }
}

/// The first members change their minor version all at once, or those that start meanwhile would mix two.
fn align_first_members(cluster: &mut Cluster, wanted: &Wanted) {
    let mut assigned = cluster.members().filter_map(Member::assigned_settings);
    let differs = cluster.status.bootstrap_token.is_some()
        && assigned.any(|settings| settings.value.version.minor() != wanted.settings.value.version.minor());
    drop(assigned);
    if differs {
        cluster.status.members.details.iter_mut().for_each(|member| member.settings.clone_from(&wanted.settings.hash));
    }
}

/// While no member runs the older minor version, etcd may convert the data back, and that version could not start.
fn recall_from_held_downgrade(cluster: &mut Cluster, wanted: &Wanted) {
    let is_undone = cluster.members().filter_map(Member::live_pod).any(PodView::is_older_than_its_data);
    if !wanted.frozen || (!is_undone && is_below_floor_of(cluster, &wanted.settings.value.version)) {
        return;
    }
    let running = wanted.settings.value.version.minor();
    let is_ahead = |member: &Member| {
        (member.is_active() || member.is_voter())
            && member.version.minor() == running
            && member.assigned_settings().is_some_and(|assigned| assigned.value.version.minor() < running)
    };
    let ahead: Vec<_> = cluster.members().filter(is_ahead).map(|member| member.name.clone()).collect();
    for member in cluster.status.members.details.iter_mut().filter(|member| ahead.contains(&member.name)) {
        member.settings.clone_from(&wanted.settings.hash);
    }
}
