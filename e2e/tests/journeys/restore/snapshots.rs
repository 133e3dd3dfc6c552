//! What travels inside a snapshot: alarms, auth, and the version that wrote it.

use anyhow::{Context, Result};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client, ConnectOptions};
use quorate_e2e::{Bucket, ETCD, ETCD_3_4, Etcd, Journey, Operator, Store};
use serde_json::json;

use super::{RESTORE, back_up, check_restored, with_volumes};
use crate::backup::reports;

/// As `etcdctl snapshot save` and an upload would: no manifest, and no questions asked.
pub async fn save_by_hand(client: &mut Client, bucket: &Bucket, key: &str) -> Result<()> {
    let (mut stream, mut file) = (client.snapshot().await?, Vec::new());
    while let Some(message) = stream.message().await? {
        file.extend_from_slice(message.blob());
    }
    bucket.write(key, file).await
}

/// etcd raises and clears an alarm on request, and stores it like any other.
async fn save_under_alarm(etcd: &Etcd, alarm: AlarmType, bucket: &Bucket, key: &str) -> Result<()> {
    let mut client = etcd.client().await?;
    let mut options = AlarmOptions::new();
    options.with_member(client.status().await?.header().context("no header")?.member_id());
    client.alarm(AlarmAction::Activate, alarm, Some(options.clone())).await?;
    save_by_hand(&mut client, bucket, key).await?;
    client.alarm(AlarmAction::Deactivate, alarm, Some(options)).await?;
    Ok(())
}

#[test]
fn a_snapshot_that_would_cripple_the_cluster_is_refused_or_mended() {
    Journey::using(Operator::ALL).run(async |ns| {
        let mut small = with_volumes(1);
        small["etcd"] = json!({"extraArgs": ["--quota-backend-bytes=500000"]});
        let (source, etcd) = tokio::try_join!(ns.cluster("source", json!({"size": 1})), ns.cluster("db", small))?;
        let bucket = ns.bucket(Store::S3).await?;
        source.put("/data/large", &"x".repeat(1 << 20)).await?;
        let data = source.read("/data/").await?;
        save_under_alarm(&source, AlarmType::Nospace, &bucket, "full").await?;
        // From here on the source is unfit to be managed.
        ns.edit("EtcdCluster", "source", json!({"paused": true})).await?;
        let member = format!("http://{}", std::net::SocketAddr::new(source.members().await?[0].ip, 2379));
        let mut client = source.client().await?;
        client.user_add("root", "password", None).await?;
        client.role_add("root").await?;
        client.user_grant_role("root", "root").await?;
        client.auth_enable().await?;
        let mut root = Client::connect([member], Some(ConnectOptions::new().with_user("root", "password"))).await?;
        save_by_hand(&mut root, &bucket, "auth").await?;
        root.auth_disable().await?;
        save_under_alarm(&source, AlarmType::Corrupt, &bucket, "corrupt").await?;

        ns.put(RESTORE, "db", bucket.restore_spec("auth", "db")).await?;
        reports(ns, RESTORE, "db", "AuthEnabled", "authentication").await?;
        ns.put(RESTORE, "db", bucket.restore_spec("corrupt", "db")).await?;
        reports(ns, RESTORE, "db", "CorruptAlarm", "CORRUPT").await?;
        etcd.until("the seed to be given up", |status| status["restore"].is_null()).await?;

        ns.put(RESTORE, "db", bucket.restore_spec("full", "db")).await?;
        reports(ns, RESTORE, "db", "QuotaTooSmall", "500000").await?;
        // With the quota raised the same object is looked at again.
        ns.edit("EtcdCluster", "db", json!({"etcd": null})).await?;
        // It ends with a write, which a NOSPACE alarm would refuse.
        check_restored(&etcd, "db", &data).await
    });
}

#[test]
fn a_cluster_whose_image_has_no_etcdutl_is_restored_and_then_upgraded() {
    Journey::using(Operator::ALL).run(async |ns| {
        let mut spec = with_volumes(1);
        spec["version"] = json!(ETCD_3_4);
        let etcd = ns.cluster("db", spec).await?;
        let bucket = ns.bucket(Store::S3).await?;
        let data = back_up(&etcd, &bucket, "nightly").await?;
        let seen = etcd.put("/data/later", "not in the backup").await?;

        ns.put(RESTORE, "db", bucket.restore_spec("nightly", "db")).await?;
        check_restored(&etcd, "db", &data).await?;
        super::check_compacted(&etcd, seen).await?;

        etcd.edit(json!({"version": ETCD})).await?;
        etcd.until("the next minor version", |status| status["currentVersion"] == ETCD).await?;
        etcd.settled().await?;
        assert_eq!(etcd.read("/data/").await?, data);
        Ok(())
    });
}

mod slow {
    use quorate_e2e::merged;

    use super::*;

    #[test]
    fn a_snapshot_goes_into_the_next_minor_version_but_not_into_the_previous_or_a_small_volume() {
        Journey::using(Operator::ALL).run(async |ns| {
            let claim = json!({"persistentVolumeClaimSpec": {"resources": {"requests": {"storage": "1Mi"}}}});
            let (old, new) = tokio::try_join!(
                ns.cluster("old", merged(with_volumes(1), json!({"version": ETCD_3_4}))),
                ns.cluster("new", merged(with_volumes(1), json!({"version": ETCD}))),
            )?;
            let bucket = ns.bucket(Store::S3).await?;
            old.put("/data/large", &"x".repeat(1 << 20)).await?;
            let data = back_up(&old, &bucket, "older").await?;
            back_up(&new, &bucket, "newer").await?;
            let (pods, writer) = (old.incarnations().await?, old.writer().await?);

            ns.put(RESTORE, "down", bucket.restore_spec("newer", "old")).await?;
            reports(ns, RESTORE, "down", "VersionTooNew", "3.5").await?;
            let small = json!({"size": 1, "version": ETCD, "bootstrap": {"restore": true}, "pod": claim});
            ns.put("EtcdCluster", "small", small).await?;
            ns.put(RESTORE, "small", bucket.restore_spec("older", "small")).await?;
            reports(ns, RESTORE, "small", "VolumeTooSmall", "persistentVolumeClaimSpec").await?;
            assert_eq!(old.incarnations().await?, pods);
            old.check(&writer.stop().await?).await?;

            ns.put(RESTORE, "up", json!({"etcdCluster": {"name": "new"}, "etcdBackup": {"name": "older"}})).await?;
            check_restored(&new, "up", &data).await
        });
    }
}
