use quorate_core::{
    api::{ClusterId, MemberId},
    metrics::reference::{assert_documented, samples, value},
};
use serde_json::{Value, from_value, json};

use super::*;
use crate::observe::{Alarm, AlarmKind, Answer, Quorum};

const TOOK: Duration = Duration::from_millis(150);

fn cluster(namespace: &str, version: &str, available: &str, reason: &str) -> EtcdCluster {
    let settings = |hash, quota| json!({"hash": hash, "value": {"version": "", "image": "", "etcd": {"quota": quota}}});
    let member = |name, id| -> Value {
        json!({"name": name, "id": id, "state": "Active", "peerURL": "", "settings": "new", "dbSize": 10})
    };
    from_value(json!({
        "metadata": {"name": "db", "namespace": namespace, "resourceVersion": version},
        "spec": {"size": 3, "TLS": {"auto": {"lifetime": "1h"}}},
        "status": {
            "phase": if reason == "DataLost" { "Failed" } else { "Running" },
            "clusterID": "c",
            "healthy": i32::from(available == "True"),
            "conditions": [{"type": "Available", "status": available}, {"type": "Ready", "status": "False", "reason": reason},
                {"type": "Protected", "status": "True"}, {"type": "Spread", "status": "True"}, {"type": "QuotaFits", "status": "True"}],
            "members": {"details": [member("db-a", "a"), member("db-b", "b")]},
            "settings": [settings("old", "1Mi"), settings("new", "2Mi")],
            "TLS": {"certificatesExpire": "1970-01-01T00:01:40Z", "caExpires": "1970-01-01T00:03:20Z"},
        },
    }))
    .unwrap()
}

/// `db-a` is full. At `db-b`'s address, a corrupt member of another cluster answers.
fn readings() -> Readings {
    let answer = |cluster, member, kind| Answer {
        db_size: 900,
        db_size_in_use: 800,
        alarms: vec![Alarm { kind, member: MemberId(member) }],
        ..Answer::new(
            ClusterId(cluster),
            MemberId(member),
            Ok(Quorum { revision: 7, has_history: false, members: vec![] }),
        )
    };
    let answers = [("db-a", answer(0xc, 0xa, AlarmKind::NoSpace)), ("db-b", answer(0xd, 0xb, AlarmKind::Corrupt))];
    Readings {
        answers: answers.map(|(name, answer)| (name.to_owned(), answer)).into(),
        settings: [("db-a".to_owned(), "old".to_owned())].into(),
    }
}

fn start() -> (Registry, Term) {
    let mut registry = Registry::default();
    let term = Metrics::register(&mut registry).term();
    (registry, term)
}

#[test]
fn the_reference_lists_each_metric() {
    let (registry, term) = start();
    term.record(&cluster("ns", "1", "True", "QuotaFull"), Some(&readings()), None, TOOK);
    assert_documented(&registry, include_str!("../../../../docs/metrics.md"), "The cluster operator");
}

#[test]
fn figures_are_those_of_the_members_as_they_run() {
    let (registry, term) = start();
    term.record(&cluster("ns", "1", "True", "QuotaFull"), Some(&readings()), None, TOOK);
    for (name, label, expected) in [
        ("quorate_member_db_size_bytes", "db-a", 900),
        ("quorate_member_db_size_bytes", "db-b", 10),
        ("quorate_member_quota_bytes", "db-a", 1 << 20),
        ("quorate_cluster_alarm", "NOSPACE", 1),
        ("quorate_cluster_alarm", "CORRUPT", 0),
        ("quorate_cluster_certificate_expiry_timestamp_seconds", "", 100),
    ] {
        assert_eq!(value(&registry, name, label), Some(expected.into()), "{name} {label}");
    }
}

#[test]
fn a_cluster_that_cannot_be_asked_is_neither_available_nor_without_quorum() {
    let (registry, term) = start();
    for (available, reason, expected) in [
        ("True", "RollingOut", [Some(1.0), Some(1.0)]),
        ("False", "QuorumLost", [Some(0.0), Some(0.0)]),
        ("Unknown", "CredentialsNeeded", [Some(0.0), None]),
    ] {
        term.record(&cluster("ns", "1", available, reason), Some(&Readings::default()), None, TOOK);
        let found = ["quorate_cluster_available", "quorate_cluster_has_quorum"].map(|name| value(&registry, name, ""));
        assert_eq!(found, expected, "{reason}");
        assert_eq!(value(&registry, "quorate_cluster_state", reason), Some(1.0));
        assert_eq!(value(&registry, "quorate_cluster_alarm", ""), None);
    }
}

#[test]
fn a_status_that_cannot_be_written_shows_in_the_gauges() {
    let (registry, term) = start();
    let gauges =
        || ["quorate_cluster_available", "quorate_cluster_status_current"].map(|name| value(&registry, name, ""));
    term.record(&cluster("ns", "1", "True", "Settled"), Some(&readings()), None, TOOK);
    assert_eq!(gauges(), [Some(1.0), Some(1.0)]);
    term.record(&cluster("ns", "1", "False", "QuorumLost"), Some(&readings()), Some("StatusRefused"), TOOK);
    assert_eq!(gauges(), [Some(0.0), Some(0.0)]);
}

#[test]
fn the_old_operators_counters_count_what_they_did() {
    let (registry, term) = start();
    let none = Readings::default();
    for (namespace, version, reason, outcome) in [
        ("one", "1", "Settled", Ok(&none)),
        ("two", "1", "Settled", Ok(&none)),
        ("one", "1", "Settled", Err("TimedOut")),
        ("one", "2", "DataLost", Ok(&none)),
        ("one", "2", "DataLost", Ok(&none)),
    ] {
        term.record(&cluster(namespace, version, "False", reason), outcome.ok(), outcome.err(), TOOK);
    }
    let one = ObjectKey { namespace: "one".into(), name: "db".into() };
    term.forget(&one);
    term.forget(&one);
    let lines = samples(&registry);
    for line in [
        "etcd_operator_controller_clusters 1",
        "etcd_operator_controller_clusters_created 2",
        "etcd_operator_controller_clusters_deleted 1",
        "etcd_operator_controller_clusters_modified 1",
        "etcd_operator_controller_clusters_failed 1",
        r#"etcd_operator_cluster_reconcile_failed{Reason="TimedOut"} 1"#,
        r#"etcd_operator_cluster_reconcile_failed{Reason="DataLost"} 2"#,
        r#"etcd_operator_cluster_reconcile_duration_bucket{le="0.1",ClusterName="db"} 0"#,
        r#"etcd_operator_cluster_reconcile_duration_bucket{le="51.2",ClusterName="db"} 5"#,
    ] {
        assert!(lines.iter().any(|found| found == line), "no {line} in {lines:#?}");
    }
    assert_eq!(lines.iter().filter(|line| line.contains("_bucket")).count(), 11);
    assert!(!lines.concat().contains(r#""one""#));

    drop(term);
    assert!(!samples(&registry).concat().contains(r#""db""#));
    assert_eq!(value(&registry, "etcd_operator_controller_clusters_deleted", ""), Some(1.0));
}
