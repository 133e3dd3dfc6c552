//! Sound objects, for tests to spoil with a merge patch.

use jiff::{SignedDuration, Timestamp};
use quorate_core::api::{EtcdBackup, EtcdCluster, EtcdRestore};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub fn ago(seconds: i64) -> Timestamp {
    NOW - SignedDuration::from_secs(seconds)
}

pub fn object<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn merged(base: Value, patch: Value) -> Value {
    let (Value::Object(mut base), Value::Object(fields)) = (base, patch.clone()) else { return patch };
    for (key, value) in fields {
        let old = base.remove(&key).unwrap_or_default();
        base.extend((!value.is_null()).then(|| (key, merged(old, value))));
    }
    base.into()
}

pub fn condition(type_: &str, status: &str, reason: &str) -> Value {
    json!({"type": type_, "status": status, "reason": reason, "message": "words"})
}

pub fn member(name: &str, role: &str, size: i64) -> Value {
    json!({
        "name": name, "state": "Active", "role": role, "healthy": true, "version": "3.5.30", "dbSize": size,
        "node": "n1", "peerURL": "", "hasVolume": true, "settings": "h",
    })
}

pub fn cluster(patch: Value) -> EtcdCluster {
    let status = json!({
        "conditions": [condition("Available", "True", "Cluster available"), condition("Ready", "True", "Settled")],
        "observedGeneration": 1, "managedBy": "system/cluster", "size": 2, "healthy": 2, "revision": 90,
        "currentVersion": "3.5.30",
        "members": {"details": [member("db-a", "Leader", 1 << 20), member("db-b", "Follower", 1 << 20)]},
        "settings": [{"hash": "h", "value": {"version": "3.5.30", "image": "etcd", "etcd": {"quota": "10Mi"}}}],
    });
    let metadata = json!({"name": "db", "namespace": "ns", "generation": 1});
    object(merged(json!({"metadata": metadata, "spec": {"size": 2}, "status": status}), patch))
}

pub fn backup(patch: Value) -> EtcdBackup {
    let spec = json!({
        "etcdCluster": {"name": "db"}, "storageType": "S3", "s3": {"path": "bucket/db", "awsSecret": "aws"},
        "backupPolicy": {"schedule": "@hourly", "continuous": true},
    });
    let status = json!({
        "conditions": [condition("Ready", "True", "BackedUp"), condition("Continuous", "True", "Following")],
        "succeeded": true, "etcdRevision": 80, "lastSuccessDate": ago(600), "nextRun": ago(-3000),
        "cadence": "@hourly UTC", "managedBy": "system/backup",
        "lastBackup": {"path": "bucket/db_v80", "size": 2048, "sha256": "", "member": {"id": "1", "clusterID": "2"}},
        "continuous": {"from": {"revision": 10, "time": ago(7200)}, "to": {"revision": 90, "time": ago(30)}},
    });
    object(merged(json!({"metadata": {"name": "hourly", "namespace": "ns"}, "spec": spec, "status": status}), patch))
}

pub fn drill(patch: Value) -> EtcdRestore {
    let spec = json!({"drill": {"schedule": "@daily"}, "etcdBackup": {"name": "hourly"}});
    let status = json!({
        "conditions": [condition("Ready", "True", "DrillPassed")], "managedBy": "system/restore",
        "drill": {
            "schedule": quorate_core::schedule::Cursor::new(ago(9000)), "passed": true, "nextRun": ago(-9000),
            "lastSuccess": {"startedAt": ago(9000), "seconds": 4, "path": "p", "revision": 70, "keys": 12},
        },
    });
    object(merged(json!({"metadata": {"name": "nightly", "namespace": "ns"}, "spec": spec, "status": status}), patch))
}
