//! Taking the place of coreos/etcd-operator: its lock, Deployments, CRDs, stored objects and backups.

mod slow;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Endpoints;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use quorate_e2e::{Namespace, Operator, eventually, kubectl};
use serde_json::{Value, json};

const RECORD: &str = "control-plane.alpha.kubernetes.io/leader";

/// The name of the old program, and of its lock.
fn old_name(operator: Operator) -> String {
    format!("etcd-{}", operator.name().trim_start_matches("cluster-"))
}

fn plural(operator: Operator) -> String {
    format!("{}s", operator.kind().to_lowercase())
}

fn crd(operator: Operator) -> String {
    format!("{}.etcd.database.coreos.com", plural(operator))
}

/// Renews the locks as the old operator does, for as long as `meanwhile` takes.
async fn while_old_operator_runs<T>(
    ns: &Namespace,
    operators: &[Operator],
    meanwhile: impl Future<Output = Result<T>>,
) -> Result<T> {
    let renew = async || {
        let now = format!("{:.0}", Timestamp::now());
        let record = json!({"holderIdentity": "old-pod", "leaseDurationSeconds": 15, "renewTime": now});
        for name in operators.iter().copied().map(old_name) {
            let metadata = json!({"name": name, "annotations": {RECORD: record.to_string()}});
            let lock = Patch::Apply(json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata}));
            ns.api::<Endpoints>().patch(&name, &PatchParams::apply("old").force(), &lock).await?;
        }
        anyhow::Ok(())
    };
    renew().await?;
    let renewals = async {
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            renew().await?;
        }
    };
    tokio::select! {
        outcome = meanwhile => outcome,
        failure = renewals => failure,
    }
}

async fn lock_record(ns: &Namespace, operator: Operator) -> Result<Value> {
    let lock = ns.api::<Endpoints>().get(&old_name(operator)).await?;
    Ok(serde_json::from_str(lock.annotations().get(RECORD).context("the lock has no record")?)?)
}

/// Waits for an install to say why it stands by.
async fn stands_by(ns: &Namespace, operator: Operator, install: &str) -> Result<()> {
    let about = format!("--field-selector=reason=OldOperatorRunning,involvedObject.name={}", old_name(operator));
    eventually(&format!("{install} to stand by"), async || {
        let notes = ns.kubectl(&["get", "events", &about, "--output=jsonpath={.items[*].message}"]).await?;
        ensure!(notes.contains(install) && notes.contains("\"old-pod\""), "the events say {notes:?}");
        Ok(())
    })
    .await
}

/// Runs `test` with no operator installed and with CRDs that have no schema. The charts are back afterwards.
async fn with_old_crds(ns: &Namespace, test: impl Future<Output = Result<()>>) -> Result<()> {
    for operator in Operator::ALL {
        // The CRD goes first, while there is an operator to remove finalizers.
        kubectl(&["delete", "crd", &crd(operator)]).await?;
        ns.operator(operator).uninstall().await?;
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let spec = json!({
            "group": "etcd.database.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": operator.kind(), "plural": plural(operator)},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}],
        });
        let (version, metadata) = ("apiextensions.k8s.io/v1", json!({"name": crd(operator)}));
        let old =
            json!({"apiVersion": version, "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec});
        ns.apply(&old.to_string()).await?;
        kubectl(&["wait", "crd", &crd(operator), "--for=condition=Established"]).await?;
    }
    let outcome = std::panic::AssertUnwindSafe(test).catch_unwind().await;
    let installed = install_charts(ns).await;
    outcome.unwrap_or_else(|_| Err(anyhow!("the test panicked, see above"))).and(installed)
}

/// As docs/migration.md says to.
async fn install_charts(ns: &Namespace) -> Result<()> {
    for install in Operator::ALL.map(|operator| ns.operator(operator)) {
        if install.leases().get_opt(&install.name()).await?.is_none() {
            install.deploy(&["--take-ownership", "--force-conflicts"]).await?;
        }
    }
    Ok(())
}
