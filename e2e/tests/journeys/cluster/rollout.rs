//! Changes reach the members one at a time, by health.

use std::{
    fs::{Permissions, set_permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::ensure;
use jiff::Timestamp;
use quorate_e2e::{ETCD, ETCD_3_4, ETCD_OLDER_PATCH, Operator, durable, eventually, holds, merged, throughout};
use serde_json::json;

use super::{A_WHILE, GATE, journey};

fn set_mode(data: &Path, mode: u32) -> std::io::Result<()> {
    set_permissions(data.join("member/snap/db"), Permissions::from_mode(mode))
}

#[test]
fn a_rollout_takes_the_sick_member_first_and_the_leader_last() {
    journey(async |ns| {
        // So that a busy machine causes no election, and only the operator moves the leadership.
        let steady = json!({"etcd": {"extraArgs": ["--election-timeout=5000"]}});
        let etcd = ns.cluster("db", merged(durable(3), steady)).await?;
        let writer = etcd.writer().await?;
        let members = etcd.membership().await?;
        let (leader, followers) = etcd.roles().await?;
        let (sick, well) = (followers[1].name.as_str(), followers[0].name.as_str());
        etcd.damage(sick, |data| set_mode(data, 0)).await?;
        etcd.says("Ready", "MemberUnhealthy", &format!("{sick}: etcd exited")).await?;

        let since = Timestamp::now();
        etcd.edit(json!({"pod": {"resources": {"requests": {"memory": "256Mi"}}}})).await?;
        etcd.says("Ready", "RolloutStuck", sick).await?;
        throughout(A_WHILE, "the others to wait", async || {
            let stopped = etcd.stopped_since(since).await?;
            holds!(stopped == [sick], "{stopped:?} were stopped")
        })
        .await?;

        set_mode(&ns.claim_directory(sick).await?.join("data"), 0o600)?;
        etcd.settled().await?;
        assert_eq!(etcd.stopped_since(since).await?, [sick, well, &leader.name]);
        let operator = ns.operator(Operator::Cluster);
        let log = operator.pods().logs(&operator.holder().await?.name, &Default::default()).await?;
        let ours = log.lines().filter(|line| line.contains(&ns.name));
        let mut after_handing_over = ours.skip_while(|line| !line.contains("did move raft leadership"));
        assert!(after_handing_over.any(|line| line.contains(&format!("did evict pod {}", leader.name))));
        assert_eq!(etcd.membership().await?, members);
        etcd.finish(writer).await
    });
}

#[test]
fn a_rollout_that_cannot_work_stops_at_one_member_and_undoing_it_heals() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(3)).await?;
        let writer = etcd.writer().await?;
        let members = etcd.membership().await?;
        let since = Timestamp::now();
        etcd.edit(json!({"replaceAfter": "2s", "etcd": {"extraArgs": ["--no-such-flag"]}})).await?;
        etcd.says("Ready", "RolloutStuck", "etcd exited").await?;
        throughout(A_WHILE, "the others to be left alone", async || {
            let stopped = etcd.stopped_since(since).await?;
            ensure!(stopped.len() == 1, "{stopped:?} were stopped");
            holds!(etcd.membership().await? == members, "a member was replaced")
        })
        .await?;

        etcd.change(json!({"replaceAfter": null, "etcd": null})).await?;
        let stopped = etcd.stopped_since(since).await?;
        assert!(stopped.iter().all(|name| *name == stopped[0]), "{stopped:?}");
        assert_eq!(etcd.membership().await?, members);
        etcd.finish(writer).await
    });
}

mod slow {
    use super::*;

