//! Reads a donor's state from its pod's status.
//!
//! It goes by our own containers and not by the pod's phase, which an injected sidecar keeps at Running for ever.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodStatus,
};
use kube::ResourceExt;
use quorate_core::reason::{Finding, Reason};

use super::{
    pod::{ATTEND, ETCD, FETCH, RESTORE},
    protocol::{Fetched, Outcome},
};

/// In the order in which failures are reported. `attend` fails whenever etcd does, so it comes last.
const CONTAINERS: [&str; 4] = [FETCH, RESTORE, ETCD, ATTEND];
/// How long etcd may take to load its database.
const START_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Starting(Finding),
    /// etcd's process runs, and any replay has ended. Whether it answers is for the operator to find out.
    Running(Fetched),
    Dead(Finding),
}

pub fn health(pod: &Pod) -> Health {
    let name = pod.name_any();
    let status = pod.status.clone().unwrap_or_default();
    let dead = |cause: &str| Health::Dead(Reason::DonorFailed.because(format!("donor pod {name} {cause}")));
    if pod.metadata.deletion_timestamp.is_some() {
        return dead("was deleted");
    }
    let fetched = match outcome(&status, FETCH) {
        Some(Outcome::Failed(finding)) => return Health::Dead(finding),
        Some(Outcome::Fetched(fetched)) => Some(fetched),
        None => None,
    };
    if status.reason.is_some() && status.phase.as_deref() == Some("Failed") {
        return dead(&format!("failed: {}", status.message.or(status.reason).unwrap_or_default()));
    }
    for container in CONTAINERS {
        if let Some(Outcome::Failed(finding)) = outcome(&status, container) {
            return Health::Dead(finding);
        }
        let ended = state(&status, container).and_then(|state| state.terminated.as_ref());
        let must_not_end = [ETCD, ATTEND].contains(&container) || (container == FETCH && fetched.is_none());
        if let Some(ended) = ended.filter(|ended| ended.exit_code != 0 || must_not_end) {
            return dead(&format!("failed in container {container}: {}", exit_cause(ended)));
        }
    }
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        return dead("has ended");
    }
    if node_is_lost(pod, &status) {
        return dead("is on a node that stopped answering");
    }
    let etcd_runs = state(&status, ETCD).is_some_and(|state| state.running.is_some());
    let is_replayed = find(&status, ATTEND).is_some_and(|attend| attend.ready);
    match fetched {
        Some(fetched) if etcd_runs && is_replayed => Health::Running(fetched),
        _ => Health::Starting(match why_pending(&status) {
            Some(cause) => Reason::DonorPending.because(format!("donor pod {name} cannot start: {cause}")),
            None if etcd_runs && replays(pod) => {
                Reason::Replaying.because(format!("donor pod {name} is replaying the change log"))
            }
            None => staging(&name),
        }),
    }
}

/// Whether etcd has run for so long that it should answer.
pub fn is_overdue(pod: &Pod, now: Timestamp) -> bool {
    let status = pod.status.as_ref();
    let started = status.and_then(|status| state(status, ETCD)?.running.as_ref()?.started_at.as_ref());
    // The containers become ready when the replay ends.
    let ready = status.and_then(|status| condition(status, "ContainersReady", "True")?.last_transition_time.as_ref());
    let since = started.max(ready).or(pod.metadata.creation_timestamp.as_ref());
    since.is_some_and(|time| now.duration_since(time.0) > START_TIMEOUT)
}

pub fn staging(pod: &str) -> Finding {
    Reason::Staging.because(format!("donor pod {pod} is fetching and unpacking the data"))
}

/// Whether the pod has been unable to start for longer than `START_TIMEOUT`.
pub fn is_stuck(pod: &Pod, now: Timestamp) -> bool {
    let is_old =
        pod.metadata.creation_timestamp.as_ref().is_some_and(|time| now.duration_since(time.0) > START_TIMEOUT);
    // A sandbox or a mount that fails leaves no message in the pod's status.
    let has_begun =
        |status| state(status, FETCH).is_some_and(|state| state.running.is_some() || state.terminated.is_some());
    is_old && pod.status.as_ref().is_none_or(|status| why_pending(status).is_some() || !has_begun(status))
}

fn replays(pod: &Pod) -> bool {
    let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    containers.any(|container| container.name == ATTEND && container.startup_probe.is_some())
}

fn find<'a>(status: &'a PodStatus, name: &str) -> Option<&'a ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten().find(|found| found.name == name)
}

