//! Mistakes that must cost neither data nor clients.

use anyhow::Result;
use quorate_e2e::{
    ETCD, ETCD_3_4, Etcd, Install, Journey, Namespace, Operator, Store, chosen_etcd, condition, durable, eventually,
    holds, kubectl, member_status, merged, throughout,
};
use serde_json::{Value, json};

use super::{A_WHILE, GATE, journey};

fn with_auth(size: usize) -> Value {
    merged(durable(size), json!({"auth": {"rootSecret": "root"}}))
}

/// Sets root's password in its Secret, and returns a handle that logs in with it.
async fn ask_for_password(etcd: &Etcd, password: &str) -> Result<Etcd> {
    etcd.namespace.secret("root", &[("password", password)]).await?;
    Ok(Etcd { password: Some(password.into()), ..etcd.clone() })
}

#[test]
fn the_ca_and_the_password_last_as_long_as_the_volumes() {
    journey(async |ns| {
        let etcd = ask_for_password(&ns.auto_tls_etcd("db"), "first").await?;
        let spec = merged(with_auth(1), json!({"TLS": {"auto": {}}}));
        etcd.apply(json!({}), spec.clone()).await?;
        etcd.settled().await?;
        let client = Etcd { tls: etcd.identity().await?, auto_tls: false, ..etcd };
        let written = client.writer().await?.stop().await?;

        ns.kubectl(&["delete", "etcdcluster/db", "--cascade=foreground"]).await?;
        let client = ask_for_password(&client, "changed meanwhile").await?;
        client.apply(json!({}), spec).await?;
        client.settled().await?;
        client.check(&written).await?;

        ns.kubectl(&["delete", "etcdcluster,pvc", "--all"]).await?;
        eventually("the Secrets to go with the volumes", async || {
            let left = ns.kubectl(&["get", "secrets", "--selector=etcd_cluster=db", "--output=name"]).await?;
            holds!(left.is_empty(), "{left}")
        })
        .await
    });
}

/// Left to itself, etcd keeps these streams, and waits for TCP to retransmit long after a partition has healed. One that
/// is given up during the partition would make that wait no shorter.
#[test]
fn a_leaderless_member_gives_up_its_streams_to_the_peers_that_it_can_dial() {
    journey(async |ns| {
        let etcd = ns.auto_tls_etcd("db");
        // etcd 3.4 times its streams out, and the operator leaves them alone.
        let version = if chosen_etcd() == ETCD_3_4 { ETCD } else { chosen_etcd() };
        etcd.apply(json!({}), merged(durable(3), json!({"version": version, "TLS": {"auto": {}}}))).await?;
        let status = etcd.settled().await?;
        let (members, written) = (etcd.members().await?, etcd.writer().await?.stop().await?);
        let lost = async |peer: usize| {
            let id = member_status(&status, &members[peer].name)["id"].as_str().unwrap();
            let log = ns.kubectl(&["logs", &members[1].name, "--container=etcd"]).await?;
            let is_lost =
                |stream| log.lines().any(|line| ["lost", "writer", stream, id].iter().all(|word| line.contains(word)));
            anyhow::Ok(["stream Message", "stream MsgApp"].map(is_lost))
        };
        let cut = ns.testbed.cut_from_peers(&members[0]).await?;
        etcd.signal(&members[2].name, "SIGSTOP").await?;
        eventually("both streams to be given up", async || holds!(lost(2).await? == [true; 2], "one is kept")).await?;
        assert_eq!(lost(0).await?, [false; 2]);
        etcd.signal(&members[2].name, "SIGCONT").await?;
        drop(cut);
        etcd.settled().await?;
        etcd.check(&written).await
    });
}

/// The frozen member makes each reconcile take seconds, in which the pod changes as it does while a member comes up.
#[test]
fn a_member_is_admitted_although_its_pod_keeps_changing() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(3)).await?;
        let written = etcd.writer().await?.stop().await?;
        let (leader, followers) = etcd.roles().await?;
        let report = async |kind: &str, message: String| {
            let patch = json!({"status": {"conditions": [{"type": kind, "status": "False", "message": message}]}});
            ns.kubectl(&["patch", "pod", &leader.name, "--subresource=status", "--patch", &patch.to_string()]).await
        };
        etcd.signal(&followers[0].name, "SIGSTOP").await?;
        etcd.says("Ready", "MemberUnhealthy", &followers[0].name).await?;
        report(GATE, String::new()).await?;
        eventually("the gate to open", async || {
            report("Noise", jiff::Timestamp::now().to_string()).await?;
            let pod: Value = serde_json::from_str(&ns.kubectl(&["get", "pod", &leader.name, "--output=json"]).await?)?;
            holds!(condition(&pod["status"], GATE)["status"] == "True", "it is closed")
        })
        .await?;
        etcd.signal(&followers[0].name, "SIGCONT").await?;
        etcd.settled().await?;
        etcd.check(&written).await
    });
}

