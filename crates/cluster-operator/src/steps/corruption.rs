//! Ends a CORRUPT alarm. etcd may blame the wrong member, so the members' hashes decide whose data has diverged.

use quorate_core::{api::Departure, reason::Reason};

use super::{
    removal,
    step::{Call, Step, call},
};
use crate::{
    observe::{AlarmKind, DataHash},
    view::{ClusterView, Intent},
};

/// Under the alarm nothing happens but the removal of members that have diverged, and then the end of the alarm.
pub(super) fn resolve(view: &ClusterView) -> Option<Step> {
    // No member tells its hash without quorum, and a later rule may be what brings that back.
    let alarm = view.answers().flat_map(|answer| &answer.alarms).find(|alarm| alarm.kind == AlarmKind::Corrupt)?;
    view.quorum?;
    if view.is_joined() {
        let message =
            "etcd has raised its CORRUPT alarm. While the source has members, that is yours to judge and clear.";
        return (!view.is_going_back()).then(|| Reason::CorruptionUnclear.because(message).into());
    }
    if view.majority_is_healthy() {
        if let Some(diverged) = view.members().find(|member| member.has_diverged()) {
            return Some(removal::begin(view, diverged, Departure::Corrupt)?.recording(Intent::ExplainCorruption));
        }
        if view.status.corruption_explained {
            // A member that counts as healthy again is no longer opposed by a majority, so it is not removed.
            let mut leaving = view.members().filter(|member| member.departure == Some(Departure::Corrupt));
            if leaving.any(|member| !member.healthy && member.id.is_some()) {
                return removal::proceed(view);
            }
            let agreed = view.agreed_hash();
            if agreed.is_some() && view.voters().all(|voter| voter.data_hash() == agreed) {
                let finding =
                    Reason::ReplacingMember.because("The remaining members agree. Clearing the CORRUPT alarm.");
                return Some(Step::from(finding).doing(call(view, Call::Disarm(*alarm))));
            }
        }
    }
    let hashes = view.voters().map(|voter| match voter.data_hash() {
        Some(DataHash { revision, hash, .. }) => format!("{}: {hash:08x} at revision {revision}", voter.name),
        None => format!("{}: no answer", voter.name),
    });
    let finding = Reason::CorruptionUnclear.because(format!(
        "etcd has raised its CORRUPT alarm, and no majority shows which member is wrong. Nothing is touched. {}.",
        hashes.collect::<Vec<_>>().join("; ")
    ));
    Some(finding.into())
}
