//! Pods that admission changes or refuses.

use std::os::unix::fs::MetadataExt;

use quorate_e2e::{durable, eventually, holds};
use serde_json::json;

use super::journey;

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

#[test]
fn members_take_the_namespaces_user_and_tell_the_autoscaler_that_they_may_be_evicted() {
    journey(async |ns| {
        let (etcd, ephemeral) = tokio::try_join!(
            ns.cluster("db", durable(1)),
            ns.cluster("ephemeral", json!({"size": 1, "ephemeral": true})),
        )?;
        let (member, pods) = (etcd.members().await?.remove(0).name, etcd.incarnations().await?);
        let data = ns.claim_directory(&member).await?.join("data/member/snap/db");
        assert_eq!(i64::from(data.metadata()?.uid()), ns.user);

        assert_eq!(json!(ephemeral.pods().await?[0])["metadata"]["annotations"][SAFE_TO_EVICT], json!(null));
        // As on a pod that an earlier release made.
        ns.kubectl(&["annotate", "pod", &member, &format!("{SAFE_TO_EVICT}-")]).await?;
        eventually("the annotation", async || {
            holds!(json!(etcd.pod(&member).await?)["metadata"]["annotations"][SAFE_TO_EVICT] == "true", "it is absent")
        })
        .await?;
        assert_eq!(etcd.incarnations().await?, pods);

        etcd.change(json!({"pod": {"annotations": {SAFE_TO_EVICT: "false"}}})).await?;
        assert_eq!(json!(etcd.pod(&member).await?)["metadata"]["annotations"][SAFE_TO_EVICT], "false");

        let own = json!({"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}});
        ephemeral.edit(json!({"pod": {"securityContext": own}})).await?;
        ephemeral.says("Ready", "PodRefused", "runAsUser must be in the namespace's range").await.map(drop)
    });
}

mod slow {
    use anyhow::Result;
    use quorate_e2e::{Journey, Namespace, Operator, durable, eventually, holds, kubectl, merged, throughout};
    use serde_json::json;

    use crate::cluster::{A_WHILE, back_up_and_restore};

    /// Gives each new pod of the namespace `ndots: 1` and, ahead of its own container, one that never exits.
    async fn inject_sidecars(ns: &Namespace) -> Result<()> {
        let name = &ns.name;
        ns.apply(&format!(
            r#"
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {{name: {name}}}
spec:
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {name}}}}}
    resourceRules: [{{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}}]
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >
          [JSONPatch{{op: "add", path: "/spec/containers/0", value: Object.spec.containers{{
             name: "proxy", image: "local.test/busybox:1",
             securityContext: Object.spec.containers.securityContext{{
               allowPrivilegeEscalation: false,
               capabilities: Object.spec.containers.securityContext.capabilities{{drop: ["ALL"]}}}}}}}},
           JSONPatch{{op: "add", path: "/spec/terminationGracePeriodSeconds", value: 5}},
           JSONPatch{{op: "add", path: "/spec/dnsConfig", value: Object.spec.dnsConfig{{
             options: [Object.spec.dnsConfig.options{{name: "ndots", value: "1"}}]}}}}]
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {{name: {name}}}
spec: {{policyName: {name}}}
"#
        ))
        .await?;
        eventually("the policy to apply", async || {
            let user = r#"{"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}}"#;
            let container = r#"{"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}"#;
            let spec = format!(
                r#"--overrides={{"spec": {{"securityContext": {user}, "containers": [{{"name": "a", "image": "a", "securityContext": {container}}}]}}}}"#
            );
            let pod = ns.kubectl(&["run", "trial", "--image=a", &spec, "--dry-run=server", "--output=json"]).await?;
            holds!(pod.contains("proxy"), "{pod}")
        })
        .await
    }

    #[test]
    fn an_injected_sidecar_and_a_late_network_harm_neither_members_nor_a_restore() {
        Journey::alone().run(async |ns| {
            inject_sidecars(ns).await?;
            let etcd = ns.etcd("db");
            // As behind a proxy that is not up yet: etcd runs, and can reach nobody.
            ns.testbed.stop_dns().await?;
            etcd.apply(json!({}), durable(3)).await?;
            etcd.says("Ready", "Bootstrapping", "does not answer").await?;
            throughout(std::time::Duration::from_secs(20), "no quorum", async || {
                holds!(etcd.status().await?["healthy"] == 0, "it formed")
            })
            .await?;
            ns.testbed.start_dns().await?;

            etcd.settled().await?;
            for pod in etcd.pods().await? {
                assert_eq!(json!(pod)["spec"]["containers"][0]["name"], "proxy");
            }
            throughout(A_WHILE, "no rollout", async || {
                let stopped = etcd.stopped_since(ns.created).await?;
                holds!(stopped.is_empty(), "{stopped:?} were stopped")
            })
            .await?;
            back_up_and_restore(&etcd).await?;
            kubectl(&["delete", "mutatingadmissionpolicy,mutatingadmissionpolicybinding", &ns.name]).await.map(drop)
        });
    }

    #[test]
    fn any_user_id_will_do_for_members_and_for_a_restore() {
        Journey::using(Operator::ALL).run(async |ns| {
            let id = 1_000_660_000;
            let user = json!({"runAsNonRoot": true, "runAsUser": id, "fsGroup": id, "seccompProfile": {"type": "RuntimeDefault"}});
            let etcd = ns.cluster("db", merged(durable(1), json!({"pod": {"securityContext": user}}))).await?;
            back_up_and_restore(&etcd).await?;
            let data = ns.claim_directory(&etcd.membership().await?.names()[0]).await?.join("data/member/snap/db");
            assert_eq!(std::os::unix::fs::MetadataExt::uid(&data.metadata()?), id);
            Ok(())
        });
    }

    #[test]
    fn a_refusal_by_pod_security_or_a_quota_shows_in_status_and_heals() {
        Journey::using([Operator::Cluster]).run(async |ns| {
            ns.kubectl(&["create", "quota", "few", "--hard=persistentvolumeclaims=0"]).await?;
            ns.kubectl(&["wait", "quota/few", "--for=jsonpath={.status.hard}", "--timeout=3m"]).await?;
            let etcd = ns.etcd("db");
            etcd.apply(json!({}), merged(durable(3), json!({"pod": {"securityContext": {"runAsUser": 0}}}))).await?;
            etcd.says("Ready", "VolumeRefused", "exceeded quota").await?;
            ns.kubectl(&["delete", "quota/few"]).await?;
            etcd.says("Ready", "PodRefused", "violates PodSecurity").await?;
            etcd.change(json!({"pod": {"securityContext": null}})).await?;
            etcd.finish(etcd.writer().await?).await
        });
    }
}
