//! Reads a seed's state from its pod's status.
//!
//! It goes by our own containers and not by the pod's phase, which an injected sidecar keeps at Running for ever.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodStatus};
use kube::ResourceExt;

use super::protocol::{
    Outcome,
    container::{COPY, FETCH, PROOF, PROVE, REPLAY, RESTORE},
};
use crate::reason::{Finding, Reason};

const CONTAINERS: [&str; 6] = [COPY, REPLAY, FETCH, RESTORE, PROOF, PROVE];
const START_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// It cannot start yet, for this cause.
    Pending(Finding),
    Working,
    /// With what the job reported.
    Done(Option<Outcome>),
    Failed(Finding),
}

pub fn health(pod: &Pod) -> Health {
    let (name, status) = (pod.name_any(), pod.status.clone().unwrap_or_default());
    let all = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
    let last = all.map(|container| container.name.as_str()).rfind(|name| [FETCH, RESTORE, PROVE].contains(name));
    if last.and_then(|last| exit(&status, last)).is_some_and(|exit| exit.exit_code == 0) {
        return Health::Done(outcome(&status, FETCH));
    }
    let failed = |reason: Reason, cause: &str| Health::Failed(reason.because(format!("pod {name} {cause}")));
    if pod.metadata.deletion_timestamp.is_some() {
        return failed(Reason::DonorFailed, "was deleted");
    }
    match (status.reason.as_deref().filter(|_| status.phase.as_deref() == Some("Failed")), &status.message) {
        (Some("Evicted"), Some(why)) => return failed(Reason::DonorEvicted, &format!("was evicted: {}", why.trim())),
        (Some(reason), why) => {
            return failed(Reason::DonorFailed, &format!("failed: {}", why.as_deref().unwrap_or(reason)));
        }
        (None, _) => {}
    }
    // Our own account comes first, since an etcd is stopped whenever the container beside it fails.
    if let Some(Outcome::Failed(finding)) = [PROVE, FETCH, COPY].iter().find_map(|name| outcome(&status, name)) {
        return Health::Failed(finding);
    }
    for container in CONTAINERS {
        if let Some(exit) = exit(&status, container).filter(|exit| exit.exit_code != 0) {
            return failed(Reason::DonorFailed, &format!("failed in container {container}: {}", exit_cause(exit)));
        }
    }
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        return failed(Reason::DonorFailed, "has ended");
    }
    if node_is_lost(pod, &status) {
        return failed(Reason::DonorFailed, "is on a node that stopped answering");
    }
    let pending = |cause| Health::Pending(Reason::DonorPending.because(format!("pod {name} cannot start: {cause}")));
    why_pending(&status).map_or(Health::Working, pending)
}

/// Whether the pod has been unable to start for five minutes.
pub fn is_stuck(pod: &Pod, now: Timestamp) -> bool {
    let is_old = pod.creation_timestamp().is_some_and(|time| now.duration_since(time.0) > START_TIMEOUT);
    // A sandbox or a mount that fails leaves no message in the pod's status.
    let has_begun = |status| {
        let mut states = CONTAINERS.iter().filter_map(|name| find(status, name)?.state.as_ref());
        states.any(|state| state.running.is_some() || state.terminated.is_some())
    };
    is_old && pod.status.as_ref().is_none_or(|status| why_pending(status).is_some() || !has_begun(status))
}

fn find<'a>(status: &'a PodStatus, name: &str) -> Option<&'a ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten().find(|found| found.name == name)
}

/// How it last ended, unless it runs again.
fn exit<'a>(status: &'a PodStatus, container: &str) -> Option<&'a ContainerStateTerminated> {
    let found = find(status, container).filter(|found| found.state.iter().all(|state| state.running.is_none()))?;
    found.state.iter().chain(&found.last_state).find_map(|state| state.terminated.as_ref())
}

fn outcome(status: &PodStatus, container: &str) -> Option<Outcome> {
    serde_json::from_str(exit(status, container)?.message.as_deref()?).ok()
}

