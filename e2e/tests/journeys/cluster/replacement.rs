//! A member is replaced when its data is gone, and not for what a restart cures.

use std::{fs::OpenOptions, io::Write, path::Path};

use anyhow::ensure;
use etcd_client::GetOptions;
use futures::future::{join_all, try_join_all};
use quorate_e2e::{durable, eventually, holds, merged};
use serde_json::json;

use super::journey;

/// Overwrites both of bbolt's meta pages, and more.
fn corrupt(data: &Path) -> std::io::Result<()> {
    OpenOptions::new().write(true).open(data.join("member/snap/db"))?.write_all(&[0x5a; 16384])
}

#[test]
fn a_member_whose_volume_is_lost_or_corrupt_is_replaced() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(3)).await?;
        let writer = etcd.writer().await?;
        let before = etcd.membership().await?;
        let names = before.names();

        ns.kubectl(&["delete", "--wait=false", &format!("pvc/{}", names[0]), &format!("pod/{}", names[0])]).await?;
        etcd.replaced(&names[0]).await?;
        assert_eq!(before.lost_in(&etcd.membership().await?), names[..1]);

        etcd.damage(&names[1], corrupt).await?;
        let status = etcd.replaced(&names[1]).await?;
        assert_eq!(before.lost_in(&etcd.membership().await?), names[..2]);
        assert_eq!(status["retiredVolumes"], json!([names[1]]));

        let events = ns.kubectl(&["events", "--for=etcdcluster/db"]).await?;
        for event in ["Replacing Dead Member", "its data is gone", "its data is corrupt", "New Member Added"] {
            assert!(events.contains(event), "no {event:?} in {events}");
        }
        etcd.finish(writer).await
    });
}

#[test]
fn running_out_of_memory_or_all_crashing_replaces_nobody() {
    journey(async |ns| {
        let limited = json!({"pod": {"resources": {"limits": {"memory": "128Mi"}}}});
        let etcd = ns.cluster("db", merged(durable(3), limited)).await?;
        let writer = etcd.writer().await?;
        let before = etcd.membership().await?;

        for number in 0..8 {
            etcd.put(&format!("/large/{number}"), &"x".repeat(1 << 20)).await?;
        }
        let victim = etcd.roles().await?.1.remove(0);
        eventually("the kernel to kill a member", async || {
            let pod = json!(etcd.pod(&victim.name).await?);
            if pod["status"]["containerStatuses"].to_string().contains("OOMKilled") {
                return Ok(());
            }
            let client = etcd.connect(&victim).await?;
            let read = async |_| client.clone().get("/large/", Some(GetOptions::new().with_prefix())).await;
            join_all((0..40).map(read)).await;
            anyhow::bail!("{:#}", pod["status"])
        })
        .await?;
        etcd.settled().await?;

        let running = etcd.incarnations().await?;
        try_join_all(running.keys().map(|name| etcd.signal(name, "SIGKILL"))).await?;
        eventually("all three to start again", async || {
            let now = etcd.incarnations().await?;
            ensure!(running.iter().all(|(name, was)| now.get(name) > Some(was)), "{running:?} became {now:?}");
            Ok(())
        })
        .await?;
        etcd.settled().await?;
        assert_eq!(etcd.membership().await?, before);
        assert_eq!(etcd.stopped_since(ns.created).await?, [""; 0]);
        etcd.finish(writer).await
    });
}

mod slow {
    use jiff::{SignedDuration, Timestamp};
    use quorate_e2e::{Journey, Operator, Testbed, member_status, throughout};

    use super::*;
    use crate::cluster::A_WHILE;

    #[test]
    fn a_member_on_a_dead_nodes_disk_is_replaced_after_the_grace_and_never_serves_again() {
        Journey::alone().run(async |ns| {
            let local = json!({"persistentVolumeClaimSpec": {"storageClassName": "local"}});
            let etcd = ns.cluster("db", merged(durable(3), json!({"replaceAfter": "30s", "pod": local}))).await?;
            let writer = etcd.writer().await?;
            let (before, members) = (etcd.membership().await?, etcd.members().await?);
            let operator = ns.operator(Operator::Cluster).holder().await?.node;
            let is_alone_on = |node: &&str| members.iter().filter(|member| member.node == *node).count() == 1;
            let node = Testbed::NODES.into_iter().filter(is_alone_on).find(|node| *node != operator).unwrap();
            let victim = members.iter().find(|member| member.node == node).unwrap().name.as_str();

            let died = Timestamp::now();
            ns.testbed.stop_node(node).await?;
            etcd.says("Ready", "MemberUnhealthy", "If it does not recover it is replaced").await?;
            etcd.until("the verdict", |status| member_status(status, victim)["state"] != "Active").await?;
            // Status keeps its times to the second.
            assert!(Timestamp::now().duration_since(died) >= SignedDuration::from_secs(29));
            let status = etcd.replaced(victim).await?;
            assert_eq!(status["retiredVolumes"], json!([victim]));
            assert_eq!(before.lost_in(&etcd.membership().await?), [victim]);

            ns.testbed.reset().await?;
            throughout(A_WHILE * 2, "the old member to get no clients", async || {
                holds!(etcd.serving().await?.iter().all(|member| member.name != victim), "it serves")
            })
            .await?;
            eventually("its pod to go", async || holds!(etcd.pods().await?.len() == 3, "it is there")).await?;
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_member_whose_volume_is_tied_to_a_node_that_is_gone_is_replaced_and_one_that_only_lacks_room_is_not() {
        journey(async |ns| {
            let etcd = ns.cluster("db", merged(durable(3), json!({"replaceAfter": "10s"}))).await?;
            let (writer, names) = (etcd.writer().await?, etcd.membership().await?.names());
            let (victim, others) = (&names[0], &names[1..]);
            let hold = etcd.hold_all_but(others).await?;
            etcd.delete_pod(victim).await?;
            etcd.says("Ready", "MemberUnhealthy", "It is not replaced for this").await?;

            let volume = etcd.claims().await?[victim]["spec"]["volumeName"].as_str().unwrap().to_owned();
            let gone =
                json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["gone"]}]});
            let tied = json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [gone]}}}});
            ns.kubectl(&["patch", "persistentvolume", &volume, "--patch", &tied.to_string()]).await?;
            etcd.learner_beside(2, &[]).await?;
            hold.release().await?;
            assert_eq!(etcd.replaced(victim).await?["retiredVolumes"], json!([victim]));
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_hung_member_is_restarted_and_not_replaced() {
        journey(async |ns| {
            let etcd = ns.cluster("db", durable(3)).await?;
            let writer = etcd.writer().await?;
            let before = etcd.membership().await?;
            let hung = etcd.roles().await?.1.remove(0).name;
            etcd.signal(&hung, "SIGSTOP").await?;
            etcd.edit(json!({"replaceAfter": "10s"})).await?;
            etcd.says("Ready", "MemberUnhealthy", &format!("{hung}: its pod is terminating")).await?;
            // The new pod may take its time.
            etcd.change(json!({"replaceAfter": null})).await?;
            assert_eq!(etcd.stopped_since(ns.created).await?, [hung]);
            assert_eq!(etcd.membership().await?, before);
            etcd.finish(writer).await
        });
    }
}
