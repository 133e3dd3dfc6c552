//! Clients through all that can happen to their cluster.

mod reach;

use std::fs;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt};
use quorate_e2e::{Application, Etcd, Identity, Journey, Library, Operator, condition, eventually, holds};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    page::{self, Example},
    refused, schedule,
};
use crate::{
    backup::BACKUP,
    manual::Manual,
    restore::{RESTORE, kubernetes::api_server},
};

async fn restart_each_member(etcd: &Etcd) -> Result<()> {
    let before = etcd.incarnations().await?;
    etcd.change(json!({"etcd": {"extraArgs": ["--snapshot-count=20000"]}})).await?;
    let after = etcd.incarnations().await?;
    holds!(before.iter().all(|(name, pod)| after[name] != *pod), "some have not restarted: {after:?}")
}

async fn check_written(etcd: &Etcd, application: &Application) -> Result<()> {
    let found = etcd.read("/shop/").await?;
    let lost = application.written.iter().find(|(key, value)| found.get(*key) != Some(value));
    holds!(lost.is_none(), "{lost:?} is lost")
}

#[test]
fn python_and_node_carry_on_through_a_rolling_restart_a_replaced_member_and_a_restore() {
    Journey::using(Operator::ALL).run(async |ns| {
        let example = Example::create(ns, json!({"auth": {"tokenLifetime": "1h"}})).await?;
        let etcd = &example.etcd;
        let mut python = example.application(Library::Python, "shop").await?;
        let mut node = example.application(Library::Node, "shop").await?;
        let disturb = async {
            restart_each_member(etcd).await?;
            let leader = etcd.roles().await?.0.name;
            ns.kubectl(&["delete", "--wait=false", &format!("pvc/{leader}"), &format!("pod/{leader}")]).await?;
            etcd.replaced(&leader).await
        };
        python.writing("/shop/python/", node.writing("/shop/node/", disturb)).await?;
        assert_eq!(python.invalid_tokens(), 0, "{:?}", python.errors);

        // The backup has `viewer`, and lacks `later`.
        schedule(ns, json!({})).await?;
        let all = json!([{"prefix": "/shop/", "access": "ReadWrite"}]);
        let users = ["shop", "later"].map(|name| json!({"name": name, "permissions": all}));
        etcd.change(json!({"auth": {"users": users}})).await?;
        etcd.put("/shop/accident", "").await?;
        let kept = [python.written.clone(), node.written.clone()];
        let restore = async {
            let spec = json!({"etcdCluster": {"name": "example"}, "etcdBackup": {"name": "yearly"}});
            ns.put(RESTORE, "undo", spec).await?;
            ns.succeeded(RESTORE, "undo").await?;
            etcd.settled().await
        };
        python.writing("/shop/python/", node.writing("/shop/node/", restore)).await?;
        assert_eq!(python.invalid_tokens(), 0, "{:?}", python.errors);
        for (application, kept) in [&mut python, &mut node].into_iter().zip(kept) {
            assert_eq!(application.get("/shop/accident").await?, None);
            application.written = kept;
            check_written(etcd, application).await?;
        }
        assert_eq!(etcd.client().await?.user_list().await?.users(), ["later", "root", "shop"]);
        example.application(Library::Node, "later").await?.put("/shop/key", "").await
    });
}

