//! Taking over the running clusters of coreos/etcd-operator.

mod fixture;
mod slow;

use anyhow::Result;
use jiff::Timestamp;
use quorate_e2e::{Authority, Etcd, Journey, Namespace, Operator, Writer, eventually, holds, merged};
use serde_json::{Value, json};

use self::fixture::MEMBERS;

fn volumes() -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({"pod": {"persistentVolumeClaimSpec": claim}})
}

async fn old_cluster(ns: &Namespace, version: &str, has_tls: bool, spec: Value) -> Result<Etcd> {
    let (mut etcd, mut spec) = (ns.etcd("db"), merged(json!({"version": version}), spec));
    if has_tls {
        let authority = Authority::new()?;
        spec["TLS"] = authority.secrets(ns, "db").await?;
        etcd.tls = Some(authority.issue("test", &[])?);
    }
    fixture::start(&etcd, spec).await?;
    Ok(etcd)
}

pub async fn adopted_cluster(ns: &Namespace) -> Result<Etcd> {
    let etcd = old_cluster(ns, "3.4.23", false, json!({})).await?;
    adopt(&etcd, "Settled").await?;
    Ok(etcd)
}

/// Hands the cluster over under a writer, and checks that nobody noticed.
async fn adopt(etcd: &Etcd, ready: &str) -> Result<()> {
    let (pods, members, since) = (etcd.incarnations().await?, etcd.membership().await?, Timestamp::now());
    let writer = Writer::reconnecting(etcd.clone()).await?;
    fixture::hand_over(etcd).await?;
    let status = etcd.says("Ready", ready, "").await?;
    assert_eq!((&status["adopted"], &status["members"]["ready"]), (&json!(true), &json!(MEMBERS)));
    let written = writer.stop().await?;
    assert_eq!(written.failed, 0, "{:?}", written.last_error);
    assert_eq!((etcd.incarnations().await?, etcd.membership().await?), (pods, members));
    assert_eq!(etcd.stopped_since(since).await?, [""; 0]);
    let found = etcd.read(&written.prefix).await?;
    assert!(written.keys().all(|(key, value)| found.get(&key) == Some(&value)));
    Ok(())
}

#[test]
fn members_are_adopted_unnoticed_and_a_lost_one_comes_back_on_its_volume() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let etcd = old_cluster(ns, "3.4.23", true, volumes()).await?;
        adopt(&etcd, "Settled").await?;
        let claims = etcd.claims().await?;
        assert!(claims.values().all(|claim| claim["metadata"]["ownerReferences"].is_null()), "{claims:#?}");

        let (writer, members, pods) = (etcd.writer().await?, etcd.membership().await?, etcd.incarnations().await?);
        etcd.signal(MEMBERS[0], "KILL").await?;
        eventually("a pod of our own", async || {
            holds!(json!(etcd.pod(MEMBERS[0]).await?)["spec"]["restartPolicy"] == "Always", "it is the old one")
        })
        .await?;
        etcd.finish(writer).await?;
        let pod = json!(etcd.pod(MEMBERS[0]).await?);
        assert!(pod["spec"]["securityContext"]["runAsUser"].is_null(), "{pod:#}");
        assert!(!pod["spec"].to_string().contains("auto-compaction"), "{pod:#}");
        assert_eq!(etcd.membership().await?, members);
        assert_eq!(etcd.incarnations().await?.split_off(MEMBERS[1]), pods.clone().split_off(MEMBERS[1]));
        Ok(())
    });
}
