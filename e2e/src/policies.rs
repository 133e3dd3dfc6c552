//! The rules that a platform's team puts on a namespace.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{LimitRange, ResourceQuota};
use serde_json::{Value, from_value, json};

use crate::{Namespace, eventually};

/// The first of the range that a namespace is assigned, if it is assigned one.
pub(crate) const ASSIGNED_USER: i64 = 1_000_660_000;

/// The metadata that brings a namespace under `testbed/user-range.yaml`.
pub(crate) fn user_range() -> Value {
    let range = format!("{ASSIGNED_USER}/10000");
    json!({
        "labels": {"quorate.test/user-range": "true"},
        "annotations": {"openshift.io/sa.scc.uid-range": range, "openshift.io/sa.scc.supplemental-groups": range},
    })
}

impl Namespace {
    /// No CPU limit is set, since throttling would distort the benchmarks.
    pub(crate) async fn limit(&self) -> Result<()> {
        let limits = json!({"metadata": {"name": "platform"}, "spec": {"limits": [{
            "type": "Container",
            "min": {"cpu": "10m", "memory": "32Mi"},
            "defaultRequest": {"cpu": "10m", "memory": "128Mi"},
            "default": {"memory": "4Gi"},
            "maxLimitRequestRatio": {"memory": "32"},
        }]}});
        self.api::<LimitRange>().create(&Default::default(), &from_value(limits)?).await?;

        // It has room for any test. It still refuses a container that lacks one of these figures.
        let quota = json!({"metadata": {"name": "platform"}, "spec": {"hard": {
            "pods": "5k", "requests.cpu": "100", "requests.memory": "1Ti", "limits.memory": "32Ti",
            "persistentvolumeclaims": "5k", "requests.storage": "32Ti",
        }}});
        let quotas = self.api::<ResourceQuota>();
        quotas.create(&Default::default(), &from_value(quota)?).await?;
        eventually("the quota to be counted, before which nothing is admitted", async || {
            ensure!(quotas.get("platform").await?.status.is_some_and(|status| status.used.is_some()), "it is not");
            Ok(())
        })
        .await
    }

    /// A pod's `securityContext` that this namespace admits.
    pub fn security_context(&self) -> Value {
        json!({"runAsNonRoot": true, "runAsUser": self.user, "seccompProfile": {"type": "RuntimeDefault"}})
    }
}