#[test]
fn tokens_change_over_rotate_and_outlive_the_etcdcluster_under_a_client_that_retries() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let example = Example::create(ns, json!({"auth": {"tokens": "Simple"}})).await?;
        let etcd = &example.etcd;
        let mut python = example.application(Library::Python, "shop").await?;
        python.writing("/shop/", example.follow("Tokens")).await?;
        ensure!(python.invalid_tokens() > 0, "a simple token is still valid");

        let (key, pods) = (ns.secret_data("example-quorate-token").await?, etcd.incarnations().await?);
        let rotate = async {
            page::run(ns, "Tokens", 0).await?;
            eventually("each member to restart", async || {
                let now = etcd.incarnations().await?;
                holds!(pods.iter().all(|(name, pod)| now.get(name) != Some(pod)), "{now:?}")
            })
            .await?;
            etcd.settled().await
        };
        python.errors.clear();
        python.writing("/shop/", rotate).await?;
        ensure!(python.invalid_tokens() > 0, "a token of the old key is still valid");
        ensure!(ns.secret_data("example-quorate-token").await? != key, "the key is the same");

        python.errors.clear();
        ns.kubectl(&["delete", "etcd/example", "--cascade=foreground"]).await?;
        Example::create(ns, json!({"auth": {"tokens": "JWT"}})).await?;
        python.put("/shop/again", "").await?;
        assert_eq!(python.invalid_tokens(), 0, "{:?}", python.errors);
        check_written(etcd, &python).await
    });
}

#[test]
fn a_change_log_outlives_its_tokens_and_changes_of_users() {
    Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
        let etcd = Example::create(ns, json!({"size": 1, "auth": {"tokenLifetime": "10s"}})).await?.etcd;
        schedule(ns, json!({"continuous": true})).await?;
        let is_following = |status: &Value| condition(status, "Continuous")["reason"] == "Following";
        let before = ns.status(BACKUP, "yearly", "the log to follow", is_following).await?;
        let users: Vec<_> = (0..10).map(|number| json!({"name": format!("user-{number}")})).collect();
        etcd.change(json!({"auth": {"users": users}})).await?;
        let last = etcd.put("/shop/key", "").await?;
        // Status reports the log's progress once a minute, in which several tokens expire.
        let has_it = |status: &Value| status["continuous"]["chain"]["stored"]["revision"] == last;
        let after = ns.status(BACKUP, "yearly", "the log to have the write", has_it).await?;
        assert_eq!(condition(&after, "Continuous"), condition(&before, "Continuous"));
        assert!(after["lastFailure"].is_null() && after["continuous"]["gaps"][0].is_null(), "{after:#}");
        Ok(())
    });
}

#[test]
fn two_api_servers_share_a_cluster_and_neither_can_read_the_others_keys() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let example = Example::create(ns, json!({"size": 1})).await?;
        let recipe = Manual::page("kubernetes.md")?.section("Several API servers")?;
        example.patch(&recipe.blocks("yaml").concat()).await?;
        let mut running = Vec::new();
        for name in ["blue", "green"] {
            let (folder, secret) = (TempDir::new()?, example.secret(name).await?);
            secret.iter().try_for_each(|(key, value)| fs::write(folder.path().join(key), value))?;
            let (client, process) =
                api_server(ns, folder.path(), &recipe.blocks("sh").concat().replace("blue", name)).await?;
            let maps = Api::<ConfigMap>::namespaced(client, "default");
            let map = serde_json::from_value(json!({"metadata": {"name": name}}))?;
            eventually("its default namespace", async || Ok(maps.create(&Default::default(), &map).await?)).await?;
            running.push((name, maps, secret, process, folder));
        }
        for ((name, maps, secret, ..), other) in running.iter().zip(["green", "blue"]) {
            let listed: Vec<_> = maps.list(&Default::default()).await?.iter().map(ResourceExt::name_any).collect();
            assert_eq!(listed, [*name]);
            let [certificate, key, authority] = ["tls.crt", "tls.key", "ca.crt"].map(|file| secret[file].clone());
            let etcd = Etcd { tls: Some(Identity { certificate, key, authority }), ..ns.etcd("example") };
            let get = async |of: &str| {
                anyhow::Ok(etcd.client().await?.get(format!("/{of}/configmaps/default/{of}"), None).await?.count())
            };
            assert_eq!(get(name).await?, 1);
            refused(get(other).await, "permission denied")?;
        }
        Ok(())
    });
}
