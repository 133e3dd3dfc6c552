//! What brings members back sooner. None of it changes a member or its data, so status does not record it.
//!
//! It runs beside the reconciles, because in an outage each of those waits for members that do not answer.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, Patch};
use quorate_core::api::{MemberState, MemberStatus};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::peer_streams::{Peer, PeerStreams};
use crate::{
    names::annotation,
    observe::{Observed, PodState, Sources},
    tls::keyring::Keyring,
    view::elapsed,
};

/// The kubelet's back-offs, in seconds after a container's exit.
const BACK_OFFS: [u64; 6] = [10, 20, 40, 80, 160, 300];

#[derive(Clone, PartialEq)]
enum Remedy {
    ResetStreams(PeerStreams),
    WakeKubelet { pod: String, exited: Timestamp },
}

/// The remedies that are running for one cluster.
#[derive(Default)]
pub struct Remedies(Vec<(Remedy, AbortOnDropHandle<()>)>);

impl Remedies {
    /// Starts those that the observation calls for, and stops the others.
    pub fn follow(&mut self, client: kube::Client, observed: &Observed, sources: &Sources) {
        let mut wanted = wanted(observed, sources).unwrap_or_default();
        self.0.retain(|(remedy, _)| wanted.contains(remedy));
        wanted.retain(|remedy| self.0.iter().all(|(running, _)| running != remedy));
        for remedy in wanted {
            let task = match remedy.clone() {
                Remedy::ResetStreams(streams) => tokio::spawn(streams.keep_resetting().in_current_span()),
                Remedy::WakeKubelet { pod, exited } => {
                    let pods = Api::namespaced(client.clone(), &sources.parent.names.namespace);
                    tokio::spawn(wake_kubelet(pods, pod, exited).in_current_span())
                }
            };
            self.0.push((remedy, AbortOnDropHandle::new(task)));
        }
    }
}

fn wanted(observed: &Observed, sources: &Sources) -> Option<Vec<Remedy>> {
    let status = observed.cluster.status.as_ref().filter(|_| !observed.cluster.spec.paused)?;
    let cluster = status.cluster_id?;
    let has_quorum =
        |member: &MemberStatus| matches!(observed.probes.get(&member.name), Some(Ok(answer)) if answer.quorum.is_ok());
    let live_pod =
        |member: &MemberStatus| observed.pods.get(&member.name).filter(|pod| pod.terminating_since.is_none());
    let voters = status.members.details.iter().filter(|member| member.started && member.state != MemberState::Joining);

    let mut remedies = Vec::new();
    if !voters.clone().any(has_quorum) {
        let wake = |member: &MemberStatus| {
            Some(Remedy::WakeKubelet { pod: member.name.clone(), exited: live_pod(member)?.exited? })
        };
        remedies.extend(voters.clone().filter_map(wake));
    }
    let running = voters.filter(|member| live_pod(member).is_some_and(|pod| pod.state == PodState::Running));
    if !running.clone().all(has_quorum) {
        let peer = |member: &MemberStatus| {
            Some(Peer { id: member.id?, url: member.peer_url.clone(), address: sources.stored.address(&member.name)? })
        };
        let members: Vec<_> = running.filter_map(peer).collect();
        let keyring =
            sources.secrets.keyring.as_ref().filter(|_| members.iter().any(|peer| peer.url.starts_with("https")));
        remedies.push(Remedy::ResetStreams(PeerStreams { cluster, members, tls: keyring.map(Keyring::peer_tls) }));
    }
    Some(remedies)
}

/// The kubelet notices that a back-off has ended up to 15 s late, but looks at a pod as soon as that changes.
async fn wake_kubelet(pods: Api<Pod>, pod: String, exited: Timestamp) {
    for wait in waits(elapsed(exited, Timestamp::now())) {
        sleep(wait).await;
        let patch = serde_json::json!({"metadata": {"annotations": {annotation::WOKEN: Timestamp::now()}}});
        if let Err(error) = pods.patch_metadata(&pod, &Default::default(), &Patch::Merge(patch)).await {
            tracing::debug!(%error, pod, "cannot wake the kubelet");
        }
    }
}

/// The times from one end of a back-off to the next. Those that have passed count as one that ends now.
fn waits(mut since_exit: Duration) -> Vec<Duration> {
    // Status rounds the time of the exit down.
    let ends = BACK_OFFS.map(|seconds| Duration::from_secs(seconds + 1));
    let ends = &ends[ends.partition_point(|end| *end <= since_exit).saturating_sub(1)..];
    let wait_for = |end: &Duration| {
        let wait = end.saturating_sub(since_exit);
        since_exit += wait;
        wait
    };
    ends.iter().map(wait_for).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelet_is_woken_once_after_each_back_off() {
        let waits = |since| waits(Duration::from_secs(since)).iter().map(Duration::as_secs).collect::<Vec<_>>();
        assert_eq!(waits(3), [8, 10, 20, 40, 80, 140]);
        assert_eq!(waits(30), [0, 11, 40, 80, 140]);
        assert_eq!(waits(9999), [0]);
    }
}
