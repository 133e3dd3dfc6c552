//! The condition `Stalled`, from which Flux, Helm and our check for Argo CD tell a failure from a wait.

use jiff::Timestamp;

use crate::{
    api::Condition,
    reason::{
        Reason,
        condition::{READY, STALLED},
    },
};

/// Makes `Stalled` follow `Ready`. `is_final` says that the object has failed for good, whatever the reason.
pub fn set_stalled(conditions: &mut Vec<Condition>, is_final: bool, now: Timestamp) {
    let is_stalled = |ready: &&Condition| !ready.is_true() && (is_final || ready.known_reason().is_some_and(stalls));
    match Condition::find(conditions, READY).filter(is_stalled) {
        Some(ready) => Condition::new(STALLED, true, &ready.reason, &ready.message).set_in(conditions, now),
        None => conditions.retain(|condition| condition.type_ != STALLED),
    }
}

/// Whether only a person can end it.
///
/// These tools give up, or roll back, as soon as they see `Stalled`. So a retry, or an object that the same release
/// may still create, must not be listed.
fn stalls(reason: Reason) -> bool {
    use Reason::*;
    [
        InvalidObject,
        InvalidSpec,
        // An EtcdCluster.
        AmbiguousData,
        CopiedVolumes,
        CorruptionUnclear,
        DataLost,
        ForeignMember,
        NameTaken,
        NotAdopted,
        QuotaFull,
        RevisionDropped,
        RolloutStuck,
        UpgradeNeeded,
        VersionHeld,
        VolumeShrinkRefused,
        // An EtcdBackup or an EtcdRestore.
        AuthEnabled,
        CorruptAlarm,
        DecryptionFailed,
        ForeignCluster,
        Inherited,
        MemberBehindBackup,
        MixedClusters,
        ObjectDamaged,
        PathOccupied,
        SecretInvalid,
        SharedPath,
        Superseded,
        UsersChanged,
        VersionTooNew,
        VersionTooOld,
    ]
    .contains(&reason)
}

#[cfg(test)]
mod tests {
    use kube::CustomResourceExt;
    use serde_json::json;

    use super::*;
    use crate::api::{EtcdBackup, EtcdCluster, EtcdRestore};

    #[test]
    fn stalled_comes_and_goes_with_a_failure_that_no_wait_ends() {
        let (mut conditions, now) = (Vec::new(), Timestamp::UNIX_EPOCH);
        for (reason, ready, is_final, stalled) in [
            (Reason::InvalidSpec, false, false, true),
            (Reason::SecretNotFound, false, false, false),
            (Reason::Expired, false, true, true),
            (Reason::ClusterNotFound, false, false, false),
            (Reason::Inherited, false, false, true),
            (Reason::Inherited, true, false, false),
        ] {
            reason.because("why").condition(READY, ready).set_in(&mut conditions, now);
            set_stalled(&mut conditions, is_final, now);
            let found = Condition::find(&conditions, STALLED).map(|found| (found.known_reason(), &*found.message));
            assert_eq!(found, stalled.then_some((Some(reason), "why")), "{reason}");
        }
    }

    #[test]
    fn no_crd_is_pruned_and_no_object_looks_current_before_its_first_status() {
        for crd in [EtcdCluster::crd(), EtcdBackup::crd(), EtcdRestore::crd()].map(|crd| json!(crd)) {
            let status = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"];
            assert_eq!(status["default"], json!({"observedGeneration": -1}));
            let annotations = &crd["metadata"]["annotations"];
            assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
            assert_eq!(annotations["kustomize.toolkit.fluxcd.io/prune"], "disabled");
        }
    }
}
