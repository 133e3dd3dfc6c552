//! Bad input is refused when it is applied, or named in a condition.

use quorate_e2e::{Store, durable, merged};
use serde_json::json;

use super::journey;

#[test]
fn what_a_schema_can_tell_is_refused_at_apply() {
    journey(async |ns| {
        // Paused, so that nothing is started.
        let valid = json!({"size": 1, "paused": true});
        ns.put("EtcdCluster", "db", valid.clone()).await?;
        let tls = |settings| json!({"TLS": {"static": settings}});
        for (wrong, words) in [
            (json!({"size": -1}), "spec.size"),
            (json!({"size": 0, "ephemeral": true}), "would lose their data"),
            (json!({"auth": {"users": [{"name": "root"}]}}), "root has every permission"),
            (json!({"auth": {"tokens": "Simple", "tokenLifetime": "1h"}}), "need tokens to be JWT"),
            (json!({"size": 10}), "spec.size"),
            (json!({"ephemeral": true, "pod": {"persistentVolumeClaimSpec": {}}}), "remove one"),
            (json!({"allowFrom": [{}]}), "each entry of spec.allowFrom"),
            (json!({"version": "latest"}), "spec.version"),
            (json!({"replaceAfter": "soon"}), "spec.replaceAfter"),
            (json!({"volumeRetention": "Keep"}), "spec.volumeRetention"),
            (json!({"etcd": {"extraArgs": ["debug"]}}), "spec.etcd.extraArgs"),
            (json!({"pod": {"dnsTimeoutInSecond": 5}}), "unknown field \"spec.pod.dnsTimeoutInSecond\""),
            (json!({"pod": {"labels": {"etcd_node": "a"}}}), "reserved"),
            (json!({"pod": {"tolerations": vec![json!({}); 501]}}), "spec.pod.tolerations: Too many"),
            (json!({"pod": {"priorityClassName": "x".repeat(4097)}}), "spec.pod.priorityClassName: Too long"),
            (json!({"TLS": {"auto": {}}}), "restore a backup of this one"),
            (tls(json!({"operatorSecret": "o"})), "must be set together"),
            (tls(json!({"member": {"peerSecret": "p"}})), "cannot be added or removed"),
        ] {
            let refusal = ns.put("EtcdCluster", "db", merged(valid.clone(), wrong)).await.unwrap_err().to_string();
            assert!(refusal.contains(words), "no {words:?} in {refusal}");
        }
        for name in ["1st", "a.b", &"n".repeat(53)] {
            let refusal = ns.put("EtcdCluster", name, valid.clone()).await.unwrap_err().to_string();
            assert!(refusal.contains("metadata.name must"), "{refusal}");
        }
        let refusal = ns.kubectl(&["scale", "etcdcluster/db", "--replicas=10"]).await.unwrap_err().to_string();
        assert!(refusal.contains("spec.size"), "{refusal}");
        Ok(())
    });
}

#[test]
fn objects_that_are_huge_within_the_limits_are_reported_and_stall_no_other() {
    journey(async |ns| {
        // Just over our limit: the API server needs seconds for each write of a much larger one.
        let term = json!({"matchExpressions": vec![json!({"key": "a", "operator": "Exists"}); 60]});
        let required = json!({"nodeSelectorTerms": vec![term; 30]});
        let pod = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}});
        let names = ["a", "b", "c"];
        for name in names {
            // Created, since an apply would copy it into an annotation.
            let head = json!({"apiVersion": "etcd.database.coreos.com/v1beta2", "kind": "EtcdCluster"});
            let rest = json!({"metadata": {"name": name}, "spec": merged(durable(1), json!({"pod": pod}))});
            ns.objects("EtcdCluster").create(&Default::default(), &serde_json::from_value(merged(head, rest))?).await?;
        }
        for name in names {
            ns.etcd(name).says("Ready", "InvalidObject", "spec.pod.affinity.nodeAffinity is too large").await?;
        }
        // A backup lists the clusters of its namespace.
        let healed = ns.etcd("a");
        healed.change(json!({"pod": {"affinity": null}})).await?;
        let bucket = ns.bucket(Store::S3).await?;
        ns.put("EtcdBackup", "a", bucket.backup_spec("a.db", &[healed.url()])).await?;
        ns.succeeded("EtcdBackup", "a").await?;
        healed.finish(healed.writer().await?).await
    });
}

#[test]
fn an_unparsable_cluster_names_its_field_stalls_no_other_and_heals() {
    journey(async |ns| {
        let broken = ns.etcd("broken");
        broken.apply(json!({}), merged(durable(1), json!({"paused": true}))).await?;
        broken.says("Ready", "Paused", "").await?;
        // The one place where the schema lets any value be stored.
        let record = json!({"status": {"settings": [{"hash": "a", "value": {"version": 3, "image": "i"}}]}});
        let patch = async |patch: serde_json::Value| {
            let patch = format!("--patch={patch}");
            ns.kubectl(&["patch", "etcdcluster/broken", "--subresource=status", "--type=merge", &patch]).await
        };
        patch(record).await?;
        broken.says("Ready", "InvalidObject", "status.settings[0].value.version").await?;

        let other = ns.cluster("other", durable(1)).await?;
        patch(json!({"status": {"settings": null}})).await?;
        broken.edit(json!({"paused": null, "etcd": {"extraArgs": ["--data-dir=/tmp"]}})).await?;
        broken.says("SpecAccepted", "InvalidSpec", "spec.etcd.extraArgs: --data-dir").await?;
        broken.change(json!({"etcd": null})).await?;
        for etcd in [broken, other] {
            etcd.finish(etcd.writer().await?).await?;
        }
        Ok(())
    });
}
