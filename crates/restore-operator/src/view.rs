//! Stage 2: what was read, and the questions that the later stages ask of it.

use jiff::Timestamp;
use quorate_core::api::{
    AppliedRestore, Condition, EtcdCluster, EtcdClusterStatus, EtcdRestore, EtcdRestoreStatus, RestoreProgress,
    Survivor,
};

use crate::{
    donor::{Donor, DonorSpec},
    observe::{Observed, Target},
};

#[derive(Clone)]
pub struct RestoreView {
    pub restore: EtcdRestore,
    pub status: EtcdRestoreStatus,
    /// The identity of the current spec. The status may still be about an earlier one.
    pub id: String,
    pub target: Target,
    /// The other restores of the same cluster.
    pub others: Vec<EtcdRestore>,
    /// The donor of the identity in the status.
    pub donor: Donor,
    pub now: Timestamp,
}

impl RestoreView {
    pub fn new(restore: EtcdRestore, id: String, Observed { donor, others, target }: Observed, now: Timestamp) -> Self {
        Self { status: restore.status.clone().unwrap_or_default(), restore, id, target, others, donor, now }
    }

    /// Whether the status is about the current identity.
    pub fn has_begun(&self) -> bool {
        self.status.id.as_ref() == Some(&self.id)
    }

    /// Whether the spec has changed since the last reconcile. That ends a back-off.
    pub fn is_edited(&self) -> bool {
        self.status.observed_generation != self.restore.metadata.generation
    }

    /// Whether a record in the cluster's status is about this object and the identity in its status.
    pub fn is_ours(&self, uid: &str, id: &str) -> bool {
        self.restore.metadata.uid.as_deref() == Some(uid) && self.status.id.as_deref() == Some(id)
    }

    pub fn donor_spec(&self) -> DonorSpec<'_> {
        DonorSpec { spec: &self.restore.spec, source: self.status.source.as_ref(), cluster: self.cluster() }
    }

    pub fn cluster(&self) -> Option<&EtcdCluster> {
        match &self.target {
            Target::Present(cluster) => Some(cluster),
            _ => None,
        }
    }

    pub fn cluster_status(&self) -> Option<&EtcdClusterStatus> {
        self.cluster()?.status.as_ref()
    }

    pub fn cluster_condition(&self, type_: &str) -> Option<&Condition> {
        Condition::find(&self.cluster_status()?.conditions, type_)
    }

    /// The restores that the cluster has committed, oldest first.
    pub fn applied(&self) -> &[AppliedRestore] {
        self.cluster_status().map_or(&[], |status| &status.applied_restores)
    }

    /// The restore that the cluster is applying, or applied last. It may be another than this one.
    pub fn switch(&self) -> Option<&RestoreProgress> {
        self.cluster_status()?.restore.as_ref()
    }

    pub fn own_switch(&self) -> Option<&RestoreProgress> {
        self.switch().filter(|switch| self.is_ours(&switch.uid, &switch.id))
    }

    /// The cluster's answer to this object's request to stop a member.
    pub fn survivor(&self) -> Option<&Survivor> {
        let answer = self.cluster_status()?.survivor.as_ref()?;
        (self.restore.metadata.uid.as_ref() == Some(&answer.uid)).then_some(answer)
    }

    /// The claim of the member that this restore asked for, while the cluster keeps that member stopped.
    pub fn survivor_claim(&self) -> Option<&str> {
        let request = self.status.survivor.as_ref()?;
        self.survivor().filter(|answer| answer.member == request.member)?.claim.as_deref()
    }
}

/// The Secret with a password that the cluster operator will try, and the field that names it.
pub fn password_secret(target: &EtcdCluster) -> Option<(&str, &'static str)> {
    match &target.spec.auth {
        Some(auth) => Some((&auth.root_secret, "the EtcdCluster's spec.auth.rootSecret")),
        None => Some((target.status.as_ref()?.auth_secret.as_deref()?, "the EtcdCluster's status.authSecret")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::cluster;

    #[test]
    fn the_password_is_the_one_asked_for_or_else_the_one_in_use() {
        let mut target = cluster(json!({"size": 1}));
        assert_eq!(password_secret(&target), None);
        target.status.get_or_insert_default().auth_secret = Some("in use".into());
        assert_eq!(password_secret(&target).unwrap().0, "in use");
        target.spec = cluster(json!({"size": 1, "auth": {"rootSecret": "asked for"}})).spec;
        assert_eq!(password_secret(&target).unwrap().0, "asked for");
    }
}
