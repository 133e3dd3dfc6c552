//! Sources that are further away.

use std::process::Stdio;

use anyhow::{Context, Result};
use etcd_client::Client;
use quorate_e2e::{
    Authority, ETCD_3_4, Etcd, Holder, Journey, LocalEtcd, Namespace, Operator, Source, Writer, chosen_etcd, eventually,
};
use quorate_net::testing::reserve;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{ATTEMPT, manifest, source_with_auth};

fn joining(size: usize, endpoint: &str) -> Value {
    json!({"size": size, "bootstrap": {"join": {"endpoints": [endpoint]}}})
}

#[test]
fn five_members_with_tls_in_another_namespace_move_in_under_their_own_ca() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (theirs, authority) = (Namespace::create(&ns.testbed, "source").await?, Authority::new()?);
        let source =
            Source::start(&theirs, 5, chosen_etcd(), &format!(".{}.svc", theirs.name), Some(&authority)).await?;
        let new = Etcd { tls: source.etcd.tls.clone(), ..ns.etcd("example") };
        new.tls.as_ref().context("no certificate")?.store(ns, "old-client-tls", "etcd-client").await?;
        let mut spec = joining(3, &source.etcd.url());
        spec["bootstrap"]["join"]["clientTLSSecret"] = json!("old-client-tls");

        new.apply(json!({}), spec.clone()).await?;
        new.says("Ready", "JoinRefused", "peerSecret must be from their CA").await?;
        ns.kubectl(&["delete", "etcdcluster/example"]).await?;
        spec["TLS"] = Authority::new()?.secrets(ns, "example").await?;
        new.apply(json!({}), spec).await?;
        new.says("Ready", "JoinRefused", "cannot be reached").await?;

        let before = Writer::through_service(source.etcd.clone(), ATTEMPT).await?;
        authority.peer_secret(ns, "example").await?;
        new.says("Ready", "Joined", "").await?;
        // The other two Secrets are corrected only now.
        authority.secrets(ns, "example").await?;
        for (reason, words) in [("RollingOut", ""), ("RotatingCA", "Step 2"), ("RollingOut", ""), ("Joined", "")] {
            new.says("Ready", reason, words).await?;
        }
        Authority::new()?.peer_secret(ns, "example").await?;
        new.says("Ready", "RotatingCA", "may not trust another CA for peers").await?;
        authority.peer_secret(ns, "example").await?;
        new.says("Ready", "Joined", "").await?;
        let (before, holder) = (before.stop().await?, Holder::start(new.clone()).await?);
        let writer = Writer::through_service(new.clone(), ATTEMPT).await?;
        source.hand_over_to(&new).await?;
        new.settled().await?;
        let written = writer.stop().await?;
        new.check(&before).await?;
        new.check(&written).await?;
        holder.check(&written).await?;
        theirs.delete().await
    });
}

#[test]
fn one_member_of_3_4_hands_over_to_one_after_ours_was_removed_and_went_back() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let source = Source::start(ns, 1, ETCD_3_4, "", None).await?;
        let (new, before) = (ns.etcd("example"), source.etcd.membership().await?);
        let writer = Writer::through_service(source.etcd.clone(), ATTEMPT).await?;
        new.apply(json!({}), joining(1, "old-client")).await?;
        new.says("Ready", "Joined", "").await?;
        let ours =
            new.membership().await?.voters.into_iter().find(|(name, _)| name != "old-0").context("none of ours")?;
        eventually("the removal", async || Ok(source.etcd.client().await?.member_remove(ours.1).await?)).await?;
        new.says("Ready", "Joined", &format!("Something else took {} out", ours.0)).await?;

        new.edit(json!({"size": 0})).await?;
        new.says("Ready", "Hibernated", "have left the source").await?;
        assert_eq!(source.etcd.membership().await?, before);

        new.edit(json!({"size": 1, "version": chosen_etcd()})).await?;
        let status = new.says("Ready", "Joined", "").await?;
        assert_eq!(status["currentVersion"], ETCD_3_4);
        let written = writer.stop().await?;
        source.hand_over_to(&new).await?;
        assert_eq!(new.settled().await?["currentVersion"], chosen_etcd());
        new.check(&written).await
    });
}

#[test]
fn a_short_name_in_another_namespace_is_refused() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let theirs = Namespace::create(&ns.testbed, "source").await?;
        let (source, _) = source_with_auth(&theirs, 1).await?;
        ns.secret("old-root", &[("password", super::PASSWORD)]).await?;
        ns.apply(&manifest(joining(3, &source.etcd.url()))?).await?;
        ns.etcd("example").says("Ready", "JoinRefused", "old-0.old:2379 does not resolve").await?;
        theirs.delete().await
    });
}

/// An etcd beside the testbed's control plane, which no Kubernetes object describes.
async fn start_outside(ns: &Namespace) -> Result<(Child, TempDir, String, Client)> {
    let [clients, peers] = [(); 2].map(|()| format!("http://{}", reserve(ns.testbed.hub)));
    let data = TempDir::new()?;
    let process = Command::new(LocalEtcd::usual_program()?)
        .args(["--name=outside", "--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers])
        .args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients])
        .args([format!("--initial-cluster=outside={peers}"), format!("--data-dir={}", data.path().display())])
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let mut client = quorate_core::etcd::connect(&clients, None).await?;
    eventually("etcd to answer", async || Ok(client.put("/outside", "kept", None).await?)).await?;
    Ok((process, data, clients, client))
}

#[test]
fn an_etcd_outside_kubernetes_moves_in() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (mut process, _data, url, _) = start_outside(ns).await?;
        let new = ns.etcd("example");
        new.apply(json!({}), joining(3, &url)).await?;
        new.says("Ready", "Joined", "").await?;
        let writer = Writer::through_service(new.clone(), ATTEMPT).await?;
        new.edit(json!({"bootstrap": {"join": {"takeOver": true}}})).await?;
        new.says("Ready", "TakingOver", "Stop outside").await?;
        process.kill().await?;
        new.finish(writer).await?;
        assert_eq!(new.read("/outside").await?["/outside"], "kept");
        Ok(())
    });
}

#[test]
fn a_source_that_cannot_resolve_our_names_gets_no_voter() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (_process, _data, url, mut client) = start_outside(ns).await?;
        let (new, mut spec) = (ns.etcd("example"), joining(3, &url));
        spec["pod"] = json!({"ClusterDomain": ".elsewhere.invalid"});
        new.apply(json!({}), spec).await?;
        new.says("Ready", "JoinRefused", "cannot reach our learner").await?;
        assert_eq!(client.member_list().await?.members().len(), 1);
        Ok(())
    });
}
