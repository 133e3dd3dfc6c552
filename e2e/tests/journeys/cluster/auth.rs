//! etcd's authentication, and where secrets must never show.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::Secret;
use quorate_e2e::{
    Etcd, Install, Journey, Namespace, Operator, Store, durable, eventually, kubectl, merged, throughout,
};
use serde_json::json;

use super::{A_WHILE, journey};
use crate::backup::spec_for_cluster;

const PASSWORDS: [&str; 2] = ["first-7c1f0d9b", "second-52aa83e4"];

fn with_password(etcd: &Etcd, password: &str) -> Etcd {
    Etcd { password: Some(password.into()), ..etcd.clone() }
}

#[test]
fn authentication_turned_on_by_hand_asks_for_credentials_and_restarts_nothing() {
    journey(async |ns| {
        let open = ns.cluster("db", merged(durable(1), json!({"replaceAfter": "1s"}))).await?;
        let (pods, mut client) = (open.incarnations().await?, open.client().await?);
        client.user_add("root", PASSWORDS[0], None).await?;
        client.user_grant_role("root", "root").await?;
        client.auth_enable().await?;
        let etcd = with_password(&open, PASSWORDS[0]);
        etcd.says("Available", "CredentialsNeeded", "spec.auth.rootSecret").await?;
        throughout(A_WHILE, "service", async || etcd.put("key", "value").await.map(drop)).await?;

        etcd.edit(json!({"auth": {"rootSecret": "root", "tokens": "Simple"}})).await?;
        etcd.says("SpecAccepted", "SecretProblem", r#"Secret "root" does not exist"#).await?;
        ns.secret("root", &[("password", &format!("{}\n", PASSWORDS[0]))]).await?;
        etcd.finish(etcd.writer().await?).await?;

        etcd.client().await?.user_change_password("root", PASSWORDS[1]).await?;
        let etcd = with_password(&open, PASSWORDS[1]);
        etcd.says("Available", "CredentialsNeeded", r#"refuses root's password in the Secret "root""#).await?;
        ns.secret("root", &[("password", PASSWORDS[1])]).await?;
        etcd.settled().await?;
        assert_eq!(etcd.incarnations().await?, pods);
        Ok(())
    });
}

#[test]
fn a_cluster_with_tls_and_authentication_scales_backs_up_and_restores_and_shows_no_secret() {
    Journey::using(Operator::ALL).run(async |ns| {
        ns.secret("root", &[("password", PASSWORDS[0])]).await?;
        let anonymous = ns.auto_tls_etcd("db");
        let etcd = with_password(&anonymous, PASSWORDS[0]);
        etcd.apply(json!({}), merged(durable(1), json!({"TLS": {"auto": {}}, "auth": {"rootSecret": "root"}}))).await?;
        etcd.settled().await?;
        assert!(anonymous.put("key", "value").await.is_err());
        let writer = etcd.writer().await?;
        etcd.change(json!({"size": 2})).await?;
        let written = writer.stop().await?;

        let bucket = ns.bucket(Store::S3).await?;
        ns.put("EtcdBackup", "copy", spec_for_cluster("db", &bucket, "copy")).await?;
        ns.succeeded("EtcdBackup", "copy").await?;

        ns.secret("root", &[("password", PASSWORDS[1])]).await?;
        let (outdated, etcd) = (etcd, with_password(&anonymous, PASSWORDS[1]));
        eventually("the new password", async || etcd.put("/later", "").await).await?;
        etcd.settled().await?;

        // The snapshot holds the first password.
        ns.put("EtcdRestore", "copy", bucket.restore_spec("copy", "db")).await?;
        ns.status("EtcdRestore", "copy", "an offer", |status| status["offer"].is_object()).await?;
        search_for_secrets(ns).await?;
        ns.succeeded("EtcdRestore", "copy").await?;
        etcd.settled().await?;
        assert!(outdated.put("key", "value").await.is_err() && etcd.read("/later").await?.is_empty());
        etcd.check(&written).await?;
        search_for_secrets(ns).await
    });
}

/// Looks in all that somebody without permission to read Secrets can see.
async fn search_for_secrets(ns: &Namespace) -> Result<()> {
    let mut secrets = PASSWORDS.map(str::to_owned).to_vec();
    for secret in ns.api::<Secret>().list(&Default::default()).await? {
        for (key, value) in secret.data.into_iter().flatten() {
            let text = String::from_utf8(value.0)?;
            // The lines of a key that differ from one key to the next.
            let keys = text.split("BEGIN PRIVATE KEY").skip(1).map(|key| key.replace("\\n", "\n"));
            secrets.extend(keys.filter_map(|key| Some(key.lines().nth(2)?.to_owned())));
            let access_keys =
                text.lines().filter_map(|line| line.strip_prefix("aws_secret_access_key")?.split('=').nth(1));
            secrets.extend(access_keys.filter(|_| key == "credentials").map(|value| value.trim().to_owned()));
        }
    }
    assert!(secrets.len() >= 8, "two passwords, the store's key and five private keys, and found {}", secrets.len());

    let kinds = "etcdclusters,etcdbackups,etcdrestores,pods,configmaps,persistentvolumeclaims,services,events";
    let mut visible = ns.kubectl(&["get", kinds, "--output=json"]).await?;
    visible += &ns.kubectl(&["logs", "--selector=app=etcd", "--tail=-1", "--ignore-errors"]).await?;
    for operator in Operator::ALL {
        let holder = ns.operator(operator).holder().await?;
        visible += &holder.get("/metrics").await?;
        visible += &kubectl(&["logs", "--namespace", Install::NAMESPACE, &holder.name]).await?;
    }
    for (number, secret) in secrets.iter().enumerate() {
        assert!(
            !visible.contains(secret) && !visible.contains(&BASE64_STANDARD.encode(secret)),
            "secret {number} shows"
        );
    }
    Ok(())
}
