//! Moving in from an etcd that something else manages, as `docs/move-in.md` describes it.

mod slow;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType, MemberAddOptions};
use quorate_e2e::{Etcd, Holder, Journey, Namespace, Operator, Source, Writer, chosen_etcd, eventually, holds, merged};
use serde_json::{Value, json};

use crate::{manual::Manual, shell::Shell};

const PASSWORD: &str = "the-old-one";
const ATTEMPT: Duration = Duration::from_secs(1);

/// The page's first block of this language.
fn on_page(language: &str) -> Result<String> {
    Manual::page("move-in.md")?.first_block(language)
}

fn manifest(spec: Value) -> Result<String> {
    Ok(merged(serde_saphyr::from_str(&on_page("yaml")?)?, json!({"spec": spec})).to_string())
}

async fn source_with_auth(ns: &Namespace, size: usize) -> Result<(Source, Etcd)> {
    let mut source = Source::start(ns, size, chosen_etcd(), "", None).await?;
    source.enable_auth(PASSWORD).await?;
    ns.secret("old-root", &[("password", PASSWORD)]).await?;
    Ok((source, Etcd { password: Some(PASSWORD.into()), ..ns.etcd("example") }))
}

#[test]
fn a_stateful_set_with_auth_moves_in_under_a_writer_with_a_lease_and_a_watch() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (source, new) = source_with_auth(ns, 3).await?;
        let holder = Holder::start(source.etcd.clone()).await?;
        let writer = Writer::through_service(source.etcd.clone(), ATTEMPT).await?;
        let cluster_id = source.etcd.client().await?.status().await?.header().context("no header")?.cluster_id();

        ns.apply(&manifest(json!({}))?).await?;
        new.says("Ready", "Joined", "takeOver").await?;
        assert_eq!(new.membership().await?.voters.len(), 6);
        let repoint = on_page("sh")?.replace("kubectl", &format!("kubectl --namespace {}", ns.name));
        Shell::new(ns)?.says(&repoint, 0, "patched").await?;
        source.hand_over_to(&new).await?;

        let status = new.settled().await?;
        assert_eq!(status["clusterID"], format!("{cluster_id:x}"));
        let written = writer.stop().await?;
        new.check(&written).await?;
        holder.check(&written).await?;
        let published = ns
            .kubectl(&["get", "secret/example-user-root", "--output=go-template={{.data.password | base64decode}}"])
            .await?;
        assert_eq!(published, PASSWORD);
        assert_eq!(ns.get("EtcdCluster", "example").await?["metadata"]["finalizers"], Value::Null);
        ensure!(new.pods().await?.iter().all(|pod| pod.metadata.owner_references.is_some()), "a pod has no owner");
        Ok(())
    });
}

#[test]
fn each_refusal_names_its_cause_and_going_back_leaves_the_source_as_it_was() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (source, new) = source_with_auth(ns, 1).await?;
        let (before, mut client) = (source.etcd.membership().await?, source.etcd.client().await?);
        for number in 0..4 {
            client.put(format!("/large/{number}"), "x".repeat(512 << 10), None).await?;
        }
        ns.secret("wrong", &[("password", "another")]).await?;
        let join = |join: Value| json!({"bootstrap": {"join": join}});
        for (spec, cause) in [
            (join(json!({"endpoints": ["http://nowhere:2379"]})), "does not resolve from the namespace"),
            (join(json!({"endpoints": ["https://old-client:2379"]})), "needs spec.bootstrap.join.clientTLSSecret"),
            (join(json!({"authSecret": "wrong"})), "wants root's password"),
            (join(json!({"authSecret": "absent"})), r#"Secret "absent" does not exist"#),
            (json!({"version": "3.4.23"}), "must join at the source's minor version"),
            (json!({"etcd": {"quota": "2Mi"}}), "too large for this cluster's quota"),
            (json!({"ephemeral": true}), "members without volumes"),
            (json!({"TLS": {"auto": {}}}), "peers use no TLS"),
        ] {
            if spec["version"] == chosen_etcd() {
                continue;
            }
            ns.apply(&manifest(spec)?).await?;
            new.says("Ready", "JoinRefused", cause).await?;
            ns.kubectl(&["delete", "etcdcluster/example"]).await?;
        }
        let same_name = ns.etcd("old");
        same_name.apply(json!({}), merged(json!({"size": 1}), join(json!({"endpoints": ["old-client"]})))).await?;
        same_name.says("Ready", "JoinRefused", "The Service old exists").await?;
        ns.kubectl(&["delete", "etcdcluster/old"]).await?;

        let alarm = async |action| {
            let mut options = AlarmOptions::new();
            options.with_member(before.voters["old-0"]);
            anyhow::Ok(source.etcd.client().await?.alarm(action, AlarmType::Nospace, Some(options)).await?)
        };
        alarm(AlarmAction::Activate).await?;
        ns.apply(&manifest(json!({"size": 2}))?).await?;
        new.says("Ready", "JoinRefused", "NOSPACE").await?;
        let options = MemberAddOptions::new().with_is_learner();
        let learner = client.member_add(["http://other.old:2380"], Some(options)).await?.member().context("none")?.id();
        new.says("Ready", "JoinRefused", "is a learner").await?;
        alarm(AlarmAction::Deactivate).await?;
        assert_eq!(source.etcd.membership().await?.voters, before.voters);
        client.member_remove(learner).await?;

        // Once the cause is gone it goes on by itself. A deletion in the foreground, as Argo CD's, would stop owned pods.
        let writer = Writer::through_service(source.etcd.clone(), ATTEMPT).await?;
        new.until("a voter of ours", |status| status["members"]["ready"][0].is_string()).await?;
        let refusal = new.edit(json!({"bootstrap": null})).await.err().context("the field was removed")?;
        assert!(format!("{refusal:#}").contains("must stay"), "{refusal:#}");
        ns.kubectl(&["delete", "etcdcluster/example", "--cascade=foreground", "--timeout=170s"]).await?;
        assert_eq!(source.etcd.membership().await?, before);
        source.etcd.check(&writer.stop().await?).await?;
        eventually("our objects to go", async || {
            let left = ns
                .kubectl(&["get", "pods,services,configmaps,pdb", "--selector=etcd_cluster=example", "--output=name"])
                .await?;
            holds!(left.is_empty(), "{left}")
        })
        .await
    });
}
