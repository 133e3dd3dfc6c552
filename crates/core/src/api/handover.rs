//! How a restore passes from the restore operator to the cluster operator.
//!
//! Each writes only the status of its own kind. The restore operator puts a [`DonorOffer`] in an EtcdRestore whose
//! phase is `Staged`. The cluster operator answers with [`RestoreProgress`] in the EtcdCluster.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How far past the highest known revision a restored cluster starts.
pub const REVISION_BUMP: i64 = 1_000_000_000;

/// A donor that holds the checked data and is ready to be cloned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DonorOffer {
    /// The donor's client URL, as pods of this namespace reach it.
    pub endpoint: String,
    /// The Secret with the client certificate for the donor, under `tls.crt`, `tls.key` and `ca.crt`.
    pub secret: String,
    /// The UID of the pod that was checked. A later pod has the same address, and may have been cloned unchecked.
    #[serde(rename = "podUID", default, skip_serializing_if = "String::is_empty")]
    pub pod_uid: String,
    /// The revision of the donor's data.
    pub revision: i64,
    /// The highest revision that the archive knows this data's cluster to have reached.
    #[serde(default)]
    pub highest_revision: i64,
    /// The UID of the EtcdCluster that the offer is for.
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
    /// The member whose data the donor holds. Such an offer is committed only while the cluster has no quorum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_member: Option<String>,
}

/// Asks a cluster without quorum to stop a member, for as long as the request stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SurvivorRequest {
    /// The member's name.
    pub member: String,
    /// The UID of the EtcdCluster that is asked.
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
}

/// The cluster's answer to a [`SurvivorRequest`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Survivor {
    /// The UID of the EtcdRestore that asked.
    pub uid: String,
    /// The member's name.
    pub member: String,
    /// Its volume claim. Set once its pod is gone, and for as long as it is kept from coming back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// The user that its files belong to, if coreos/etcd-operator made the volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<i64>,
    /// Why the request is refused, which is final. Without this or `claim`, wait.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub refusal: String,
}

/// The restore that this cluster is taking, or took last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreProgress {
    /// The name of the EtcdRestore.
    pub name: String,
    /// The UID of the EtcdRestore.
    pub uid: String,
    /// The restore's identity, from its status.
    pub id: String,
    /// Until `Committed` the old data serves and the restore can be withdrawn. From then on it ends as `Done`,
    /// or as `Failed` if the restored data was lost.
    pub phase: SwitchPhase,
    /// The donor that is cloned.
    pub donor: DonorOffer,
    /// The first member of the restored cluster.
    pub member: String,
    /// Whether that member's data is on a volume.
    #[serde(default)]
    pub has_volume: bool,
    /// The hash of the entry in `status.settings` that the member is to run.
    #[serde(default)]
    pub settings: String,
    /// The restored cluster's token.
    pub token: String,
    /// The revision at which the restored cluster starts.
    pub revision: i64,
    /// Whether clients may have reached the member. Until then one without a volume is copied again if its pod is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reachable: bool,
    /// What the step waits for, or why its last attempt failed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SwitchPhase {
    Seeding,
    Committed,
    Switching,
    Done,
    // The restored member can never serve.
    Failed,
}

impl RestoreProgress {
    pub fn is_over(&self) -> bool {
        matches!(self.phase, SwitchPhase::Done | SwitchPhase::Failed)
    }

    /// A stored status may also say so as `Done` with a message.
    pub fn has_failed(&self) -> bool {
        self.phase == SwitchPhase::Failed || (self.phase == SwitchPhase::Done && !self.message.is_empty())
    }
}

/// A restore that a cluster has committed, and will not take again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AppliedRestore {
    /// The restore's identity.
    pub id: String,
    /// The UID of the EtcdRestore that applied it.
    pub uid: String,
}