#[test]
fn deleted_services_do_not_wait_for_a_member_that_hangs_unless_the_cluster_is_paused() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(3)).await?;
        let written = etcd.writer().await?.stop().await?;
        let frozen = etcd.roles().await?.1.remove(0).name;
        etcd.edit(json!({"paused": true})).await?;
        etcd.says("Ready", "Paused", "").await?;
        etcd.signal(&frozen, "SIGSTOP").await?;
        ns.kubectl(&["delete", "services", "db", "db-client"]).await?;
        let services = async || ns.kubectl(&["get", "services", "--output=name"]).await;
        throughout(A_WHILE, "no Service", async || holds!(services().await?.is_empty(), "there is one")).await?;

        etcd.edit(json!({"paused": false})).await?;
        eventually("both to be written early", async || {
            let holder = ns.operator(Operator::Cluster).holder().await?;
            let log = kubectl(&["logs", "--namespace", Install::NAMESPACE, &holder.name]).await?;
            let early = log.lines().filter(|line| line.contains(&ns.name) && line.contains("before the members"));
            let early: Vec<_> = early.collect();
            if ["db ", "db-client "]
                .iter()
                .all(|name| early.iter().any(|line| line.contains(&format!("Service {name}"))))
            {
                return Ok(());
            }
            // On a slow API server the reconcile can be first.
            ns.kubectl(&["delete", "services", "db", "db-client"]).await?;
            anyhow::bail!("they were not")
        })
        .await?;
        etcd.signal(&frozen, "SIGCONT").await?;
        etcd.settled().await?;
        assert_eq!(ns.kubectl(&["get", "events", "--field-selector=reason=WriteRefused", "--output=name"]).await?, "");
        etcd.check(&written).await
    });
}

#[test]
fn a_policy_is_kept_as_allow_from_says_and_a_huge_spec_stops_no_repair() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(1)).await?;
        // The API server stores these without their empty parts.
        let peers =
            json!([{"namespaceSelector": {"matchLabels": {}}}, {"ipBlock": {"cidr": "0.0.0.0/0", "except": []}}]);
        let status = etcd.change(json!({"allowFrom": peers})).await?;
        assert_eq!(condition(&status, "Protected")["status"], "True");
        let policy: Value =
            serde_json::from_str(&ns.kubectl(&["get", "networkpolicy/db-quorate", "--output=json"]).await?)?;
        assert_eq!(policy["spec"]["ingress"][0]["from"][3], json!({"ipBlock": {"cidr": "0.0.0.0/0"}}));

        etcd.edit(json!({"pod": {"annotations": {"note": "x".repeat(200_000)}}})).await?;
        etcd.says("SpecAccepted", "InvalidSpec", "spec.pod.annotations is too large").await?;
        etcd.delete_pod(&etcd.members().await?[0].name).await?;
        etcd.ready().await
    });
}

mod slow {
    use std::process::Command;

    use super::*;
    use crate::{
        backup::{reports, spec_for_cluster},
        restore::{RESTORE, back_up, check_restored},
    };

