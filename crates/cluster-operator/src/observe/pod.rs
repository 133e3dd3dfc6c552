//! Reads what a pod's status says about its member.
//!
//! Only our own containers and annotations are looked at, so whatever a webhook adds changes nothing.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition};
use kube::ResourceExt;
use quorate_core::seed::{self, Health, Outcome};

use super::{
    object::{ObjectId, Owner},
    pod_view::{Crash, PodState, PodView, SeedState, UnreadySidecar},
};
use crate::names::{DATA_VOLUME, ETCD_CONTAINER, GATE, annotation, label};

/// What etcd logs as it exits when it starts without the log that its identity needs.
const DATA_GONE: &[&str] =
    &["couldn't find local name", "has already been bootstrapped", "raft log corrupted, truncated, or lost"];
/// Text in etcd's last log lines or stack trace when its data files are corrupt.
const DATA_CORRUPT: &[&str] = &[
    "panic: failed to open database",
    "panic: cannot open database",
    "panic: failed to recover v3 backend from snapshot",
    "Page expected to be",
    "bbolt.(*DB).freepages",
    "crc mismatch",
    "max entry size limit exceeded",
    // A record that cannot be decoded.
    r#""error":"proto:"#,
    "etcdmain: proto:",
];
const DISK_FULL: &str = "no space left on device";
const MESSAGE_LIMIT: usize = 300;

pub fn view(pod: &Pod, owner: Owner) -> PodView {
    let annotation = |key: &str| pod.annotations().get(key).cloned().unwrap_or_default();
    let is_true = |type_: &str| condition(pod, type_).is_some_and(|condition| condition.status == "True");
    let (spec, state) = (pod.spec.as_ref(), state(pod));
    // The deletion timestamp lies one grace period after the request.
    let grace = SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or_default());
    PodView {
        object: ObjectId::of(pod),
        owner,
        created: pod.creation_timestamp().map(|time| time.0).unwrap_or_default(),
        terminating_since: pod
            .metadata
            .deletion_timestamp
            .as_ref()
            .map(|due| due.0.checked_sub(grace).unwrap_or(due.0)),
        node: spec.and_then(|spec| spec.node_name.clone()),
        is_on_lost_node: false,
        is_on_open_node: false,
        scheduled: condition(pod, "PodScheduled")
            .filter(|scheduled| scheduled.status == "True")
            .and_then(|scheduled| Some(scheduled.last_transition_time.as_ref()?.0)),
        inherited: None,
        adopted: annotation(annotation::ADOPTED) == "true",
        settings: annotation(annotation::SETTINGS),
        version: annotation(annotation::VERSION).as_str().into(),
        peer_url: annotation(annotation::PEER_URL),
        trust: annotation(annotation::TRUST),
        certificates: annotation(annotation::CERTIFICATES),
        has_volume: claim(pod).is_some(),
        labelled: [label::APP, label::CLUSTER, label::MEMBER].iter().all(|key| pod.labels().contains_key(*key)),
        labelled_voter: pod.labels().get(label::VOTER).is_some_and(|voter| voter == "true"),
        seed: seed_state(pod),
        running_since: etcd(pod).and_then(|etcd| Some(etcd.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)),
        exited: etcd(pod)
            .and_then(|etcd| Some(exit(etcd)?.finished_at.as_ref()?.0))
            .filter(|_| matches!(state, PodState::Crashing { .. })),
        is_backed_off: etcd(pod)
            .and_then(|etcd| etcd.state.as_ref()?.waiting.as_ref()?.reason.as_ref())
            .is_some_and(|reason| reason == "CrashLoopBackOff"),
        state,
        was_out_of_memory: etcd(pod)
            .and_then(last_exit)
            .is_some_and(|exit| exit.reason.as_deref() == Some("OOMKilled")),
        was_out_of_space: etcd(pod)
            .and_then(|etcd| last_exit(etcd)?.message.as_ref())
            .is_some_and(|log| log.contains(DISK_FULL)),
        has_exited: etcd(pod).and_then(last_exit).is_some(),
        is_silent_on_eviction: !pod.annotations().contains_key(annotation::SAFE_TO_EVICT),
        unready_sidecar: unready_sidecar(pod),
        gate_open: is_true(GATE),
        ready: is_true("Ready"),
    }
}

