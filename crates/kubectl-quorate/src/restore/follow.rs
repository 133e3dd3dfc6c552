//! Follows an EtcdRestore until its keys are back, or its cluster is whole again.

use kube::{
    ResourceExt,
    api::{DeleteParams, Preconditions},
};
use quorate_core::{
    api::{EtcdCluster, EtcdRestore, EtcdRestoreStatus, RestorePhase},
    reason::Reason,
};

use crate::{
    conditions,
    exit::{Failure, Outcome},
    output::Progress,
    session::Session,
    wait,
};

/// The reasons that do not go away until somebody changes something.
const PERMANENT_REASONS: &[Reason] = &[
    Reason::InvalidSpec,
    Reason::SecretNotFound,
    Reason::SecretKeyMissing,
    Reason::SecretInvalid,
    Reason::BucketNotFound,
    Reason::ObjectNotFound,
    Reason::AccessDenied,
    Reason::BackupNotFound,
    Reason::NoBackup,
    Reason::RevisionWentBack,
    Reason::SharedPath,
    Reason::SharedCredentials,
    Reason::ManifestUnreadable,
    Reason::DecryptionFailed,
    Reason::DonorRefused,
    Reason::QuotaTooSmall,
    Reason::VolumeTooSmall,
    Reason::TooLarge,
    Reason::VersionTooOld,
    Reason::SurvivorUnreadable,
    Reason::MemberBehindBackup,
];

#[derive(Debug, PartialEq)]
enum State {
    Working,
    Succeeded,
    Failed,
    Stuck,
}

fn state(status: &EtcdRestoreStatus, reason: Option<Reason>) -> State {
    use RestorePhase::{AlreadyApplied, Failed, Pending, Staging, Succeeded, Superseded};
    let is_permanent = reason.is_some_and(|reason| PERMANENT_REASONS.contains(&reason));
    match status.phase {
        Some(Succeeded) => State::Succeeded,
        // A mistyped point is not worth an alert.
        Some(Failed) if reason == Some(Reason::PointUnreachable) => State::Stuck,
        Some(Failed | Superseded | AlreadyApplied) => State::Failed,
        // A failed try ends here too. Without an offer, the cluster has nothing to commit.
        Some(Pending) if status.offer.is_none() && (status.refusal.is_some() || is_permanent) => State::Stuck,
        // The offer stands, but the cluster may not create its seed.
        Some(Staging) if reason == Some(Reason::DonorRefused) => State::Stuck,
        _ => State::Working,
    }
}

pub async fn to_the_end(session: &Session, created: &EtcdRestore, cluster: &EtcdCluster) -> Outcome<EtcdRestore> {
    let mut progress = Progress::new();
    let look = |restore: EtcdRestore, progress: &mut Progress| {
        let status = restore.status.clone().unwrap_or_default();
        let ready = conditions::ready(&status.conditions);
        match state(&status, ready.known_reason()) {
            State::Working if ready.reason.is_empty() => progress.step("Waiting for the restore operator"),
            State::Working => {
                progress.step(&conditions::describe(&ready));
                show_progress(&status, ready.known_reason(), progress);
            }
            end => return Some((end, conditions::describe(&ready), restore)),
        }
        None
    };
    let (end, why, restore) = wait::until(session, created, &mut progress, look).await?;
    match end {
        State::Succeeded if restore.status.as_ref().is_some_and(|status| status.keys.is_some()) => return Ok(restore),
        State::Succeeded => progress.step(&why),
        State::Stuck => return Err(Failure::bad_news(format!("{why}. {}", withdraw(session, &restore).await))),
        _ => return Err(Failure::bad_news(format!("the restore failed: {why}"))),
    }
    let is_whole = |cluster: EtcdCluster, progress: &mut Progress| {
        let status = cluster.status.unwrap_or_default();
        let ready = conditions::ready(&status.conditions);
        if status.phase == "Failed" {
            return Some(Err(Failure::bad_news(format!("the restored cluster has failed: {}", status.reason))));
        }
        let step = format!("Growing: {} of {} members are healthy", status.healthy, cluster.spec.size);
        progress.step(&step);
        // `Ready` may stay False for a reason that has nothing to do with the restore.
        (ready.is_true() || status.members.ready.len() >= cluster.spec.size.unsigned_abs() as usize).then_some(Ok(()))
    };
    wait::until(session, cluster, &mut progress, is_whole).await??;
    Ok(restore)
}