fn condition<'a>(status: &'a PodStatus, type_: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|found| found.type_ == type_ && found.status == value)
}

/// The node controller clears `Ready` and leaves everything else as the kubelet last wrote it.
fn node_is_lost(pod: &Pod, status: &PodStatus) -> bool {
    let has_gates = pod.spec.iter().flat_map(|spec| &spec.readiness_gates).any(|gates| !gates.is_empty());
    !has_gates
        && condition(status, "ContainersReady", "True").is_some()
        && condition(status, "Ready", "False").is_some()
}

fn why_pending(status: &PodStatus) -> Option<String> {
    if let Some(unscheduled) = condition(status, "PodScheduled", "False") {
        return unscheduled.message.clone();
    }
    let mut waiting = CONTAINERS.into_iter().filter_map(|name| find(status, name)?.state.as_ref()?.waiting.as_ref());
    waiting.find_map(|state| Some(format!("{}: {}", state.reason.as_ref()?, state.message.as_ref()?)))
}

/// The line of the log's tail that most likely holds the cause. After a panic the last lines are only its stack.
fn exit_cause(ended: &ContainerStateTerminated) -> String {
    let mut lines = ended.message.as_deref().unwrap_or_default().lines().rev().filter(|line| !line.trim().is_empty());
    let error = lines.clone().find(|line| line.starts_with("panic") || line.starts_with("Error"));
    let line: String = error.or_else(|| lines.next()).unwrap_or_default().chars().take(400).collect();
    format!("{}, exit code {}. {line}", ended.reason.as_deref().unwrap_or("ended"), ended.exit_code).trim().to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn of(status: Value) -> String {
        let spec = json!({"initContainers": [{"name": FETCH}, {"name": RESTORE}],
            "containers": [{"name": PROVE}, {"name": PROOF}, {"name": "injected"}]});
        match health(&from_value(json!({"metadata": {"name": "s"}, "spec": spec, "status": status})).unwrap()) {
            Health::Failed(finding) | Health::Pending(finding) => format!("{}: {}", finding.reason, finding.message),
            other => format!("{other:?}"),
        }
    }

    fn ended(exits: &[(&str, i32, &str)]) -> Value {
        let status = |(name, code, message): &(&str, i32, &str)| json!({"name": name, "state": {"terminated": {"exitCode": code, "reason": "Error", "message": message}}});
        json!({"phase": "Running", "containerStatuses": exits.iter().map(status).collect::<Vec<_>>()})
    }

    #[test]
    fn a_seed_is_done_only_once_it_is_proven_whatever_else_runs_or_is_killed() {
        let steps = [(FETCH, 0, r#""copied""#), (RESTORE, 0, ""), (PROVE, 0, ""), (PROOF, 137, "")];
        assert_eq!(of(ended(&steps[..2])), "Working");
        assert_eq!(of(ended(&steps)), "Done(Some(Copied))");
    }

    #[test]
    fn a_failure_is_named_by_its_cause() {
        let refused = r#"{"failed":{"reason":"ProofFailed","message":"it differs"}}"#;
        assert_eq!(of(ended(&[(PROOF, 137, ""), (PROVE, 1, refused)])), "ProofFailed: it differs");
        assert!(
            of(ended(&[(PROOF, 2, "panic: bad page\n\tstack")]))
                .ends_with("proof: Error, exit code 2. panic: bad page")
        );
        let evicted = json!({"phase": "Failed", "reason": "Evicted", "message": "low on ephemeral-storage. "});
        assert_eq!(of(evicted), "DonorEvicted: pod s was evicted: low on ephemeral-storage.");
        let unscheduled = json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "no node"}]});
        assert_eq!(of(unscheduled), "DonorPending: pod s cannot start: no node");
        let conditions = json!([{"type": "ContainersReady", "status": "True"}, {"type": "Ready", "status": "False"}]);
        assert!(of(json!({"conditions": conditions})).ends_with("stopped answering"));
    }
}
