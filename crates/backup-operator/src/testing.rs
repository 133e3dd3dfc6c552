//! Fixtures shared by this crate's tests.

use jiff::Timestamp;
use quorate_core::api::{BackupAttempt, EtcdBackup};
use serde_json::{from_value, json};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// At generation 2. An interval of 0 makes it a one-shot.
pub fn backup(interval: u32) -> EtcdBackup {
    from_value(json!({
        "metadata": {"name": "b", "generation": 2},
        "spec": {
            "etcdEndpoints": ["http://db:2379"],
            "storageType": "S3",
            "s3": {"path": "bucket/db", "awsSecret": "aws"},
            "backupPolicy": {"backupIntervalInSecond": interval},
        },
    }))
    .unwrap()
}

pub fn attempt(slot: i64) -> BackupAttempt {
    from_value(json!({
        "slot": at(slot), "path": "bucket/db_v7", "startedAt": at(slot), "revision": 7, "etcdVersion": "3.5.30",
        "member": {"id": "a", "clusterID": "c"},
    }))
    .unwrap()
}
