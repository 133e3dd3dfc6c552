use serde_json::{Value, json};

use super::*;
use crate::lease::Liveness;
use crate::testing::{NOW, ago, backup, cluster, condition, drill, member};

fn sound() -> Survey {
    let operators = [("system/backup".to_owned(), Liveness::Alive)].into();
    Survey { backups: vec![backup(json!({}))], restores: vec![drill(json!({}))], operators, ..Survey::default() }
}

fn concerns(cluster_patch: Value, survey: &Survey) -> String {
    let attention = Report::of(&cluster(cluster_patch), survey, NOW).attention;
    attention.iter().map(|finding| format!("{:?} {}", finding.severity, finding.reason)).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_sound_cluster_reads_in_one_screen() {
    let tls = json!({"certificatesExpire": ago(-86_400 * 300), "caExpires": ago(-86_400 * 3000)});
    let status = json!({"TLS": tls, "clientPort": 2379, "serviceName": "db-client", "authSecret": "s"});
    let report = Report::of(&cluster(json!({"spec": {"TLS": {"auto": {}}}, "status": status})), &sound(), NOW);
    assert_eq!(
        console::strip_ansi_codes(&render::one(&report, NOW)),
        "\
ns/db: available and backed up

etcd           3.5.30, at revision 90 or later
Members        2 of 2 healthy, led by db-a
Clients        https://db-client.ns.svc:2379, with authentication
Certificates   expire in 300d, the CAs in 3000d; the operator renews them

MEMBER   ROLE       NODE   VERSION   SPACE                        HEALTH
db-a     leader     n1     3.5.30    1.00 MiB, 10% of 10.00 MiB   healthy
db-b     follower   n1     3.5.30    1.00 MiB, 10% of 10.00 MiB   healthy

Last backup   hourly: 10m ago, revision 80, 2.00 KiB; next in 50m
              bucket/db_v80
Restorable    from 2027-01-15T06:00:00Z (revision 10) to the latest write
Last drill    nightly: passed 2h ago, revision 70 with 12 keys in 4s; next in 2h
"
    );
}

#[test]
fn each_fault_of_a_cluster_is_named_once_and_the_worst_first() {
    let lost = ["Durable NoVolumes", "Ready QuorumLost", "Available QuorumLost"]
        .map(|words| words.split_once(' ').map(|(type_, reason)| condition(type_, "False", reason)));
    let exposed = [("Protected", "OpenToAll"), ("Spread", "OneNode"), ("QuotaFits", "VolumeTooSmall")]
        .map(|(type_, reason)| condition(type_, "False", reason));
    let expiring = |seconds: i64| json!({"TLS": {"certificatesExpire": ago(-seconds)}});
    let hourly = json!({"TLS": {"auto": {"lifetime": "1h"}}});
    for (patch, expected) in [
        (json!({}), ""),
        (json!({"status": null}), "Critical NotManaged"),
        (json!({"status": {"conditions": lost}}), "Critical QuorumLost, Warning NoVolumes"),
        (json!({"status": {"conditions": [condition("Ready", "False", "RollingOut")]}}), "Note RollingOut"),
        (json!({"status": {"conditions": [condition("Ready", "False", "NewReason")]}}), "Warning NewReason"),
        (json!({"status": {"conditions": exposed}}), "Warning OpenToAll, Warning OneNode, Warning VolumeTooSmall"),
        (json!({"status": {"conditions": [condition("V2Keys", "True", "V2Unprotected")]}}), "Warning V2Unprotected"),
        (json!({"spec": {"ephemeral": true}, "status": {"conditions": [lost[0]]}}), "Note NoVolumes"),
        (json!({"metadata": {"generation": 2}}), "Note EditPending"),
        (json!({"status": {"members": {"details": [member("a", "Leader", 8 << 20)]}}}), "Warning LowOnSpace"),
        (json!({"status": expiring(86_400)}), "Warning CertificateExpiring"),
        (json!({"status": expiring(-1)}), "Critical CertificateExpired"),
        (json!({"spec": hourly, "status": expiring(1200)}), ""),
        (json!({"spec": hourly, "status": expiring(800)}), "Warning CertificateExpiring"),
    ] {
        assert_eq!(concerns(patch.clone(), &sound()), expected, "{patch}");
    }
}

#[test]
fn a_paused_clusters_missing_member_is_named() {
    let mut missing = member("db-b", "Follower", 0);
    (missing["healthy"], missing["problem"]) = (json!(false), json!("it has no pod"));
    let paused = condition("Ready", "False", "Paused");
    let status = json!({"controlPaused": true, "conditions": [paused], "members": {"details": [missing]}});
    let attention = Report::of(&cluster(json!({"status": status})), &sound(), NOW).attention;
    let finding = attention.iter().find(|finding| finding.reason == "MemberUnhealthy").unwrap();
    assert!(finding.message.starts_with("db-b: it has no pod."), "{}", finding.message);
}

#[test]
fn backups_and_drills_that_fall_short_are_named() {
    let says = |type_, status, reason| json!({"status": {"conditions": [condition(type_, status, reason)]}});
    for (patch, expected) in [
        (json!({"spec": {"backupPolicy": null}}), "Warning NoSchedule"),
        (json!({"spec": {"etcdCluster": {"name": "other"}}}), "Warning NoSchedule"),
        (json!({"metadata": {"name": "undrilled"}}), "Note NoDrill"),
        (json!({"status": null}), "Warning NotManaged, Warning NoBackupYet"),
        (json!({"status": {"nextRun": ago(700)}}), "Warning Overdue"),
        (json!({"status": {"continuous": {"lagSeconds": 26, "behindSince": ago(61)}}}), "Warning LogBehind"),
        (says("Ready", "False", "AccessDenied"), "Warning AccessDenied"),
        (says("Degraded", "True", "RevisionWentBack"), "Warning RevisionWentBack"),
        (says("Continuous", "False", "Gap"), "Warning Gap"),
    ] {
        assert_eq!(
            concerns(json!({}), &Survey { backups: vec![backup(patch.clone())], ..sound() }),
            expected,
            "{patch}"
        );
    }
    let failed = json!({"drill": {"passed": false}, "conditions": [condition("Ready", "False", "ObjectDamaged")]});
    let restore = json!({"drill": null, "etcdCluster": {"name": "db"}});
    for (patch, expected) in [
        (json!({"status": failed}), "Warning ObjectDamaged"),
        (json!({"status": {"drill": {"nextRun": ago(700)}}}), "Warning Overdue"),
        (json!({"spec": restore, "status": {"phase": "Pending"}}), "Warning RestoreUnderWay, Note NoDrill"),
        (json!({"spec": restore, "status": {"phase": "Succeeded"}}), "Note NoDrill"),
    ] {
        assert_eq!(
            concerns(json!({}), &Survey { restores: vec![drill(patch.clone())], ..sound() }),
            expected,
            "{patch}"
        );
    }
}

#[test]
fn the_window_reaches_the_latest_write_only_while_that_is_known() {
    let shown = |status: Value, survey: Survey| {
        let survey = Survey { backups: vec![backup(json!({"status": status}))], ..survey };
        let text = render::one(&Report::of(&cluster(json!({})), &survey, NOW), NOW);
        text.lines().find(|line| line.contains("Restorable")).unwrap().to_owned()
    };
    let point = json!({"revision": 50, "time": ago(3600)});
    let upload = json!({
        "path": "p", "startedAt": NOW, "revision": 1, "etcdVersion": "", "member": {"id": "1", "clusterID": "2"},
    });
    for (status, end) in [
        (json!({}), "to the latest write"),
        (json!({"continuous": {"lagSeconds": 3, "figuresTime": ago(40)}}), "3s before the latest write, as of 40s ago"),
        (json!({"continuous": {"lagSeconds": 26, "behindSince": ago(57)}}), "(revision 90); behind since 57s ago"),
        (json!({"attempt": upload}), "(revision 90), which was 30s ago"),
        (json!({"continuous": {"gaps": [{"after": point, "before": point, "cause": ""}]}}), "latest write, with 1 gap"),
        (json!({"continuous": {"from": null}}), "no point of the change log"),
    ] {
        let line = shown(status, sound());
        assert!(line.ends_with(end), "{line}");
    }
    let unknown = [("system/backup".to_owned(), Liveness::Unknown("forbidden".into()))].into();
    assert!(shown(json!({}), Survey { operators: unknown, ..sound() }).ends_with("which was 30s ago"));
}

#[test]
fn a_pause_or_a_suspension_is_a_warning_although_it_is_ready() {
    let ready = |reason| json!({"status": {"conditions": [{"type": "Ready", "status": "True", "reason": reason}]}});
    let survey = Survey { backups: vec![backup(ready("Suspended"))], ..sound() };
    assert_eq!(concerns(ready("Paused"), &survey), "Warning Paused, Warning Suspended");
}

#[test]
fn a_status_that_nobody_keeps_true_is_not_green() {
    let stopped =
        ["system/cluster", "system/backup"].map(|install| (install.to_owned(), Liveness::Stopped("why".into())));
    let survey = Survey { operators: stopped.into(), ..sound() };
    assert_eq!(concerns(json!({}), &survey), "Critical OperatorDown, Warning OperatorDown");
    let text = render::one(&Report::of(&cluster(json!({})), &survey, NOW), NOW);
    assert!(text.contains("not known to be available") && !text.contains("latest write"), "{text}");
}

#[test]
fn backups_that_cannot_be_read_are_not_called_missing() {
    let mut survey = Survey::default();
    survey.backups = survey.keep_parsed(Err(Failure::new("forbidden")));
    assert_eq!(concerns(json!({}), &survey), "Warning Unreadable");
}

#[test]
fn a_hibernated_cluster_needs_no_attention_unless_it_fails_to_wake() {
    let patch = |phase: &str, ready: &str, reason: &str| {
        let conditions = [condition("Available", "False", reason), condition("Ready", ready, reason)];
        let hibernation = json!({"phase": phase, "since": ago(7200), "revision": 90, "size": 2});
        json!({"status": {"conditions": conditions, "hibernation": hibernation}})
    };
    let resting = json!({"status": {"owed": ago(3600), "hibernation": {"since": ago(7200), "seconds": 0}}});
    let survey = Survey { backups: vec![backup(resting)], ..sound() };
    let report = Report::of(&cluster(patch("Stopped", "True", "Hibernated")), &survey, NOW);
    let text = console::strip_ansi_codes(&render::one(&report, NOW)).into_owned();
    assert!(text.starts_with("ns/db: hibernated\n") && text.contains("2 stopped 2h ago"), "{text}");
    assert!(report.attention.is_empty() && !text.contains("latest write"), "{text}");
    assert_eq!(concerns(patch("Waking", "False", "Waking"), &survey), "Note Waking");
    assert_eq!(concerns(patch("Waking", "False", "DataLost"), &survey), "Critical DataLost");
}

#[test]
fn an_upgrades_plan_and_the_members_of_a_source_are_shown() {
    let source = json!({"name": "etcd-0", "id": "a", "peerURLs": [], "healthy": true});
    let join = json!({"phase": "Joined", "version": "3.5.30", "members": [source]});
    let status = json!({"upgrade": {"plan": ["3.5.33", "3.6.14"]}, "join": join});
    let text = render::one(&Report::of(&cluster(json!({"status": status})), &sound(), NOW), NOW);
    assert!(text.contains("to 3.5.33, then 3.6.14"), "{text}");
    assert!(text.lines().any(|line| line.starts_with("etcd-0") && line.contains("source's voter")), "{text}");
}
