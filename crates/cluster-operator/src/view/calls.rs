//! Which member a call to etcd goes to.

use std::time::Duration;

use quorate_core::{api::Condition, reason::condition::READY};

use super::cluster::Cluster;

/// etcd counts a peer 5 s after it has connected, so a refusal that lasts this long will not pass by itself.
const LASTING_REFUSAL: Duration = Duration::from_secs(20);

impl Cluster<'_> {
    /// The raft leader, or else any healthy voter, but never `avoid`.
    pub fn member_to_call(&self, avoid: Option<&str>) -> Option<String> {
        self.callable(avoid).max_by_key(|(_, leads)| *leads).map(|(name, _)| name)
    }

    /// The member that adds or removes another goes by its own count of connected peers. A late failure to reach a
    /// peer's earlier pod can leave that count too low for good, so after a lasting wait any voter is asked.
    pub fn member_to_reconfigure(&self, avoid: Option<&str>) -> Option<String> {
        let waiting = Condition::find(&self.status.conditions, READY)
            .filter(|ready| !ready.is_true())
            .and_then(|ready| ready.last_update_time.parse().ok());
        if waiting.is_none_or(|since| self.since(since) < LASTING_REFUSAL) {
            return self.member_to_call(avoid);
        }
        let turn = self.observed.entropy.checked_rem(self.callable(avoid).count() as u64)?;
        self.callable(avoid).nth(turn as usize).map(|(name, _)| name)
    }

    /// The healthy voters, each with whether it leads.
    fn callable(&self, avoid: Option<&str>) -> impl Iterator<Item = (String, bool)> {
        let ours = self.voters().filter(move |voter| voter.healthy && Some(voter.name.as_str()) != avoid);
        self.source_voters_to_call().chain(ours.map(|voter| (voter.name.clone(), voter.leads())))
    }
}
