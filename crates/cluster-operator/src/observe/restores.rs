//! What EtcdRestores ask of the cluster.

use kube::ResourceExt;
use quorate_core::api::{AppliedRestore, DonorPolicy, EtcdCluster, EtcdRestore, RestorePhase, SeedOffer};

/// An EtcdRestore whose seed this cluster is to run.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub name: String,
    pub uid: String,
    pub id: String,
    pub seed: SeedOffer,
    pub donor: DonorPolicy,
    /// That withdraws the offer, unless it has been committed: then it stays for as long as it is needed.
    pub is_deleted: bool,
    pub discards_v2_keys: bool,
}

/// An EtcdRestore that wants a member of this cluster stopped.
#[derive(Clone, Debug, PartialEq)]
pub struct SurvivorRestore {
    pub name: String,
    pub uid: String,
    pub id: String,
    pub member: String,
    pub is_deleted: bool,
}

impl Offer {
    pub fn of(restore: &EtcdRestore, cluster_uid: &str) -> Option<Self> {
        let (name, uid, id) = identity(restore)?;
        let seed = restore.status.as_ref()?.offer.clone().filter(|offer| offer.cluster_uid == cluster_uid)?;
        let donor = restore.spec.donor.clone().unwrap_or_default();
        let is_deleted = restore.metadata.deletion_timestamp.is_some();
        Some(Self { name, uid, id, seed, donor, is_deleted, discards_v2_keys: restore.spec.discard_v2_keys })
    }
}

impl SurvivorRestore {
    pub fn of(restore: &EtcdRestore, cluster_uid: &str) -> Option<Self> {
        let (name, uid, id) = identity(restore)?;
        let request =
            restore.status.as_ref()?.survivor.as_ref().filter(|request| request.cluster_uid == cluster_uid)?;
        Some(Self {
            name,
            uid,
            id,
            member: request.member.clone(),
            is_deleted: restore.metadata.deletion_timestamp.is_some(),
        })
    }
}

fn identity(restore: &EtcdRestore) -> Option<(String, String, String)> {
    Some((restore.name_any(), restore.uid()?, restore.status.as_ref()?.id.clone()?))
}

/// A restore that has ended without this operator: by coreos/etcd-operator, in the running cluster, or unused.
pub fn finished_restore(restore: &EtcdRestore, cluster: &EtcdCluster) -> Option<AppliedRestore> {
    let ((_, uid, id), status, own) = (identity(restore)?, restore.status.as_ref()?, cluster.status.as_ref()?);
    // A later cluster of the same name has not had them.
    let began_here = status.keys.as_ref().is_some_and(|keys| Some(keys.cluster_id) == own.cluster_id);
    let wrote_keys = status.succeeded && began_here;
    let abandoned = matches!(status.phase, Some(RestorePhase::Failed | RestorePhase::Superseded))
        && (began_here || status.requested_at >= cluster.creation_timestamp().map(|time| time.0))
        && !restore.spec.is_dry_run();
    let has_ended = wrote_keys || abandoned || (restore.is_inherited() && own.adopted);
    let is_ours = restore.spec.cluster_name() == cluster.metadata.name.as_deref();
    (has_ended && is_ours).then_some(AppliedRestore { id, uid, abandoned, keys: wrote_keys })
}
