//! Fixtures shared by this crate's tests and by simulations.
#![allow(clippy::unwrap_used)]

use quorate_core::api::EtcdRestore;
use serde_json::{Value, from_value, json};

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
