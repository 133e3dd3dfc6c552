//! The change log under the faults of its operator, its etcd and its store.

mod slow {
    use std::time::Duration;

    use anyhow::{Context, Result, ensure};
    use jiff::Timestamp;
    use quorate_archive::{Archive, Point};
    use quorate_e2e::{
        Bucket, Etcd, Journey, Namespace, Operator, Store, condition, durable, eventually, holds, throughout,
    };
    use serde_json::{Value, json};

    use crate::backup::{BACKUP, run_now, spec};

    async fn start(etcd: &Etcd, bucket: &Bucket) -> Result<Value> {
        let mut spec = spec(etcd, bucket, "db");
        spec["backupPolicy"] = json!({"backupIntervalInSecond": 3600, "maxBackups": 2, "continuous": true});
        etcd.namespace.put(BACKUP, "log", spec).await?;
        says(&etcd.namespace, "Following").await
    }

    async fn says(ns: &Namespace, reason: &str) -> Result<Value> {
        ns.status(BACKUP, "log", reason, |status| condition(status, "Continuous")["reason"] == reason).await
    }

    /// Each object's first and last revision, from its plain header, in order. Those that have been merged are left out.
    async fn ranges(bucket: &Bucket) -> Result<Vec<[i64; 2]>> {
        let (mut ranges, mut merged) = (Vec::new(), Vec::new());
        for key in bucket.keys().await?.iter().filter(|key| key.ends_with(".seg")) {
            let object = bucket.read(key).await?;
            let header: Value = serde_json::from_slice(object.split(|&byte| byte == b'\n').next().context("empty")?)?;
            let range = ["first", "last"].map(|end| header[end]["revision"].as_i64().unwrap_or_default());
            merged.extend(key.contains("/merged/").then_some(range));
            ranges.push(range);
        }
        ranges.retain(|own| !merged.iter().any(|whole| whole != own && whole[0] <= own[0] && own[1] <= whole[1]));
        ranges.sort_unstable();
        Ok(ranges)
    }

    /// Writes a key, and waits until the store has it.
    async fn logged(etcd: &Etcd, bucket: &Bucket) -> Result<Vec<[i64; 2]>> {
        let revision = eventually("a write", async || etcd.put("mark", "").await).await?;
        eventually(&format!("revision {revision} in the store"), async || {
            let ranges = ranges(bucket).await?;
            ensure!(ranges.last().is_some_and(|[_, last]| *last >= revision), "{:?}", ranges.last());
            Ok(ranges)
        })
        .await
    }

    #[test]
    fn the_log_has_no_gap_and_no_duplicate_across_restarts_and_handovers() {
        Journey::using([Operator::Cluster]).disturbing(Operator::Backup).run(async |ns| {
            let (etcd, bucket) = tokio::try_join!(ns.cluster("db", durable(3)), ns.bucket(Store::Azure))?;
            let (writer, install) = (etcd.writer().await?, ns.operator(Operator::Backup));
            let first = start(&etcd, &bucket).await?;
            install.kill(&install.holder().await?).await?;
            logged(&etcd, &bucket).await?;
            install.scale(2).await?;
            install.delete(&install.holder().await?).await?;
            logged(&etcd, &bucket).await?;
            // The leader, and the member that is watched, are among them.
            for member in etcd.members().await? {
                etcd.delete_pod(&member.name).await?;
                etcd.settled().await?;
            }
            etcd.finish(writer).await?;

            let ranges = logged(&etcd, &bucket).await?;
            assert_eq!(json!(ranges[0][0] - 1), first["etcdRevision"]);
            assert!(ranges.windows(2).all(|pair| pair[0][1] + 1 == pair[1][0]), "{ranges:?}");
            for _ in 0..18 {
                logged(&etcd, &bucket).await?;
            }
            let is_merged = async || holds!(bucket.keys().await?.iter().any(|key| key.contains("/merged/")), "none");
            eventually("a merged object", is_merged).await?;
            let ranges = logged(&etcd, &bucket).await?;
            assert!(ranges.windows(2).all(|pair| pair[0][1] + 1 == pair[1][0]), "{ranges:?}");
            let last = ranges[ranges.len() - 1][1];
            let status =
                ns.status(BACKUP, "log", "the window", |status| status["continuous"]["to"]["revision"] == last).await?;
            assert!(
                status["continuous"]["gaps"].is_null() && status["lastBackup"] == first["lastBackup"],
                "{status:#}"
            );
            Ok(())
        });
    }

    #[test]
    fn the_log_rests_when_idle_waits_for_its_store_and_shows_a_gap() {
        Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
            let (etcd, bucket) = tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3))?;
            start(&etcd, &bucket).await?;
            logged(&etcd, &bucket).await?;
            let before = ranges(&bucket).await?;
            throughout(Duration::from_secs(5), "no new segment", async || {
                holds!(ranges(&bucket).await? == before, "more")
            })
            .await?;

            let (archive, now) = (Archive::over(bucket.objects.clone(), "bucket/db")?, Timestamp::now());
            eventually("the quiet time", async || Ok(archive.resolve(None, Point::Time(now)).await?)).await?;

            // An edit makes it connect again, with keys that the store refuses.
            let shut_out = async |timeout: i64| {
                ns.secret(&bucket.secret, &[("credentials", "aws_access_key_id=a\naws_secret_access_key=wrong-key")])
                    .await?;
                ns.edit(BACKUP, "log", json!({"backupPolicy": {"timeoutInSecond": timeout}})).await?;
                ns.status(BACKUP, "log", "the edit", |_| true).await?;
                let revision = etcd.put("unseen", "").await?;
                let status = says(ns, "AccessDenied").await?;
                ensure!(status["continuous"]["lagSeconds"].as_i64() > Some(0), "{status:#}");
                Ok(revision)
            };
            shut_out(1000).await?;
            bucket.create_secret().await?;
            assert!(says(ns, "Following").await?["continuous"]["gaps"].is_null());
            let reached = logged(&etcd, &bucket).await?.last().context("no segment")?[1];

            let lost = shut_out(1001).await?;
            etcd.client().await?.compact(lost, None).await?;
            let status = says(ns, "Gap").await?;
            assert_eq!(status["continuous"]["gaps"][0]["after"]["revision"], reached);
            bucket.create_secret().await?;
            assert_eq!(says(ns, "Following").await?["continuous"]["gaps"][0]["before"]["revision"], lost);

            // Neither the break nor a later snapshot deletes the log from before the gap.
            logged(&etcd, &bucket).await?;
            let log = run_now(ns, "log", "1").await?["continuous"].take();
            assert!(log["gaps"][0].is_object() && log["from"]["revision"].as_i64() < Some(reached), "{log:#}");
            assert!(logged(&etcd, &bucket).await?.iter().any(|[_, last]| *last == reached));
            Ok(())
        });
    }
}
