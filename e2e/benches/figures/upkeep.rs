//! What renewing certificates and clearing NOSPACE cost a client.

use std::time::Duration;

use anyhow::Result;
use quorate_e2e::{Etcd, Journey, Writer, durable, merged, within};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::report::{Report, Samples, Target};

const LIFETIME: Duration = Duration::from_secs(60);

pub fn certificates(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let etcd = ns.auto_tls_etcd("db");
        etcd.apply(json!({}), merged(durable(3), json!({"TLS": {"auto": {"lifetime": "1m"}}}))).await?;
        etcd.settled().await?;
        let (writer, start) = (Writer::reconnecting(etcd.clone()).await?, Instant::now());
        ns.kubectl(&["annotate", "etcdcluster/db", "etcd.database.coreos.com/rotate-ca=now"]).await?;
        etcd.says("Ready", "RotatingCA", "Step 2").await?;
        etcd.settled().await?;
        sleep_until(start + 3 * LIFETIME).await;
        let written = writer.stop().await?;
        etcd.check(&written).await?;
        let failed =
            Samples::fixed("Failed requests over three lifetimes and a CA rotation", "requests", written.failed as f64);
        report.add(
            &failed,
            &Samples::fixed("Acknowledged", "requests", written.revisions.len() as f64),
            Target::AtMost(0.0),
        );
        Ok(())
    });
}

async fn seconds_until_writable(etcd: &Etcd, start: Instant) -> Result<f64> {
    within(Duration::from_secs(120), "a write", async || etcd.put("/writable", "").await).await?;
    Ok(start.elapsed().as_secs_f64())
}

/// Compacts, defragments and disarms, with the stock `etcdctl` of the tool cache.
async fn clear_by_hand(etcd: &Etcd) -> Result<()> {
    let members: Vec<_> = etcd.members().await?.iter().map(|member| etcd.member_url(&member.name)).collect();
    let revision = etcd.client().await?.status().await?.header().map_or(0, |header| header.revision()).to_string();
    let program = format!("{}/sid/usr/bin/etcdctl", std::env::var("TOOLS")?);
    for step in [&["compact", "--physical", &revision][..], &["defrag"], &["alarm", "disarm"]] {
        let output = tokio::process::Command::new(&program)
            .arg(format!("--endpoints={}", members.join(",")))
            .args(step)
            .output()
            .await?;
        anyhow::ensure!(output.status.success(), "etcdctl {step:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(())
}

pub fn nospace(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let etcd = ns.cluster("db", merged(durable(3), json!({"etcd": {"quota": "64Mi"}}))).await?;
        let pods = etcd.incarnations().await?;
        let (mut unaided, mut by_hand) =
            (Samples::new("NOSPACE until a write succeeds", "s"), Samples::new("etcdctl", "s"));
        for _ in 0..report.repeats {
            for is_by_hand in [true, false] {
                // Paused, or it would defragment before the alarm.
                etcd.edit(json!({"paused": true})).await?;
                etcd.says("Ready", "Paused", "").await?;
                etcd.fill(|_| "/overwritten".into()).await?;
                let start = Instant::now();
                if is_by_hand {
                    clear_by_hand(&etcd).await?;
                    by_hand.add(seconds_until_writable(&etcd, start).await?);
                }
                etcd.edit(json!({"paused": null})).await?;
                if !is_by_hand {
                    unaided.add(seconds_until_writable(&etcd, start).await?);
                }
                etcd.settled().await?;
            }
        }
        anyhow::ensure!(etcd.incarnations().await? == pods, "a member restarted");
        report.add(&unaided, &by_hand, Target::None);
        Ok(())
    });
}
