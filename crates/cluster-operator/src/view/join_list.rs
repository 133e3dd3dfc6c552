//! The join list: the ConfigMap from which each member reads `--initial-cluster` whenever it starts.
//!
//! Once a member has started, its entry no longer holds its own name. With its data it then starts as ever, and
//! without it exits.

use std::collections::BTreeMap;

use super::{
    checks::Check,
    cluster::{Cluster, Member},
};
use crate::names::{NO_BLANK_START, TOKEN_KEY, join_keys};

type Entry = [(String, String); 2];

impl Cluster<'_> {
    pub fn join_list(&self) -> BTreeMap<String, String> {
        let token = self.status.bootstrap_token.clone().unwrap_or_else(|| "unused".to_owned());
        let mut list = BTreeMap::from([(TOKEN_KEY.to_owned(), token)]);
        list.extend(self.members().filter_map(Member::join_entry).flatten());
        let seed = self.seeding().filter(|restore| !restore.has_volume);
        list.extend(seed.into_iter().flat_map(|restore| no_blank_start(&restore.member)));
        list
    }

    fn has_stored(&self, entry: &Entry) -> bool {
        let list = self.observed.join_list.value();
        list.is_some_and(|list| entry.iter().all(|(key, value)| list.get(key) == Some(value)))
    }
}

impl Member<'_> {
    /// Whether it is in etcd's member list, or will be as one of the first members.
    pub fn is_listed(self) -> bool {
        self.id.is_some() || self.is_active()
    }

    fn join_entry(self) -> Option<Entry> {
        let cluster = self.cluster;
        let is_restored = cluster.status.restore.as_ref().is_some_and(|restore| restore.member == self.name);
        if (self.started && cluster.checks.has(Check::NoBlankRestart)) || is_restored {
            return Some(no_blank_start(&self.name));
        }
        self.is_listed().then(|| {
            let peers = cluster.members().filter(|peer| peer.is_listed());
            // Only the URLs are compared with etcd's list, and a source's names may hold any text.
            let source = cluster
                .source_members()
                .iter()
                .flat_map(|peer| peer.peer_urls.iter().map(|url| format!("{}={url}", peer.id)));
            let peers: Vec<_> = peers.map(|peer| format!("{}={}", peer.name, peer.peer_url)).chain(source).collect();
            let state = if cluster.status.bootstrap_token.is_some() { "new" } else { "existing" };
            entry(&self.name, &peers.join(","), state)
        })
    }

    /// Whether the stored join list tells it what it should.
    pub fn has_current_join_entry(self) -> bool {
        self.join_entry().is_some_and(|entry| self.cluster.has_stored(&entry))
    }

    /// Whether the stored join list makes it exit if it starts without its data.
    pub fn cannot_start_blank(self) -> bool {
        self.cluster.checks.passes(Check::NoBlankRestart, self.cluster.has_stored(&no_blank_start(&self.name)))
    }
}

fn no_blank_start(member: &str) -> Entry {
    entry(member, NO_BLANK_START, "existing")
}

fn entry(member: &str, peers: &str, state: &str) -> Entry {
    let [peers_key, state_key] = join_keys(member);
    [(peers_key, peers.to_owned()), (state_key, state.to_owned())]
}
