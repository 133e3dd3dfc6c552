//! Which EtcdBackups protect a cluster, and which drills test them.

use kube::ResourceExt;
use quorate_core::api::{EtcdBackup, EtcdCluster, EtcdRestore, Store};
use url::Url;

use crate::exit::{Failure, Outcome};

/// Whether it names the cluster, its Services or its members.
pub fn backs_up(backup: &EtcdBackup, cluster: &EtcdCluster) -> bool {
    let (name, namespace) = (cluster.name_any(), cluster.namespace().unwrap_or_default());
    let is_beside = backup.namespace() == cluster.namespace();
    let reaches = |endpoint: &String| {
        let url = Url::parse(&format!("http://{}", endpoint.rsplit("://").next().unwrap_or_default())).ok();
        let labels: Vec<_> = url.as_ref().and_then(Url::host_str).unwrap_or_default().split('.').collect();
        let is_service = |label: &str| label.strip_suffix("-client").unwrap_or(label) == name || label == name;
        match labels[..] {
            [service] => is_service(service) && is_beside,
            [service, space] | [service, space, "svc", ..] => is_service(service) && space == namespace,
            [_, service, space] | [_, service, space, "svc", ..] => service == name && space == namespace,
            _ => false,
        }
    };
    match &backup.spec.etcd_cluster {
        Some(reference) => is_beside && reference.name == name,
        None => backup.spec.etcd_endpoints.iter().any(reaches),
    }
}

pub fn store_of(backup: &EtcdBackup) -> Outcome<Store> {
    backup.spec.store().map_err(|error| Failure::new(format!("EtcdBackup {:?}: {error}", backup.name_any())))
}

pub fn drills(restore: &EtcdRestore, backup: &EtcdBackup) -> bool {
    restore.spec.drill.is_some() && restore.reads(backup)
}

/// The Secret with the store's keys that a drill reads the backup with, in place of the backup's own.
pub fn drill_store_secret(restores: &[EtcdRestore], backup: &EtcdBackup) -> Option<String> {
    restores.iter().filter(|restore| drills(restore, backup)).find_map(|drill| drill.spec.store_secret.clone())
}

/// The Secret with the private key, as a drill has shown it to open the backup.
pub fn drill_key(restores: &[EtcdRestore], backup: &EtcdBackup) -> Option<String> {
    restores.iter().filter(|restore| drills(restore, backup)).find_map(|drill| drill.spec.decryption_secret.clone())
}

/// The cluster's only schedule or, if it has none, its only backup. `how` says how to name another.
pub fn only_backup(mut backups: Vec<EtcdBackup>, cluster: &EtcdCluster, how: &str) -> Outcome<EtcdBackup> {
    backups.retain(|backup| backs_up(backup, cluster));
    if backups.iter().any(|backup| backup.spec.is_scheduled()) {
        backups.retain(|backup| backup.spec.is_scheduled());
    }
    let (name, names) = (cluster.name_any(), backups.iter().map(ResourceExt::name_any).collect::<Vec<_>>());
    match backups.pop() {
        Some(only) if backups.is_empty() => Ok(only),
        Some(_) => Err(Failure::usage(format!("{name} has the EtcdBackups {}: {how}", names.join(", ")))),
        None => Err(Failure::new(format!("no EtcdBackup in this namespace backs up {name}: create one, or {how}"))),
    }
}

/// A one-shot that runs again replaces its earlier snapshot, which may be from before an accident.
pub fn only_schedule(backups: Vec<EtcdBackup>, cluster: &EtcdCluster) -> Outcome<EtcdBackup> {
    let only = only_backup(backups, cluster, "name the one to run")?;
    if only.spec.is_scheduled() {
        return Ok(only);
    }
    let (cluster, once) = (cluster.name_any(), only.name_any());
    Err(Failure::usage(format!("{cluster} has no schedule. To replace the backup that {once} took, name {once}")))
}

pub fn check_awake(cluster: &EtcdCluster) -> Outcome<()> {
    if cluster.spec.size > 0 || cluster.is_joined() {
        return Ok(());
    }
    let (name, hibernation) = (cluster.name_any(), cluster.status.as_ref().and_then(|status| status.hibernation));
    let size = hibernation.map_or(3, |hibernation| hibernation.size.max(1));
    Err(Failure::new(format!("{name} hibernates. Wake it first: kubectl scale etcd/{name} --replicas={size}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{backup, cluster};

    #[test]
    fn endpoints_count_only_if_they_are_this_clusters() {
        for (endpoint, expected) in [
            ("http://db-client:2379", true),
            ("db-client.ns:2379", true),
            ("https://db-client.ns.svc.cluster.local:2379", true),
            ("https://db-x7.db.ns.svc:2379", true),
            ("http://db-client.other.svc:2379", false),
            ("http://db2-client.ns.svc:2379", false),
            ("http://db-client.ns.example.com:2379", false),
            ("http://[::1]:2379", false),
        ] {
            let backup = backup(json!({"spec": {"etcdCluster": null, "etcdEndpoints": [endpoint]}}));
            assert_eq!(backs_up(&backup, &cluster(json!({}))), expected, "{endpoint}");
        }
        assert!(!backs_up(&backup(json!({"metadata": {"namespace": "other"}})), &cluster(json!({}))));
    }

    #[test]
    fn a_backup_is_chosen_only_where_there_is_no_doubt() {
        let once = backup(json!({"metadata": {"name": "once"}, "spec": {"backupPolicy": null}}));
        let (hourly, daily) = (backup(json!({})), backup(json!({"metadata": {"name": "daily"}})));
        let choose = |backups| only_backup(backups, &cluster(json!({})), "choose").map(|backup| backup.name_any());
        assert_eq!(choose(vec![hourly.clone(), once.clone()]).unwrap(), "hourly");
        assert!(only_schedule(vec![once.clone()], &cluster(json!({}))).unwrap_err().message.contains("no schedule"));
        assert_eq!(choose(vec![once]).unwrap(), "once");
        assert!(choose(vec![hourly, daily]).unwrap_err().message.contains("hourly, daily: choose"));
        assert!(choose(vec![]).is_err());
    }
}
