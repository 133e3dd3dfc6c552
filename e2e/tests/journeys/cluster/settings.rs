//! Each setting reaches the pods when it is set, changed and unset.

mod slow {
    use anyhow::Result;
    use quorate_e2e::{ETCD, Etcd, Journey, Operator, durable, kubectl, merged};
    use serde_json::{Value, json};

    use crate::cluster::journey;

    /// A field of `spec.pod`, a value for it, where that shows in the pod, and as what.
    struct Case {
        field: &'static str,
        value: Value,
        pointer: &'static str,
        shown: Value,
    }

    /// Every field but the claim, with values that differ from one `round` to the next.
    fn cases(round: usize, priority_class: &str) -> Vec<Case> {
        let word = ["one", "two"][round];
        let whole = |field, pointer, value: Value| Case { field, pointer, shown: value.clone(), value };
        let part = |field, value, pointer, shown| Case { field, value, pointer, shown };
        let elsewhere = json!({"key": word, "operator": "DoesNotExist"});
        let required = json!({"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]});
        let spread = json!({"maxSkew": round + 2, "topologyKey": word, "whenUnsatisfiable": "ScheduleAnyway"});
        let user = json!({"runAsNonRoot": true, "runAsUser": 1000, "supplementalGroups": [round + 7], "seccompProfile": {"type": "RuntimeDefault"}});
        let container =
            json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "runAsGroup": round + 7});
        let busybox = ["local.test/busybox:1", "busybox:1.28.0-glibc"][round];
        let selector = [json!({"kubernetes.io/os": "linux"}), json!({"kubernetes.io/hostname": "n2"})];
        vec![
            part("labels", json!({"tier": word}), "/metadata/labels/tier", json!(word)),
            part("annotations", json!({"note": word}), "/metadata/annotations/note", json!(word)),
            whole("nodeSelector", "/spec/nodeSelector", selector[round].clone()),
            whole(
                "affinity",
                "/spec/affinity",
                json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}),
            ),
            whole("topologySpreadConstraints", "/spec/topologySpreadConstraints", json!([spread])),
            part("tolerations", json!([{"key": word, "operator": "Exists"}]), "/spec/tolerations/0/key", json!(word)),
            whole(
                "resources",
                "/spec/initContainers/0/resources",
                json!({"requests": {"cpu": "20m", "memory": format!("{}Mi", round + 40)}, "limits": {"memory": "1Gi"}}),
            ),
            part("etcdEnv", json!([{"name": "NOTE", "value": word}]), "/spec/containers/0/env/3/value", json!(word)),
            whole("securityContext", "/spec/securityContext", user),
            whole("containerSecurityContext", "/spec/containers/0/securityContext", container),
            whole("priorityClassName", "/spec/priorityClassName", json!(format!("{priority_class}-{word}"))),
            whole("serviceAccountName", "/spec/serviceAccountName", json!(word)),
            whole("imagePullSecrets", "/spec/imagePullSecrets", json!([{"name": word}])),
            whole("busyboxImage", "/spec/initContainers/0/image", json!(busybox)),
            part(
                "DNSTimeoutInSecond",
                json!(round + 60),
                "/spec/initContainers/0/command/4",
                json!((round + 60).to_string()),
            ),
        ]
    }

    async fn only_pod(etcd: &Etcd) -> Result<Value> {
        Ok(json!(etcd.pod(&etcd.membership().await?.names()[0]).await?))
    }

    #[test]
    fn every_pod_field_takes_effect_when_set_changed_and_unset() {
        Journey::using([Operator::Cluster]).run(async |ns| {
            let etcd = ns.cluster("db", durable(1)).await?;
            let writer = etcd.writer().await?;
            let plain = only_pod(&etcd).await?;
            for (round, word) in ["one", "two"].into_iter().enumerate() {
                kubectl(&["create", "priorityclass", &format!("{}-{word}", ns.name), "--preemption-policy=Never"])
                    .await?;
                ns.kubectl(&["create", "serviceaccount", word]).await?;
                let cases = cases(round, &ns.name);
                let pod: Value = cases.iter().map(|case| (case.field, case.value.clone())).collect();
                etcd.apply(json!({}), merged(durable(1), json!({"pod": pod}))).await?;
                etcd.settled().await?;
                let pod = only_pod(&etcd).await?;
                for Case { field, pointer, shown, .. } in cases {
                    assert_eq!(pod.pointer(pointer), Some(&shown), "{field}");
                }
                assert_eq!(pod["spec"]["containers"][0]["resources"], pod["spec"]["initContainers"][0]["resources"]);
            }

            etcd.apply(json!({}), durable(1)).await?;
            etcd.settled().await?;
            let pod = only_pod(&etcd).await?;
            for Case { field, pointer, .. } in cases(0, &ns.name) {
                assert_eq!(pod.pointer(pointer), plain.pointer(pointer), "{field}");
            }
            kubectl(&["delete", "priorityclass", &format!("{}-one", ns.name), &format!("{}-two", ns.name)]).await?;
            etcd.finish(writer).await
        });
    }

    #[test]
    fn the_image_flags_anti_affinity_and_domain_take_effect_and_can_be_unset() {
        journey(async |ns| {
            let etcd = ns.cluster("db", merged(durable(1), json!({"version": ETCD}))).await?;
            let writer = etcd.writer().await?;
            let image = format!("quay.io/coreos/etcd:v{}", quorate_e2e::ETCD_OLDER_PATCH);
            let domain = format!(".{}", ns.testbed.domain);
            let shown = async || {
                let spec = only_pod(&etcd).await?["spec"].take();
                let command = spec["containers"][0]["command"].to_string();
                let has = |words: &str| command.contains(words);
                let flags = [has("--snapshot-count=500"), has(&format!(".svc{domain}:2380"))];
                anyhow::Ok(json!([
                    spec["containers"][0]["image"],
                    spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"].is_array(),
                    flags
                ]))
            };

            // etcd exits if it gets a setting both as a flag and as a variable.
            let variable = json!([{"name": "ETCD_SNAPSHOT_COUNT", "value": "900"}]);
            let pod = json!({"antiAffinity": true, "ClusterDomain": domain, "etcdEnv": variable});
            etcd.change(json!({"image": image, "etcd": {"extraArgs": ["--snapshot-count=500"]}, "pod": pod})).await?;
            assert_eq!(shown().await?, json!([image, true, [true, true]]));

            etcd.change(json!({"image": null, "etcd": null, "pod": {"antiAffinity": null, "ClusterDomain": null}}))
                .await?;
            assert_eq!(shown().await?, json!([format!("quay.io/coreos/etcd:v{ETCD}"), false, [false, false]]));
            etcd.finish(writer).await
        });
    }
}
