//! Stage 2: what was read, and the questions that the later stages ask of it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use quorate_archive::key_ids;
use quorate_core::{
    api::{
        AppliedRestore, Condition, DonorPolicy, DrillExpectation, EtcdBackup, EtcdCluster, EtcdClusterStatus,
        EtcdRestore, EtcdRestoreStatus, EtcdVersion, PodPolicy, RUN_NOW_ANNOTATION, RestorePhase, RestoreProgress,
        STAND_IN_VERSION, StoredBackup, Survivor,
    },
    seed,
};
use serde_json::json;

use crate::{
    capacity::Capacity,
    identity,
    observe::{Observed, Target},
};

/// The annotation that holds a pod's [`RestoreView::fingerprint`].
pub const FINGERPRINT: &str = "etcd.database.coreos.com/fingerprint";

#[derive(Clone)]
pub struct RestoreView {
    pub restore: EtcdRestore,
    pub status: EtcdRestoreStatus,
    /// The identity of the current spec. The status may still be about an earlier one.
    pub id: String,
    pub target: Target,
    /// The other restores of the same cluster.
    pub others: Vec<EtcdRestore>,
    pub pod: Option<Pod>,
    pub seed: Option<Pod>,
    pub backup: Option<Box<EtcdBackup>>,
    pub original: Option<Box<EtcdCluster>>,
    pub now: Timestamp,
}

impl RestoreView {
    pub fn new(restore: EtcdRestore, id: String, observed: Observed, now: Timestamp) -> Self {
        let Observed { pod, seed, others, target, backup, original } = observed;
        Self {
            status: restore.status.clone().unwrap_or_default(),
            restore,
            id,
            target,
            others,
            pod,
            seed,
            backup,
            original,
            now,
        }
    }

    /// Whether it writes keys into a running cluster, and so needs no seed.
    pub fn writes_in_place(&self) -> bool {
        let is_first = self.cluster_status().is_some_and(|status| status.awaiting_restore);
        self.restore.spec.keys.as_ref().is_some_and(|keys| keys.dry_run || self.status.keys.is_some() || !is_first)
    }

    /// Whether a pod has been started to write keys into the cluster, and the restore has no result yet.
    pub fn may_have_written_keys(&self) -> bool {
        let status = &self.status;
        let had_pod = status.keys.is_some() && (self.pod.is_some() || status.progress.is_some());
        had_pod
            && self.has_begun()
            && !self.restore.spec.is_dry_run()
            && !status.phase.is_some_and(RestorePhase::is_final)
    }

    /// A hash of what decides the data and the pod. A pod or an offer with another is replaced.
    ///
    /// The operator's image is left out, so an upgrade restarts no restore.
    pub fn fingerprint(&self) -> String {
        let (cluster, spec) = (self.cluster(), &self.restore.spec);
        let target = cluster.map(|cluster| (&cluster.metadata.uid, Capacity::of_cluster(cluster), &cluster.spec.auth));
        let own = (&spec.stores, &spec.decryption_secret, &spec.donor, spec.leases, spec.accept_older_member);
        let edits = (&spec.store_secret, spec.users, self.expectation().keys);
        identity::hash(&[&json!([target, own, edits, self.status.source, self.policy(), self.version()]).to_string()])
    }

    pub fn expectation(&self) -> DrillExpectation {
        self.restore.spec.drill.as_ref().and_then(|drill| drill.expect.clone()).unwrap_or_default()
    }

    /// The keys that a drill's EtcdBackup encrypts to now.
    pub fn recipients(&self) -> Option<Vec<String>> {
        Some(self.backup.as_ref()?.spec.encryption.as_ref().map_or_else(Vec::new, |to| key_ids(&to.recipients)))
    }

    pub fn newest_backup(&self) -> Option<&StoredBackup> {
        self.backup.as_ref()?.status.as_ref()?.last_backup.as_ref()
    }

    /// The value of the annotation that runs a drill now.
    pub fn request(&self) -> Option<String> {
        self.restore.annotations().get(RUN_NOW_ANNOTATION).map(|value| value.chars().take(253).collect())
    }

    pub fn policy(&self) -> PodPolicy {
        let members = self.cluster().and_then(|cluster| cluster.spec.pod.clone()).unwrap_or_default();
        seed::policy(&self.donor(), &members)
    }

    pub fn donor(&self) -> DonorPolicy {
        self.restore.spec.donor.clone().unwrap_or_default()
    }

    /// The etcd that is to read the data.
    pub fn version(&self) -> EtcdVersion {
        if let Some(cluster) = self.cluster() {
            return cluster.restored_version();
        }
        let written = self.status.source.as_ref().and_then(|source| source.etcd_version.clone());
        // A schedule's first snapshot can be found before its manifest is written.
        let written = written.or_else(|| Some(self.original.as_ref()?.running_version()));
        // This version comes from the bucket and goes into an image's tag, so it must parse.
        let written = written.filter(|version| version.release().is_some());
        let written = written.map(|version| if version.has_learners() { version } else { STAND_IN_VERSION.into() });
        self.donor().version.as_deref().map(EtcdVersion::from).or(written).unwrap_or_else(EtcdVersion::for_new_clusters)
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
    pub fn applied(&self) -> impl Iterator<Item = &AppliedRestore> {
        self.cluster_status()
            .into_iter()
            .flat_map(|status| &status.applied_restores)
            .filter(|applied| !applied.abandoned)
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