/// The claim that holds its data.
pub(super) fn claim(pod: &Pod) -> Option<&str> {
    let data = pod.spec.as_ref()?.volumes.iter().flatten().find(|volume| volume.name == DATA_VOLUME)?;
    Some(&data.persistent_volume_claim.as_ref()?.claim_name)
}

pub(super) fn condition<'a>(pod: &'a Pod, type_: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == type_)
}

/// Init containers first, in the order in which they run.
pub(super) fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses).flatten())
}

fn is_running(container: &ContainerStatus) -> bool {
    container.state.as_ref().is_some_and(|state| state.running.is_some())
}

pub(super) fn etcd(pod: &Pod) -> Option<&ContainerStatus> {
    containers(pod).find(|container| container.name == ETCD_CONTAINER)
}

fn last_exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref())
}

/// How it ended, unless it is running again.
pub(super) fn exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    last_exit(container).filter(|_| !is_running(container))
}

fn is_sidecar(pod: &Pod, container: &ContainerStatus) -> bool {
    pod.annotations().get(annotation::SIDECARS).is_some_and(|names| names.split(',').any(|name| name == container.name))
}

fn unready_sidecar(pod: &Pod) -> Option<UnreadySidecar> {
    let sidecar = containers(pod).find(|container| is_sidecar(pod, container) && !container.ready)?;
    let (name, obstacle) = (&sidecar.name, obstacle(sidecar));
    let has_failed = obstacle.is_some() || sidecar.restart_count > 0;
    let cause = obstacle.map(|obstacle| format!(" ({obstacle})")).unwrap_or_default();
    Some(UnreadySidecar { message: format!("its sidecar {name} is not ready{cause}"), has_failed })
}

fn seed_state(pod: &Pod) -> Option<SeedState> {
    pod.spec.as_ref()?.init_containers.iter().flatten().find(|container| container.name == seed::container::RESTORE)?;
    Some(match seed::health(pod) {
        Health::Pending(_) | Health::Working => SeedState::Working,
        Health::Done(Some(Outcome::Staged(staged))) => SeedState::Done(Some(staged)),
        Health::Done(_) => SeedState::Done(None),
        Health::Failed(finding) => SeedState::Failed(finding),
    })
}

fn state(pod: &Pod) -> PodState {
    if matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Failed" | "Succeeded")) {
        return PodState::Finished;
    }
    if let Some(refusal) = condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False") {
        let message = refusal.message.as_deref().unwrap_or_default();
        // What follows is about preemption, and repeats the count of nodes.
        let message = message.split(" preemption:").next().unwrap_or_default().trim_end_matches(['.', ',']);
        let message = message.trim_end_matches(". no new claims to deallocate");
        return PodState::Unschedulable { message: shorten(message), stranded: false };
    }
    let etcd = etcd(pod);
    if etcd.is_some_and(is_running) {
        return PodState::Running;
    }
    // A sidecar does not keep etcd from starting, and must not hide why it exited.
    if let Some(blocked) = containers(pod).filter(|container| !is_sidecar(pod, container)).find_map(obstacle) {
        return PodState::Blocked(blocked);
    }
    match etcd.and_then(|etcd| exit(etcd).map(|exit| (etcd, exit))) {
        Some((etcd, exit)) => PodState::Crashing { cause: cause(etcd, exit), message: exit_message(exit) },
        None => PodState::Starting,
    }
}

pub(super) fn obstacle(container: &ContainerStatus) -> Option<String> {
    let name = &container.name;
    if let Some(exit) = exit(container).filter(|exit| name != ETCD_CONTAINER && exit.exit_code != 0) {
        return Some(format!("container {name} failed: {}", exit_message(exit)));
    }
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    match waiting.reason.as_deref()? {
        "ContainerCreating" | "PodInitializing" | "CrashLoopBackOff" => None,
        // The kubelet alternates between these two, and status should not.
        "ErrImagePull" | "ImagePullBackOff" => Some(format!("image {} cannot be pulled", container.image)),
        reason => Some(shorten(&format!("{reason}: {}", waiting.message.as_deref().unwrap_or_default()))),
    }
}