    #[test]
    fn a_password_that_is_too_long_or_changes_during_a_restore_locks_nobody_out() {
        Journey::using(Operator::ALL).run(async |ns| {
            let first = ask_for_password(&ns.etcd("db"), "first").await?;
            first.apply(json!({}), with_auth(1)).await?;
            first.settled().await?;
            ask_for_password(&first, &"x".repeat(128)).await?;
            first.says("SpecAccepted", "SecretProblem", "more than 72 bytes").await?;
            let second = ask_for_password(&first, "second").await?;
            eventually("the corrected password", async || second.put("/data/key", "kept").await).await?;

            let bucket = ns.bucket(Store::S3).await?;
            ns.put("EtcdBackup", "copy", spec_for_cluster("db", &bucket, "copy")).await?;
            ns.succeeded("EtcdBackup", "copy").await?;
            let data = second.read("/data/").await?;
            // A paused cluster takes no offer, which holds the restore at that step.
            second.edit(json!({"paused": true})).await?;
            ns.put(RESTORE, "copy", bucket.restore_spec("copy", "db")).await?;
            reports(ns, RESTORE, "copy", "ClusterPaused", "paused").await?;
            let third = ask_for_password(&first, "third").await?;
            third.edit(json!({"paused": false})).await?;
            check_restored(&third, "copy", &data).await?;
            assert!(second.put("key", "value").await.is_err());
            Ok(())
        });
    }

    #[test]
    fn a_restore_waits_for_a_quota_that_cannot_hold_the_whole_cluster() {
        Journey::using(Operator::ALL).run(async |ns| {
            let (etcd, bucket) = tokio::try_join!(ns.cluster("db", durable(2)), ns.bucket(Store::S3))?;
            let data = back_up(&etcd, &bucket, "nightly").await?;
            ns.kubectl(&["create", "quota", "claims", "--hard=persistentvolumeclaims=3"]).await?;
            ns.kubectl(&["wait", "quota/claims", "--for=jsonpath={.status.used.persistentvolumeclaims}=2"]).await?;
            ns.put(RESTORE, "back", bucket.restore_spec("nightly", "db")).await?;
            etcd.says("Ready", "Restoring", "The ResourceQuota claims has no room for 2 more").await?;
            etcd.ready().await?;
            ns.kubectl(&["patch", "quota/claims", r#"--patch={"spec": {"hard": {"persistentvolumeclaims": 4}}}"#])
                .await?;
            check_restored(&etcd, "back", &data).await
        });
    }

    /// As a restore of Kubernetes objects does: the same names, labels and files.
    async fn copy_claims(etcd: &Etcd, to: &Namespace) -> Result<()> {
        for (name, claim) in etcd.claims().await? {
            let mut annotations = claim["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
            annotations.retain(|key, _| key.starts_with("etcd"));
            let metadata = json!({"name": name, "labels": claim["metadata"]["labels"], "annotations": annotations});
            let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": claim["spec"]["resources"]});
            let copy = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec});
            to.apply(&copy.to_string()).await?;
            let target = eventually("the copy to be bound", async || to.claim_directory(&name).await).await?;
            let source = etcd.namespace.claim_directory(&name).await?.join("data");
            assert!(Command::new("cp").arg("--archive").args([source, target]).status()?.success());
        }
        Ok(())
    }

    #[test]
    fn claims_that_are_copied_to_another_namespace_leave_the_original_alone() {
        Journey::using(Operator::ALL).run(async |ns| {
            let original = ns.cluster("db", durable(3)).await?;
            original.put("/data/key", "copied").await?;
            original.check_agreement().await?;
            let data = original.read("/data/").await?;
            let other = Namespace { name: format!("{}-copy", ns.name), ..ns.clone() };
            kubectl(&["create", "namespace", &other.name]).await?;
            kubectl(&["label", "namespace", &other.name, "quorate.test/journey=true"]).await?;
            copy_claims(&original, &other).await?;
            let (writer, pods) = (original.writer().await?, original.incarnations().await?);

            let copy = other.etcd("db");
            copy.apply(json!({}), durable(1)).await?;
            let status = copy.says("Ready", "CopiedVolumes", &format!("{}/db", ns.name)).await?;
            throughout(A_WHILE, "no pod", async || holds!(copy.pods().await?.is_empty(), "there is one")).await?;
            let advice = condition(&status, "Ready")["message"].as_str().unwrap();
            let member = advice.split_once("`fromMember: ").unwrap().1.split_once('`').unwrap().0;
            other.put(RESTORE, "own", json!({"etcdCluster": {"name": "db"}, "fromMember": member})).await?;
            check_restored(&copy, "own", &data).await?;

            assert_ne!(copy.status().await?["clusterID"], original.status().await?["clusterID"]);
            assert_eq!(original.incarnations().await?, pods);
            kubectl(&["delete", "namespace", &other.name, "--wait=false"]).await?;
            original.finish(writer).await
        });
    }
}
