//! How full each member's database is, and how long the record of a defragmentation lasts.

use super::cluster::{Cluster, Member};

/// The record lasts only while its member is being worked on. Otherwise a step has to renew it in each reconcile, so
/// that a defragmentation gives way to anything more urgent.
pub(super) fn expire(cluster: &mut Cluster) {
    let record = cluster.status.defragmentation.take();
    cluster.status.defragmentation = record.filter(|record| {
        cluster.member(&record.member).is_some_and(|member| {
            if cluster.spec().paused {
                // The record is the only reason to open a readiness gate during a pause.
                record.out_of_service && member.live_pod().is_some_and(|pod| !pod.gate_open)
            } else {
                record.calls > 0 && !member.healthy
            }
        })
    });
}

impl Member<'_> {
    /// The quota that its pod runs with, in bytes.
    pub fn quota(self) -> i64 {
        let running = self.pod().and_then(|pod| self.cluster.settings(&pod.settings));
        running.and_then(|settings| settings.value.quota()).unwrap_or(i64::MAX)
    }

    /// With less than a tenth of the quota left, a cleared NOSPACE alarm would be back at once.
    pub fn fills_its_quota(self) -> bool {
        self.answer().is_some_and(|answer| answer.db_size > self.quota() / 10 * 9)
    }
}
