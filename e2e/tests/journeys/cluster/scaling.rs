//! Growing and shrinking.

use quorate_e2e::{durable, eventually};
use serde_json::json;

use super::journey;

#[test]
fn growing_from_one_survives_a_stuck_pod_and_a_restart_at_each_step() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(1)).await?;
        let writer = etcd.writer().await?;
        let alone = etcd.membership().await?;
        let first = alone.names().remove(0);
        let hold = etcd.hold_all_but(&alone.names()).await?;

        etcd.edit(json!({"size": 3})).await?;
        etcd.says("Ready", "AddingMember", "cannot be scheduled").await?;
        writer.progress().await?;
        assert_eq!(etcd.membership().await?.voters, alone.voters);
        etcd.change(json!({"size": 1})).await?;
        assert_eq!(etcd.membership().await?, alone);
        eventually("the learner's pod and claim to go", async || {
            let left = (etcd.pods().await?.len(), etcd.claims().await?.len());
            anyhow::ensure!(left == (1, 1), "(pods, claims): {left:?}");
            Ok(())
        })
        .await?;

        etcd.edit(json!({"size": 3})).await?;
        let second = etcd.learner_beside(1, &[]).await?;
        etcd.delete_pod(&first).await?;
        writer.progress().await?;

        let next_hold = etcd.hold_all_but(&[first.clone(), second]).await?;
        hold.release().await?;
        etcd.learner_beside(2, &[]).await?;
        etcd.delete_pod(&first).await?;
        writer.progress().await?;

        next_hold.release().await?;
        etcd.delete_pod(&first).await?;
        etcd.settled().await?;
        assert_eq!(alone.lost_in(&etcd.membership().await?), [""; 0]);
        etcd.finish(writer).await
    });
}

#[test]
fn a_change_of_membership_whose_reply_is_lost_is_made_once() {
    journey(async |ns| {
        let (own, etcd) = (ns.own_operator().await?, ns.etcd("db"));
        etcd.apply_for(&own, durable(1)).await?;
        etcd.settled().await?;
        let writer = etcd.writer().await?;
        let mut filter = ns.testbed.filter(&own.holder().await?);
        let first = etcd.members().await?.remove(0);
        filter.drop_membership_replies(&first).await?;

        ns.kubectl(&["scale", "etcdcluster/db", "--replicas=2"]).await?;
        assert_eq!(etcd.settled().await?["size"], 2);
        for second in etcd.members().await?.iter().filter(|member| **member != first) {
            filter.drop_membership_replies(second).await?;
        }
        ns.kubectl(&["scale", "etcdcluster/db", "--replicas=1"]).await?;
        assert_eq!(etcd.settled().await?["size"], 1);

        assert_eq!(filter.dropped(), ["MemberAdd", "MemberPromote", "MemberRemove"]);
        etcd.finish(writer).await
    });
}

mod slow {
    use quorate_e2e::{holds, member_status, merged, throughout};
    use tokio::net::lookup_host;

    use super::*;
    use crate::cluster::A_WHILE;

    #[test]
    fn one_grows_to_nine_and_shrinks_back_with_the_sick_out_first_and_the_leader_last() {
        journey(async |ns| {
            // So that a busy machine causes no election.
            let spec = json!({"volumeRetention": "Delete", "etcd": {"extraArgs": ["--election-timeout=5000"]}});
            let etcd = ns.cluster("db", merged(durable(1), spec)).await?;
            let writer = etcd.writer().await?;
            for size in [5, 9] {
                ns.kubectl(&["scale", "etcdcluster/db", &format!("--replicas={size}")]).await?;
                etcd.says("Scaling", "Scaling up", &format!("desired cluster size: {size}")).await?;
                assert_eq!(etcd.settled().await?["healthy"], size);
            }
            let nodes: Vec<_> = etcd.members().await?.into_iter().map(|member| member.node).collect();
            assert!(quorate_e2e::Testbed::NODES.iter().all(|node| nodes.contains(&node.to_string())), "{nodes:?}");

            let (nine, (leader, followers)) = (etcd.membership().await?, etcd.roles().await?);
            let sick = followers[3].name.as_str();
            etcd.signal(sick, "SIGSTOP").await?;
            etcd.says("Ready", "MemberUnhealthy", sick).await?;
            etcd.change(json!({"size": 8})).await?;
            assert_eq!(nine.lost_in(&etcd.membership().await?), [sick]);

            etcd.change(json!({"size": 1})).await?;
            assert_eq!(etcd.membership().await?.names(), [leader.name.as_str()]);
            eventually("the other claims to go", async || {
                let claims: Vec<_> = etcd.claims().await?.into_keys().collect();
                holds!(claims == [leader.name.as_str()], "{claims:?}")
            })
            .await?;
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_pending_learner_joins_though_the_membership_moved_on() {
        journey(async |ns| {
            let etcd = ns.cluster("db", durable(3)).await?;
            let writer = etcd.writer().await?;
            let hold = etcd.hold_all_but(&[]).await?;
            etcd.edit(json!({"size": 4})).await?;
            let learner = etcd.learner_beside(3, &[]).await?;
            etcd.says("Ready", "AddingMember", "cannot be scheduled").await?;

            let gone = etcd.roles().await?.1.remove(0).name;
            let id = etcd.membership().await?.voters[&gone];
            eventually("a removal by hand", async || Ok(etcd.client().await?.member_remove(id).await?)).await?;
            etcd.until("the removal", |status| !status["members"].to_string().contains(&gone)).await?;

            hold.release().await?;
            etcd.settled().await?;
            assert!(etcd.membership().await?.voters.contains_key(&learner));
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_learner_and_a_pod_in_init_resolve_but_get_no_clients() {
        journey(async |ns| {
            let etcd = ns.cluster("db", durable(3)).await?;
            let writer = etcd.writer().await?;
            let is_found_but_not_served = async |name: &str| {
                let host = format!("{name}.db.{}.svc:2380", ns.name);
                eventually("its name", async || Ok(lookup_host(&host).await.map(drop)?)).await?;
                throughout(A_WHILE, "it to get no clients", async || {
                    let serving = etcd.serving().await?;
                    holds!(!serving.is_empty() && serving.iter().all(|member| member.name != name), "{serving:?}")
                })
                .await
            };

            // A paused operator promotes nobody.
            let hold = etcd.hold_all_but(&[]).await?;
            etcd.edit(json!({"size": 4})).await?;
            etcd.says("Ready", "AddingMember", "cannot be scheduled").await?;
            let learner = etcd.learner_beside(3, &[]).await?;
            etcd.edit(json!({"paused": true})).await?;
            etcd.says("Ready", "Paused", "").await?;
            hold.release().await?;
            etcd.until("a running learner", |status| member_status(status, &learner)["role"] == "Learner").await?;
            is_found_but_not_served(&learner).await?;
            etcd.change(json!({"paused": null})).await?;

            let since = jiff::Timestamp::now();
            etcd.edit(json!({"pod": {"busyboxImage": "local.test/missing:1"}})).await?;
            etcd.says("Ready", "RolloutStuck", "cannot be pulled").await?;
            is_found_but_not_served(&etcd.stopped_since(since).await?[0]).await?;
            etcd.edit(json!({"pod": {"busyboxImage": null}})).await?;
            etcd.finish(writer).await
        });
    }
}
