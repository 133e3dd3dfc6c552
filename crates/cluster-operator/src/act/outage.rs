//! What brings members back sooner. None of it changes a member or its data, so status does not record it.
//!
//! It runs beside the reconciles, because in an outage each of those waits for members that do not answer.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{
    ResourceExt,
    api::{Api, Patch},
};
use quorate_core::api::{EtcdCluster, MemberState, MemberStatus};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::peer_streams::{Peer, PeerStreams};
use crate::{
    names::annotation,
    observe::{Objects, Observed, PodState, PodView, Sources},
    tls::keyring::Keyring,
    view::elapsed,
};

/// The kubelet's back-offs, in seconds after a container's exit.
const BACK_OFFS: [u64; 6] = [10, 20, 40, 80, 160, 300];

#[derive(Clone, PartialEq)]
enum Remedy {
    ResetStreams(PeerStreams),
    WakeKubelet { pod: String, exited: Timestamp },
    CreateService(Box<Service>),
}

/// The remedies that are running for one cluster.
#[derive(Default)]
pub struct Remedies {
    running: Vec<(Remedy, AbortOnDropHandle<()>)>,
    /// Whether the last observation found no voter with quorum.
    is_outage: bool,
}

impl Remedies {
    /// Members without a leader take seconds to fail a probe, so the remedies do not wait for that.
    pub fn begin_early(&mut self, client: kube::Client, objects: Objects) {
        let is_resetting = self.running.iter().any(|(remedy, _)| matches!(remedy, Remedy::ResetStreams(_)));
        let reset = peer_streams(objects).filter(|_| !is_resetting).map(Remedy::ResetStreams);
        // With quorum, each wake would make its own reconcile's write to that pod stale.
        let is_outage = self.is_outage;
        let wanted = missing_services(objects).chain(wakes(objects).filter(|_| is_outage)).chain(reset);
        self.start(client, objects.cluster, wanted);
    }

    /// Starts those that the observation calls for, and stops the others.
    pub fn follow(&mut self, client: kube::Client, observed: &Observed, sources: &Sources) {
        let objects = Objects {
            cluster: &observed.cluster,
            parent: &sources.parent,
            pods: &observed.pods,
            stored: &sources.stored,
            secrets: &sources.secrets,
        };
        let answer = |member: &MemberStatus| observed.probes.get(&member.name)?.as_ref().ok();
        let has_quorum = |member: &MemberStatus| answer(member).is_some_and(|answer| answer.quorum.is_ok());
        self.is_outage = !voters(objects).any(has_quorum);
        let mut wanted: Vec<_> = wakes(objects).filter(|_| self.is_outage).collect();
        if !running_voters(objects).all(has_quorum) {
            wanted.extend(peer_streams(objects).map(Remedy::ResetStreams));
        }
        self.running.retain(|(remedy, _)| wanted.contains(remedy));
        self.start(client, &observed.cluster, wanted);
    }

    fn start(&mut self, client: kube::Client, cluster: &EtcdCluster, wanted: impl IntoIterator<Item = Remedy>) {
        let namespace = cluster.namespace().unwrap_or_default();
        for remedy in wanted {
            if self.running.iter().any(|(running, _)| *running == remedy) {
                continue;
            }
            let task = match remedy.clone() {
                Remedy::ResetStreams(streams) => tokio::spawn(streams.keep_resetting().in_current_span()),
                Remedy::WakeKubelet { pod, exited } => {
                    let pods = Api::namespaced(client.clone(), &namespace);
                    tokio::spawn(wake_kubelet(pods, pod, exited).in_current_span())
                }
                Remedy::CreateService(service) => {
                    let services = Api::namespaced(client.clone(), &namespace);
                    tokio::spawn(create_service(services, service).in_current_span())
                }
            };
            self.running.push((remedy, AbortOnDropHandle::new(task)));
        }
    }
}

/// Members that restart find each other only through the peer Service, so its loss can be why they do not answer.
fn missing_services(objects: Objects) -> impl Iterator<Item = Remedy> {
    let (Objects { parent, stored, .. }, has_voters) = (objects, voters(objects).next().is_some());
    let peer = stored.peer_service.is_none().then(|| parent.peer_service(Service::default()));
    let client = stored.client_service.is_none().then(|| parent.client_service(Service::default()));
    // The policy may be all that restricts a Service that is reached from outside.
    let is_inside = |service: &Service| {
        service.spec.as_ref().and_then(|spec| spec.type_.as_ref()).is_none_or(|type_| type_ == "ClusterIP")
    };
    let client = client.filter(|service| stored.network_policy.is_some() || is_inside(service));
    peer.into_iter().chain(client).filter(move |_| has_voters).map(|service| Remedy::CreateService(Box::new(service)))
}

fn wakes(objects: Objects<'_>) -> impl Iterator<Item = Remedy> {
    voters(objects).filter_map(move |member| {
        Some(Remedy::WakeKubelet { pod: member.name.clone(), exited: live_pod(objects, member)?.exited? })
    })
}

/// None while the cluster is paused, or has yet to form.
fn voters(objects: Objects<'_>) -> impl Iterator<Item = &MemberStatus> {
    let cluster = objects.cluster;
    let status = cluster.status.iter().filter(|status| !cluster.spec.paused && status.cluster_id.is_some());
    let members = status.flat_map(|status| &status.members.details);
    members.filter(|member| member.started && member.state != MemberState::Joining)
}

fn running_voters(objects: Objects<'_>) -> impl Iterator<Item = &MemberStatus> {
    voters(objects).filter(move |member| live_pod(objects, member).is_some_and(|pod| pod.state == PodState::Running))
}

fn live_pod<'a>(objects: Objects<'a>, member: &MemberStatus) -> Option<&'a PodView> {
    objects.pods.get(&member.name).filter(|pod| pod.terminating_since.is_none())
}

fn peer_streams(objects: Objects) -> Option<PeerStreams> {
    let cluster = objects.cluster.status.as_ref()?.cluster_id?;
    let peer = |member: &MemberStatus| {
        Some(Peer { id: member.id?, url: member.peer_url.clone(), address: objects.stored.address(&member.name)? })
    };
    let members: Vec<_> = running_voters(objects).filter_map(peer).collect();
    let keyring = objects.secrets.keyring.as_ref().filter(|_| members.iter().any(|peer| peer.url.starts_with("https")));
    Some(PeerStreams { cluster, members, tls: keyring.map(Keyring::peer_tls) })
}

/// If this fails, the reconcile tries too, and reports why.
async fn create_service(services: Api<Service>, service: Box<Service>) {
    match services.create(&Default::default(), &service).await {
        Ok(service) => tracing::info!("did write the Service {} before the members answered", service.name_any()),
        Err(error) => tracing::debug!(%error, "cannot write a Service"),
    }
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