fn show_progress(status: &EtcdRestoreStatus, reason: Option<Reason>, progress: &Progress) {
    let Some((done, source)) = status.progress.zip(status.source.as_ref()) else { return };
    match (reason, source.size, done.revision.zip(source.replay.as_ref())) {
        (Some(Reason::Staging), Some(size), _) => progress.bytes(done.bytes.unsigned_abs(), size.unsigned_abs()),
        (Some(Reason::Replaying), _, Some((revision, replay))) => {
            let base = replay.log["baseAtLeast"].as_i64().unwrap_or(0);
            progress.count(revision.abs_diff(base), replay.revision.abs_diff(base));
        }
        _ => {}
    }
}

/// Deletes a stuck restore, which would otherwise replace the data whenever somebody fixed the cause.
async fn withdraw(session: &Session, restore: &EtcdRestore) -> String {
    let (api, name) = (session.api::<EtcdRestore>(), restore.name_any());
    let unchanged = Preconditions { uid: restore.uid(), resource_version: restore.resource_version() };
    let params = DeleteParams { preconditions: Some(unchanged), ..DeleteParams::default() };
    let status = restore.status.clone().unwrap_or_default();
    match session.call("delete it", api.delete(&name, &params)).await {
        Ok(_) if status.keys.is_some() && status.progress.is_some() => {
            format!("EtcdRestore {name} has been deleted. If an earlier try wrote any keys, they stay")
        }
        Ok(_) => format!("The cluster was not touched, and EtcdRestore {name} has been deleted"),
        Err(failure) if status.phase == Some(RestorePhase::Failed) => format!("Delete EtcdRestore {name} ({failure})"),
        Err(failure) => format!("EtcdRestore {name} will run once that is fixed, unless you delete it ({failure})"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn only_a_restore_that_needs_a_person_and_cannot_be_committed_is_withdrawn() {
        let refusal = json!({"reason": "", "message": "", "inputs": ""});
        let staged = json!({"size": 1, "sha256": "", "revision": 1});
        let offer = quorate_core::api::SeedOffer::default();
        for (status, reason, expected) in [
            (json!({}), "", State::Working),
            (json!({"phase": "Pending"}), "AnotherRestoreRunning", State::Working),
            (json!({"phase": "Pending"}), "DecryptionFailed", State::Stuck),
            (json!({"phase": "Pending", "refusal": refusal}), "ObjectDamaged", State::Stuck),
            (json!({"phase": "Pending"}), "DonorFailed", State::Working),
            (json!({"phase": "Pending", "snapshot": staged}), "SecretNotFound", State::Stuck),
            (json!({"phase": "Pending", "offer": offer}), "SecretNotFound", State::Working),
            (json!({"phase": "Staging", "offer": offer}), "DonorRefused", State::Stuck),
            (json!({"phase": "Failed"}), "PointUnreachable", State::Stuck),
            (json!({"phase": "Failed"}), "SwitchFailed", State::Failed),
            (json!({"phase": "Staged"}), "SecretNotFound", State::Working),
            (json!({"phase": "Superseded"}), "Superseded", State::Failed),
            (json!({"phase": "Succeeded"}), "Restored", State::Succeeded),
        ] {
            assert_eq!(state(&object(status.clone()), reason.parse().ok()), expected, "{status} {reason}");
        }
    }
}
