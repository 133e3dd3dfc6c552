//! What the namespace's EtcdBackups say of this cluster.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::{Client, ResourceExt};
use quorate_core::api::{EtcdBackup, EtcdCluster, EtcdRestore, MemberId};

use super::stored::list_all;
use crate::names::Names;

/// An EtcdBackup of this cluster that is not suspended.
#[derive(Clone, Debug, Default)]
pub struct BackupView {
    pub name: String,
    pub is_schedule: bool,
    pub is_continuous: bool,
    pub is_uploading: bool,
    /// When its latest backup of this etcd cluster began.
    pub last_success: Option<Timestamp>,
    /// How far its change log can be restored.
    pub logged_revision: Option<i64>,
}

/// Listed only for a defragmentation, a hibernation, an upgrade, or a NetworkPolicy that may have to admit their
/// operator. `None` if that failed.
pub(super) async fn list(client: &Client, names: &Names, cluster: &EtcdCluster) -> Option<Vec<EtcdBackup>> {
    let (spec, asked) = (&cluster.spec, cluster.spec.requested_version());
    let mut members = cluster.status.iter().flat_map(|status| &status.members.details);
    let upgrades = asked.is_some_and(|asked| members.any(|member| member.version.minor() < asked.minor()));
    let is_needed =
        is_defragmenting(cluster) || spec.size == 0 || upgrades || spec.wants_network_policy(&cluster.defaults());
    if is_needed { list_all(client, names).await } else { Some(Vec::new()) }
}

fn is_defragmenting(cluster: &EtcdCluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| status.defragmentation.is_some())
}

pub(super) fn views(backups: &[EtcdBackup], cluster: &EtcdCluster) -> Vec<BackupView> {
    let cluster_id = cluster.status.as_ref().and_then(|status| status.cluster_id);
    let view = |backup: &EtcdBackup| {
        let (policy, status) = (backup.spec.backup_policy.as_ref(), backup.status.as_ref());
        let last = status.and_then(|status| status.last_backup.as_ref());
        let has_ours = last.is_some_and(|last| Some(last.member.cluster_id) == cluster_id);
        let is_ours = backup.spec.etcd_cluster.as_ref().map_or(has_ours, |named| named.name == cluster.name_any());
        let chain = status.and_then(|status| status.continuous.as_ref()?.chain.as_ref());
        let chain = chain.filter(|chain| chain.has_base && Some(chain.cluster_id) == cluster_id);
        (is_ours && !policy.is_some_and(|policy| policy.suspend)).then(|| BackupView {
            name: backup.name_any(),
            is_schedule: backup.spec.is_scheduled(),
            is_continuous: policy.is_some_and(|policy| policy.continuous),
            is_uploading: status.is_some_and(|status| status.attempt.is_some()),
            last_success: status.and_then(|status| status.last_success_date).filter(|_| has_ours),
            logged_revision: chain.map(|chain| chain.stored.revision),
        })
    };
    backups.iter().filter_map(view).collect()
}

/// The EtcdBackup that reads each member. `None` until a defragmentation is announced.
pub(super) fn reading(backups: &[EtcdBackup], cluster: &EtcdCluster) -> Option<BTreeMap<MemberId, String>> {
    let reads = |backup: &EtcdBackup| Some((backup.status.as_ref()?.attempt.as_ref()?.member.id, backup.name_any()));
    is_defragmenting(cluster).then(|| backups.iter().filter_map(reads).collect())
}

/// Where the other operators run that dial the members.
pub(super) fn operator_namespaces(backups: &[EtcdBackup], restores: &[EtcdRestore]) -> BTreeSet<String> {
    let backups = backups.iter().filter_map(|backup| backup.status.as_ref()?.managed_by.as_ref());
    let restores = restores.iter().filter(|restore| restore.spec.keys.is_some());
    let restores = restores.filter_map(|restore| restore.status.as_ref()?.managed_by.as_ref());
    backups.chain(restores).filter_map(|install| Some(install.split_once('/')?.0.to_owned())).collect()
}
