//! Each kind of loss in `docs/disaster-recovery.md`, mended with that page's own YAML.

use anyhow::{Context, Result, ensure};
use etcd_client::{PutOptions, WatchOptions};
use quorate_e2e::{Etcd, Journey, Namespace, Operator, PATIENCE, condition, durable, eventually, holds};
use serde_json::json;

use super::{RESTORE, check_compacted, check_restored, page::Page, restore_pods, snapshots::save_by_hand};
use crate::backup::reports;

/// The series of one drill, as the operator serves it.
async fn drill_metric(ns: &Namespace, name: &str) -> Result<f64> {
    let series = format!(r#"quorate_drill_{name}{{namespace="{}",name="nightly-drill"}}"#, ns.name);
    ns.operator(Operator::Restore).holder().await?.metric(&series).await
}

async fn lose(etcd: &Etcd, members: &[String]) -> Result<()> {
    let objects: Vec<_> = members.iter().flat_map(|name| [format!("pvc/{name}"), format!("pod/{name}")]).collect();
    let command: Vec<_> = ["delete", "--wait=false"].into_iter().chain(objects.iter().map(String::as_str)).collect();
    etcd.namespace.kubectl(&command).await.map(drop)
}

#[test]
fn a_bad_delete_is_undone_from_an_encrypted_log_that_a_drill_restores_too() {
    Journey::using(Operator::ALL).run(async |ns| {
        let page = Page::open(ns).await?;
        let etcd = page.example(1).await?;
        etcd.put("/data/old", "in the snapshot").await?;
        page.back_up().await?;

        let mut client = etcd.client().await?;
        let lease = client.lease_grant(3600, None).await?.id();
        client.put("/data/leased", "in the log", Some(PutOptions::new().with_lease(lease))).await?;
        let (good, data) = (etcd.put("/data/new", "in the log").await?, etcd.read("/data/").await?);
        let mut watch =
            client.watch("/data/", Some(WatchOptions::new().with_prefix().with_start_revision(good + 1))).await?;
        client.delete("/data/old", None).await?;

        page.apply_with("before-the-delete", json!({"to": {"revision": good}})).await?;
        ns.status(RESTORE, "before-the-delete", "a source", |status| status["source"]["replay"]["revision"] == good)
            .await?;
        page.apply("nightly-drill").await?;
        ns.status(RESTORE, "nightly-drill", "a pass", |status| status["drill"]["nextRun"].is_string()).await?;
        check_restored(&etcd, "before-the-delete", &data).await?;

        // The held watch ends with its member. A client then resumes from the last revision that it saw.
        let mut seen = good;
        while let Ok(Some(response)) = tokio::time::timeout(PATIENCE, watch.message()).await? {
            seen = response.events().iter().filter_map(|event| Some(event.kv()?.mod_revision())).fold(seen, i64::max);
        }
        assert_eq!(seen, good + 1);
        check_compacted(&etcd, seen).await?;
        let mut client = etcd.client().await?;
        let successor = client.get("/data/leased", None).await?.kvs()[0].lease();
        assert_eq!(client.lease_time_to_live(successor, None).await?.granted_ttl(), 3600);
        assert_eq!(client.lease_time_to_live(lease, None).await?.ttl(), -1, "the session has ended");
        let progress = ns.get(RESTORE, "before-the-delete").await?["status"]["progress"].take();
        assert!(progress["revision"] == good && progress["bytes"].as_i64() > Some(0), "{progress}");

        let drill = ns.get(RESTORE, "nightly-drill").await?["status"]["drill"]["lastSuccess"].take();
        assert!(drill["revision"].as_i64() >= Some(good) && drill["keys"].as_i64() >= Some(2), "{drill}");
        assert_eq!(Some(drill_metric(ns, "revision").await?), drill["revision"].as_f64());
        ns.kubectl(&["delete", "etcdrestore/nightly-drill"]).await?;
        eventually("the drill's series to go", async || {
            holds!(drill_metric(ns, "revision").await.is_err(), "it is there")
        })
        .await
    });
}

#[test]
fn a_cluster_that_lost_two_of_three_volumes_is_rebuilt_from_the_third() {
    Journey::using([Operator::Cluster, Operator::Restore]).run(async |ns| {
        let page = Page::open(ns).await?;
        let etcd = page.example(3).await?;
        let (survivor, others) = etcd.roles().await?;
        etcd.put("/data/key", "value").await?;
        let (data, writer) = (etcd.read("/data/").await?, etcd.writer().await?);
        lose(&etcd, &others.into_iter().map(|member| member.name).collect::<Vec<_>>()).await?;
        etcd.says("Available", "DataLost", &format!("fromMember: {}", survivor.name)).await?;

        let metrics = format!("/api/v1/namespaces/{}/pods/{}:2381/proxy/metrics", ns.name, survivor.name);
        ensure!(ns.kubectl(&["get", "--raw", &metrics]).await?.contains("mvcc_current_revision"), "no revision");
        page.apply_with("from-survivor", json!({"fromMember": survivor.name})).await?;
        check_restored(&etcd, "from-survivor", &data).await?;
        etcd.check(&writer.stop().await?).await?;
        let status = etcd.until("the request to end", |status| status["survivor"].is_null()).await?;
        assert_eq!(status["retiredVolumes"], json!([survivor.name]));

        page.apply_with("from-survivor", json!({"fromMember": etcd.members().await?[0].name})).await?;
        let refused = reports(ns, RESTORE, "from-survivor", "SurvivorRefused", "quorum").await?;
        holds!(refused["phase"] == "Failed" && refused["survivor"].is_null(), "{refused:#}")
    });
}

#[test]
fn a_foreign_snapshot_is_the_first_data_that_a_new_cluster_serves() {
    Journey::using([Operator::Cluster, Operator::Restore]).run(async |ns| {
        let (page, source) = tokio::try_join!(Page::open(ns), ns.cluster("source", json!({"size": 1})))?;
        page.apply("imported").await?;
        page.apply("import").await?;
        let etcd = ns.secure_etcd("imported").await?;
        reports(ns, RESTORE, "import", "ObjectNotFound", "old.db").await?;
        etcd.says("Available", "AwaitingRestore", "").await?;
        assert!(etcd.pods().await?.is_empty());

        source.put("/data/key", "value").await?;
        save_by_hand(&mut source.client().await?, &page.bucket, "old.db").await?;
        let first = eventually("the first answer", async || etcd.read("/data/").await).await?;
        assert_eq!(first, source.read("/data/").await?);
        check_restored(&etcd, "import", &first).await
    });
}

mod slow {
    use super::*;
    use crate::{backup::BACKUP, restore::page::new_key};

    #[test]
    fn one_backup_serves_a_clone_a_time_lost_data_and_a_new_kubernetes_cluster() {
        Journey::using(Operator::ALL).run(async |ns| {
            let page = Page::open(ns).await?;
            let etcd = page.example(1).await?;
            page.back_up().await?;
            let (revision, data) = (etcd.put("/data/key", "good").await?, etcd.read("/data/").await?);

            // The restore comes first here, and the cluster first below.
            page.apply_with("clone", json!({"to": {"revision": revision}})).await?;
            reports(ns, RESTORE, "clone", "ClusterNotFound", "staging").await?;
            page.apply("staging").await?;
            check_restored(&ns.secure_etcd("staging").await?, "clone", &data).await?;

            // The clone shows that the log had seen the good write by now.
            let (noon, old) = (jiff::Timestamp::now(), etcd.members().await?.remove(0).name);
            etcd.put("/data/key", "bad").await?;
            page.apply_with("back-to-noon", json!({"to": {"time": noon}})).await?;
            check_restored(&etcd, "back-to-noon", &data).await?;
            read_and_delete_retired(&page, &etcd, &old).await?;

            let (revision, data) = (etcd.put("/data/key", "newest").await?, etcd.read("/data/").await?);
            let has_it = |status: &serde_json::Value| status["continuous"]["to"]["revision"].as_i64() >= Some(revision);
            ns.status(BACKUP, "hourly", "the log to have the write", has_it).await?;
            lose(&etcd, &[etcd.members().await?.remove(0).name]).await?;
            etcd.says("Available", "DataLost", "").await?;
            page.apply("newest").await?;
            check_restored(&etcd, "newest", &data).await?;

            ns.kubectl(&["delete", "etcdbackups,etcdrestores,etcdclusters", "--all", "--cascade=foreground"]).await?;
            ns.kubectl(&["delete", "pvc", "--all"]).await?;
            page.apply("example").await?;
            etcd.says("Available", "AwaitingRestore", "").await?;
            page.apply("from-bucket").await?;
            assert_eq!(eventually("the first answer", async || etcd.read("/data/").await).await?, data);
            check_restored(&etcd, "from-bucket", &data).await?;
            check_compacted(&etcd, revision).await
        });
    }

    async fn read_and_delete_retired(page: &Page, etcd: &Etcd, claim: &str) -> Result<()> {
        let ns = &etcd.namespace;
        etcd.until("a retired volume", |status| status["retiredVolumes"] == json!([claim])).await?;
        ns.apply(&page.object("retired")?.to_string().replace("example-7xk2m9", claim)).await?;
        let get = ["exec", "retired", "--", "etcdctl", "get", "/data/key", "--print-value-only"];
        assert_eq!(eventually("the old data", async || ns.kubectl(&get).await).await?, "bad\n");
        ns.kubectl(&["delete", "pod/retired", "--now"]).await?;
        ns.kubectl(&["delete", "pvc", "-l", "etcd_cluster=example,etcd.database.coreos.com/state=retired"]).await?;
        etcd.until("no retired volume", |status| status["retiredVolumes"].is_null()).await.map(drop)
    }

    #[test]
    fn a_wrong_backup_key_or_point_is_named_and_the_cluster_is_left_alone() {
        Journey::using(Operator::ALL).run(async |ns| {
            let (page, etcd) = tokio::try_join!(Page::open(ns), ns.cluster("example", durable(1)))?;
            new_key(ns, "other-key").await?;
            ns.secret("no-key", &[("key.txt", "not a key")]).await?;
            page.apply_with("nightly-drill", json!({"decryptionSecret": "other-key"})).await?;
            reports(ns, RESTORE, "nightly-drill", "BackupNotFound", "hourly").await?;
            etcd.put("/data/key", "value").await?;
            page.back_up().await?;
            let (pods, writer) = (etcd.incarnations().await?, etcd.writer().await?);

            for (spec, reason, cause) in [
                (json!({"decryptionSecret": "missing"}), "SecretNotFound", "spec.decryptionSecret"),
                (json!({"decryptionSecret": "no-key"}), "SecretInvalid", "no-key"),
                (json!({"decryptionSecret": "other-key"}), "DecryptionFailed", "spec.decryptionSecret"),
                (json!({"to": {"revision": 1}}), "PointUnreachable", "first point"),
                (json!({"to": {"time": "2999-01-01T00:00:00Z"}}), "PointUnreachable", ""),
                (json!({"etcdBackup": {"name": "other"}}), "BackupNotFound", "other"),
            ] {
                page.apply_with("newest", spec).await?;
                let status = reports(ns, RESTORE, "newest", reason, cause).await?;
                assert_eq!(status["reason"], condition(&status, "Ready")["message"]);
            }
            reports(ns, RESTORE, "nightly-drill", "DecryptionFailed", "").await?;
            assert_eq!(drill_metric(ns, "failed").await?, 1.0);
            page.apply_with("nightly-drill", json!({"drill": {"schedule": "* * * * *"}})).await?;
            let first =
                reports(ns, RESTORE, "nightly-drill", "DrillPassed", "keys").await?["drill"]["lastSuccess"].take();
            let is_later = |status: &serde_json::Value| {
                status["drill"]["lastSuccess"]["revision"].as_i64() > first["revision"].as_i64()
            };
            ns.status(RESTORE, "nightly-drill", "the next slot's result", is_later).await?;
            assert_eq!(drill_metric(ns, "failed").await?, 0.0);
            eventually("the drill's pod to go", async || holds!(restore_pods(ns).await?.is_empty(), "it is there"))
                .await?;

            assert!(etcd.status().await?["restore"].is_null());
            assert_eq!(etcd.incarnations().await?, pods);
            etcd.check(&writer.stop().await?).await
        });
    }

    #[test]
    fn without_volumes_a_restore_that_is_deleted_in_mid_switch_keeps_its_offer() {
        Journey::using(Operator::ALL).run(async |ns| {
            let (page, etcd) =
                tokio::try_join!(Page::open(ns), ns.cluster("example", json!({"size": 1, "ephemeral": true})))?;
            page.back_up().await?;
            let (revision, data) = (etcd.put("/data/key", "good").await?, etcd.read("/data/").await?);
            etcd.put("/data/key", "bad").await?;
            // An old pod that does not go holds the cluster in its switch.
            let old = format!("pod/{}", etcd.members().await?[0].name);
            let hold = async |finalizers| {
                let patch = json!({"metadata": {"finalizers": finalizers}}).to_string();
                ns.kubectl(&["patch", &old, "--type=merge", "--patch", &patch]).await
            };
            hold(json!(["quorate.test/hold"])).await?;
            page.apply_with("before-the-delete", json!({"to": {"revision": revision}})).await?;
            let seed =
                etcd.until("the switch", |status| status["restore"]["phase"] == "Switching").await?["restore"].take();

            ns.kubectl(&["delete", "etcdrestore/before-the-delete", "--wait=false"]).await?;
            ns.kubectl(&["delete", "pod", seed["member"].as_str().context("no member")?, "--now"]).await?;
            hold(json!(null)).await?;
            assert_eq!(eventually("an answer", async || etcd.read("/data/").await).await?, data);
            eventually("the restore to go", async || {
                holds!(ns.objects(RESTORE).list(&Default::default()).await?.items.is_empty(), "it is there")
            })
            .await
        });
    }
}
