//! What EtcdRestores ask of the cluster.

use kube::ResourceExt;
use quorate_core::api::{AppliedRestore, DonorOffer, EtcdRestore, RestorePhase};

/// An EtcdRestore whose donor waits to be cloned into this cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub name: String,
    pub uid: String,
    pub id: String,
    pub donor: DonorOffer,
    /// That withdraws the offer, unless it has been committed: then the donor is kept for as long as it is needed.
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
        let status = restore.status.as_ref().filter(|status| status.phase == Some(RestorePhase::Staged))?;
        let donor = status.donor.clone().filter(|donor| donor.cluster_uid == cluster_uid)?;
        let is_deleted = restore.metadata.deletion_timestamp.is_some();
        Some(Self { name, uid, id, donor, is_deleted, discards_v2_keys: restore.spec.discard_v2_keys })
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

pub fn old_restore(restore: &EtcdRestore, cluster: &str) -> Option<AppliedRestore> {
    let (_, uid, id) = identity(restore)?;
    (restore.is_inherited() && restore.spec.cluster_name() == Some(cluster)).then_some(AppliedRestore { id, uid })
}
