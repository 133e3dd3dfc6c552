//! An old Deployment with only its image changed.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use quorate_e2e::{Journey, Namespace, Operator, durable, eventually, kubectl};

use crate::legacy::{crd, lock_record, stands_by, while_old_operator_runs, with_old_crds};

/// Waits for lines of a container's log that hold `text`.
async fn says(ns: &Namespace, container: &str, text: &str) -> Result<Vec<String>> {
    eventually(&format!("{container} to say {text:?}"), async || {
        let log = ns.kubectl(&["logs", "deployment/etcd-operator", "--container", container]).await?;
        let lines: Vec<_> = log.lines().filter(|line| line.contains(text)).map(str::to_owned).collect();
        ensure!(!lines.is_empty(), "{log}");
        Ok(lines)
    })
    .await
}

async fn is_upgraded(operator: Operator) -> Result<bool> {
    let subresources = "--output=jsonpath={.spec.versions[0].subresources}";
    Ok(kubectl(&["get", "crd", &crd(operator), subresources]).await?.contains("status"))
}

async fn start_beside_the_old_operator(ns: &Namespace) -> Result<()> {
    let (since, account) = (Timestamp::now(), format!("--serviceaccount={}:default", ns.name));
    kubectl(&["label", "--overwrite", "namespace", &ns.name, "pod-security.kubernetes.io/enforce=baseline"]).await?;
    kubectl(&["delete", "clusterrolebinding", "old-operator", "--ignore-not-found"]).await?;
    kubectl(&["create", "clusterrolebinding", "old-operator", "--clusterrole=old-operator", &account]).await?;
    ns.apply(include_str!("deployment.yaml")).await?;
    // Or a rolling update would never stop the old pod.
    ns.kubectl(&["rollout", "status", "deployment/etcd-operator", "--timeout=3m"]).await?;
    for (container, lacking) in [
        (
            "cluster",
            &["update etcdclusters/status", "poddisruptionbudgets", "create, patch, delete secrets", "leases"][..],
        ),
        ("backup", &["update etcdbackups/status", "create events (events.k8s.io)"]),
        ("restore", &["update etcdrestores/status"]),
    ] {
        let said = says(ns, container, "permissions that it lacks").await?;
        assert!(said.len() == 1 && lacking.iter().all(|right| said[0].contains(right)), "{said:#?}");
        assert!(!said[0].contains("endpoints") && !said[0].contains("customresourcedefinitions"), "{said:#?}");
    }

    kubectl(&["apply", "--filename=examples/migration/rights.yaml"]).await?;
    ns.kubectl(&["create", "rolebinding", "quorate-migration", "--clusterrole=quorate-migration", &account]).await?;
    for operator in Operator::ALL {
        stands_by(ns, operator, &format!("{}/quorate-{}", ns.name, operator.name())).await?;
        says(ns, operator.name().trim_end_matches("-operator"), "holding the lease").await?;
    }
    let mut writes = ns.testbed.writes_since(since).await?;
    writes.retain(|write| !["leases", "events"].contains(&write.resource.as_str()));
    ensure!(writes.is_empty(), "{writes:?}");
    Ok(())
}

#[test]
fn an_old_deployment_runs_with_only_its_image_changed() {
    Journey::alone().run(async |ns| {
        with_old_crds(ns, async {
            while_old_operator_runs(ns, &Operator::ALL, start_beside_the_old_operator(ns)).await?;

            says(ns, "restore", "is that of coreos/etcd-operator").await?;
            says(ns, "cluster", "is up to date").await?;
            says(ns, "backup", "is up to date").await?;
            for operator in Operator::ALL {
                assert_eq!(is_upgraded(operator).await?, operator != Operator::Restore, "{operator:?}");
                let holder = format!("quorate:{}/quorate-{}", ns.name, operator.name());
                assert_eq!(lock_record(ns, operator).await?["holderIdentity"], holder);
            }
            kubectl(&["replace", "--filename=charts/restore-operator/crd.yaml"]).await?;

            // The seed runs the image that the restore operator found in its own pod.
            crate::cluster::back_up_and_restore(&ns.cluster("db", durable(1)).await?).await?;
            let restarts = "--output=jsonpath={.items[*].status.containerStatuses[*].restartCount}";
            assert_eq!(ns.kubectl(&["get", "pods", "--selector=name=etcd-operator", restarts]).await?, "0 0 0");

            ns.kubectl(&["delete", "etcdrestores", "--all"]).await?;
            ns.kubectl(&["delete", "deployment/etcd-operator", "--cascade=foreground"]).await?;
            kubectl(&["delete", "clusterrolebinding/old-operator", "clusterrole/old-operator"]).await.map(drop)
        })
        .await
    });
}
