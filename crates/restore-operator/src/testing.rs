//! Fixtures shared by this crate's tests and by simulations.
#![allow(clippy::unwrap_used)]

use k8s_openapi::api::core::v1::Pod;
use quorate_core::api::EtcdRestore;
use serde_json::{Value, from_value, json};

use crate::donor::FINGERPRINT;

#[cfg(test)]
pub fn at(second: i64) -> jiff::Timestamp {
    jiff::Timestamp::from_second(second).unwrap()
}

/// Its UID is its name.
pub fn restore(name: &str) -> EtcdRestore {
    from_value(json!({
        "metadata": {"name": name, "namespace": "ns", "uid": name, "generation": 1},
        "spec": {"etcdCluster": {"name": "db"}, "backupStorageType": "S3", "s3": {"path": "bucket/db", "awsSecret": "aws"}},
    }))
    .unwrap()
}

pub fn restore_of(spec: Value) -> EtcdRestore {
    EtcdRestore { spec: from_value(spec).unwrap(), ..restore("r") }
}

#[cfg(test)]
pub fn cluster(spec: Value) -> quorate_core::api::EtcdCluster {
    from_value(json!({"metadata": {"name": "db", "namespace": "ns", "uid": "db"}, "spec": spec})).unwrap()
}

/// A donor whose etcd runs, beside an injected sidecar.
pub fn running_pod(fingerprint: &str) -> Pod {
    let container = |name: &str, state: Value| json!({"name": name, "state": state});
    let fetched = r#"{"fetched":{"size":544,"sha256":"ab"}}"#;
    from_value(json!({
        "metadata": {"name": "d", "annotations": {FINGERPRINT: fingerprint}},
        "status": {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}, {"type": "ContainersReady", "status": "True"}],
            "initContainerStatuses": [
                container("fetch", json!({"terminated": {"exitCode": 0, "message": fetched}})),
                container("restore", json!({"terminated": {"exitCode": 0}})),
            ],
            "containerStatuses": [
                container("sidecar", json!({"running": {}})),
                container("etcd", json!({"running": {}})),
                {"name": "attend", "state": {"running": {}}, "ready": true},
            ],
        },
    }))
    .unwrap()
}