    #[test]
    fn members_without_volumes_roll_by_giving_way_and_a_bad_edit_costs_none() {
        journey(async |ns| {
            let etcd = ns.cluster("db", json!({"size": 3, "ephemeral": true})).await?;
            let writer = etcd.writer().await?;
            let before = etcd.membership().await?;
            etcd.edit(json!({"repository": "local.test/missing"})).await?;
            etcd.says("Ready", "RolloutStuck", "cannot be pulled").await?;
            etcd.change(json!({"repository": null})).await?;
            assert_eq!(etcd.membership().await?, before);

            etcd.edit(json!({"pod": {"labels": {"tier": "gold"}}})).await?;
            for gone in 1..=3 {
                eventually("the next old voter to go", async || {
                    let now = etcd.membership().await?;
                    assert!(now.voters.len() >= 3, "a member left before its replacement came: {now:?}");
                    holds!(before.lost_in(&now).len() >= gone, "{now:?}")
                })
                .await?;
            }
            etcd.settled().await?;
            assert_eq!(ns.pods("tier=gold").await?.len(), 3);
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_silent_voter_that_quorum_rests_on_gets_new_settings_only_when_a_person_deletes_its_pod() {
        journey(async |ns| {
            let etcd = ns.cluster("db", durable(3)).await?;
            let (writer, members) = (etcd.writer().await?, etcd.membership().await?);
            let (_, followers) = etcd.roles().await?;
            let (silent, frozen) = (&followers[0], &followers[1]);
            let lacks = async |name: &str, condition: &str| {
                ns.kubectl(&["wait", "pod", name, &format!("--for=condition={condition}=false"), "--timeout=90s"]).await
            };
            let cut = ns.testbed.cut_from_clients(silent).await?;
            lacks(&silent.name, GATE).await?;
            lacks(&silent.name, "Ready").await?;
            etcd.signal(&frozen.name, "SIGSTOP").await?;
            lacks(&frozen.name, "Ready").await?;

            let since = Timestamp::now();
            etcd.edit(json!({"pod": {"labels": {"tier": "gold"}}})).await?;
            etcd.says("Ready", "MemberUnhealthy", "quorum may rest on").await?;
            throughout(A_WHILE, "the rollout to wait", async || {
                let stopped = etcd.stopped_since(since).await?;
                holds!(stopped.is_empty(), "{stopped:?} were stopped")
            })
            .await?;
            writer.progress().await?;

            etcd.delete_pod(&silent.name).await?;
            drop(cut);
            etcd.settled().await?;
            assert_eq!(ns.pods("tier=gold").await?.len(), 3);
            assert!(!etcd.stopped_since(since).await?.contains(&silent.name), "it came back with its old settings");
            assert_eq!(etcd.membership().await?, members);
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_paused_cluster_is_left_alone_and_its_status_stays_true() {
        journey(async |ns| {
            let etcd = ns.cluster("db", durable(3)).await?;
            let writer = etcd.writer().await?;
            let names = etcd.membership().await?.names();
            etcd.edit(json!({"paused": true, "size": 4, "pod": {"labels": {"tier": "gold"}}})).await?;
            assert_eq!(etcd.says("Ready", "Paused", "").await?["controlPaused"], true);

            let since = Timestamp::now();
            etcd.delete_pod(&names[0]).await?;
            etcd.delete_pod(&names[1]).await?;
            etcd.says("Available", "QuorumLost", "it has no pod").await?;
            throughout(A_WHILE, "no repair", async || {
                let mut writes = ns.writes_since(since).await?;
                writes.retain(|write| !["etcdclusters/status", "events"].contains(&write.resource.as_str()));
                holds!(writes.is_empty(), "{writes:#?}")
            })
            .await?;

            etcd.change(json!({"paused": false})).await?;
            assert_eq!(ns.pods("tier=gold").await?.len(), 4);
            etcd.finish(writer).await
        });
    }

    #[test]
    fn upgrades_follow_etcds_paths_and_any_other_is_held() {
        journey(async |ns| {
            let etcd = ns.cluster("db", merged(durable(3), json!({"version": ETCD_3_4}))).await?;
            let writer = etcd.writer().await?;
            let members = etcd.membership().await?;
            let is_held = async |version: &str, advice: &str| {
                let pods = etcd.incarnations().await?;
                // Without an image of the user's own, the operator would walk through the versions between.
                etcd.edit(json!({"version": version, "image": format!("quay.io/coreos/etcd:v{version}")})).await?;
                etcd.says("SpecAccepted", "VersionHeld", advice).await?;
                holds!(etcd.incarnations().await? == pods, "a member restarted for {version}")
            };

            is_held("3.6.0", "Go to 3.5 first").await?;
            for version in [ETCD_OLDER_PATCH, ETCD] {
                assert_eq!(etcd.change(json!({"version": version, "image": null})).await?["currentVersion"], version);
                for member in etcd.members().await? {
                    assert_eq!(etcd.connect(&member).await?.status().await?.version(), version);
                }
            }
            is_held("3.6.0", "3.5.32 or later").await?;
            is_held("3.7.0", "3.5.32 or later").await?;
            is_held(ETCD_3_4, "no Downgrade call").await?;

            assert_eq!(etcd.change(json!({"version": null, "image": null})).await?["currentVersion"], ETCD);
            assert_eq!(etcd.stopped_since(ns.created).await?.len(), 6);
            assert_eq!(etcd.membership().await?, members);
            etcd.finish(writer).await
        });
    }
}
