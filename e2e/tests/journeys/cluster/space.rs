//! A full database, defragmentation, and data that has diverged.

use std::{fs::OpenOptions, os::unix::fs::FileExt};

use anyhow::{Context, Result};
use quorate_e2e::{Etcd, chosen_minor, condition, durable, eventually, holds, member_status, merged, throughout};
use serde_json::json;

use super::{A_WHILE, journey};

#[test]
fn nospace_clears_by_itself_unless_live_data_fills_the_quota() {
    journey(async |ns| {
        let etcd = ns.cluster("db", merged(durable(3), json!({"etcd": {"quota": "16Mi"}}))).await?;
        let (writer, pods) = (etcd.writer().await?, etcd.incarnations().await?);
        etcd.fill(|_| "/overwritten".into()).await?;
        writer.progress().await?;
        etcd.settled().await?;

        // A defragmentation may free enough space for more writes.
        let mut round = 0;
        let status = loop {
            etcd.fill(|number| format!("/kept/{round}/{number}")).await?;
            round += 1;
            let outcome = eventually("an end to the alarm, or to trying", async || {
                let status = etcd.status().await?;
                if condition(&status, "Ready")["reason"] == "QuotaFull" {
                    return Ok(Some(status));
                }
                etcd.put("/writable", "").await.map(|_| None)
            });
            if let Some(status) = outcome.await? {
                break status;
            }
        };
        let tried = |status: &serde_json::Value| {
            pods.keys().map(|name| member_status(status, name)["defragmented"].clone()).collect::<Vec<_>>()
        };
        throughout(A_WHILE, "no further defragmentation", async || {
            holds!(tried(&etcd.status().await?) == tried(&status), "it goes on")
        })
        .await?;
        etcd.says("Available", "Alarm", "NOSPACE").await?;
        assert_eq!(etcd.read("/kept/0/0").await?.len(), 1);
        assert_eq!(etcd.incarnations().await?, pods);

        etcd.change(json!({"etcd": {"quota": "64Mi"}})).await?;
        etcd.finish(writer).await
    });
}

/// Changes a value in a member's database file, as a bad disk would. etcd has the file mapped, and sees it.
async fn alter(etcd: &Etcd, member: &str, marker: &str, to: u8) -> Result<()> {
    let path = etcd.namespace.claim_directory(member).await?.join("data/member/snap/db");
    let offsets = async || {
        let content = std::fs::read(&path)?;
        let offsets = content.windows(marker.len()).enumerate().filter(|(_, window)| *window == marker.as_bytes());
        Some(offsets.map(|(offset, _)| offset as u64).collect::<Vec<_>>())
            .filter(|offsets| !offsets.is_empty())
            .context("not on disk")
    };
    eventually("the value to be on disk", &offsets).await?;
    etcd.signal(member, "SIGSTOP").await?;
    let file = OpenOptions::new().write(true).open(&path)?;
    for offset in offsets().await? {
        file.write_all_at(&[to], offset)?;
    }
    etcd.signal(member, "SIGCONT").await
}

#[test]
fn a_member_that_the_majority_shows_to_be_corrupt_is_replaced_and_without_one_nothing_is_touched() {
    journey(async |ns| {
        let prefix = if chosen_minor() < 6 { "experimental-" } else { "" };
        let often = json!({"etcd": {"extraArgs": [format!("--{prefix}corrupt-check-time=3s")]}});
        let etcd = ns.cluster("db", merged(durable(3), often)).await?;
        // Large enough for pages of its own, which no later write copies.
        let (marker, value) = ("the-original-value", format!("the-original-value{}", " ".repeat(64 << 10)));
        etcd.put("/marked", &value).await?;
        let (writer, (_, followers)) = (etcd.writer().await?, etcd.roles().await?);
        let culprit = &followers[0].name;
        alter(&etcd, culprit, marker, b'X').await?;
        let status = etcd.replaced(culprit).await?;
        assert_eq!(status["retiredVolumes"], json!([culprit]));
        assert_eq!(etcd.read("/marked").await?["/marked"], value);
        etcd.finish(writer).await?;

        // Three members, and three answers. The operator is held back until both changes are made.
        let (pods, (_, followers)) = (etcd.incarnations().await?, etcd.roles().await?);
        etcd.edit(json!({"paused": true})).await?;
        etcd.says("Ready", "Paused", "").await?;
        alter(&etcd, &followers[0].name, marker, b'Y').await?;
        alter(&etcd, &followers[1].name, marker, b'Z').await?;
        etcd.edit(json!({"paused": null})).await?;
        etcd.says("Ready", "CorruptionUnclear", "").await?;
        throughout(A_WHILE, "the same pods", async || holds!(etcd.incarnations().await? == pods, "they changed")).await
    });
}

mod slow {
    use super::*;

    #[test]
    fn a_schedule_defragments_the_leader_last_and_only_where_there_is_room() {
        journey(async |ns| {
            let quota = json!({"etcd": {"quota": "64Mi"}});
            let volumes = |size: &str| json!({"pod": {"persistentVolumeClaimSpec": {"resources": {"requests": {"storage": size}}}}});
            let etcd = ns.cluster("db", merged(merged(durable(3), volumes("100Mi")), quota)).await?;
            let (writer, pods, (leader, _)) = (etcd.writer().await?, etcd.incarnations().await?, etcd.roles().await?);
            let mut revision = 0;
            for _ in 0..16 {
                revision = etcd.put("/overwritten", &"x".repeat(256 << 10)).await?;
            }
            etcd.client().await?.compact(revision, None).await?;
            eventually("etcd to count the freed pages", async || {
                for member in etcd.members().await? {
                    let status = etcd.connect(&member).await?.status().await?;
                    anyhow::ensure!(status.db_size() - status.raft_used_db_size() > 2 << 20, "{} has not", member.name);
                }
                Ok(())
            })
            .await?;
            etcd.edit(json!({"defragment": {"schedule": "@yearly", "timeZone": "Europe/Berlin"}})).await?;
            etcd.says("Ready", "TooLittleDisk", "").await?;

            etcd.edit(volumes("1Gi")).await?;
            let is_done = |status: &_, name: &str| member_status(status, name)["defragmented"]["shrank"] == true;
            let status = etcd.until("the leader's turn", |status| is_done(status, &leader.name)).await?;
            assert!(pods.keys().all(|name| is_done(&status, name)), "{status:#}");
            etcd.finish(writer).await?;
            assert_eq!(etcd.incarnations().await?, pods);
            Ok(())
        });
    }
}
