//! `restore`, against an API whose operator gives one answer. The journeys have the real one.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::{Path, RawQuery, State},
    routing::get,
};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{Home, PROGRAM, at, past::serve};

#[derive(Default)]
struct Restores {
    stored: BTreeMap<String, Value>,
    created: Vec<Value>,
    status: Value,
    has_old_crd: bool,
}

type Shared = Arc<Mutex<Restores>>;

/// The cluster `db`, with a change log from revision 10 to 90. Returns the start of a command line.
async fn api(status: Value) -> (String, Shared) {
    let shared = Arc::new(Mutex::new(Restores { status, ..Restores::default() }));
    let cluster = json!({"metadata": {"name": "db", "namespace": "ns"}, "spec": {"size": 1}});
    let backup = json!({
        "metadata": {"name": "hourly", "namespace": "ns"},
        "spec": {
            "etcdCluster": {"name": "db"}, "storageType": "S3", "s3": {"path": "bucket/db", "awsSecret": "aws"},
            "backupPolicy": {"schedule": "@hourly", "continuous": true},
        },
        "status": {"continuous": {"from": {"revision": 10, "time": at(10)}, "to": {"revision": 90, "time": at(90)}}},
    });
    let list = |items: Value| get(async move || json!({"metadata": {}, "items": items}).to_string());
    let create = async |State(shared): State<Shared>, RawQuery(query): RawQuery, body: String| {
        let (mut all, mut restore) = (shared.lock().unwrap(), serde_json::from_str::<Value>(&body).unwrap());
        if all.has_old_crd {
            restore["spec"]["keys"].take();
        }
        if !query.unwrap_or_default().contains("dryRun") {
            restore["status"] = all.status.clone();
            all.created.push(restore["spec"].clone());
            all.stored.insert(restore["metadata"]["name"].as_str().unwrap().to_owned(), restore.clone());
        }
        restore.to_string()
    };
    let read =
        async |State(shared): State<Shared>, Path(name): Path<String>| shared.lock().unwrap().stored[&name].to_string();
    let delete = async |State(shared): State<Shared>, Path(name): Path<String>| {
        shared.lock().unwrap().stored.remove(&name).unwrap().to_string()
    };
    let routes = Router::new()
        .route("/etcdclusters/db", get(async move || cluster.to_string()))
        .route("/etcdbackups", list(json!([backup])))
        .route("/etcdrestores", list(json!([])).post(create))
        .route("/etcdrestores/{name}", get(read).delete(delete));
    let routes = Router::new().nest("/apis/etcd.database.coreos.com/v1beta2/namespaces/ns", routes);
    (format!("restore db -n ns --server {}", serve(routes.with_state(shared.clone())).await), shared)
}

fn unreachable(phase: &str) -> Value {
    let message = "the nearest point is revision 10";
    let ready = json!({"type": "Ready", "status": "False", "reason": "PointUnreachable", "message": message});
    json!({"phase": phase, "reason": message, "conditions": [ready]})
}

fn one_key_put_back() -> Value {
    let none = json!({"count": 0});
    let result = json!({
        "revision": 42, "matched": 3, "putBack": {"count": 1, "examples": ["/a/1"]},
        "overwritten": none, "deleted": none, "changedMeanwhile": none, "leaseEnded": none,
    });
    json!({"phase": "Succeeded", "keys": {"since": 95, "clusterID": "2", "result": result}})
}

#[tokio::test]
async fn a_point_that_the_store_lacks_is_refused_and_leaves_no_object() {
    for (phase, flags) in [
        ("Failed", "--to-revision 9 --dry-run"),
        ("Failed", "--to-revision 9 --yes --no-wait"),
        ("Failed", "--to-revision 9 --keys a"),
        // Status did not know of this gap.
        ("Failed", "--to-revision 42 --yes"),
        ("Pending", "--to-revision 99999999 --dry-run"),
    ] {
        let (restore, shared) = api(unreachable(phase)).await;
        assert_eq!(Home::new().run(&format!("{restore} {flags}")).await.is(3, "nearest point is revision 10").out, "");
        assert!(shared.lock().unwrap().stored.is_empty(), "{flags}");
    }
}

#[tokio::test]
async fn only_a_point_that_status_lacks_is_looked_up_and_the_store_decides() {
    let (restore, shared) = api(json!({"phase": "Pending", "source": {"path": "bucket/db_v5"}})).await;
    for (revision, lookups) in [(42, 0), (5, 1)] {
        Home::new().run(&format!("{restore} --to-revision {revision} --dry-run")).await.is(0, "kind: EtcdRestore");
        assert_eq!(shared.lock().unwrap().created.len(), lookups);
    }
    assert_eq!(shared.lock().unwrap().created[0]["keys"]["dryRun"], true);
}

#[tokio::test]
async fn keys_are_shown_by_a_dry_run_and_restored_with_a_way_back() {
    let (home, (restore, shared)) = (Home::new(), api(one_key_put_back()).await);
    let restore = format!("{restore} --keys /a/* --to-revision 42");
    home.run(&restore).await.is(2, "1 key to put back").is(2, "pass --yes");
    assert!(shared.lock().unwrap().stored.is_empty());
    let undo = "restore db --keys '/a/*' --mode Exact --to-revision 95 --from hourly --namespace ns --server";
    home.run(&format!("{restore} --yes")).await.is(0, "1 key put back").is(0, undo);
    let asked: Vec<_> = shared.lock().unwrap().created.iter().map(|spec| spec["keys"].clone()).collect();
    assert_eq!(asked, [json!({"match": ["/a/*"], "dryRun": true}), json!({"match": ["/a/*"]})]);
}

#[tokio::test]
async fn a_crd_that_drops_keys_is_given_nothing_that_would_replace_all_the_data() {
    let (home, (restore, shared)) = (Home::new(), api(Value::Null).await);
    shared.lock().unwrap().has_old_crd = true;
    home.run(&format!("{restore} --keys a --yes --no-wait")).await.is(1, "upgrade the restore operator");
    home.run(&format!("{restore} --to-revision 9 --dry-run")).await.is(0, "the store was not checked");
    assert!(shared.lock().unwrap().created.is_empty());
}

#[cfg(unix)]
#[tokio::test]
async fn a_dry_run_is_deleted_after_a_timeout_or_a_signal() {
    let (home, (restore, shared)) = (Home::new(), api(Value::Null).await);
    let restore = format!("{restore} --keys a");
    home.run(&format!("{restore} --timeout 1s")).await.is(4, "nothing was changed");
    assert!(shared.lock().unwrap().stored.is_empty());

    let mut command = Command::new(PROGRAM);
    command.args(restore.split(' ')).env_clear().envs(home.variables()).stderr(std::process::Stdio::null());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    while shared.lock().unwrap().stored.is_empty() {
        assert_eq!(child.try_wait().unwrap(), None);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    home.shell(&format!("kill -INT {}", child.id().unwrap())).await.is(0, "");
    assert_eq!(child.wait().await.unwrap().code(), Some(130));
    assert!(shared.lock().unwrap().stored.is_empty());
}
