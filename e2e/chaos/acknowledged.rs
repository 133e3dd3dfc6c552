//! What a writer's keys must be at any revision.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use etcd_client::{Client, GetOptions};
use quorate_e2e::Written;

pub struct Acknowledged {
    pub written: Written,
    /// For each whole restore: from the first revision that it undid, to the one that the restored cluster began at.
    pub undone: Vec<Range<i64>>,
}

impl Acknowledged {
    /// Checks that etcd has exactly the writes up to its revision, less those that were undone. Returns that revision.
    pub async fn check(&self, client: &Client) -> Result<i64> {
        let mut reader = client.kv_client().max_decoding_message_size(usize::MAX);
        let response = reader.get(self.written.prefix.as_str(), Some(GetOptions::new().with_prefix())).await?;
        let at = response.header().context("no header")?.revision();
        let mut found = response.kvs().iter().peekable();
        let (mut follows_kept, mut follows_past) = (true, true);
        for ((key, value), revision) in self.written.keys().zip(&self.written.revisions) {
            let is_past = *revision <= at;
            let is_kept = is_past && !self.undone.iter().any(|undone| undone.contains(revision) && undone.end <= at);
            // An attempt that timed out may have landed before the one that was acknowledged.
            let may_be_early = follows_kept || (follows_past && !is_past);
            match found.next_if(|pair| pair.key() == key.as_bytes()) {
                Some(pair) => ensure!(
                    (is_kept || may_be_early) && pair.value() == value.as_bytes(),
                    "revision {at} has {key}, acknowledged at {revision}, as {:?}",
                    pair.value_str()
                ),
                None => ensure!(!is_kept, "revision {at} lacks {key}, acknowledged at {revision}"),
            }
            (follows_kept, follows_past) = (is_kept, is_past);
        }
        // A running writer has gone on since.
        let last = self.written.revisions.last();
        ensure!(last <= Some(&at) || found.next().is_none(), "revision {at} has keys that were written later");
        Ok(at)
    }
}
