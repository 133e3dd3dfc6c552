//! Certificates that renew and rotate by themselves, and the user's own as they change.

use anyhow::{Context, Result};
use jiff::Timestamp;
use quorate_e2e::{
    Authority, Etcd, Identity, Journey, Operator, Store, condition, durable, eventually, holds, merged, repository,
    throughout,
};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{A_WHILE, journey};

fn short_lived() -> Value {
    merged(durable(3), json!({"TLS": {"auto": {"lifetime": "1m"}}}))
}

fn expiry(status: &Value) -> Option<Timestamp> {
    status["TLS"]["certificatesExpire"].as_str()?.parse().ok()
}

async fn wait_until_after(time: Timestamp) -> Result<()> {
    eventually("the certificates to expire", async || holds!(Timestamp::now() > time, "they last until {time}")).await
}

#[test]
fn certificates_renew_with_no_restart_and_come_back_after_an_outage_past_their_expiry() {
    journey(async |ns| {
        let (operator, etcd) = (ns.own_operator().await?, ns.auto_tls_etcd("db"));
        etcd.apply_for(&operator, short_lived()).await?;
        let first = expiry(&etcd.settled().await?).context("no expiry")?;
        let (writer, pods) = (etcd.writer().await?, etcd.incarnations().await?);
        // Status has the new expiry before the members have the certificate.
        let is_renewed =
            |status: &Value| expiry(status) > Some(first) && condition(status, "Ready")["status"] == "True";
        let second = expiry(&etcd.until("a renewal", is_renewed).await?).context("no expiry")?;

        operator.scale(0).await?;
        wait_until_after(first).await?;
        etcd.put("/renewed", "").await?;
        wait_until_after(second).await?;
        assert!(etcd.put("/expired", "").await.is_err());

        operator.scale(1).await?;
        etcd.until("a reissue", |status| expiry(status) > Some(second)).await?;
        etcd.finish(writer).await?;
        assert_eq!(etcd.incarnations().await?, pods);
        Ok(())
    });
}

#[test]
fn a_renewed_secret_reaches_the_members_and_a_broken_one_does_not() {
    journey(async |ns| {
        let authority = Authority::new()?;
        let etcd = Etcd { tls: Some(authority.issue("test", &[])?), ..ns.etcd("db") };
        etcd.apply(json!({}), merged(durable(1), json!({"TLS": authority.secrets(ns, "db").await?}))).await?;
        etcd.settled().await?;
        let (writer, pods, member) =
            (etcd.writer().await?, etcd.incarnations().await?, etcd.members().await?.remove(0));

        let hosts = [format!("*.db.{}.svc", ns.name), format!("db-client.{}.svc", ns.name), "renewed.test".into()];
        let (renewed, other) = (authority.issue("server", &hosts)?, authority.issue("server", &hosts)?);
        // As cert-manager names the keys.
        let store = async |key: &str| {
            ns.secret(
                "db-server-tls",
                &[("tls.crt", &renewed.certificate), ("tls.key", key), ("ca.crt", &renewed.authority)],
            )
            .await
        };
        store(&other.key).await?;
        etcd.says("SpecAccepted", "SecretProblem", r#""db-server-tls", key "tls.key" is not the key"#).await?;
        throughout(A_WHILE, "new connections", async || etcd.put("key", "value").await.map(drop)).await?;
        assert!(etcd.connect_as(&member, "renewed.test").await?.status().await.is_err());

        store(&renewed.key).await?;
        eventually("the new name", async || Ok(etcd.connect_as(&member, "renewed.test").await?.status().await?))
            .await?;
        etcd.finish(writer).await?;
        assert_eq!(etcd.incarnations().await?, pods);
        Ok(())
    });
}

/// A root and an intermediate CA, and a certificate with each kind of key.
const OPENSSL: &str = r#"
    sign() { openssl req -new -key $1.key -subj /CN=$1 | openssl x509 -req -CA $2.crt -CAkey $2.key -days 1 -extfile <(echo "$3"); }
    for name in root other middle etcd-client; do openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 >$name.key; done
    openssl ecparam -genkey -name prime256v1 >peer.key
    openssl genrsa -traditional 2048 >server.key
    for name in root other; do openssl req -x509 -key $name.key -subj /CN=$name -days 1 >$name.crt; done
    sign middle root basicConstraints=CA:TRUE >middle.crt
    for name in peer server etcd-client; do
      { sign $name middle "subjectAltName=DNS:*.db.$0.svc,DNS:*.db.$0.svc.$1,DNS:db-client.$0.svc" | openssl x509 -text; cat middle.crt; } >$name.crt
      cat other.crt root.crt >$name-ca.crt
    done
    sed -i 's/$/\r/' server* etcd-client*
"#;

#[test]
fn each_kind_of_key_with_chains_and_bundles_serves_members_and_backups() {
    Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
        let folder = tempfile::tempdir()?;
        let made = Command::new("bash")
            .args(["-euc", OPENSSL, &ns.name, &ns.testbed.domain])
            .current_dir(&folder)
            .output()
            .await?;
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let read = |stem: &str, ending: &str| std::fs::read_to_string(folder.path().join(format!("{stem}{ending}")));
        let mut identity = None;
        for (stem, kind) in
            [("peer", "BEGIN EC PRIVATE"), ("server", "BEGIN RSA PRIVATE"), ("etcd-client", "BEGIN PRIVATE")]
        {
            let files = Identity {
                certificate: read(stem, ".crt")?,
                key: read(stem, ".key")?,
                authority: read(stem, "-ca.crt")?,
            };
            assert!(files.key.contains(kind));
            identity.insert(files).store(ns, stem, stem).await?;
        }
        let secrets =
            json!({"member": {"peerSecret": "peer", "serverSecret": "server"}, "operatorSecret": "etcd-client"});
        let etcd = Etcd { tls: identity, ..ns.etcd("db") };
        etcd.apply(json!({}), merged(durable(2), json!({"TLS": {"static": secrets}}))).await?;
        etcd.settled().await?;
        let backup = ns.bucket(Store::S3).await?.backup_spec("copy", &[etcd.url()]);
        ns.put("EtcdBackup", "copy", merged(backup, json!({"clientTLSSecret": "etcd-client"}))).await?;
        ns.succeeded("EtcdBackup", "copy").await?;
        etcd.finish(etcd.writer().await?).await
    });
}

