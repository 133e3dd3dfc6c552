//! What the old operator stored outlives the change of the CRDs.

use anyhow::{Result, ensure};
use kube::{ResourceExt, api::DynamicObject};
use quorate_e2e::{Journey, Namespace, Operator, condition, eventually};
use serde_json::json;

use crate::legacy::{install_charts, with_old_crds};

async fn stored(ns: &Namespace) -> Result<Vec<(&'static str, DynamicObject)>> {
    let mut all = Vec::new();
    for kind in Operator::ALL.map(Operator::kind) {
        all.extend(ns.objects(kind).list(&Default::default()).await?.into_iter().map(|object| (kind, object)));
    }
    Ok(all)
}

#[test]
fn the_charts_take_over_the_old_crds_and_each_object_loads_and_can_be_edited_and_deleted() {
    Journey::alone().run(async |ns| {
        with_old_crds(ns, async {
            // Not `kubectl apply`, which would drop the nulls.
            for object in serde_saphyr::from_multiple::<serde_json::Value>(include_str!("objects.yaml"))? {
                let kind = object["kind"].as_str().unwrap().to_owned();
                ns.objects(&kind).create(&Default::default(), &serde_json::from_value(object)?).await?;
            }
            let before = stored(ns).await?;
            assert_eq!(before.len(), 8);
            install_charts(ns).await?;

            for (kind, old) in &before {
                let name = old.name_any();
                eventually(&format!("{kind} {name} to be answered"), async || {
                    let now = ns.get(kind, &name).await?;
                    ensure!(now["metadata"]["uid"] == json!(old.uid()), "it is another object");
                    match old.labels().get("expect") {
                        Some(reason) => ensure!(condition(&now["status"], "Ready")["reason"] == *reason, "{now:#}"),
                        None => ensure!(now["status"]["controlPaused"] == true, "{now:#}"),
                    }
                    ensure!(condition(&now["status"], "Available")["status"] != "True", "{now:#}");
                    Ok(())
                })
                .await?;
                ns.kubectl(&["annotate", kind, &name, "edited=yes"]).await?;
            }
            for name in ["running", "1-name.that-no-service-could-have", "refused"] {
                ns.edit("EtcdCluster", name, json!({"size": 5})).await?;
            }
            ns.edit("EtcdBackup", "once", json!({"s3": {"awsSecret": "other"}})).await?;
            ns.edit("EtcdBackup", "periodic", json!({"backupPolicy": {"maxBackups": 5}})).await?;
            ns.edit("EtcdRestore", "running", json!({"s3": {"awsSecret": "other"}})).await?;

            let all = "etcdclusters,etcdbackups,etcdrestores";
            ns.kubectl(&["delete", all, "--all", "--cascade=foreground", "--timeout=3m"]).await?;
            ensure!(stored(ns).await?.is_empty());
            Ok(())
        })
        .await
    });
}
