//! How far the members have got that answer no probe in an outage.

use std::{collections::BTreeMap, net::IpAddr};

use quorate_core::{
    api::{Condition, EtcdCluster},
    reason::condition::AVAILABLE,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    answer::{Answer, Position},
    login::DEADLINE,
    metrics_port::Metrics,
    reach::UNREACHABLE,
    stored::Stored,
};

/// The calls run beside the probes, so that a member that hangs costs one deadline and not two.
pub(super) struct Positions {
    calls: BTreeMap<String, AbortOnDropHandle<Option<Position>>>,
    wants_survivor: bool,
}

impl Positions {
    /// Each call fetches all metrics, so they wait until status has reported the outage, or a restore needs a survivor.
    pub fn ask(cluster: &EtcdCluster, stored: &Stored, wants_survivor: bool) -> Self {
        let status = cluster.status.as_ref().filter(|status| status.cluster_id.is_some());
        let available = status.and_then(|status| Condition::find(&status.conditions, AVAILABLE));
        let is_wanted = wants_survivor || available.is_some_and(|available| !available.is_true());
        let call =
            |name: &String| Some((name.clone(), AbortOnDropHandle::new(tokio::spawn(position(stored.address(name)?)))));
        Self { calls: stored.pods.keys().filter(|_| is_wanted).filter_map(call).collect(), wants_survivor }
    }

    pub async fn of_silent(
        self,
        cluster: &EtcdCluster,
        probes: &BTreeMap<String, Result<Answer, String>>,
    ) -> BTreeMap<String, Position> {
        let mut positions = BTreeMap::new();
        // A restore's seed has a quorum of its own.
        let ours = cluster.status.as_ref().and_then(|status| status.cluster_id);
        if probes.values().flatten().any(|answer| Some(answer.cluster_id) == ours && answer.quorum.is_ok()) {
            return positions;
        }
        // A rebuild from a survivor loses writes, so there every member gets the whole deadline.
        let is_worth_waiting = |error: &String| self.wants_survivor || error != UNREACHABLE;
        for (name, call) in self.calls {
            if probes.get(&name).is_some_and(|answer| answer.as_ref().is_err_and(is_worth_waiting))
                && let Ok(Some(position)) = call.await
            {
                positions.insert(name, position);
            }
        }
        positions
    }
}

/// A member that restarted without quorum serves nothing but its metrics, and with authentication none lets us in.
async fn position(address: IpAddr) -> Option<Position> {
    let metrics = Metrics::fetch(address, DEADLINE).await?;
    Some(Position {
        member_id: metrics.label("etcd_server_id")?.parse().ok()?,
        applied_index: metrics.value("etcd_server_proposals_applied_total")? as u64,
    })
}
