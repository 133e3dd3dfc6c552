//! What an auditor asks for: drills that prove something, keys that are rotated, and restores that leave a record.

use anyhow::{Context, Result, ensure};
use quorate_e2e::{AgeKey, Etcd, Journey, Operator, eventually, holds};
use serde_json::{Value, json};

use super::{RESTORE, page::Page};
use crate::{
    backup::{BACKUP, reports},
    manual::Manual,
    shell::Shell,
};

const DRILL: &str = "weekly-drill";

fn line_of(page: &str, words: &str) -> Result<String> {
    Ok(Manual::page(page)?.command(words)?.replace("kubectl quorate", "$Q"))
}

/// A backed-up cluster with the keys that the manual's drill expects, and that drill's Secret.
async fn audited(page: &Page) -> Result<Etcd> {
    let etcd = page.example(1).await?;
    for key in ["/config/version", "/tenants/a", "/tenants/b"] {
        etcd.put(key, "1").await?;
    }
    let mut reader = page.bucket.clone();
    reader.secret = "aws-reader".into();
    reader.create_secret().await?;
    page.back_up().await.map(|()| etcd)
}

#[test]
fn a_drill_finds_lost_keys_and_follows_the_backups_to_a_new_key() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (page, shell) = (Page::open(ns).await?, Shell::new(ns)?);
        let etcd = audited(&page).await?;
        // The page asks for 1,000 keys.
        page.apply_with(DRILL, json!({"drill": {"schedule": "0 0 29 2 *"}})).await?;
        let status = reports(ns, RESTORE, DRILL, "ExpectationFailed", "there are 3 keys").await?;
        ensure!(!status["reason"].to_string().contains("no key matches"), "{status:#}");
        ns.edit(RESTORE, DRILL, json!({"drill": {"expect": {"minKeys": 2}}})).await?;
        let first = reports(ns, RESTORE, DRILL, "DrillPassed", "3 keys").await?["drill"]["lastSuccess"].take();
        ensure!(first["dataTime"].is_string(), "{first}");

        etcd.client().await?.delete("/config/version", None).await?;
        shell.says("$Q backup hourly", 0, "Revision").await?;
        shell.says(&line_of("restore.md", "kubectl quorate drill")?, 3, "no key matches \"/config/version\"").await?;
        let drill = ns.get(RESTORE, DRILL).await?["status"]["drill"].take();
        let keys: Vec<_> = drill["results"].as_array().context("no results")?.iter().map(|run| &run["keys"]).collect();
        assert_eq!(keys, [2, 3, 3]);
        assert_eq!(drill["lastSuccess"], first);
        etcd.put("/config/version", "2").await?;
        shell.says(&line_of("backup.md", "kubectl quorate archive pin")?, 0, "Retention keeps").await?;

        // The drill lacks the new key at first.
        let new = AgeKey::new().await?;
        ns.edit(BACKUP, "hourly", json!({"encryption": {"recipients": [new.public]}})).await?;
        reports(ns, RESTORE, DRILL, "DecryptionFailed", "").await?;
        let old = ns
            .kubectl(&["get", "secret/backup-key", "--output=go-template={{index .data \"key.txt\" | base64decode}}"])
            .await?;
        std::fs::write(shell.folder.path().join("old.txt"), old)?;
        std::fs::write(shell.folder.path().join("new.txt"), &new.private)?;
        ns.secret("backup-key", &[("key.txt", &new.private)]).await?;
        let needed = async || {
            let listing = shell.json("$Q archive list etcdbackup/hourly -o json").await?;
            let keys = listing["keys"].as_array().context("no keys")?.iter();
            anyhow::Ok(keys.map(|found| found["recipients"].clone()).collect::<Vec<Value>>())
        };
        assert_eq!(needed().await?.len(), 2);

        let writer = etcd.writer().await?;
        shell.answer(&line_of("backup.md", "kubectl quorate archive reencrypt")?, "yes", 0, "Moved").await?;
        etcd.check(&writer.stop().await?).await?;
        let id = json!([new.public[new.public.len() - 16..]]);
        assert_eq!(needed().await?, std::slice::from_ref(&id));
        shell.says("$Q archive verify etcdbackup/hourly --all -i new.txt", 0, "intact").await?;
        shell.says("$Q archive log etcdbackup/hourly -i new.txt", 0, "/config/version").await?;
        shell.says("$Q archive log etcdbackup/hourly -i old.txt", 1, "none of the keys fits").await?;
        let is_proven =
            |status: &Value| status["drill"]["passed"] == true && status["drill"]["lastSuccess"]["recipients"] == id;
        ns.status(RESTORE, DRILL, "a pass with the new key", is_proven).await.map(drop)
    });
}

