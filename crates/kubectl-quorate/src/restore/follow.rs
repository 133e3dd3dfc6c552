//! Follows an EtcdRestore until its cluster is whole again.

use kube::{
    ResourceExt,
    api::{DeleteParams, Preconditions},
};
use quorate_core::api::{Condition, EtcdCluster, EtcdRestore, EtcdRestoreStatus, RestorePhase};

use crate::{
    exit::{Failure, Outcome},
    output::Progress,
    session::Session,
    wait,
};

/// The reasons that do not go away until somebody changes something.
const PERMANENT_REASONS: &[&str] = &[
    "InvalidSpec",
    "SecretNotFound",
    "SecretKeyMissing",
    "SecretInvalid",
    "BucketNotFound",
    "ObjectNotFound",
    "AccessDenied",
    "BackupNotFound",
    "NoBackup",
    "RevisionWentBack",
    "SharedPath",
    "ManifestUnreadable",
    "DecryptionFailed",
    "DonorRefused",
    "QuotaTooSmall",
    "VolumeTooSmall",
    "TooLarge",
    "VersionTooOld",
    "SurvivorUnreadable",
    "MemberBehindBackup",
];

#[derive(Debug, PartialEq)]
enum State {
    Working,
    Succeeded,
    Failed,
    Stuck,
}

fn state(status: &EtcdRestoreStatus, reason: &str) -> State {
    use RestorePhase::{AlreadyApplied, Failed, Pending, Succeeded, Superseded};
    match status.phase {
        Some(Succeeded) => State::Succeeded,
        Some(Failed | Superseded | AlreadyApplied) => State::Failed,
        // Once status has a snapshot, the cluster may have committed to the restore, so it is not deleted.
        Some(Pending)
            if status.snapshot.is_none() && (status.refusal.is_some() || PERMANENT_REASONS.contains(&reason)) =>
        {
            State::Stuck
        }
        _ => State::Working,
    }
}

fn ready(conditions: &[Condition]) -> Condition {
    Condition::find(conditions, "Ready").cloned().unwrap_or_default()
}

pub async fn to_the_end(session: &Session, created: &EtcdRestore, cluster: &EtcdCluster) -> Outcome<EtcdRestore> {
    let mut progress = Progress::new();
    let look = |restore: EtcdRestore, progress: &mut Progress| {
        let status = restore.status.clone().unwrap_or_default();
        let ready = ready(&status.conditions);
        match state(&status, &ready.reason) {
            State::Working if ready.reason.is_empty() => progress.step("Waiting for the restore operator"),
            State::Working => {
                progress.step(&format!("{}: {}", ready.reason, ready.message));
                show_figures(&status, &ready.reason, progress);
            }
            end => return Some((end, format!("{}: {}", ready.reason, ready.message), restore)),
        }
        None
    };
    let (end, why, restore) = wait::until(session, created, &mut progress, look).await?;
    match end {
        State::Succeeded => progress.step(&why),
        State::Stuck => return Err(Failure::bad_news(format!("{why}. {}", withdraw(session, &restore).await))),
        _ => return Err(Failure::bad_news(format!("the restore failed: {why}"))),
    }
    let is_whole = |cluster: EtcdCluster, progress: &mut Progress| {
        let status = cluster.status.unwrap_or_default();
        let ready = ready(&status.conditions);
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

fn show_figures(status: &EtcdRestoreStatus, reason: &str, progress: &Progress) {
    let Some((figures, source)) = status.progress.zip(status.source.as_ref()) else { return };
    match (reason, source.size, figures.revision.zip(source.replay.as_ref())) {
        ("Staging", Some(size), _) => progress.bytes(figures.bytes.unsigned_abs(), size.unsigned_abs()),
        ("Replaying", _, Some((revision, replay))) => {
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
    match session.call("delete it", api.delete(&name, &params)).await {
        Ok(_) => format!("The cluster was not touched, and EtcdRestore {name} has been deleted"),
        Err(failure) => format!("EtcdRestore {name} will run once that is fixed, unless you delete it ({failure})"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn only_a_restore_that_needs_a_person_and_has_offered_nothing_is_withdrawn() {
        let refusal = json!({"reason": "", "message": "", "inputs": ""});
        let offered = json!({"size": 1, "sha256": "", "revision": 1});
        for (status, reason, expected) in [
            (json!({}), "", State::Working),
            (json!({"phase": "Pending"}), "AnotherRestoreRunning", State::Working),
            (json!({"phase": "Pending"}), "DecryptionFailed", State::Stuck),
            (json!({"phase": "Pending", "refusal": refusal}), "ObjectDamaged", State::Stuck),
            (json!({"phase": "Pending", "snapshot": offered}), "SecretNotFound", State::Working),
            (json!({"phase": "Staged"}), "SecretNotFound", State::Working),
            (json!({"phase": "Superseded"}), "Superseded", State::Failed),
            (json!({"phase": "Succeeded"}), "Restored", State::Succeeded),
        ] {
            assert_eq!(state(&object(status.clone()), reason), expected, "{status} {reason}");
        }
        let page = include_str!("../../../../docs/troubleshooting.md");
        PERMANENT_REASONS.iter().for_each(|reason| assert!(page.contains(&format!("`{reason}`")), "{reason}"));
    }
}
