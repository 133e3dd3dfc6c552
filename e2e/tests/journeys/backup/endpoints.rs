//! Which member a backup comes from.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use quorate_e2e::{Bucket, Etcd, Journey, Member, Operator, Store};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, copy},
    net::{TcpListener, TcpStream},
};

use super::{BACKUP, OPERATORS, fill, reports, spec};

/// Backs up with `bad` in each position among the good members' endpoints.
async fn check_skipped(etcd: &Etcd, bucket: &Bucket, fault: &str, bad: &str, good: &[Member]) -> Result<()> {
    let ns = &etcd.namespace;
    try_join_all((0..3).map(async |position| {
        let name = format!("{fault}-{position}");
        let mut endpoints: Vec<_> = good.iter().map(|member| etcd.member_url(&member.name)).collect();
        endpoints.insert(position, bad.to_owned());
        let mut spec = spec(etcd, bucket, &name);
        spec["etcdEndpoints"] = json!(endpoints);
        ns.put(BACKUP, &name, spec).await?;

        let backup = ns.succeeded(BACKUP, &name).await?["lastBackup"].take();
        let used = good.iter().find(|member| backup["member"]["name"] == member.name);
        assert_eq!(backup["member"]["endpoint"], etcd.member_url(&used.with_context(|| backup.to_string())?.name));
        assert!(
            backup["skipped"].as_array().into_iter().flatten().any(|skipped| skipped["endpoint"] == bad),
            "{backup:#}"
        );
        assert_eq!(backup["size"], bucket.read(&name).await?.len());
        anyhow::Ok(())
    }))
    .await
    .map(drop)
}

#[test]
fn two_endpoints_of_three_are_enough() {
    Journey::alone().run(async |ns| {
        let pod = json!({"antiAffinity": true});
        let etcd = ns.tls_cluster("db", json!({"size": 3, "pod": pod})).await?;
        let writer = etcd.writer().await?;
        let bucket = ns.bucket(Store::S3).await?;
        // The member that shares the backup operator's node is the one that is never cut off.
        let home = ns.operator(Operator::Backup).holder().await?.node;
        let mut members = etcd.members().await?;
        members.sort_by_key(|member| member.node == home);
        let (bad, good) = (etcd.member_url(&members[0].name), &members[1..]);

        check_skipped(&etcd, &bucket, "refuses", &bad.replace(":2379", ":2399"), good).await?;
        ns.testbed.cut_node(&members[0].node).await?;
        writer.progress().await?;
        check_skipped(&etcd, &bucket, "drops", &bad, good).await?;

        // The last member still answers, and would hand out a snapshot to anyone who asked.
        ns.testbed.cut_node(&members[1].node).await?;
        let mut spec = spec(&etcd, &bucket, "alone");
        spec["etcdEndpoints"] = members.iter().map(|member| etcd.member_url(&member.name)).collect();
        ns.put(BACKUP, "alone", spec.clone()).await?;
        spec["backupPolicy"] = json!({"backupIntervalInSecond": 3600, "allowWithoutQuorum": true});
        spec["s3"]["path"] = json!(format!("{}/last", bucket.name));
        ns.put(BACKUP, "last", spec).await?;
        let status = reports(ns, BACKUP, "alone", "NoQuorum", &members[2].name).await?;
        assert!(status["succeeded"] == false && status["Reason"].to_string().contains("quorum"), "{status:#}");
        assert!(!bucket.keys().await?.iter().any(|key| key.starts_with("alone")));

        let stale = reports(ns, BACKUP, "last", "PossiblyStale", ".stale").await?["lastBackup"].take();
        assert!(stale["possiblyStale"] == true && stale["member"]["name"] == members[2].name, "{stale:#}");

        ns.testbed.reset().await?;
        ns.succeeded(BACKUP, "alone").await?;
        etcd.check(&writer.stop().await?).await
    });
}

/// Forwards to `target`, and after 6 MiB of answers hangs up, or if `stall` goes silent. Returns its URL.
async fn faulty_proxy(etcd: &Etcd, stall: bool) -> Result<String> {
    let (testbed, target) = (&etcd.namespace.testbed, (etcd.members().await?[0].ip, 2379));
    let listener = TcpListener::bind((testbed.hub, 0)).await?;
    let url = testbed.url(listener.local_addr()?.port());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut server = TcpStream::connect(target).await?;
                let ((mut requests, mut to_client), (answers, mut to_server)) = (client.split(), server.split());
                let mut answers = answers.take(6 << 20);
                tokio::select! {
                    _ = copy(&mut requests, &mut to_server) => {}
                    _ = copy(&mut answers, &mut to_client) => if stall { std::future::pending().await },
                }
                anyhow::Ok(())
            });
        }
    });
    Ok(url)
}

#[test]
fn a_stream_that_breaks_is_never_stored() {
    Journey::using(OPERATORS).run(async |ns| {
        let (etcd, other) =
            tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.cluster("other", json!({"size": 1})))?;
        fill(&etcd).await?;
        let bucket = ns.bucket(Store::S3).await?;
        let (breaks, stalls) = (faulty_proxy(&etcd, false).await?, faulty_proxy(&etcd, true).await?);

        ns.put(BACKUP, "broken", bucket.backup_spec("broken", std::slice::from_ref(&breaks))).await?;
        let mut limited = bucket.backup_spec("stalled", &[stalls]);
        limited["backupPolicy"] = json!({"timeoutInSecond": 2});
        ns.put(BACKUP, "stalled", limited).await?;
        ns.put(BACKUP, "mixed", bucket.backup_spec("mixed", &[etcd.url(), other.url()])).await?;
        reports(ns, BACKUP, "broken", "SnapshotFailed", "broke after").await?;
        reports(ns, BACKUP, "stalled", "TimedOut", "timeoutInSecond").await?;
        reports(ns, BACKUP, "mixed", "MixedClusters", &other.url()).await?;
        assert_eq!(bucket.keys().await?, [""; 0]);

        ns.edit(BACKUP, "broken", json!({"etcdEndpoints": [breaks, etcd.url()]})).await?;
        let backup = ns.succeeded(BACKUP, "broken").await?["lastBackup"].take();
        assert_eq!(
            (&backup["member"]["endpoint"], &backup["skipped"][0]["endpoint"]),
            (&json!(etcd.url()), &json!(breaks))
        );
        Ok(())
    });
}