mod slow {
    use super::*;

    #[test]
    fn a_restore_is_recorded_and_undone_and_a_copy_has_none_of_the_users() {
        Journey::using(Operator::ALL).run(async |ns| {
            let (page, shell) = (Page::open(ns).await?, Shell::new(ns)?);
            let etcd = audited(&page).await?;
            etcd.client().await?.user_add("app", "production", None).await?;
            let good = shell.json("$Q backup hourly -o json").await?["revision"].take();
            let last = etcd.put("/tenants/c", "only the undo brings this back").await?;
            let (data, replaced) = (etcd.read("/").await?, etcd.status().await?["clusterID"].take());
            eventually("the log", async || {
                shell
                    .says("$Q archive get etcdbackup/hourly /tenants/c --decryption-secret backup-key", 0, "undo")
                    .await
            })
            .await?;

            let restore = format!("$Q restore example --decryption-secret backup-key --to-revision {good} --yes");
            shell.says(&format!("{restore} --store-secret typo"), 3, "spec.storeSecret").await?;
            let said = shell
                .says(&format!("{restore} --store-secret aws-reader --accept-older-users 2>&1"), 0, "To undo it")
                .await?;
            let status =
                shell.json(&format!("kubectl -n {} get etcdrestores -o json", ns.name)).await?["items"][0]["status"]
                    .take();
            let me = shell.json("kubectl auth whoami -o json").await?["status"]["userInfo"]["username"].take();
            assert_eq!(
                (&status["requestedBy"], &status["replaced"]),
                (&me, &json!({"clusterID": replaced, "revision": last}))
            );
            assert_eq!(etcd.read("/").await?.len(), data.len() - 1);

            let undo = said.lines().map(str::trim).find(|line| line.starts_with("kubectl quorate restore"));
            shell.says(&format!("{} --yes", undo.context("no undo")?), 0, &format!("revision {last}")).await?;
            assert_eq!(etcd.read("/").await?, data);
            let report = shell.says("$Q status example || true", 0, "Retired claims").await?;
            ensure!(report.contains("GiB"), "{report}");
            let (_, release) = report.lines().find_map(|line| line.split_once("there: ")).context("no command")?;
            shell.says(release, 0, "deleted").await?;
            etcd.until("no retired claim", |status| status["retiredVolumes"].is_null()).await?;

            page.apply_with("staging", json!({"auth": {"rootSecret": "example-root"}})).await?;
            page.apply("copy").await?;
            reports(ns, RESTORE, "copy", "SharedCredentials", "spec.auth.rootSecret").await?;
            ns.secret("staging-root", &[("password", "only-for-staging")]).await?;
            ns.edit("EtcdCluster", "staging", json!({"auth": {"rootSecret": "staging-root"}})).await?;
            ns.succeeded(RESTORE, "copy").await?;
            let staging = Etcd { password: Some("only-for-staging".into()), ..ns.auto_tls_etcd("staging") };
            staging.ready().await?;
            assert_eq!(staging.read("/").await?, data);
            assert_eq!(staging.client().await?.user_list().await?.users(), ["root"]);
            holds!(etcd.client().await?.user_list().await?.users().len() == 2, "the original has lost a user")
        });
    }
}
