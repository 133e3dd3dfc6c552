//! Deleted pods, evictions and drains.

use anyhow::{Result, ensure};
use quorate_e2e::{Etcd, Testbed, condition, durable, eventually, holds, kubectl, throughout};
use serde_json::{Value, json};

use super::{A_WHILE, journey};

async fn volumes(etcd: &Etcd) -> Result<Vec<Value>> {
    Ok(etcd.claims().await?.values().map(|claim| claim["spec"]["volumeName"].clone()).collect())
}

#[test]
fn most_or_all_pods_come_back_as_they_were_with_the_operator_up_or_down() {
    journey(async |ns| {
        let (own, etcd) = (ns.own_operator().await?, ns.etcd("db"));
        etcd.apply_for(&own, durable(3)).await?;
        let id = etcd.settled().await?["clusterID"].clone();
        let writer = etcd.writer().await?;
        let (members, data) = (etcd.membership().await?, volumes(&etcd).await?);
        let names = members.names();

        for (count, replicas) in [(2, 1), (3, 1), (2, 0), (3, 0)] {
            own.scale(replicas).await?;
            let pods: Vec<_> = names[..count].iter().map(String::as_str).collect();
            // The kubelet stops the old processes only afterwards, so for a moment two share each volume.
            ns.kubectl(&[&["delete", "pods", "--force", "--wait=false"], &pods[..]].concat()).await?;
            own.scale(1).await?;
            eventually("three pods", async || {
                ensure!(etcd.members().await?.len() == 3, "there are fewer");
                Ok(())
            })
            .await?;
            assert_eq!(etcd.settled().await?["clusterID"], id);
            assert_eq!((&etcd.membership().await?, &volumes(&etcd).await?), (&members, &data));
            writer.progress().await?;
        }
        etcd.finish(writer).await
    });
}

/// Without volumes each eviction shrinks the membership, which is when a budget could refill.
#[test]
fn evicting_all_five_in_a_loop_never_costs_quorum() {
    journey(async |ns| {
        let etcd = ns.cluster("db", json!({"size": 5, "ephemeral": true})).await?;
        assert_eq!(condition(&etcd.settled().await?, "Durable")["reason"], "NoVolumes");
        let writer = etcd.writer().await?;
        let original = etcd.membership().await?;
        let mut left = original.names();
        let hold = etcd.hold_all_but(&[]).await?;
        let mut evict_all = async || {
            for name in left.clone() {
                if etcd.evict(&name).await? {
                    left.retain(|other| *other != name);
                }
            }
            let serving = etcd.serving().await?;
            assert!(serving.len() >= 3, "only {serving:?} serve");
            anyhow::Ok(left.len())
        };

        eventually("an eviction", async || holds!(evict_all().await? < 5, "none is allowed")).await?;
        let mut only_one = async || holds!(evict_all().await? == 4, "a second eviction was allowed");
        eventually("a learner", async || {
            only_one().await?;
            holds!(etcd.membership().await?.learners.len() == 1, "there is none")
        })
        .await?;
        throughout(A_WHILE, "the budget to stay spent", only_one).await?;

        hold.release().await?;
        for allowed in (0..4).rev() {
            eventually("the next eviction", async || holds!(evict_all().await? <= allowed, "refused")).await?;
        }
        for name in original.names() {
            etcd.replaced(&name).await?;
        }
        etcd.finish(writer).await
    });
}

#[test]
fn a_lone_member_may_be_evicted_only_if_it_has_a_volume() {
    journey(async |ns| {
        let (kept, bare) = tokio::try_join!(
            ns.cluster("kept", durable(1)),
            ns.cluster("bare", json!({"size": 1, "ephemeral": true}))
        )?;
        let writers = (kept.writer().await?, bare.writer().await?);
        let (member, pod) = (kept.membership().await?, kept.incarnations().await?);
        eventually("an eviction", async || holds!(kept.evict(&member.names()[0]).await?, "refused")).await?;
        let name = bare.membership().await?.names().remove(0);
        throughout(A_WHILE, "refusals", async || holds!(!bare.evict(&name).await?, "it was evicted")).await?;

        eventually("a new pod", async || holds!(kept.incarnations().await? != pod, "{pod:?}")).await?;
        kept.finish(writers.0).await?;
        assert_eq!(kept.membership().await?, member);
        bare.finish(writers.1).await
    });
}

#[test]
fn a_drain_of_each_node_changes_no_member() {
    // One cordoned node at a time is no fault to the others.
    journey(async |ns| {
        let etcd = ns.cluster("drained", durable(3)).await?;
        let writer = etcd.writer().await?;
        let (members, pods) = (etcd.membership().await?, etcd.incarnations().await?);
        let selector = format!("--pod-selector=etcd_cluster={}", etcd.name);
        for node in Testbed::NODES {
            let drained = kubectl(&["drain", node, &selector, "--timeout=3m"]).await;
            kubectl(&["uncordon", node]).await?;
            drained?;
            etcd.settled().await?;
            assert_eq!(etcd.membership().await?, members);
        }
        let now = etcd.incarnations().await?;
        assert!(pods.iter().all(|(name, (uid, _))| now[name].0 != *uid), "{pods:?} became {now:?}");
        let events = ns.kubectl(&["events", "--for=etcdcluster/drained"]).await?;
        assert!(events.contains("MemberUnhealthy") && !events.contains("Member Removed"), "{events}");
        etcd.finish(writer).await
    });
}
