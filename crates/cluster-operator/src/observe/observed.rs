//! Everything that one reconcile knows, as plain data.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{AppliedRestore, EtcdCluster, MemberId},
    reason::Finding,
};

use super::{
    answer::{Answer, Position},
    backups::BackupView,
    claim_quotas::ClaimQuota,
    credentials::Credentials,
    object::Child,
    pod_view::{ImageCheck, PodView},
    restores::{Offer, SurvivorRestore},
    secrets::{GivenCertificates, Password, RootPasswords},
    source::Source,
    volume::VolumeView,
    zones::Zones,
};
use crate::{names::Names, resources::network_policy::ClientPeers, tls::KeyringView};

/// The EtcdCluster is read first. The rest is no older, but is not of one instant.
#[derive(Clone, Debug)]
pub struct Observed {
    pub now: Timestamp,
    /// The seed of any name or token that this reconcile makes up.
    pub entropy: u64,
    pub cluster: EtcdCluster,
    /// What is wrong with a Secret that the spec names.
    pub secret_problem: Option<String>,
    /// Why the members could not be asked: for want of a client certificate, or of a password.
    pub no_access: Option<Finding>,
    /// The user's certificates, if they passed the checks.
    pub given_certificates: Option<GivenCertificates>,
    pub keyring: Child<KeyringView>,
    /// The client certificate of `TLS.auto`.
    pub client_secret: Child<()>,
    pub wanted_password: Option<Password>,
    pub auth_secret: Child<RootPasswords>,
    pub credentials: Credentials,
    /// The etcd that `bootstrap.join` names, before the join and until its members are out.
    pub source: Option<Source>,
    /// Looked for only when something waits for them, and `None` if that failed.
    pub backups: Option<Vec<BackupView>>,
    /// The names and addresses of the client Service's load balancer.
    pub load_balancer: Vec<String>,
    /// The EtcdBackup that reads each member. Looked for only once a defragmentation is announced.
    pub running_backups: Option<BTreeMap<MemberId, String>>,
    pub operator_namespace: String,
    /// The namespaces of the installs that serve this namespace's EtcdBackups and restores of keys. `None` if those could not be listed.
    pub backup_operators: Option<BTreeSet<String>>,
    pub network_policy: Child<ClientPeers>,
    pub zones: Zones,
    /// What ResourceQuotas leave for volume claims. Looked for only during a restore, and `None` if that failed.
    pub claim_quotas: Option<Vec<ClaimQuota>>,
    pub pods: BTreeMap<String, PodView>,
    pub volumes: BTreeMap<String, VolumeView>,
    /// By the name of the member whose node they run on.
    pub image_checks: BTreeMap<String, ImageCheck>,
    /// By pod name, for each pod whose etcd is running.
    pub probes: BTreeMap<String, Result<Answer, String>>,
    /// By pod name, for members that answered only on their metrics port. Looked for only during an outage.
    pub positions: BTreeMap<String, Position>,
    pub client_service: Child<()>,
    pub peer_service: Child<()>,
    pub join_list: Child<BTreeMap<String, String>>,
    /// The disruption budget's `minAvailable`.
    pub budget: Child<i32>,
    /// `None` if the EtcdRestores could not be listed.
    pub offers: Option<Vec<Offer>>,
    pub survivor_restores: Option<Vec<SurvivorRestore>>,
    /// The restores of this cluster that have run without this operator.
    pub finished_restores: Vec<AppliedRestore>,
}

impl Observed {
    pub fn names(&self) -> Names {
        Names { cluster: self.cluster.name_any(), namespace: self.cluster.namespace().unwrap_or_default() }
    }
}
