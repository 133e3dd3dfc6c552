//! A restore's identity: a hash of what it asks for. A cluster applies each identity once.

use kube::ResourceExt;
use quorate_core::{
    api::{EtcdRestore, RestorePoint},
    reason::{Finding, Reason},
};
use ring::digest::{Context, SHA256};
use serde_json::json;

/// Clusters store these for ever, so a change to how they are computed would run old restores again.
///
/// Secrets and the endpoint are left out: moving a store or rotating its keys must not replace anyone's data. For the
/// same reason an EtcdBackup counts by its name, and `latest` by that word and not by what it stands for today.
pub fn of(restore: &EtcdRestore) -> Result<String, Finding> {
    let spec = &restore.spec;
    let store = spec.store()?;
    let (kind, place) = match (&store, &spec.etcd_backup, &spec.from_member) {
        (Some(store), None, None) => (store.kind(), store.bare_path()),
        (None, Some(backup), None) => ("EtcdBackup", backup.name.as_str()),
        (None, None, Some(member)) => ("Member", member.as_str()),
        _ => {
            let message = "set exactly one of spec.backupStorageType, spec.etcdBackup and spec.fromMember";
            return Err(Reason::InvalidSpec.because(message));
        }
    };
    let point = match spec.to {
        Some(RestorePoint { revision: Some(revision), .. }) => Some(format!("revision {revision}")),
        Some(RestorePoint { time: Some(time), .. }) => Some(format!("time {}", time.as_nanosecond())),
        _ => spec.latest.then(|| "latest".to_owned()),
    };
    let name = restore.name_any();
    let mut parts = vec![&name, spec.cluster_name().unwrap_or_default(), kind, place, &spec.run_id];
    parts.extend(point.as_deref());
    let keys =
        spec.keys.as_ref().map(|keys| json!([keys.globs, keys.mode.unwrap_or_default(), keys.dry_run]).to_string());
    parts.extend(keys.as_deref());
    let history = spec.history.as_ref().map(|id| format!("history {id}"));
    parts.extend(history.as_deref());
    Ok(hash(&parts))
}

/// 20 hex digits. Each part is preceded by its length, so that no two lists give the same input.
pub fn hash(parts: &[&str]) -> String {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(format!("{}:{part}", part.len()).as_bytes());
    }
    hex::encode(&digest.finish().as_ref()[..10])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::testing::{restore, restore_of};

    fn id_after(edit: fn(&mut EtcdRestore)) -> String {
        let mut restore = restore("r");
        edit(&mut restore);
        of(&restore).unwrap()
    }

    #[test]
    fn the_identity_of_a_given_spec_never_changes() {
        // printf '1:r2:db2:S39:bucket/db0:' | sha256sum
        assert_eq!(id_after(|_| {}), "fcc9d7c79f8ea5718a93");
    }

    #[test]
    fn only_a_different_request_is_a_different_restore() {
        let same = id_after(|_| {});
        assert_eq!(same, id_after(|restore| restore.metadata.uid = Some("recreated".into())));
        assert_eq!(
            same,
            id_after(|restore| restore.spec.stores.s3.as_mut().unwrap().aws_secret = Some("rotated".into()))
        );
        assert_eq!(same, id_after(|restore| restore.spec.stores.s3.as_mut().unwrap().endpoint = Some("moved".into())));
        assert_eq!(same, id_after(|restore| restore.spec.stores.s3.as_mut().unwrap().path.insert_str(0, "s3://")));
        assert_ne!(same, id_after(|restore| restore.spec.stores.s3.as_mut().unwrap().path.push('2')));
        assert_ne!(same, id_after(|restore| restore.spec.run_id.push('2')));
        assert_ne!(same, id_after(|restore| restore.spec.etcd_cluster.as_mut().unwrap().name.push('2')));
        assert_eq!(same, id_after(|restore| restore.spec.decryption_secret = Some("key".into())));
    }

    #[test]
    fn each_source_and_each_point_is_another_restore() {
        let store = json!({"path": "b/k", "awsSecret": "aws"});
        let specs = [
            json!({"backupStorageType": "S3", "s3": store}),
            json!({"backupStorageType": "S3", "s3": store, "latest": true}),
            json!({"backupStorageType": "S3", "s3": store, "latest": true, "to": {"revision": 5}}),
            json!({"etcdBackup": {"name": "a"}}),
            json!({"etcdBackup": {"name": "b"}}),
            json!({"etcdBackup": {"name": "a"}, "to": {"revision": 5}}),
            json!({"etcdBackup": {"name": "a"}, "to": {"revision": 6}}),
            json!({"etcdBackup": {"name": "a"}, "to": {"time": "2026-01-01T00:00:00Z"}}),
            json!({"etcdBackup": {"name": "a"}, "to": {"time": "2026-01-01T00:00:00.5Z"}}),
            json!({"fromMember": "a"}),
            json!({"etcdBackup": {"name": "a"}, "keys": {"match": ["a"]}}),
            json!({"etcdBackup": {"name": "a"}, "keys": {"match": ["b"]}}),
            json!({"etcdBackup": {"name": "a"}, "keys": {"match": ["a"], "mode": "Exact"}}),
            json!({"etcdBackup": {"name": "a"}, "keys": {"match": ["a"], "dryRun": true}}),
        ];
        let ids: BTreeSet<_> = specs.iter().map(|spec| of(&restore_of(spec.clone())).unwrap()).collect();
        assert_eq!(ids.len(), specs.len());
    }
}
