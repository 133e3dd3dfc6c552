//! Volumes fill, grow, change class, and outlive their cluster.

use anyhow::{Result, ensure};
use quorate_e2e::{Etcd, durable, eventually, holds, merged};
use serde_json::{Value, json};

use super::journey;

fn claim(claim: Value) -> Value {
    json!({"pod": {"persistentVolumeClaimSpec": claim}})
}

fn size(size: &str) -> Value {
    claim(json!({"resources": {"requests": {"storage": size}}}))
}

#[test]
fn full_volumes_are_named_and_heal_when_the_claim_is_raised() {
    journey(async |ns| {
        // With a quota of its own, since one that follows the volumes is rolled out.
        let etcd =
            ns.cluster("db", merged(durable(3), merged(size("1Gi"), json!({"etcd": {"quota": "128Mi"}})))).await?;
        let (writer, before) = (etcd.writer().await?, etcd.membership().await?);
        let names = before.names();
        etcd.run_out_of_disk(&names[0]).await?;
        etcd.says("Ready", "VolumeFull", &names[0]).await?;
        writer.progress().await?;
        etcd.run_out_of_disk(&names[1]).await?;
        etcd.says("Available", "VolumeFull", &names[1]).await?;

        etcd.edit(size("100Gi")).await?;
        etcd.says("Ready", "VolumeFull", "at most 64Gi").await?;
        etcd.change(size("2Gi")).await?;
        assert_eq!(etcd.membership().await?, before);
        etcd.finish(writer).await
    });
}

#[test]
fn an_expansion_that_fails_is_named_and_setting_the_size_back_heals_it() {
    journey(async |ns| {
        let etcd = ns.cluster("db", merged(durable(1), size("1Gi"))).await?;
        let pods = etcd.incarnations().await?;
        etcd.edit(size("100Gi")).await?;
        etcd.says("Ready", "VolumeGrowthRefused", "at most 64Gi").await?;
        etcd.change(size("1Gi")).await?;
        assert_eq!(etcd.incarnations().await?, pods);
        Ok(())
    });
}

mod slow {
    use super::*;

    async fn check_claims(etcd: &Etcd, class: &str, capacity: &str) -> Result<()> {
        let claims = etcd.claims().await?;
        for name in etcd.membership().await?.names() {
            let found =
                json!([claims[&name]["spec"]["storageClassName"], claims[&name]["status"]["capacity"]["storage"]]);
            ensure!(found == json!([class, capacity]), "{name} has {found}");
        }
        Ok(())
    }

    #[test]
    fn volumes_grow_in_place_never_shrink_and_change_class_by_replacement() {
        journey(async |ns| {
            // With a quota of its own, since one that follows the volumes is rolled out.
            let small = merged(size("1Gi"), json!({"etcd": {"quota": "128Mi"}}));
            let etcd = ns.cluster("db", merged(durable(3), small)).await?;
            let writer = etcd.writer().await?;
            let (before, pods) = (etcd.membership().await?, etcd.incarnations().await?);
            etcd.change(size("2Gi")).await?;
            check_claims(&etcd, "standard", "2Gi").await?;
            etcd.edit(size("1Gi")).await?;
            etcd.says("SpecAccepted", "VolumeShrinkRefused", "Set it back").await?;
            assert_eq!(etcd.incarnations().await?, pods);

            let status = etcd.change(merged(size("2Gi"), claim(json!({"storageClassName": "local"})))).await?;
            check_claims(&etcd, "local", "2Gi").await?;
            assert_eq!(status["retiredVolumes"], json!(before.names()));

            // This class cannot grow, which must not keep a lost pod from coming back.
            etcd.edit(size("3Gi")).await?;
            etcd.says("Ready", "VolumeGrowthRefused", "resize").await?;
            etcd.delete_pod(&etcd.membership().await?.names()[0]).await?;
            etcd.ready().await?;
            etcd.edit(size("2Gi")).await?;
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_cluster_without_volumes_can_be_given_them() {
        journey(async |ns| {
            let etcd = ns.cluster("db", json!({"size": 1, "ephemeral": true})).await?;
            let writer = etcd.writer().await?;
            etcd.change(json!({"ephemeral": null})).await?;
            etcd.says("Durable", "OnVolumes", "any restart pauses the cluster").await?;
            check_claims(&etcd, "standard", "5Gi").await?;
            etcd.finish(writer).await
        });
    }

    #[test]
    fn a_cluster_created_again_takes_its_volumes_back_unless_they_went_with_it() {
        journey(async |ns| {
            let etcd = ns.cluster("db", durable(3)).await?;
            let id = etcd.settled().await?["clusterID"].clone();
            let (members, written) = (etcd.membership().await?, etcd.writer().await?.stop().await?);

            ns.kubectl(&["delete", "etcdcluster/db"]).await?;
            etcd.apply(json!({}), merged(durable(3), json!({"volumeRetention": "Delete"}))).await?;
            assert_eq!(etcd.settled().await?["clusterID"], id);
            assert_eq!(etcd.membership().await?, members);
            etcd.check(&written).await?;

            ns.kubectl(&["delete", "etcdcluster/db"]).await?;
            eventually("the claims to go", async || holds!(etcd.claims().await?.is_empty(), "some are left")).await
        });
    }
}