fn cause(etcd: &ContainerStatus, exit: &ContainerStateTerminated) -> Crash {
    let log = exit.message.as_deref().unwrap_or_default();
    let is_fatal =
        |line: &&str| !["info", "warn", "debug"].iter().any(|level| line.contains(&format!(r#""level":"{level}""#)));
    let says = |signs: &[&str]| log.lines().filter(is_fatal).any(|line| signs.iter().any(|sign| line.contains(sign)));
    let is_machine_at_fault =
        ["permission denied", "no space left", "cannot allocate memory"].iter().any(|cause| log.contains(cause));
    if exit.reason.as_deref() == Some("OOMKilled") {
        Crash::Other
    } else if says(DATA_GONE) {
        Crash::DataGone
    } else if says(&["found data inconsistency with peers"]) {
        Crash::Inconsistent
    } else if says(&["incompatible with current running cluster"]) {
        Crash::TurnedAway
    } else if says(DATA_CORRUPT) && !is_machine_at_fault && etcd.restart_count > 0 {
        // Only once a restart has not cured it.
        Crash::DataCorrupt
    } else {
        Crash::Other
    }
}

/// The line of the log that says why, without the times and stack traces that differ from one exit to the next.
pub(super) fn exit_message(exit: &ContainerStateTerminated) -> String {
    let log = exit.message.as_deref().unwrap_or_default();
    let fatal = log.lines().rev().find_map(|line| {
        let entry: serde_json::Value = serde_json::from_str(line).ok()?;
        matches!(entry["level"].as_str()?, "fatal" | "panic" | "error" | "warn").then(|| {
            [&entry["msg"], &entry["error"]].iter().filter_map(|field| field.as_str()).collect::<Vec<_>>().join(": ")
        })
    });
    let starts = ["panic:", "Error:", "flag provided but not defined", "invalid value", "invalid boolean"];
    let plain = log.lines().find(|line| starts.iter().any(|start| line.starts_with(start)));
    // etcd 3.4 logs as text, and marks a fatal line as critical.
    let plain = plain.or_else(|| log.lines().find_map(|line| Some(line.split_once(" C | ")?.1)));
    let only_line = Some(log.trim()).filter(|log| log.lines().count() == 1 && !log.starts_with('{'));
    let words = plain.map(str::to_owned).or(fatal).or(only_line.map(str::to_owned));
    match (exit.reason.as_deref(), words) {
        (Some("OOMKilled"), _) => "out of memory".to_owned(),
        // The value, which etcd quotes, may have come from a Secret.
        (_, Some(words)) if words.contains("invalid value") && words.contains(" for ETCD_") => {
            let variable = words.split(" for ETCD_").last().and_then(|rest| rest.split(':').next());
            shorten(&format!("invalid value for ETCD_{}", variable.unwrap_or_default()))
        }
        (_, Some(words)) => shorten(&words),
        (_, None) => format!("status {}; its log has the details", exit.exit_code),
    }
}

pub(super) fn shorten(text: &str) -> String {
    text[..text.floor_char_boundary(MESSAGE_LIMIT)].to_owned()
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz_text};
    use serde_json::json;

    use super::*;

    fn crash(reason: &str, log: &str, restarts: i32) -> (Crash, String) {
        let container = |name, state, last| json!({"name": name, "image": "i", "imageID": "", "ready": false, "restartCount": restarts, "state": state, "lastState": last});
        let exit = json!({"terminated": {"exitCode": 1, "reason": reason, "message": log}});
        let etcd = container("etcd", json!({"waiting": {"reason": "CrashLoopBackOff"}}), exit);
        let sidecar = container("proxy", json!({"running": {}}), json!({}));
        let pod = serde_json::from_value(json!({"status": {"containerStatuses": [sidecar, etcd]}})).unwrap();
        match state(&pod) {
            PodState::Crashing { cause, message } => (cause, message),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn only_etcds_own_exit_message_count_as_lost_data() {
        let wiped = r#"{"level":"fatal","ts":"now","msg":"discovery failed","error":"couldn't find local name \"a\""}"#;
        let words = r#"discovery failed: couldn't find local name "a""#;
        assert_eq!(crash("Error", wiped, 0), (Crash::DataGone, words.to_owned()));
        assert_eq!(crash("OOMKilled", wiped, 5), (Crash::Other, "out of memory".to_owned()));
        assert_eq!(crash("Error", r#"{"level":"warn","error":"crc mismatch"}"#, 5).0, Crash::Other);
        assert_eq!(crash("Error", "", 5), (Crash::Other, "status 1; its log has the details".to_owned()));
    }

    #[test]
    fn corruption_must_outlast_a_restart_and_not_be_the_machines_fault() {
        let log = "panic: failed to open database\n\ngoroutine 1 [running]:";
        assert_eq!(crash("Error", log, 0).0, Crash::Other);
        assert_eq!(crash("Error", log, 1).0, Crash::DataCorrupt);
        let undecodable = r#"{"level":"fatal","msg":"discovery failed","error":"proto: integer overflow"}"#;
        assert_eq!(crash("Error", undecodable, 1).0, Crash::DataCorrupt);
        assert_eq!(crash("Error", r#"W | etcdserver: request "key:svc:proto: x" took too long"#, 1).0, Crash::Other);
        assert_eq!(crash("Error", &format!("open db: permission denied\n{log}"), 1).0, Crash::Other);
    }

    #[test]
    fn a_full_disk_is_remembered_while_etcd_tries_again() {
        let log =
            r#"{"level":"fatal","msg":"failed to save Raft hard state and entries","error":"no space left on device"}"#;
        let etcd = json!({"name": "etcd", "image": "i", "imageID": "", "ready": false, "restartCount": 1,
            "state": {"running": {}}, "lastState": {"terminated": {"exitCode": 1, "message": log}}});
        let pod = serde_json::from_value(json!({"status": {"containerStatuses": [etcd]}})).unwrap();
        assert!(view(&pod, Owner::ThisCluster).was_out_of_space);
    }

    /// Each file is the last 2 KiB that a real etcd logged, as the kubelet keeps them. Only the data's path is changed.
    #[test]
    fn each_versions_real_exits_are_understood() {
        for version in ["3.4.23", "3.5.16", "3.5.30"] {
            for (name, expected) in [
                ("wiped", (Crash::DataGone, false)),
                ("corrupt", (Crash::DataCorrupt, false)),
                ("full", (Crash::Other, true)),
                ("full-at-start", (Crash::Other, true)),
            ] {
                let path = format!("{}/tests/exits/{version}/{name}.log", env!("CARGO_MANIFEST_DIR"));
                let log = std::fs::read_to_string(&path).unwrap();
                assert_eq!((crash("Error", &log, 1).0, log.contains(DISK_FULL)), expected, "{path}");
            }
        }
    }

    #[test]
    fn a_value_that_etcd_refuses_stays_out_of_status() {
        let log = r#"invalid value "hunter2" for ETCD_SNAPSHOT_COUNT: parse error "hunter2""#;
        assert_eq!(crash("Error", log, 1).1, "invalid value for ETCD_SNAPSHOT_COUNT");
        let json = json!({"level": "fatal", "msg": "failed to verify flags", "error": log}).to_string();
        assert_eq!(crash("Error", &json, 1).1, "invalid value for ETCD_SNAPSHOT_COUNT");
    }

    #[test]
    fn fuzzed_exit_message_stay_short() {
        let logs = [
            r#"{"level":"fatal","msg":"discovery failed","error":"couldn't find local name"}"#,
            "2026-01-01 C | etcdmain: couldn't find local name\ninvalid value \"x\" for ETCD_QUOTA: parse error",
        ];
        // A line of JSON becomes a tree. The kubelet keeps at most 4 KiB of a log.
        fuzz_text(&logs, Allowance { per_input_byte: 256, ..Allowance::USUAL }, |log| {
            let (cause, words) = crash("Error", log, 1);
            assert!(words.len() <= MESSAGE_LIMIT, "{words}");
            cause == Crash::DataGone
        });
    }
}
