//! The calls that change etcd.

use std::time::Duration;

use etcd_client::{Client, DowngradeOptions, MemberAddOptions};
use quorate_core::etcd::{self, within};

use crate::write::{EtcdCall, Refusal};

const DEADLINE: Duration = Duration::from_secs(5);

pub async fn make(mut client: Client, call: &EtcdCall) -> Result<(), Refusal> {
    let mut maintenance = client.maintenance_client();
    let call = async {
        match call {
            EtcdCall::AddLearner { peer_url } => {
                client.member_add([peer_url], Some(MemberAddOptions::new().with_is_learner())).await.map(drop)
            }
            EtcdCall::Promote(id) => client.member_promote(id.0).await.map(drop),
            EtcdCall::Remove(id) => client.member_remove(id.0).await.map(drop),
            EtcdCall::MoveLeader(id) => client.move_leader(id.0).await.map(drop),
            EtcdCall::EnableDowngrade { minor } => {
                maintenance.downgrade(DowngradeOptions::Enable(format!("3.{minor}"))).await.map(drop)
            }
            EtcdCall::CancelDowngrade => maintenance.downgrade(DowngradeOptions::Cancel).await.map(drop),
        }
    };
    Ok(within(DEADLINE, call).await?)
}

impl From<etcd::Error> for Refusal {
    fn from(error: etcd::Error) -> Self {
        // etcd's codes for these differ between versions. Its words do not.
        let text = error.to_string();
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        if says(&["unhealthy cluster", "in sync with leader", "not enough started members"]) {
            Self::NotYet(text)
        } else if says(&[
            "already exist",
            "member not found",
            "only promote a learner",
            "not leader",
            "job in progress",
        ]) {
            Self::Stale
        } else {
            Self::Failed(text)
        }
    }
}