#[test]
fn the_manuals_client_connects() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let etcd = ns.secure_etcd("example").await?;
        etcd.apply(json!({}), merged(durable(1), json!({"TLS": {"auto": {}}, "auth": {"rootSecret": "example-root"}})))
            .await?;
        etcd.settled().await?;
        let client = std::fs::read_to_string(repository().join("examples/client.yaml"))?;
        ns.apply(&client.replace(quorate_core::api::DEFAULT_VERSION, quorate_e2e::chosen_etcd())).await?;
        eventually("the client to see a write", async || {
            etcd.put("/seen", "by-the-client").await?;
            holds!(ns.kubectl(&["logs", "deployment/client"]).await?.contains("by-the-client"), "it has not")
        })
        .await?;
        etcd.finish(etcd.writer().await?).await
    });
}

mod slow {
    use quorate_e2e::{PATIENCE, within};

    use super::*;

    #[test]
    fn a_new_ca_takes_over_on_request_and_the_old_is_refused() {
        journey(async |ns| {
            let etcd = ns.auto_tls_etcd("db");
            etcd.apply(json!({}), merged(short_lived(), json!({"TLS": {"auto": {"lifetime": "2m"}}}))).await?;
            etcd.settled().await?;
            let (writer, members, old) = (etcd.writer().await?, etcd.membership().await?, etcd.identity().await?);
            let old = old.context("nothing is published")?;
            ns.kubectl(&["annotate", "etcdcluster/db", "etcd.database.coreos.com/rotate-ca=now"]).await?;
            etcd.says("Ready", "RotatingCA", "Step 2").await?;
            etcd.finish(writer).await?;

            let new = etcd.identity().await?.context("nothing is published")?;
            assert_eq!(new.authority.matches("BEGIN CERTIFICATE").count(), 1);
            assert_ne!(new.authority, old.authority);
            let outdated = Etcd { tls: Some(Identity { authority: new.authority, ..old }), ..ns.etcd("db") };
            assert!(outdated.put("key", "value").await.is_err());
            assert_eq!(etcd.membership().await?, members);
            Ok(())
        });
    }

    #[test]
    fn secrets_from_another_ca_are_brought_in_without_losing_quorum() {
        journey(async |ns| {
            let etcd = ns.tls_cluster("db", durable(3)).await?;
            let (written, members) = (etcd.writer().await?.stop().await?, etcd.membership().await?);
            let (authority, since) = (Authority::new()?, Timestamp::now());
            // A reconcile between two of the Secrets would begin a rotation to half of them, and restart a member more.
            etcd.edit(json!({"paused": true})).await?;
            etcd.says("Ready", "Paused", "").await?;
            authority.secrets(ns, "db").await?;
            etcd.edit(json!({"paused": false})).await?;
            // Step 1 may never show: RollingOut outranks it, and the restarts can outlast it.
            for (reason, words) in [("RotatingCA", "Step 2"), ("Settled", "")] {
                // Each step lasts two minutes by itself.
                within(PATIENCE * 2, reason, async || etcd.says("Ready", reason, words).await).await?;
            }
            let etcd = Etcd { tls: Some(authority.issue("test", &[])?), ..etcd };
            etcd.settled().await?;
            assert_eq!(etcd.stopped_since(since).await?.len(), 6, "each member restarts twice");
            assert!(!ns.kubectl(&["events", "--for=etcdcluster/db"]).await?.contains("QuorumLost"));
            assert_eq!(etcd.membership().await?, members);
            etcd.check(&written).await
        });
    }
}