fn state<'a>(status: &'a PodStatus, container: &str) -> Option<&'a ContainerState> {
    find(status, container)?.state.as_ref()
}

fn outcome(status: &PodStatus, container: &str) -> Option<Outcome> {
    serde_json::from_str(state(status, container)?.terminated.as_ref()?.message.as_deref()?).ok()
}

fn condition<'a>(status: &'a PodStatus, type_: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|found| found.type_ == type_ && found.status == value)
}

/// The node controller clears `Ready` and leaves everything else as the kubelet last wrote it.
fn node_is_lost(pod: &Pod, status: &PodStatus) -> bool {
    let has_gates =
        pod.spec.as_ref().and_then(|spec| spec.readiness_gates.as_ref()).is_some_and(|gates| !gates.is_empty());
    !has_gates
        && condition(status, "ContainersReady", "True").is_some()
        && condition(status, "Ready", "False").is_some()
}

fn why_pending(status: &PodStatus) -> Option<String> {
    if let Some(unscheduled) = condition(status, "PodScheduled", "False") {
        return unscheduled.message.clone();
    }
    let mut waiting = CONTAINERS.into_iter().filter_map(|name| state(status, name)?.waiting.as_ref());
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
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{at, running_pod};

    fn after(pointer: &str, value: Value) -> Health {
        let mut pod = json!(running_pod(""));
        *pod.pointer_mut(pointer).unwrap() = value;
        health(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn the_timeout_runs_from_the_start_of_etcd_and_not_of_the_download() {
        let mut pod = json!(running_pod(""));
        pod["metadata"]["creationTimestamp"] = json!(at(0));
        pod["status"]["containerStatuses"][1]["state"]["running"]["startedAt"] = json!(at(1000));
        let pod = serde_json::from_value(pod).unwrap();
        assert!(!is_overdue(&pod, at(1300)) && is_overdue(&pod, at(1301)));
    }

    #[test]
    fn a_long_replay_does_not_count_towards_the_timeout() {
        let mut pod = json!(running_pod(""));
        pod["status"]["containerStatuses"][1]["state"]["running"]["startedAt"] = json!(at(0));
        pod["status"]["conditions"][1]["lastTransitionTime"] = json!(at(1000));
        assert!(!is_overdue(&serde_json::from_value(pod).unwrap(), at(1300)));
    }

    #[test]
    fn a_donor_is_not_running_until_its_replay_has_ended() {
        assert!(matches!(after("/status/containerStatuses/2/ready", json!(false)), Health::Starting(_)));
    }

    #[test]
    fn an_unready_sidecar_does_not_matter() {
        let unready = json!([{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "False"}]);
        assert_eq!(after("/status/conditions", unready), Health::Running(Fetched { size: 544, sha256: "ab".into() }));
    }

    #[test]
    fn every_kind_of_failure_is_seen_while_the_pod_still_counts_as_running() {
        let ended = |code: i32, message: &str| json!({"terminated": {"exitCode": code, "message": message}});
        let damaged = r#"{"failed":{"reason":"ObjectDamaged","message":"cut short"}}"#;
        for (pointer, value, reason, cause) in [
            ("/status/initContainerStatuses/0/state", ended(1, damaged), Reason::ObjectDamaged, "cut short"),
            ("/status/initContainerStatuses/0/state", ended(137, ""), Reason::DonorFailed, "exit code 137"),
            (
                "/status/initContainerStatuses/1/state",
                ended(2, "panic: bad page\nmain.go:1"),
                Reason::DonorFailed,
                "bad page",
            ),
            ("/status/containerStatuses/1/state", ended(0, ""), Reason::DonorFailed, "container etcd"),
            ("/status/containerStatuses/2/state", ended(1, damaged), Reason::ObjectDamaged, "cut short"),
            ("/status/containerStatuses/2/state", ended(0, ""), Reason::DonorFailed, "container attend"),
            ("/status/conditions/0/status", json!("False"), Reason::DonorFailed, "node"),
        ] {
            let Health::Dead(finding) = after(pointer, value) else { panic!("{pointer} went unnoticed") };
            assert!(finding.reason == reason && finding.message.contains(cause), "{finding:?}");
        }
    }

    #[test]
    fn a_pod_that_cannot_start_says_why() {
        let waiting = json!({"waiting": {"reason": "ErrImagePull", "message": "no such image"}});
        let expected = Reason::DonorPending.because("donor pod d cannot start: ErrImagePull: no such image");
        assert_eq!(after("/status/initContainerStatuses/0/state", waiting), Health::Starting(expected));
    }
}
