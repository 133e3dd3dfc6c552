//! Keeps a donor's data as it was staged.
//!
//! A lease that expires in a donor deletes its keys, and renewals can fall behind. A member without quorum expires
//! nothing and commits nothing, but still serves snapshots.

use std::time::Duration;

use etcd_client::Client;
use quorate_core::{
    etcd::{self, Metrics},
    reason::{Finding, Reason},
};

/// etcd may otherwise refuse a change that costs its quorum.
pub const ETCD_FLAG: &str = "--strict-reconfig-check=false";

/// A socket that does not exist.
const ABSENT_VOTER: &str = "unix://absent-voter:0";
const DEADLINE: Duration = Duration::from_secs(3);

pub async fn is_frozen(client: &mut Client) -> Result<bool, etcd::Error> {
    let list = etcd::within(DEADLINE, client.member_list()).await?;
    Ok(list.members().iter().any(|member| member.peer_urls() == [ABSENT_VOTER]))
}

/// Adds a voter that never starts. Restoring a snapshot of the donor drops it again.
pub async fn freeze(client: &mut Client) -> Result<(), etcd::Error> {
    // `Client::member_add` would put `http://` in front of the URL.
    etcd::within(DEADLINE, client.cluster_client().member_add([ABSENT_VOTER.to_owned()], None)).await.map(drop)
}

/// The donor's revision. The inner error means that a lease has expired, so keys are missing.
pub async fn staged_revision(client: &mut Client, metrics: &Metrics) -> Result<Result<i64, Finding>, etcd::Error> {
    let status = etcd::within(DEADLINE, client.status()).await?;
    let header = status.header().filter(|_| status.raft_applied_index() >= status.raft_index());
    let revision = header.ok_or_else(|| etcd::Error::Failed("it is still applying its log".to_owned()))?.revision();
    Ok(match metrics.count("etcd_debugging_server_lease_expired_total").await? {
        0 => Ok(revision),
        expired => {
            let message = format!(
                "{expired} leases expired in the donor before they could be renewed, so its data is not used. \
                 If that happens again, give it more CPU in spec.donor.resources"
            );
            Err(Reason::LeasesExpired.because(message))
        }
    })
}
