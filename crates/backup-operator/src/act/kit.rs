//! Stores a recovery kit with each snapshot, and another whenever the specs or the Secrets change before the next.

use kube::ResourceExt;
use quorate_archive::{self as archive, Kit};
use quorate_core::{
    api::{EtcdBackup, EtcdBackupStatus, EtcdCluster, RecoveryStatus, StoredBackup, StoredKit},
    reason::Finding,
};
use serde_json::{Value, json};

use super::{
    clients::Clients,
    run::{Reconcile, Run},
};
use crate::{clock, observe, settings, status};

/// What the kit of a snapshot should hold now.
struct Wanted {
    cluster: EtcdCluster,
    specs: [Value; 2],
    authority: String,
    hash: String,
}

/// After a snapshot. A failure is reported, and does not fail the backup.
pub async fn store<C: Clients>(run: &Run<'_, C>, snapshot: &StoredBackup, status: &mut EtcdBackupStatus) {
    let outcome = async {
        let Some(wanted) = due(&*run.context.clients, run.backup, snapshot, status).await? else { return Ok(()) };
        write(run, wanted, status).await
    };
    if let Err(cause) = outcome.await {
        status::kit::failed(status, &cause, clock::now());
    }
}

/// Between a schedule's snapshots. Returns false if it should be tried again soon.
pub async fn refresh<C: Clients>(reconcile: &mut Reconcile<'_, C>) -> bool {
    let snapshot = reconcile.status.last_backup.clone();
    let Some(snapshot) = snapshot.filter(|last| last.slot.is_some() && reconcile.backup.spec.is_scheduled()) else {
        return true;
    };
    let outcome = async {
        let wanted = due(&*reconcile.context.clients, reconcile.backup, &snapshot, &mut reconcile.status).await?;
        let Some(wanted) = wanted else { return Ok(()) };
        let run = Run::open(reconcile, snapshot.slot).await?;
        write(&run, wanted, &mut reconcile.status).await
    };
    outcome.await.inspect_err(|cause| status::kit::failed(&mut reconcile.status, cause, clock::now())).is_ok()
}

/// `None` if the store has it, or there is nothing to store.
async fn due(
    clients: &impl Clients,
    backup: &EtcdBackup,
    snapshot: &StoredBackup,
    status: &mut EtcdBackupStatus,
) -> Result<Option<Wanted>, Finding> {
    if backup.spec.etcd_cluster.is_none() {
        status::kit::forget(status);
    }
    let cluster = observe::kit::cluster(&clients.kube(), backup).await?;
    let Some(cluster) = cluster.filter(|cluster| is_source(cluster, snapshot, status.kit.as_ref())) else {
        return Ok(None);
    };
    let wanted = Wanted::of(cluster, backup, snapshot);
    let Some(kit) = status.kit.clone().filter(|kit| kit.hash == wanted.hash) else { return Ok(Some(wanted)) };
    status::kit::stored(status, kit, &wanted.cluster, clock::now());
    Ok(None)
}

/// The kit of a namesake that was created since must not hide that of the cluster whose data the snapshot holds.
fn is_source(cluster: &EtcdCluster, snapshot: &StoredBackup, last: Option<&StoredKit>) -> bool {
    cluster.status.as_ref().is_some_and(|status| status.cluster_id == Some(snapshot.member.cluster_id))
        || last.is_some_and(|last| cluster.uid().as_ref() == Some(&last.cluster_uid))
}

fn recovery(cluster: &EtcdCluster) -> Option<&RecoveryStatus> {
    cluster.status.as_ref()?.recovery.as_ref().filter(|_| cluster.spec.recovery.is_some())
}

impl Wanted {
    fn of(cluster: EtcdCluster, backup: &EtcdBackup, snapshot: &StoredBackup) -> Self {
        let status = cluster.status.clone().unwrap_or_default();
        let issued = status.tls.filter(|tls| cluster.spec.auto_tls().is_some() && !tls.authority.is_empty());
        let authority = issued.map(|tls| settings::hash(&json!(tls.authority))).unwrap_or_default();
        let resolved = json!({"currentVersion": cluster.running_version(), "defaults": cluster.defaults(), "hibernation": status.hibernation});
        let metadata = json!({"name": cluster.name_any(), "namespace": cluster.namespace()});
        let specs = [
            json!({"metadata": metadata, "spec": cluster.spec, "status": resolved}),
            json!({"metadata": {"name": backup.name_any()}, "spec": backup.spec}),
        ];
        let hash = settings::hash(&json!([
            specs,
            recovery(&cluster),
            authority,
            cluster.uid(),
            snapshot.slot,
            snapshot.sha256
        ]));
        Self { cluster, specs, authority, hash }
    }
}

async fn write<C: Clients>(run: &Run<'_, C>, wanted: Wanted, status: &mut EtcdBackupStatus) -> Result<(), Finding> {
    let Wanted { cluster, specs: [cluster_spec, backup_spec], authority, hash } = wanted;
    let (now, cluster_uid) = (clock::now(), cluster.uid().unwrap_or_default());
    let secrets = match recovery(&cluster) {
        Some(recovery) => {
            let namespace = cluster.namespace().unwrap_or_default();
            Some(observe::kit::secrets(&run.context.clients.kube(), &namespace, recovery).await?)
        }
        None => None,
    };
    let is_other = |earlier: &str| !earlier.is_empty() && earlier != authority;
    let authority_changed_at = match &status.kit {
        // Its CAs change only in a rotation, which clients are led through.
        Some(last) if last.cluster_uid == cluster_uid => last.authority_changed_at,
        Some(last) => is_other(&last.authority).then_some(now),
        None if run.slot.is_none() => None,
        None => match run.series.kits().await {
            // The later kits are this cluster's own, such as one whose write of status was lost.
            Ok(kits) => {
                let created = cluster.creation_timestamp().map_or(now, |time| time.0);
                let before = kits.iter().rfind(|kit| kit.written_at < created);
                before.is_some_and(|before| is_other(&before.authority)).then_some(created)
            }
            Err(archive::Error::Denied { .. }) => None,
            Err(error) => return Err(run.explain(&error)),
        },
    };
    let key = run.slot.map_or_else(|| run.archive.one_shot_kit(), |slot| Ok(run.series.kit_key(slot, now, &authority)));
    let key = key.map_err(|error| run.explain(&error))?;
    let kit = Kit::new(now, cluster_spec, backup_spec, secrets);
    run.archive.write_kit(&key, &kit, &run.encoding).await.map_err(|error| run.explain(&error))?;
    let secrets = recovery(&cluster).map(|recovery| recovery.id.clone());
    let stored = StoredKit { key, hash, cluster_uid, secrets, authority, authority_changed_at };
    status::kit::stored(status, stored, &cluster, now);
    Ok(())
}
