//! Deletes the part of a chain that no snapshot needs.

use futures::{Stream, StreamExt, TryStreamExt, future::ready};

use super::chain::Chain;
use crate::Error;

const CONCURRENT_REQUESTS: usize = 8;

impl Chain {
    /// Deletes the objects that a snapshot at `revision` does not need, or all of them for `None`. Returns how many of
    /// them were segments, loose or merged.
    pub(crate) async fn trim(&self, revision: Option<i64>) -> Result<usize, Error> {
        // The object that begins here holds the next revision, or is the chain's last.
        let mut kept = i64::MAX;
        // An older snapshot can still be replayed through all that is kept, and then needs its pieces and users.
        let mut floor = revision;
        if let Some(revision) = revision {
            let next = revision.saturating_add(1);
            let loose = self.loose_around(next).await?;
            let merged: Vec<_> = self.merged(revision).take(1).try_collect().await?;
            let merged = merged.first().map(|part| part.first);
            let starts = loose.into_iter().map(|part| part.first).chain(merged);
            kept = starts.filter(|&first| first <= next).max().unwrap_or(0);
            let first = merged.into_iter().chain([kept]).filter(|&first| first > 0).min();
            floor = Some(first.map_or(revision, |first| revision.min(first - 1)));
        }
        let up_to = revision.unwrap_or(i64::MAX);
        let merged = self.merged(0).try_take_while(|part| ready(Ok(part.last <= up_to)));
        let count = self.delete_all(merged.chain(self.loose(0, kept - 1)).map_ok(|part| self.key(part))).await?;

        let folder = format!("{}/pieces", self.folder);
        let needed = format!("{folder}/{:020}", floor.map_or(i64::MAX, |floor| floor.saturating_add(1)));
        let pieces = self.store.objects(&folder, None).map_ok(|object| object.key);
        self.delete_all(pieces.try_take_while(|key| ready(Ok(*key < needed)))).await?;
        self.trim_auth_changes(floor).await?;
        if revision.is_none() && self.store.head(&self.quiet_key()).await?.is_some() {
            self.store.delete(&self.quiet_key()).await?;
        }
        Ok(count)
    }

    async fn delete_all(&self, keys: impl Stream<Item = Result<String, Error>>) -> Result<usize, Error> {
        let deletes = keys.map_ok(|key| async move { self.store.delete(&key).await });
        deletes.try_buffered(CONCURRENT_REQUESTS).try_fold(0, |count, ()| ready(Ok(count + 1))).await
    }
}
