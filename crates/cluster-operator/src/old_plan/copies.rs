//! Volumes that were copied from another cluster, as a restore of Kubernetes objects into another namespace does.
//!
//! Their data names the original's members as its peers, so etcd must never start on them. A restore with
//! `fromMember` gives the data an identity of its own.

use quorate_core::{
    api::MemberStatus,
    reason::{Finding, Reason},
};

use super::Planner;
use crate::objects::Write;

impl Planner<'_> {
    pub(super) fn is_copy(&self, member: &MemberStatus) -> bool {
        self.names.other_cluster_at(&member.peer_url).is_some()
    }

    /// Pods may have been copied too.
    pub(super) fn stop_copies(&mut self) {
        let copies = self.members().iter().filter(|member| self.is_copy(member) && self.data_outlives_pod(member));
        let pods: Vec<_> = copies.filter_map(|member| self.live_pod(member)).collect();
        self.writes.extend(pods.into_iter().map(|pod| Write::KillPod(pod.object.clone())));
    }

    pub(super) fn copied_volumes(&self) -> Option<Finding> {
        let original = self.members().iter().find_map(|member| self.names.other_cluster_at(&member.peer_url))?;
        Some(Reason::CopiedVolumes.because(format!(
            "These volumes are copies of those of the EtcdCluster {original}. Members would disrupt it, so none is \
             started. To use the data here, {}.",
            self.remedy()
        )))
    }
}
