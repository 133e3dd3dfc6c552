//! Fixtures shared by this crate's tests.

use jiff::Timestamp;
use quorate_core::api::{BackupAttempt, EtcdBackup, EtcdBackupStatus};
use serde_json::{Value, from_value, json};

use crate::{
    observe::{Observed, demands::Demands},
    status::{self, Success},
    steps::{self, Step},
    view,
};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// At generation 2.
pub fn backup(policy: Value) -> EtcdBackup {
    from_value(json!({
        "metadata": {"name": "b", "generation": 2},
        "spec": {
            "etcdEndpoints": ["http://db:2379"],
            "storageType": "S3",
            "s3": {"path": "bucket/db", "awsSecret": "aws"},
            "backupPolicy": policy,
        },
    }))
    .unwrap()
}

/// Runs the stages that do no I/O.
pub fn plan(backup: &EtcdBackup, status: &mut EtcdBackupStatus, now: Timestamp) -> Step {
    let backup = EtcdBackup { status: Some(status.clone()), ..backup.clone() };
    let view = view::build(&Observed { backup, follower: None, demands: Demands::default(), now });
    let step = steps::next(&view);
    *status = status::of(view, &step);
    step
}

pub fn attempt(slot: Option<Timestamp>, now: i64) -> BackupAttempt {
    from_value(json!({
        "slot": slot, "path": "bucket/db_v7", "startedAt": at(now), "revision": 7, "etcdVersion": "3.5.30",
        "member": {"id": "a", "clusterID": "c"},
    }))
    .unwrap()
}

pub fn success(slot: Option<Timestamp>, now: i64) -> Success {
    let manifest = json!({
        "formatVersion": 1, "object": "db_v7", "size": 1, "sha256": "", "slot": slot, "startedAt": at(now),
        "revision": 7, "etcdVersion": "3.5.30", "clusterID": "c", "memberID": "a",
    });
    Success::new("bucket/db_v7".into(), &from_value(manifest).unwrap(), None)
}
