//! Opens and closes a pod's readiness gate.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::names::GATE;

/// The kubelet writes to a pod most while its member comes up, which is when the gate has to open. Beside a member that
/// hangs, another reconcile would take seconds, and could meet the same conflict.
pub(super) async fn set(pods: &Api<Pod>, observed: &Pod, open: bool) -> kube::Result<()> {
    match patch(pods, observed, open).await {
        Err(kube::Error::Api(status)) if open && status.is_conflict() => {
            let current = pods.get(&observed.name_any()).await?;
            if is_as_observed(&current, observed) {
                patch(pods, &current, open).await
            } else {
                Err(kube::Error::Api(status))
            }
        }
        outcome => outcome,
    }
}

/// An open gate outlasts whatever the kubelet reports, so only a deletion or another lease holder's write matters.
fn is_as_observed(current: &Pod, observed: &Pod) -> bool {
    current.uid() == observed.uid()
        && current.metadata.deletion_timestamp.is_none()
        && current.labels() == observed.labels()
        && gate(current) == gate(observed)
}

fn gate(pod: &Pod) -> Option<&PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == GATE)
}

async fn patch(pods: &Api<Pod>, pod: &Pod, open: bool) -> kube::Result<()> {
    let now = format!("{:.0}", Timestamp::now());
    let condition =
        |type_| json!({"type": type_, "status": if open { "True" } else { "False" }, "lastTransitionTime": now});
    // Only the kubelet derives Ready from the gate, and a dead node's would leave it True for most of a minute.
    let conditions = if open { vec![condition(GATE)] } else { vec![condition(GATE), condition("Ready")] };
    let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": {"conditions": conditions}});
    pods.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    #[test]
    fn only_what_a_kubelet_reports_may_have_changed() {
        let observed = json!({
            "metadata": {"uid": "a", "resourceVersion": "1", "labels": {"voter": "true"}, "deletionTimestamp": null},
            "status": {"conditions": [
                {"type": "ContainersReady", "status": "False"},
                {"type": GATE, "status": "False", "lastTransitionTime": "2026-01-01T00:00:00Z"},
            ]},
        });
        for (path, value, expected) in [
            ("/metadata/resourceVersion", "2", true),
            ("/status/conditions/0/status", "True", true),
            ("/status/conditions/1/lastTransitionTime", "2026-01-01T00:00:09Z", false),
            ("/metadata/uid", "b", false),
            ("/metadata/labels/voter", "false", false),
            ("/metadata/deletionTimestamp", "2026-01-01T00:00:09Z", false),
        ] {
            let mut current = observed.clone();
            *current.pointer_mut(path).unwrap() = Value::from(value);
            let [current, observed] = [current, observed.clone()].map(|pod| from_value(pod).unwrap());
            assert_eq!(is_as_observed(&current, &observed), expected, "{path}");
        }
    }
}
