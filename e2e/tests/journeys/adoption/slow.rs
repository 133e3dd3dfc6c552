use anyhow::Result;
use quorate_e2e::{Etcd, Journey, Operator, Store, condition, eventually, holds, merged};
use serde_json::json;

use super::{
    adopt, adopted_cluster,
    fixture::{self, MEMBERS, WITH_SHELL},
    old_cluster, volumes,
};
use crate::backup::{self, BACKUP, reports};

async fn check_old_data(etcd: &Etcd) -> Result<()> {
    etcd.settled().await?;
    assert_eq!(etcd.read("/data/").await?["/data/old"], "from before");
    etcd.check_agreement().await
}

async fn until_all_run(etcd: &Etcd, version: &str) -> Result<()> {
    etcd.until(version, |status| status["currentVersion"] == version && status["healthy"] == 3).await.map(drop)
}

#[test]
fn one_edit_moves_an_adopted_cluster_to_volumes() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let etcd = adopted_cluster(ns).await?;
        let writer = etcd.writer().await?;
        let status = etcd.change(json!({"ephemeral": false})).await?;
        assert_eq!(condition(&status, "Durable")["status"], "True");
        assert_eq!(etcd.claims().await?.into_keys().collect::<Vec<_>>(), etcd.membership().await?.names());
        etcd.finish(writer).await?;
        check_old_data(&etcd).await
    });
}

#[test]
fn adopted_members_go_on_to_3_5_and_to_another_user() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let etcd = old_cluster(ns, "3.4.23", false, volumes()).await?;
        adopt(&etcd, "Settled").await?;
        let writer = etcd.writer().await?;
        etcd.change(json!({"repository": null, "version": "3.5.30"})).await?;
        assert_eq!(etcd.membership().await?.names(), MEMBERS);
        let user = json!({"runAsUser": 1000, "runAsNonRoot": true, "fsGroup": 1000});
        etcd.change(json!({"pod": {"securityContext": user}})).await?;
        // The pod of the last member to be replaced may still be stopping.
        let staying = etcd.pods().await?.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let users: Vec<_> = staying.map(|pod| json!(pod)["spec"]["securityContext"].take()).collect();
        assert_eq!(users, vec![user; 3]);
        etcd.finish(writer).await?;
        check_old_data(&etcd).await
    });
}

#[test]
fn etcd_3_2_without_volumes_is_backed_up_and_stepped_to_3_4_in_its_pods() {
    Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
        let etcd = old_cluster(ns, "3.2.21", true, json!({})).await?;
        adopt(&etcd, "UpgradeNeeded").await?;
        let bucket = ns.bucket(Store::S3).await?;
        ns.put(BACKUP, "first", backup::spec(&etcd, &bucket, "first")).await?;
        assert_eq!(ns.succeeded(BACKUP, "first").await?["etcdVersion"], "3.2.21");

        let (writer, pods) = (etcd.writer().await?, etcd.incarnations().await?);
        etcd.edit(json!({"version": "3.4.23"})).await?;
        etcd.says("SpecAccepted", "VersionHeld", "Go to 3.3 first").await?;
        etcd.edit(json!({"version": "3.3.99"})).await?;
        etcd.says("Ready", "RolloutStuck", "cannot be pulled").await?;
        assert_eq!(etcd.incarnations().await?, pods);
        etcd.edit(json!({"version": "3.3.15"})).await?;
        until_all_run(&etcd, "3.3.15").await?;
        etcd.edit(json!({"version": "3.4.23", "repository": null})).await?;
        etcd.says("Ready", "RolloutStuck", "no /bin/sh").await?;
        etcd.change(json!({"repository": WITH_SHELL})).await?;

        let restarted_twice = pods.into_iter().map(|(name, (uid, _))| (name, (uid, 2))).collect();
        assert_eq!(etcd.incarnations().await?, restarted_twice);
        eventually("the image checks to go", async || holds!(ns.pods("").await?.len() == 3, "some are left")).await?;
        etcd.finish(writer).await?;
        check_old_data(&etcd).await
    });
}

#[test]
fn etcd_3_2_with_volumes_comes_back_after_every_pod_ended_and_is_stepped_to_3_4() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let etcd = old_cluster(ns, "3.2.21", false, volumes()).await?;
        let members = etcd.membership().await?;
        etcd.signal(MEMBERS[0], "KILL").await?;
        ns.kubectl(&["delete", "pods", MEMBERS[1], MEMBERS[2]]).await?;
        fixture::set_status(&etcd, json!({"phase": "Failed", "reason": "the operator restarted"})).await?;
        fixture::hand_over(&etcd).await?;
        let status = etcd.says("Ready", "UpgradeNeeded", "3.2.21").await?;
        assert!(status["phase"] == "Running" && status["reason"].is_null(), "{status:#}");

        let writer = etcd.writer().await?;
        etcd.edit(json!({"version": "3.3.15"})).await?;
        until_all_run(&etcd, "3.3.15").await?;
        etcd.change(json!({"version": "3.4.23", "repository": null})).await?;
        assert_eq!(etcd.membership().await?, members);
        etcd.finish(writer).await?;
        check_old_data(&etcd).await
    });
}

#[test]
fn a_cluster_left_running_without_quorum_is_rebuilt_from_its_last_volume() {
    Journey::using([Operator::Cluster, Operator::Restore]).run(async |ns| {
        let etcd =
            old_cluster(ns, "3.4.23", false, merged(volumes(), json!({"repository": "quay.io/coreos/etcd"}))).await?;
        etcd.check_agreement().await?;
        ns.kubectl(&["delete", "pods,pvc", MEMBERS[1], MEMBERS[2]]).await?;
        fixture::hand_over(&etcd).await?;
        let status = etcd.says("Available", "DataLost", &format!("fromMember: {}", MEMBERS[0])).await?;
        assert_eq!(status["phase"], "Failed");
        ns.put("EtcdRestore", "back", json!({"etcdCluster": {"name": "db"}, "fromMember": MEMBERS[0]})).await?;
        ns.succeeded("EtcdRestore", "back").await?;
        check_old_data(&etcd).await
    });
}

#[test]
fn the_last_member_of_a_3_2_cluster_without_volumes_is_saved_through_a_backup() {
    Journey::using(Operator::ALL).run(async |ns| {
        let etcd = old_cluster(ns, "3.2.21", false, json!({"repository": "quay.io/coreos/etcd"})).await?;
        let last = etcd.members().await?.remove(0);
        etcd.connect(&last).await?.get("/data/old", None).await?;
        ns.kubectl(&["delete", "pods", MEMBERS[1], MEMBERS[2]]).await?;
        fixture::hand_over(&etcd).await?;
        etcd.says("Available", "DataLost", "allowWithoutQuorum").await?;

        let bucket = ns.bucket(Store::S3).await?;
        let spec = merged(
            bucket.backup_spec("last", &[etcd.member_url(&last.name)]),
            json!({"backupPolicy": {"allowWithoutQuorum": true}}),
        );
        ns.put(BACKUP, "last", spec).await?;
        ns.succeeded(BACKUP, "last").await?;
        ns.put("EtcdRestore", "back", bucket.restore_spec("last", "db")).await?;
        reports(ns, "EtcdRestore", "back", "VersionTooOld", "spec.version").await?;
        etcd.edit(json!({"version": "3.4.23"})).await?;
        etcd.says("Ready", "Restoring", "discardV2Keys").await?;
        ns.edit("EtcdRestore", "back", json!({"discardV2Keys": true})).await?;
        ns.succeeded("EtcdRestore", "back").await?;
        check_old_data(&etcd).await
    });
}
