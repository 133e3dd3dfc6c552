//! Recoveries from buckets that are locked, emptied, shared, or older than the kit.

use quorate_e2e::{Bucket, Journey, Operator, Store, durable, eventually, merged, repository};
use serde_json::json;

use super::{lose_and_recover, site::Site};
use crate::{backup::BACKUP, restore::page::Page, shell::Shell};

#[test]
fn a_locked_bucket_that_was_emptied_with_the_writers_keys_brings_everything_back() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (name, bucket) = (&ns.name, Bucket::named(ns, Store::S3, &ns.name)?);
        let lock = format!("mc mb --with-lock store/{name} && mc retention set --default compliance 1d store/{name}");
        Shell::new(ns)?.says(&format!("export MC_HOST_store={}; {lock}", bucket.mc_host()), 0, "").await?;
        let site = Site::open(ns, Page::in_existing_bucket(ns).await?).await?;
        let allow = async |actions: &str| {
            let resources = [format!("arn:aws:s3:::{name}"), format!("arn:aws:s3:::{name}/*")];
            let statement = json!({"Effect": "Allow", "Action": [actions], "Resource": resources});
            let policy = json!({"Version": "2012-10-17", "Statement": [statement]});
            site.says(
                &format!("echo '{policy}' >policy.json && mc admin policy create store {name} policy.json"),
                0,
                "",
            )
            .await
        };
        allow("s3:PutObject").await?;
        let user = format!(
            "mc admin user add store {name} writer-secret && mc admin policy attach store {name} --user {name}"
        );
        site.says(&user, 0, "").await?;
        ns.secret(
            "aws",
            &[("credentials", &format!("aws_access_key_id = {name}\naws_secret_access_key = writer-secret"))],
        )
        .await?;

        let empty = async || {
            // The worst case: the writer's keys may do anything.
            allow("s3:*").await?;
            let writer = bucket.endpoint.replace("://", &format!("://{name}:writer-secret@"));
            let remove = format!("MC_HOST_store={writer} mc rm --recursive --force store/{name}");
            site.says(&format!("{remove} --versions; {remove}"), 0, "").await?;
            assert_eq!(bucket.keys().await?, [""; 0]);
            site.says(&format!("kubectl quorate archive list s3://{name}/example"), 0, "delete markers").await.map(drop)
        };
        let shown = lose_and_recover(&site, 3, json!({"maxBackups": 0}), empty).await?;
        assert!(shown.contains("delete markers"), "{shown}");
        Ok(())
    });
}

#[test]
fn a_shared_path_and_a_lost_ca_are_reported_and_an_interrupted_recovery_carries_on() {
    Journey::using(Operator::ALL).run(async |ns| {
        let site = Site::open(ns, Page::open(ns).await?).await?;
        let (etcd, bucket) = (ns.auto_tls_etcd("example"), &site.page.bucket);
        etcd.apply(json!({}), merged(durable(1), json!({"TLS": {"auto": {}}}))).await?;
        let (status, staging) = tokio::try_join!(etcd.settled(), ns.cluster("staging", durable(1)))?;
        site.page.back_up().await?;
        eventually("a write", async || etcd.put("/key", "production").await).await?;
        site.wait_for_log("/key", "production").await?;
        let policy = json!({"backupPolicy": {"backupIntervalInSecond": 86_400}});
        ns.put(BACKUP, "forgotten", merged(bucket.backup_spec("example", &[staging.url()]), policy)).await?;
        site.reports("forgotten", "Degraded", "SharedPath").await?;

        let (recover, history) =
            (site.command("kubectl quorate recover")?, status["clusterID"].as_str().unwrap_or_default());
        site.says(&format!("{recover} --yes"), 1, &format!("{history} (schedule {}/hourly", ns.name)).await?;
        let recover = format!("{recover} --history {history}");
        site.says(&format!("{recover} --yes"), 1, "EtcdCluster \"example\" exists").await?;
        site.lose_namespace().await?;
        site.says(&recover, 2, "pass --yes").await?;
        site.says(&format!("{recover} --yes --timeout 2s"), 4, "a new CA").await?;
        site.says(&format!("{recover} --yes"), 0, "backs it up").await?;
        site.label_namespace().await?;
        assert_eq!(eventually("a read", async || etcd.read("/key").await).await?["/key"], "production");
        site.reports("hourly", "Recoverable", "AuthorityChanged").await.map(drop)
    });
}

#[test]
fn the_backups_of_the_last_release_and_of_coreos_are_recovered_with_assumptions() {
    Journey::using(Operator::ALL).run(async |ns| {
        let site = Site::open(ns, Page::open(ns).await?).await?;
        let (bucket, fixtures) = (&site.page.bucket, repository().join("e2e/fixtures/19acc0c/bucket"));
        let files = site.says(&format!("cd '{}' && find plain* -type f", fixtures.display()), 0, "").await?;
        for file in files.lines() {
            bucket.write(&file.replace("%3A", ":"), std::fs::read(fixtures.join(file))?).await?;
        }
        // That operator left only a snapshot.
        bucket.write("coreos_v1_2020-01-02-03:04:05", std::fs::read(fixtures.join("once"))?).await?;
        for name in ["plain", "coreos"] {
            let recover = format!("$Q recover s3://{}/{name} --size 1 --yes", bucket.name);
            site.says(&recover, 0, &format!("the name {name} (--name)")).await?;
            ns.succeeded(BACKUP, name).await?;
        }
        assert_eq!(eventually("a read", async || ns.etcd("plain").read("/a").await).await?["/a"], "1");
        Ok(())
    });
}
