//! Keeps a restore from a member that was cut off from dropping writes that a backup has.

use kube::{Api, Client, ResourceExt, api::ListParams, core::DeserializeGuard};
use quorate_core::api::{ClusterId, EtcdBackup, EtcdBackupStatus};

use crate::{note::Note, observe::World};

/// `revision` is that of the member's data.
pub async fn check_against_backups(client: &Client, world: &World, revision: i64) -> Result<(), Note> {
    let spec = &world.restore.spec;
    let cluster = world.cluster().and_then(|cluster| cluster.status.as_ref()?.cluster_id);
    let Some((member, cluster)) = spec.from_member.as_ref().zip(cluster).filter(|_| !spec.accept_older_member) else {
        return Ok(());
    };
    let api = Api::<DeserializeGuard<EtcdBackup>>::namespaced(client.clone(), &world.donor.namespace);
    let backups = match api.list(&ListParams::default()).await {
        Ok(list) => list.items,
        Err(kube::Error::Api(status)) if status.is_not_found() => Vec::new(),
        Err(error) => return Err(Note::new("BackupInvalid", format!("cannot list the EtcdBackups: {error}"))),
    };
    let backups = backups.into_iter().filter_map(|guard| guard.0.ok());
    let furthest =
        backups.filter_map(|backup| Some((reach(backup.status.as_ref()?, cluster)?, backup.name_any()))).max();
    let Some((stored, name)) = furthest.filter(|(stored, _)| *stored > revision) else { return Ok(()) };
    let message = format!(
        "spec.fromMember: {member} has revision {revision}, and EtcdBackup {name:?} holds revision {stored}. Replace \
         fromMember with that etcdBackup, or set spec.acceptOlderMember to lose the difference"
    );
    Err(Note::new("MemberBehindBackup", message))
}

/// The highest revision of this cluster that the backup is known to hold.
fn reach(status: &EtcdBackupStatus, cluster: ClusterId) -> Option<i64> {
    let snapshot = status.last_backup.as_ref().filter(|backup| backup.member.cluster_id == cluster);
    let chain = status.continuous.as_ref().and_then(|log| log.chain.as_ref());
    let chain = chain.filter(|chain| chain.has_base && chain.cluster_id == cluster);
    snapshot.and(status.etcd_revision).max(chain.map(|chain| chain.stored.revision))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::testing::at;

    #[test]
    fn a_backup_reaches_as_far_as_its_log_of_the_same_cluster() {
        let mut status = EtcdBackupStatus { etcd_revision: Some(10), ..EtcdBackupStatus::default() };
        let member = json!({"id": ClusterId(9), "clusterID": ClusterId(1)});
        status.last_backup = from_value(json!({"path": "", "size": 0, "sha256": "", "member": member})).unwrap();
        assert_eq!(reach(&status, ClusterId(1)), Some(10));
        let stored = json!({"revision": 25, "time": at(0)});
        let chain = json!({"name": "", "clusterID": ClusterId(1), "encoding": "", "stored": stored, "hasBase": true});
        status.continuous = from_value(json!({"chain": chain})).unwrap();
        assert_eq!((reach(&status, ClusterId(1)), reach(&status, ClusterId(2))), (Some(25), None));
    }
}
