//! The shortest manifest on a Kubernetes that has no zones, or no default storage class.

mod slow {
    use std::collections::BTreeSet;

    use anyhow::Result;
    use quorate_e2e::{Etcd, Journey, Testbed, chosen_etcd, condition, kubectl};
    use serde_json::json;

    async fn nodes(etcd: &Etcd) -> Result<BTreeSet<String>> {
        Ok(etcd.members().await?.into_iter().map(|member| member.node).collect())
    }

    #[test]
    fn without_zones_members_take_different_nodes_and_status_tells_when_they_cannot() {
        Journey::alone().run(async |ns| {
            ns.testbed.drop_zones().await?;
            // The scheduler favours the node with the most room, which would draw every member to the third.
            for node in &Testbed::NODES[..2] {
                ns.idle_pod(node, json!({"nodeName": node}), "1").await?;
            }
            let etcd = ns.cluster("db", json!({"size": 3})).await?;
            assert_eq!(nodes(&etcd).await?, Testbed::NODES.map(String::from).into());
            etcd.says("Spread", "Spread", "").await?;

            // The spread is only preferred, so a cluster still starts on one node.
            kubectl(&["cordon", "n1", "n2"]).await?;
            let crowded = ns.cluster("crowded", json!({"size": 3})).await?;
            crowded.says("Spread", "OneNode", "n3").await?;
            Ok(())
        });
    }

    #[test]
    fn without_a_default_class_status_names_both_ways_out_and_each_works() {
        Journey::alone().run(async |ns| {
            ns.testbed.drop_default_class().await?;
            let (classed, ephemeral) = (ns.etcd("classed"), ns.etcd("ephemeral"));
            for etcd in [&classed, &ephemeral] {
                etcd.apply(json!({}), json!({"size": 1, "version": chosen_etcd()})).await?;
            }
            for etcd in [&classed, &ephemeral] {
                etcd.says("Ready", "NoStorageClass", "storageClassName").await?;
                etcd.says("Ready", "NoStorageClass", "ephemeral: true").await?;
                assert_eq!(etcd.members().await?, [], "a member runs with no volume");
            }

            classed.edit(json!({"pod": {"persistentVolumeClaimSpec": {"storageClassName": "local"}}})).await?;
            ephemeral.edit(json!({"ephemeral": true})).await?;
            for (etcd, durable) in [(&classed, "True"), (&ephemeral, "False")] {
                assert_eq!(condition(&etcd.settled().await?, "Durable")["status"], durable);
                etcd.finish(etcd.writer().await?).await?;
            }
            Ok(())
        });
    }
}
